"""Parses addresses, as people write them."""

import re

from perfmapd.errors import UsageError


def parse_address(text: str) -> int:
    if not re.fullmatch(r"(0x)?0*[0-9a-f]{1,16}", text, re.IGNORECASE):
        raise UsageError(f"{text!r} is not an address.\nWrite it in hex, such as 0x7f12345678a0.")
    return int(text, 16)
