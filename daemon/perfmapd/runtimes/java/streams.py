"""Decodes HotSpot's compressed numbers, in which it keeps scopes and line numbers."""

from perfmapd.runtimes.java.memory import check

_FIRST_WITHOUT_ZEROS = 20  # from that version, no number has a byte of 0
_LAST_BYTES = 192  # a byte below this ends its number
_LONGEST = 5
_LONG_PAIR = 0xFF


class Stream:
    """Reads numbers one after another. Raises CorruptError past the end."""

    def __init__(self, data: bytes, version: int) -> None:
        self._data, self._at = data, 0
        self._excluded = int(version >= _FIRST_WITHOUT_ZEROS)

    def byte(self) -> int:
        check(self._at < len(self._data))
        self._at += 1
        return self._data[self._at - 1]

    def unsigned(self) -> int:
        number = 0
        for place in range(_LONGEST):
            byte = self.byte()
            number += (byte - self._excluded) << 6 * place
            if byte < _LAST_BYTES:
                break
        return number & 0xFFFFFFFF

    def signed(self) -> int:
        number = self.unsigned()
        return number >> 1 ^ -(number & 1)


def line_starts(data: bytes, version: int) -> list[tuple[int, int]]:
    """Lists the index of each bytecode that begins a line, with that line, in order."""
    stream, index, line = Stream(data, version), 0, 0
    starts = []
    while byte := stream.byte():
        if byte == _LONG_PAIR:
            index, line = index + stream.signed(), line + stream.signed()
        else:
            index, line = index + (byte >> 3), line + (byte & 7)
        check(0 <= index < 1 << 16 and 0 <= line < 1 << 16)
        starts.append((index, line))
    return sorted(starts, key=lambda start: start[0])
