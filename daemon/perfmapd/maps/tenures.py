"""The memories that a page of addresses has held, and which one each announcement is about."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from perfmapd.maps.announcements import IMAGES, Announcement
from perfmapd.maps.changes import BIRTHS, REMOVALS, Change, Kind
from perfmapd.maps.mapping import EXECUTE, FOREVER
from perfmapd.maps.memory import Extent

# A prompt stamp opens up to this long before the write that it is of.
PROMPT_NS = 400_000
# Of memory older than the segment, we cannot tell what it replaced.
_UNRIVALLED_NS = 100_000_000


@dataclass(slots=True)
class Tenure:
    since_ns: int
    until_ns: int = FOREVER
    is_code: bool = True  # it was executable at some time
    shift: int = 0  # how far it had moved, to come here
    is_carried: bool = False  # from an earlier segment
    source: "Tenure | None" = None  # where a carried one was before its move


def tenures_of(held: Extent | None, changes: Iterable[Change], met_ns: int) -> list[Tenure]:
    """From what the page held when the segment began, and the changes that cover it."""

    def aged(born_ns: int) -> int:
        return 0 if born_ns <= met_ns else born_ns

    found = []
    if held:
        _, _, born_ns, _, shift, _, moved_ns, moves = held
        found.append(Tenure(moved_ns or aged(born_ns), is_carried=True))
        if moves == 1:
            found[0].shift = shift
            found[0].source = Tenure(aged(born_ns), moved_ns, is_carried=True)
    for change in changes:
        is_open = bool(found) and found[-1].until_ns == FOREVER
        is_code = bool((change.perms or 0) & EXECUTE)
        is_arrival = change.kind in BIRTHS or change.kind is Kind.MOVED_IN
        if is_open and (is_arrival or change.kind in REMOVALS):
            found[-1].until_ns = change.time_ns
        if change.kind is Kind.MOVED_IN:
            found.append(Tenure(change.time_ns, FOREVER, is_code, change.start - change.other))
        elif is_arrival:
            since_ns = max(change.time_ns, found[-1].until_ns) if found else aged(change.time_ns)
            found.append(Tenure(since_ns, FOREVER, is_code))
        elif is_open and change.kind is Kind.MPROTECT:
            found[-1].is_code |= is_code
    return found


def index_at(tenures: list[Tenure], time_ns: int) -> int | None:
    index = bisect_right(tenures, time_ns, key=lambda tenure: tenure.since_ns) - 1
    return index if index >= 0 and time_ns < tenures[index].until_ns else None


def candidates(tenures: list[Tenure], announcement: Announcement) -> list[int]:
    """The memories that were there during its interval: those that ran, if any did."""
    first = bisect_right(tenures, announcement.since_ns, key=lambda tenure: tenure.until_ns)
    last = bisect_right(tenures, announcement.seen_ns, key=lambda tenure: tenure.since_ns)
    return [index for index in range(first, last) if tenures[index].is_code] or [
        *range(first, last)
    ]


def bind(tenures: list[Tenure], announcements: list[Announcement]) -> dict[int, list[Announcement]]:
    """Each tenure's announcements. One that may be about either of two leaves both nameless.

    But a runtime writes its line microseconds after it maps the memory, which no stamp can tell
    from microseconds before. Such a line goes to the new memory. If the old had no name, and the
    new gets another, the runtime may be one that writes its lines last, and the gift is taken back.
    """
    bound: dict[int, list[Announcement]] = {}
    presumed: dict[int, int] = {}  # by tenure, the place of a line that may be its forerunner's
    for announcement in announcements:
        if not (rivals := candidates(tenures, announcement)):
            continue
        if announcement.source in IMAGES:  # it is looked at again whenever memory is replaced
            if len(rivals) == 1:
                bound.setdefault(rivals[0], []).append(announcement)
            continue
        for index in presumed.keys() & rivals:
            doubtful = bound[index][presumed[index]]
            if doubtful.name != announcement.name:
                bound[index][presumed.pop(index)] = doubtful._replace(name=None)
        newest = tenures[last := rivals[-1]]
        is_prompt = newest.since_ns <= announcement.since_ns + PROMPT_NS
        is_lengthy = announcement.seen_ns - announcement.since_ns > _UNRIVALLED_NS
        if not is_prompt and (len(rivals) > 1 or (newest.is_carried and is_lengthy)):
            for index in rivals:
                bound.setdefault(index, []).append(announcement._replace(name=None))
            continue
        own = bound.setdefault(last, [])
        if len(rivals) > 1 and not any(earlier.name for earlier in bound.get(rivals[-2], ())):
            presumed[last] = len(own)
        own.append(announcement)
    return bound
