"""Judges the names of the BPF programs that programs/toolchains/filters.c runs."""

from collections import Counter

NAMES = "first", "second", "third", "fourth"


def assert_each_has_its_name(samples, printed, least=20):
    rows = [line.split() for line in printed.splitlines() if line]
    assert tuple(name for name, _, _ in rows) == NAMES
    for name, since_ns, until_ns in rows:
        during = [
            sample for sample in samples if int(since_ns) <= sample["time_ns"] <= int(until_ns)
        ]
        # What the test run calls is the program, or else a thunk in the kernel's own text.
        called = [s for s in during if s["path"] in ("[bpf]", "[kernel]")]
        names = Counter((sample["symbol"] or "").rpartition("_")[2] for sample in called)
        assert names[name] >= max(least, 0.9 * names.total()), names
        assert names.keys().isdisjoint(set(NAMES) - {name}), names
