"""A line for each stack, `thread;outer;inner COUNT`, as flamegraph.pl and speedscope read."""

import re

import numpy as np

from perfmapd.escapes import printable
from perfmapd.export import Request
from perfmapd.export.output import opened
from perfmapd.export.profile import Profile, name_of, numbered, pairs, split, summed

_LAST_NUMBER = re.compile(r"\s(?=\d+(\.\d*)?\s*$)")


def spell(name: str) -> bytes:
    """flamegraph.pl would take a number that ends a name for a second count."""
    text = _LAST_NUMBER.sub("_", printable(name).replace(";", ":").strip())
    return text.encode(errors="backslashreplace") or b"[unknown]"


def write(request: Request) -> int:
    with opened(request) as file:
        _, totals = (profile := Profile(request)).totals()
        roots, of_thread = numbered([spell(thread["comm"] or "") for thread in profile.threads])
        keys, counts = summed(pairs(of_thread[totals["thread"]], totals["node"]), totals["count"])
        names = np.array([spell(name_of(frame)) for frame in profile.frames], object)
        of_line, nodes = split(keys)
        stacks = profile.listed(nodes, names)
        for root, stack, count in zip(of_line.tolist(), stacks, counts.tolist(), strict=True):
            file.write(b"%s;%s %d\n" % (roots[root], b";".join(stack[::-1]), count))
    return int(counts.sum())
