"""A line for each stack, `thread;outer;inner WEIGHT`, as flamegraph.pl and speedscope read."""

import re

import numpy as np

from perfmapd.escapes import printable
from perfmapd.export import Request
from perfmapd.export.fields import name_of
from perfmapd.export.output import opened
from perfmapd.export.profile import Array, Profile, mean_period, numbered, pairs, split, summed
from perfmapd.model.units import WAIT_EVENTS
from perfmapd.times import SECOND

_LAST_NUMBER = re.compile(r"\s(?=\d+(\.\d*)?\s*$)")


def escape(name: str) -> bytes:
    """Makes a name safe for a line.

    flamegraph.pl would take a number that ends a name for a second count.
    """
    text = _LAST_NUMBER.sub("_", printable(name).replace(";", ":").strip())
    return text.encode(errors="backslashreplace") or b"[unknown]"


def _weights(request: Request, event: str, counts: Array, periods: Array, period: int) -> Array:
    """Gives the counts of samples if each has this period, and otherwise the sums of periods."""
    is_sampled, status = counts > 0, request.status
    if not is_sampled.any():
        period = status["period"] or SECOND // (status["frequency"] or 1)
    if event in WAIT_EVENTS or (periods != counts * np.uint64(period))[is_sampled].any():
        unit = "nanoseconds" if request.is_in_nanoseconds(event) else f"counts of {event}"
        request.note(f"the periods vary, so the weights are {unit}, and not samples")
        return periods
    # Unsampled time counts as the samples that it would have had. Remainders are carried along.
    reached = np.round(np.cumsum(periods[~is_sampled]) / max(period, 1))
    weights = counts.copy()
    weights[~is_sampled] = np.diff(reached, prepend=0)
    return weights


def write(request: Request) -> int:
    with opened(request) as file:
        event, totals = (profile := Profile(request)).totals()
        roots, of_thread = numbered([escape(thread["comm"] or "") for thread in profile.threads])
        lines = pairs(of_thread[totals["thread"]], totals["node"])
        keys, counts, periods = summed(lines, totals["count"], totals["period"])
        weights = _weights(request, event, counts, periods, mean_period(totals))
        names = np.array([escape(name_of(frame)) for frame in profile.frames], object)
        of_line, nodes = split(keys[weights > 0])
        stacks = profile.listed(nodes, names)
        values = weights[weights > 0].tolist()
        for root, stack, weight in zip(of_line.tolist(), stacks, values, strict=True):
            file.write(b"%s;%s %d\n" % (roots[root], b";".join(stack[::-1]), weight))
    return int(counts.sum())
