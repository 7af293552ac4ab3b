"""What must be said of programs/leaker.c and programs/crasher.c, here and in the guests."""

from harness import PAGE

MIB = 1 << 20


def symbols(stack):
    return [frame["symbol"] for frame in stack]


def has_in_order(stack, *names):
    """Tells whether a whole stack has these functions, leaf first."""
    found = iter(symbols(stack))
    return all(name in found for name in names) and stack[-1]["path"] != "[truncated]"


def row_of(rows, function):
    (row,) = [row for row in rows if function in symbols(row["stack"] or [])]
    return row


def assert_both_leaks(rows, rounds):
    large, small = row_of(rows, "leak_large"), row_of(rows, "leak_small")
    assert (large["bytes"], large["mappings"], rows[0]) == (rounds * MIB, rounds, large)
    assert (small["bytes"], small["mappings"]) == (rounds * 3 * PAGE, rounds)
    assert has_in_order(small["stack"], "leak_small", "main")
    assert not any("churn" in symbols(row["stack"] or []) for row in rows)


def assert_unmapped_buffer(crash):
    assert (crash["signal"], crash["cause"], crash["access"]) == ("SIGSEGV", "unmapped", "read")
    assert int(crash["address"], 16) % PAGE == 8
    assert symbols(crash["stack"])[:2] == ["read_buffer", "main"]
    assert has_in_order(crash["mapped_by"], "make_buffer", "main")
    assert has_in_order(crash["unmapped_by"], "free_buffer", "tidy")
    assert crash["mapped_tid"] == crash["tid"] == crash["pid"] != crash["unmapped_tid"]
    assert crash["unmapped_thread"] == "janitor"
    assert crash["mapped_ns"] < crash["unmapped_ns"] <= crash["time_ns"] - 50_000_000
    assert (crash["symbol"], crash["path"], crash["exact"]) == (None, "", True)


def assert_unloaded_library(crash, library):
    assert (crash["signal"], crash["cause"], crash["access"]) == ("SIGSEGV", "unmapped", "execute")
    assert (crash["symbol"], crash["path"]) == ("greet", str(library))
    assert crash["stack"][0]["address"] == crash["address"]
    assert symbols(crash["stack"])[:3] == [None, "call_plugin", "main"]
    assert has_in_order(crash["mapped_by"], "load_plugin", "main")
    assert has_in_order(crash["unmapped_by"], "unload_plugin", "main")


def limit_memory(cgroup):
    """Gives a cgroup v2 of the test's own room for `hoard`, and for less than that of `creep`."""
    (cgroup / "memory.max").write_text("44M")
    if (swap := cgroup / "memory.swap.max").exists():
        swap.write_text("0")


def assert_out_of_memory(crash):
    assert (crash["signal"], crash["cause"], crash["address"]) == ("SIGKILL", "out_of_memory", None)
    hoard, creep = crash["largest"][:2]
    assert hoard["bytes"] == 24 << 20
    assert has_in_order(hoard["stack"], "hoard", "main")
    assert creep["bytes"] == creep["mappings"] << 20 > 10 << 20
    assert has_in_order(creep["stack"], "creep", "main")
    assert [row["stack"] for row in crash["growing"]] == [creep["stack"]]
