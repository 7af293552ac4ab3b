"""Writes the viewer's page with its data inside, as one file. page/model/embedded.js reads that."""

import gzip
import json
from base64 import b64encode

import numpy as np

from perfmapd.export import Request
from perfmapd.export.output import opened
from perfmapd.export.page_facts import MS, About, about, crash_facts, event_choice
from perfmapd.export.profile import Array, Profile, is_sample, pairs, split
from perfmapd.export.spaces import Spaces
from perfmapd.model.units import BYTE_EVENTS
from perfmapd.page import page
from perfmapd.query.rows.maps import CRASHES
from perfmapd.query.rows.profiles import LOAD
from perfmapd.times import SECOND

_MAX_TICKS = 50_000
_MAX_SPACES = 12


def _about(request: Request, profile: Profile, event: str, samples: Array) -> About:
    facts = about(request.status)
    facts["recording"], facts["events"] = False, [event_choice(request.status, event)]
    if len(samples):
        first_ns = int((samples["time_ns"] - profile.lengths_ns(samples)).min())
        facts["since"] = min(profile.first_wall_ns, first_ns) // MS
        facts["until"] = max(profile.last_wall_ns, int(samples["time_ns"][-1])) // MS + 1
    return facts


def _grain_ms(facts: About) -> int:
    """Gives the length of a tick, which is the shortest time that the page tells apart."""
    grain_ms = 1
    while grain_ms * _MAX_TICKS < facts["until"] - facts["since"]:
        grain_ms *= 10
    return grain_ms


def _cells(profile: Profile, samples: Array, grain_ms: int, scale: float) -> dict[str, Array]:
    """Adds up the samples of each tick, thread and stack. A timed wait keeps its own end."""
    is_timed = profile.timed_threads()[samples["thread"]]
    times = samples["time_ns"]
    ends = np.where(is_timed, times, times - times % (grain_ms * MS))
    owners = pairs(samples["thread"], samples["node"])
    order = np.lexsort((owners, ends))
    ends, owners, is_first = ends[order], owners[order], np.ones(len(order), bool)
    is_first[1:] = (ends[1:] != ends[:-1]) | (owners[1:] != owners[:-1])
    cell_of = np.cumsum(is_first) - 1
    threads, nodes = split(owners[is_first])
    return {  # the widest first, so that each is aligned
        "cellEnds": (ends[is_first] // MS + ends[is_first] % MS / MS).astype("<f8"),
        "cellAmounts": (np.bincount(cell_of, samples["period"][order]) * scale).astype("<f8"),
        "cellCounts": np.bincount(cell_of, is_sample(samples)[order]).astype("<u4"),
        "cellThreads": threads.astype("<u4"),
        "cellNodes": nodes.astype("<u4"),
    }


def _incidents(request: Request) -> dict[str, object]:
    marks = next(request.ask(LOAD, {"step_ns": SECOND}))["marks"]
    has_crashes = any(mark["kind"] == "crash" for mark in marks)
    crashes = request.ask(CRASHES, {"event": None, "lines": True}) if has_crashes else ()
    return {"marks": marks, "crashes": list(map(crash_facts, crashes))}


def _packed(facts: dict[str, object], arrays: dict[str, Array]) -> str:
    """Packs the length of some JSON in 8 bytes, that JSON, and the arrays that it lists."""
    listed = [(name, array.dtype.kind, len(array)) for name, array in arrays.items()]
    text = json.dumps(facts | {"arrays": listed}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    parts = [len(text).to_bytes(8, "little"), text, *(array.tobytes() for array in arrays.values())]
    return b64encode(gzip.compress(b"".join(parts), 3, mtime=0)).decode()


def write(request: Request) -> int:
    with opened(request) as file:
        event, samples = (profile := Profile(request)).dated_samples(lines=True, inline=True)
        recording = _about(request, profile, event, samples)
        grain_ms, is_time = _grain_ms(recording), event in profile.timed_events
        spaces = Spaces(request, profile, event, samples)
        facts = {
            "about": recording,
            "grain": grain_ms,
            "measure": "seconds" if is_time else "bytes" if event in BYTE_EVENTS else "count",
            # The file is made to be passed on, and a command line may hold a secret.
            "threads": [{**thread, "cmdline": None} for thread in profile.threads],
            "frames": profile.frames,
            "spaces": list(spaces.pictures(spaces.busiest(_MAX_SPACES), False, grain_ms * MS)),
            **_incidents(request),
            "notes": request.notes(),
        }
        arrays = _cells(profile, samples, grain_ms, 1 / SECOND if is_time else 1.0)
        arrays["nodes"] = np.stack([profile.parents, profile.labels], 1)[1:].ravel().astype("<u4")
        file.write(page(_packed(facts, arrays)).encode())
    return int(is_sample(samples).sum())
