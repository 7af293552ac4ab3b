"""What was announced of the memory at an address, wherever and in whichever process it then was."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from perfmapd.maps import stories
from perfmapd.maps.announcements import CHECKS, IMAGES, Announcement, Listing
from perfmapd.maps.facts import Tenancy
from perfmapd.maps.mapping import FOREVER, Lifetime
from perfmapd.maps.stories import Story, Verdict
from perfmapd.maps.tenures import Tenure, bind, candidates, index_at
from perfmapd.query.staleness import Staleness
from perfmapd.query.whereabouts import Whereabouts
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Ending
from perfmapd.symbols.runtimes import runtime_of

_ALWAYS = range(FOREVER)
_MOST_MOVES = 64
_UNSTORED_NS = 400_000_000  # announcements may wait this long to be stored
_SKEW_NS = 10_000  # between the tracker's time for an exec, and the kernel's


class _Stories(NamedTuple):
    """Of one byte of one memory. Each announcement is as if made at the byte's present address."""

    names: Story
    images: Story


class Atlas:
    """The segments of one run."""

    def __init__(self, recording: Recording, segment: Segment) -> None:
        self.recording, self.here = recording, Whereabouts(segment)
        self.listings = recording.listings(segment.summary.run)
        self._later: dict[int, Whereabouts] = {}

    @cached_property
    def unread_ns(self) -> int:
        """From when any program's announcements may be missing."""
        segment = self.here.segment
        if self.listings.has_expired(segment.number):
            return 0
        last = self.recording.following(segment) or segment
        is_cut_short = last.summary.ending is Ending.CRASHED or (
            last.summary.ending is Ending.PAUSED and not self.recording.following(last)
        )
        return last.summary.tracked_ns - _UNSTORED_NS if is_cut_short else FOREVER

    @cached_property
    def _following(self) -> list[Segment]:
        here, found = self.here.segment, []
        for segment in self.recording.newest_first():
            if segment.number <= here.number:
                break
            if segment.summary.run == here.summary.run:
                found.append(segment)
            segment.close()
        return found

    def later(self, time_ns: int) -> Whereabouts | None:
        for segment in self._following:
            if segment.summary.started_ns <= time_ns <= segment.summary.tracked_ns:
                return self._later.setdefault(segment.number, Whereabouts(segment))
        return None


