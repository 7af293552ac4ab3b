"""Writes one HTML page that needs no other file. Its scripts and style are in page/."""

import gzip
import json
from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from string import Template

import numpy as np

from perfmapd.escapes import printable
from perfmapd.export import Request
from perfmapd.export.output import opened
from perfmapd.export.profile import (
    Array,
    Profile,
    is_sample,
    name_of,
    numbered,
    pairs,
    split,
    summed,
)
from perfmapd.export.spaces import spaces
from perfmapd.model.units import WAIT_EVENTS

_BUCKETS = 600  # of time
_SCRIPTS = ("data.js", "strip.js", "flames.js", "space.js", "page.js")


def _named_frames(profile: Profile) -> tuple[list[tuple[str, str, str]], Array, Array]:
    """Sorts the frames as they are drawn, and gives the place of each frame and process."""
    frames = [
        (printable(name_of(f)), printable(f["path"] or ""), f["kind"]) for f in profile.frames
    ]
    roots = [(printable(t["process"] or "[unknown]"), "", "process") for t in profile.threads]
    ordered = sorted({*frames, *roots})
    places = {frame: place for place, frame in enumerate(ordered)}
    of_frame, of_thread = (
        np.array([places[f] for f in some], np.int64) for some in (frames, roots)
    )
    return ordered, of_frame, of_thread


def _span(profile: Profile, samples: Array) -> tuple[int, int]:
    """Gives the first and the last time that the samples cover."""
    if not len(samples):
        return 0, 0
    times = samples["time_ns"]
    return int((times - profile.lengths_ns(samples)).min()), int(times[-1])


def _spread(profile: Profile, samples: Array) -> tuple[Array, Array, Array, Array]:
    """Shares each wait out among the buckets that it crosses. Any other sample is in one.

    Gives each share's sample, bucket and period, and whether it is its sample's last.
    """
    first_ns, last_ns = _span(profile, samples)
    per_ns = _BUCKETS / (last_ns - first_ns + 1)
    ends = (samples["time_ns"] - first_ns) * per_ns
    lengths = profile.lengths_ns(samples) * per_ns
    firsts, lasts = (np.clip(at, 0, _BUCKETS - 1).astype(np.int64) for at in (ends - lengths, ends))
    counts = lasts - firsts + 1
    owners = np.repeat(np.arange(len(samples)), counts)
    buckets = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - 1 - lasts, counts)
    periods = samples["period"][owners]
    cut = np.flatnonzero(counts[owners] > 1)
    own, at = owners[cut], buckets[cut]
    overlaps = np.minimum(ends[own], at + 1) - np.maximum(ends[own] - lengths[own], at)
    periods[cut] = np.round(np.maximum(overlaps, 0) / per_ns)
    return owners, buckets, periods, buckets == lasts[owners]


def _flames(
    profile: Profile, samples: Array, of_frame: Array, of_thread: Array
) -> dict[str, Array]:
    """Builds a tree under each process name and, by bucket of time, the nodes where samples end."""
    groups = of_thread[samples["thread"]]
    forest = profile.forest(groups, samples["node"])
    group, node = split(forest)
    above = np.searchsorted(forest, pairs(group, profile.parents[node])) + 1
    owners, buckets, shares, is_last = _spread(profile, samples)
    leaves = np.searchsorted(forest, pairs(groups, samples["node"])) + 1
    ones = (is_sample(samples)[owners] & is_last).astype(np.uint64)
    cells, counts, periods = summed(pairs(buckets, leaves[owners]), ones, shares)
    labels = np.where(node > 0, of_frame[profile.labels[node]], group)
    return {
        "parents": np.concatenate([[0], np.where(node > 0, above, 0)]).astype("<u4"),
        "labels": np.concatenate([[0], labels]).astype("<u4"),
        "bucketStarts": np.searchsorted(split(cells)[0], np.arange(_BUCKETS + 1)).astype("<u4"),
        "cellNodes": split(cells)[1].astype("<u4"),
        "cellCounts": counts.astype("<u4"),
        "cellPeriods": periods.astype("<f4"),
    }


def _packed(facts: dict[str, object], arrays: dict[str, Array]) -> str:
    """Packs the length of some JSON, that JSON, and the arrays that it lists, of 4-byte items."""
    listed = [(name, array.dtype.kind, len(array)) for name, array in arrays.items()]
    text = json.dumps(facts | {"arrays": listed}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    parts = [len(text).to_bytes(4, "little"), text, *(array.tobytes() for array in arrays.values())]
    return b64encode(gzip.compress(b"".join(parts), 3, mtime=0)).decode()


def _page(data: str) -> str:
    """Fills in the template. Every name is inside the base64, so none can be taken for markup."""
    folder = Path(__file__).with_name("page")
    script = "\n".join(['"use strict";', *((folder / name).read_text() for name in _SCRIPTS)])
    style = (folder / "page.css").read_text()
    hashes = {
        f"{name}_hash": b64encode(sha256(text.encode()).digest()).decode()
        for name, text in (("script", script), ("style", style))
    }
    template = Template((folder / "page.html").read_text())
    return template.substitute(hashes, script=script, style=style, data=data)


def write(request: Request) -> int:
    with opened(request) as file:
        event, samples = (profile := Profile(request)).samples()
        frames, of_frame, of_thread = _named_frames(profile)
        first_ns, last_ns = _span(profile, samples)
        described, arrays = spaces(request, profile, event, samples, of_frame)
        paths, of_path = numbered([path for _, path, _ in frames])
        is_unnamed = np.array([not frame["symbol"] for frame in profile.frames], bool)
        unnamed = samples["period"][is_unnamed[profile.labels[samples["node"]]]].sum()
        unsampled = samples["period"][~is_sample(samples)].sum()
        count, whole = int(is_sample(samples).sum()), max(samples["period"].sum(), 1)
        facts: dict[str, object] = {
            "event": printable(event),
            "host": printable(request.status["host"]),
            "samples": count,
            "isOfWaits": event in WAIT_EVENTS,
            "unnamedShare": float(unnamed / whole),
            "unsampledShare": float(unsampled / whole),
            "lost": {cause: n for cause, n in request.status["lost_by_cause"].items() if n},
            "startMs": (first_ns + profile.wall_offset_ns) / 1e6 if len(samples) else None,
            "seconds": (last_ns - first_ns + 1) / 1e9,
            "paths": paths,
            "frames": [(f[0], at, f[2]) for f, at in zip(frames, of_path.tolist(), strict=True)],
            "spaces": described,
        }
        arrays |= _flames(profile, samples, of_frame, of_thread)
        file.write(_page(_packed(facts, arrays)).encode())
    return count
