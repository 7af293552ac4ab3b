"""HotSpot's compressed numbers and line tables."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.runtimes.java.memory import CorruptError
from perfmapd.runtimes.java.streams import Stream, line_starts

VERSIONS = st.sampled_from([17, 21, 25])
SHORTS = st.integers(0, 2**16 - 1)


def unsigned(number, version):
    excluded, data = int(version > 17), b""
    low = 192 - excluded
    while number >= low and len(data) < 4:
        number, rest = divmod(number - low, 64)
        data += bytes([192 + rest])
    return data + bytes([number + excluded])


def signed(number, version):
    return unsigned(2 * number if number >= 0 else -2 * number - 1, version)


def line_table(starts, version):
    data, last = b"", (0, 0)
    for start in starts:
        index, line, last = start[0] - last[0], start[1] - last[1], start
        if 0 <= index < 31 and 0 <= line < 8 and (index or line):
            data += bytes([index << 3 | line])
        else:
            data += b"\xff" + signed(index, version) + signed(line, version)
    return data + b"\0"


@pytest.mark.parametrize(
    ("version", "data", "number"),
    [(17, "00", 0), (17, "bf", 191), (17, "c000", 192), (21, "01", 0), (21, "c001", 191)],
)
def test_a_number_has_no_byte_of_zero_from_java_20(version, data, number):
    assert Stream(bytes.fromhex(data), version).unsigned() == number


@given(st.lists(st.integers(-(2**31), 2**31 - 1)), VERSIONS)
def test_numbers_are_read_back(numbers, version):
    stream = Stream(b"".join(signed(number, version) for number in numbers), version)
    assert [stream.signed() for _ in numbers] == numbers
    with pytest.raises(CorruptError):
        stream.unsigned()


@given(st.dictionaries(SHORTS | st.integers(0, 40), SHORTS | st.integers(0, 9)), VERSIONS)
def test_a_line_table_is_read_back_in_the_order_of_its_bytecodes(lines, version):
    assert line_starts(line_table(lines.items(), version), version) == sorted(lines.items())


@given(st.binary(), VERSIONS)
def test_any_bytes_give_lines_that_can_be_stored_or_are_called_corrupt(data, version):
    with suppress(CorruptError):
        assert all(0 <= n < 2**16 for start in line_starts(data, version) for n in start)