class GeneratedCode:
    """Of one address space, in one segment."""

    def __init__(self, atlas: Atlas, space: int) -> None:
        self._atlas, self._space, self._segment = atlas, space, atlas.here.segment
        tenants = self._segment.tenants(space, 0, FOREVER)
        self._exit_ns = max((tenancy.until_ns for _, tenancy in tenants), default=FOREVER)
        own = [
            listing
            for pid, tenancy in tenants
            for listing in atlas.listings.of_pid(pid)
            if _overlap(listing, tenancy)
        ]
        self._unread_ns = min(atlas.unread_ns, *(li.unread_ns for li in own)) if own else FOREVER
        # Each listing that applies, the oldest first, with the fork at which it ceases to.
        self._sources = {listing.id: FOREVER for listing in own}
        for listing in own:
            line = atlas.listings.lineage(listing)
            for child, parent in pairwise(line):
                if parent.unread_ns < child.forked_ns:
                    break
                self._sources.setdefault(parent.id, child.forked_ns)
        self._sources = {
            id: ns for id, ns in sorted(self._sources.items()) if atlas.listings.has_any(id)
        }
        self._bound: dict[int, dict[int, list[Announcement]]] = {}
        self._stories: dict[tuple[int, int], _Stories] = {}
        self.staleness = Staleness(atlas.recording, self._segment, space, own)
        self._alterations: dict[int, list[Announcement]] = {}  # by address
        self._trusted_times: dict[tuple[int, int, Announcement], range] = {}

    def __bool__(self) -> bool:
        return bool(self._sources)

    @cached_property
    def _writes_snapshots(self) -> bool:
        code = self._segment.lifetimes(self._space, True)
        return runtime_of(life.mapping.backing.path for life in code).writes_snapshots

    def _announced(self, address: int) -> list[Announcement]:
        found: list[Announcement] = []
        alterations: list[Announcement] = []
        for id, until_ns in self._sources.items():
            made = self._atlas.listings.covering(id, address)
            if altered := [known for known in made if known.source in CHECKS]:
                alterations += (known for known in altered if known.since_ns < until_ns)
                made = [known for known in made if known.source not in CHECKS]
            found += made if until_ns == FOREVER else stories.inherited(made, until_ns)
        self._alterations[address] = alterations
        return stories.without_twins(found)

    def _bound_at(self, address: int) -> dict[int, list[Announcement]]:
        if address not in self._bound:
            tenures = self._atlas.here.tenures(self._space, address)
            tracked_ns, announced = self._segment.summary.tracked_ns, self._announced(address)
            bound = self._bound[address] = bind(
                tenures, [a for a in announced if a.since_ns <= tracked_ns], self._exit_ns
            )
            if tenures and tenures[-1].until_ns == FOREVER:
                late = [a for a in announced if a.since_ns > tracked_ns]
                own = bound.setdefault(len(tenures) - 1, [])
                for is_image in (False, True):
                    # Only the first can reach back to here, and those that contend with it.
                    kind = [a for a in late if (a.source in IMAGES) == is_image]
                    if kind and self._has_lasted(tenures[-1], address, kind[0]):
                        own += (a for a in kind if a.since_ns <= kind[0].seen_ns)
        return self._bound[address]

    def _has_lasted(self, tenure: Tenure, address: int, announcement: Announcement) -> bool:
        later = self._atlas.later(announcement.since_ns)
        if not later or not later.segment.tenants(self._space, 0, FOREVER):
            return False
        tenures = later.tenures(self._space, address)
        rivals = [tenures[index] for index in candidates(tenures, announcement)]
        return [rival.since_ns for rival in rivals] == [tenure.since_ns]

    def _about(self, address: int, index: int) -> list[Announcement]:
        """Follows the memory back through its moves."""
        tenure = self._atlas.here.tenures(self._space, address)[index]
        found, moved = list(self._bound_at(address).get(index, ())), 0
        for _ in range(_MOST_MOVES):
            if not tenure.shift:
                break
            moved += tenure.shift
            if tenure.source:
                earlier = bind([tenure.source], self._announced(address - moved)).get(0, [])
                tenure = tenure.source
            else:
                tenures = self._atlas.here.tenures(self._space, address - moved)
                if (before := index_at(tenures, tenure.since_ns - 1)) is None:
                    break
                earlier = self._bound_at(address - moved).get(before, [])
                earlier = [a for a in earlier if a.since_ns <= tenure.since_ns]
                tenure = tenures[before]
            found[:0] = (known._replace(start=known.start + moved) for known in earlier)
        return found

    def _afterwards(self, address: int, index: int) -> list[Announcement]:
        """The first lines about memory that had none until it had moved on."""
        tenure, moved = self._atlas.here.tenures(self._space, address)[index], 0
        for _ in range(_MOST_MOVES):
            tenures = self._atlas.here.tenures(
                self._space, address + (moved := moved + tenure.onward)
            )
            if not tenure.onward or (after := index_at(tenures, tenure.until_ns)) is None:
                break
            later = self._bound_at(address + moved).get(after, [])
            if lines := [known for known in later if known.source not in IMAGES]:
                return [known._replace(start=known.start - moved) for known in lines]
            tenure = tenures[after]
        return []

    def _stories_of(self, address: int, index: int) -> _Stories:
        if (address, index) not in self._stories:
            about = self._about(address, index)
            names = [known for known in about if known.source not in IMAGES]
            names = names or self._afterwards(address, index)
            if len(names) > 1 and self._writes_snapshots:
                names = stories.as_snapshots(names)
            images = [known for known in about if known.source in IMAGES]
            self._stories[address, index] = _Stories(Story(names), Story(images))
        return self._stories[address, index]

    def is_unread(self, time_ns: int) -> bool:
        return time_ns >= self._unread_ns

    def verdicts(self, life: Lifetime, address: int, time_ns: int) -> tuple[Verdict, Verdict]:
        """What its runtime called it, and of which image it was."""
        if (index := index_at(self._atlas.here.tenures(self._space, address), time_ns)) is None:
            return stories.SILENT, stories.SILENT
        names, images = self._stories_of(address, index)
        said = names.at(time_ns)
        if said.announcement and time_ns not in self._trusted(address, index, said.announcement):
            said = stories.STALE
        return said, images.of_image_at(time_ns, life)

    def _trusted(self, address: int, index: int, function: Announcement) -> range:
        if not (self._alterations[address] or self.staleness.needs_proof):
            return _ALWAYS
        if (key := (address, index, function)) not in self._trusted_times:
            tenure = self._atlas.here.tenures(self._space, address)[index]
            alterations = self._alterations[address]
            self._trusted_times[key] = self.staleness.trusted(
                function, address, tenure, alterations
            )
        return self._trusted_times[key]

    def changes(self, address: int) -> Iterator[int]:
        """Every time at which those may change, but for the changes to the map."""
        yield self._unread_ns
        for index, tenure in enumerate(self._atlas.here.tenures(self._space, address)):
            if tenure.is_code:
                yield from (tenure.since_ns, tenure.until_ns)
                names, images = self._stories_of(address, index)
                yield from (*names.changes(), *images.changes())
                for function in names.announcements:
                    if (times := self._trusted(address, index, function)) is not _ALWAYS:
                        yield from (times.start, times.stop)


def _overlap(listing: Listing, tenancy: Tenancy) -> bool:
    return max(listing.since_ns, tenancy.since_ns) + _SKEW_NS < min(
        listing.until_ns, tenancy.until_ns
    )
