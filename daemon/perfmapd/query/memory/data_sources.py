"""Formats perf_event's `perf_mem_data_src`: what kind of access it was, and what served it."""

_OPERATIONS = {2: "load", 4: "store", 8: "prefetch", 16: "fetch"}
_HIT, _MISS = 2, 4
_LEVELS_BY_NUMBER = {
    1: "L1", 2: "L2", 3: "L3", 4: "L4", 5: "L2 miss buffer", 6: "memory-side cache", 7: "L0",
    8: "uncached", 9: "CXL", 10: "I/O", 11: "cache", 12: "fill buffer", 13: "RAM", 14: "PMEM",
}  # fmt: skip
# The older way to say it.
_LEVELS_BY_BIT = {
    0x8: "L1", 0x10: "fill buffer", 0x20: "L2", 0x40: "L3", 0x80: "RAM", 0x300: "remote RAM",
    0xC00: "remote cache", 0x1000: "I/O", 0x2000: "uncached",
}  # fmt: skip
_REMOTE, _MODIFIED_ELSEWHERE, _LOCKED = 1 << 37, 0x10 << 19, 2 << 24


def format_data_source(bits: int) -> str | None:
    """Formats the bits as, for example, `load, L3 hit, HITM`."""
    older = bits >> 5 & 0x3FFF
    if level := _LEVELS_BY_NUMBER.get(bits >> 33 & 15):
        level = f"remote {level}" if bits & _REMOTE else level
    else:
        level = " or ".join(name for mask, name in _LEVELS_BY_BIT.items() if older & mask)
    outcome = " hit" if older & _HIT else " miss" if older & _MISS else ""
    words = [
        *(name for bit, name in _OPERATIONS.items() if bits & bit),
        level and level + outcome,
        "HITM" if bits & _MODIFIED_ELSEWHERE else "",
        "locked" if bits & _LOCKED else "",
    ]
    return ", ".join(filter(None, words)) or None
