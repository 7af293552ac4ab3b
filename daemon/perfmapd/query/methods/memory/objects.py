"""Answers `report --by object`: memory objects by their share of each event's data samples."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from perfmapd.model.objects import SHARED_KINDS, MemoryObject
from perfmapd.query.context import Context
from perfmapd.query.memory.data_samples import DataSamples, data_samples_of
from perfmapd.query.rows.objects import ObjectRow
from perfmapd.query.selection import Selection
from perfmapd.query.symbolize.names import Name

_Key = tuple[MemoryObject | None, str | None]  # with a variable in it


@dataclass(slots=True)
class _ObjectShare:
    count: int = 0
    period: int = 0
    latency: int = 0
    timed: int = 0  # the samples that have a latency
    pids: set[int] = field(default_factory=set)

    def add(self, other: "_ObjectShare") -> None:
        self.count += other.count
        self.period += other.period
        self.latency += other.latency
        self.timed += other.timed
        self.pids |= other.pids


def _shares(
    data_samples: DataSamples, known: dict[str, MemoryObject]
) -> Iterator[tuple[str, _Key, _ObjectShare]]:
    shares: dict[tuple[int, MemoryObject | None, Name | None], _ObjectShare] = defaultdict(
        _ObjectShare
    )
    for (_, address, _, _, period, pid, _, event, _, _, latency), region in data_samples.located():
        variable = None
        if region and region.data and not region.is_shared:
            variable = data_samples.regions.variable(region, address)
        share = shares[event, region.object if region else None, variable]
        share.count += 1
        share.period += period
        share.pids.add(pid)
        if latency:
            share.latency += latency
            share.timed += 1
    for (event, object, variable), share in shares.items():
        if object and object.kind in SHARED_KINDS:  # one row, by whichever path it was mapped
            object = known.setdefault(object.id, object)
        yield (
            data_samples.part.events[event],
            (object, variable.symbol if variable else None),
            share,
        )


def objects(context: Context, selection: Selection) -> Iterator[ObjectRow]:
    events: dict[str, dict[_Key, _ObjectShare]] = defaultdict(lambda: defaultdict(_ObjectShare))
    known: dict[str, MemoryObject] = {}
    for data_samples in data_samples_of(context, selection):
        for event, key, share in _shares(data_samples, known):
            events[event][key].add(share)
    for event, shares in sorted(events.items()):
        whole = sum(share.period for share in shares.values()) or 1
        for key, share in sorted(shares.items(), key=lambda item: (-item[1].period, str(item[0]))):
            yield _row(event, key, share, whole)


def _row(event: str, key: _Key, share: _ObjectShare, whole: int) -> ObjectRow:
    object, variable = key
    return {
        "object_id": object.id if object else None,
        "kind": object.kind if object else None,
        "name": variable or (object.name if object else None),
        "variable": variable,
        "path": object.name if object and object.name.startswith("/") else None,
        "pids": sorted(share.pids),
        "samples": share.count,
        "share": share.period / whole,
        "latency": share.latency / share.timed if share.timed else None,
        "event": event,
    }
