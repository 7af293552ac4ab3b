"""Finds the storms in a journal block: long runs of mmaps and munmaps, which C applies at once."""

import re
from functools import partial

from perfmapd.model.bursts import BurstResult, BurstTally, Storm, Trail
from perfmapd.model.events import Event, Overflow
from perfmapd.model.mapping import Backing, Mapping
from perfmapd.native import records
from perfmapd.native.burst import MAPPING, Player
from perfmapd.native.records import ENTRY
from perfmapd.numbered import Numbered
from perfmapd.store.journal import backing_in, decode_entries, decoding, kinds_of

MIN_STORM = 32  # events. Fewer are quicker one by one
_PLAIN = re.escape(bytes([records.MMAP, records.UNMAPPED]))
_STORM = re.compile(b"[%s]{%d,}" % (_PLAIN, MIN_STORM))


def _unfold(texts: list[bytes], entries: memoryview) -> list[Event]:
    try:
        with decoding():
            return list(decode_entries(texts, entries))
    except ValueError:
        times = [records.time_of(entry) for entry in ENTRY.iter_unpack(entries)]
        return [Overflow(min(times), max(times))]


class _JournalBurst:
    """One process's part of a storm, still packed as journal entries."""

    def __init__(self, texts: list[bytes], entries: memoryview, pid: int, count: int) -> None:
        self.pid, self.count, self._texts = pid, count, texts
        self._player = Player(entries, len(entries) // ENTRY.size, pid)
        self.backings = [
            backing_in(texts[text], inode, device, bool(is_huge))
            for inode, device, text, is_huge in self._player.backings()
        ]

    def touched(self) -> list[tuple[int, int]]:
        return self._player.touched()

    def events(self) -> list[Event]:
        return _unfold(self._texts, memoryview(self._player.entries()))

    def play(self, lent: list[Mapping], tally: BurstTally) -> BurstResult | None:
        player, pack = self._player, MAPPING.pack
        numbers: Numbered[Backing] = Numbered()
        packed = b"".join(
            pack(
                start, end, offset, born, reported, 0, numbers[backing], perms, backing.device != 0
            )
            for start, end, offset, perms, backing, born, reported in lent
        )
        if not (after := player.play(packed, [numbers[b] for b in self.backings], tally)):
            return None
        backings = numbers.items_in_order
        begun = [
            Mapping(start, end, offset, perms, backings[number], born, reported)
            for start, end, offset, born, reported, was_lent, number, perms, _ in player.lasting()
            if not was_lent
        ]
        trail = Trail(backings, player.changes(), player.fleeting())
        memory = player.removed(), player.extents()
        return BurstResult(BurstTally(*after), player.deaths(), begun, *memory, trail)


def _storm(texts: list[bytes], entries: memoryview) -> Storm:
    pids = entries.cast("I")[records.PID_OFFSET // 4 :: ENTRY.size // 4].tolist()
    bursts = [_JournalBurst(texts, entries, pid, pids.count(pid)) for pid in dict.fromkeys(pids)]
    first_ns = records.time_of(ENTRY.unpack_from(entries))
    return Storm(first_ns, bursts, partial(_unfold, texts, entries))


def with_storms(texts: list[bytes], entries: memoryview) -> list[Event]:
    """Decodes entries as `decode_entries` does, but gives each storm as one event."""
    found: list[Event] = []
    done = 0
    for storm in _STORM.finditer(kinds_of(entries)):
        start, end = (ENTRY.size * at for at in storm.span())
        found += decode_entries(texts, entries[done:start])
        found.append(_storm(texts, entries[start:end]))
        done = end
    found += decode_entries(texts, entries[done:])
    return found
