"""Names come from any process on the machine, and must not drive a terminal or break a line."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
# These break a line, or turn the text that follows around.
_CONTROLS |= {code: f"\\u{code:04x}" for code in (*range(0x2028, 0x202F), *range(0x2066, 0x206A))}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)
