"""history, watch, and what resolve says of memory that has changed."""

import json
import os
import re
import select
import subprocess
from mmap import PROT_EXEC, PROT_READ, PROT_WRITE

import pytest
import varlink

from harness import (
    BIN,
    NO_PROBE,
    PAGE,
    PIPES,
    SHORT_SEGMENTS,
    Puppet,
    assert_refused,
    now,
    output,
    perfmapctl,
    require_root,
    wait_until,
)
from perfmapd import Client

RW, RX = PROT_READ | PROT_WRITE, PROT_READ | PROT_EXEC


@pytest.fixture
def launched(record, build):
    require_root()
    run = record("--", build("puppet.c"), **PIPES)
    return run, Puppet(run.process)


def brief(rows, base):
    return [
        (row["kind"], *((int(row[edge], 16) - base) // PAGE for edge in ("start", "end")))
        for row in rows
    ]


def test_history_tells_each_change_once_and_in_order(launched):
    run, puppet = launched
    base = puppet.do("mmap", 0, 20 * PAGE, 0)
    puppet.do("munmap", base, 20 * PAGE)
    since = now()
    puppet.do("mmap", base + 2 * PAGE, 2 * PAGE, RW)
    puppet.do("mmap", base + 4 * PAGE, 2 * PAGE, RW)  # which the kernel reports as 2 to 6
    puppet.do("mprotect", base + 3 * PAGE, 2 * PAGE, RX)
    puppet.do("mmap", base + 2 * PAGE, PAGE, RW)
    puppet.do("mremap", base + 3 * PAGE, 2 * PAGE, 3 * PAGE, base + 10 * PAGE)
    puppet.do("munmap", base, 11 * PAGE)
    until = now()
    for _ in ("live", "offline"):
        rows = run.ask("history", puppet.pid, "--since", since, "--until", until)
        assert brief(rows, base) == [
            *(("mmap", 2, 4), ("mmap", 4, 6), ("mprotect", 3, 5)),
            *(("replace", 2, 3), ("mmap", 2, 3)),
            *(("mremap", 3, 5), ("mremap", 10, 12), ("mremap", 12, 13)),
            *(("munmap", 2, 3), ("munmap", 5, 6), ("munmap", 10, 11)),
        ]
        assert (rows[5]["moved_to"], rows[6]["moved_from"]) == (rows[6]["start"], rows[5]["start"])
        one = run.ask("history", puppet.pid, hex(base + 4 * PAGE + 9), "--since", since)
        assert [row["effect"] for row in one[:3]] == ["mapped", "protected", "unmapped"]
        puppet.quit()
        run.wait()
    whole = run.ask("history", puppet.pid)
    assert (whole[0]["kind"], whole[-1]["kind"]) == ("exec", "exit")
    assert [row["time_ns"] for row in whole] == sorted(row["time_ns"] for row in whole)
    text = output(BIN / "perfmapctl", *run.where(), "history", puppet.pid)
    assert f"+ {base + 10 * PAGE:x}-{base + 12 * PAGE:x} r-xp from {base + 3 * PAGE:x}" in text


def test_the_heap_grows_and_shrinks_by_brk(launched):
    run, puppet = launched
    since, top = now(), puppet.do("sbrk", 8 * PAGE)
    puppet.do("sbrk", -3 * PAGE)
    rows = run.ask("history", puppet.pid, "--since", since)
    assert brief(rows, top) == [("brk", 0, 8), ("brk", 5, 8)]
    assert [(row["effect"], row["path"]) for row in rows] == [
        ("mapped", "[heap]"),
        ("unmapped", "[heap]"),
    ]


def test_memory_keeps_its_identity_until_it_is_unmapped_in_any_segment(record, build):
    require_root()
    run = record("--", build("puppet.c"), prefix=SHORT_SEGMENTS, **PIPES)
    puppet = Puppet(run.process)

    def memory(page):
        (row,) = run.ask("resolve", puppet.pid, hex(base + page * PAGE))
        return row["object_id"], row["object_offset"], row["mapped_ns"]

    base = puppet.do("mmap", 0, 20 * PAGE, 0)
    puppet.do("mmap", base, 4 * PAGE, RW)
    first = memory(2)
    assert first[1] == 2 * PAGE
    puppet.do("mmap", base + 4 * PAGE, 4 * PAGE, RW)
    assert memory(2) == first
    assert memory(5)[0] != first[0]
    puppet.do("mprotect", base + PAGE, 5 * PAGE, RX)
    segments = len(list((run.state / "segments").iterdir()))
    wait_until(lambda: len(list((run.state / "segments").iterdir())) > segments + 1)
    assert memory(2) == first
    puppet.do("mremap", base + 2 * PAGE, PAGE, PAGE, base + 12 * PAGE)
    assert memory(12) == first
    puppet.do("mmap", base + 12 * PAGE, PAGE, RX)
    assert memory(12)[0] != first[0]
    kinds = [row["kind"] for row in run.ask("history", puppet.pid, hex(base + 2 * PAGE))]
    assert kinds[-4:] == ["replace", "mmap", "mprotect", "mremap"]


def test_code_that_mremap_moves_keeps_its_name(launched):
    run, puppet = launched
    library = next(
        r for r in run.ask("maps", puppet.pid) if "libc" in r["path"] and "x" in r["perms"]
    )
    size = int(library["end"], 16) - int(library["start"], 16)
    copy = puppet.do("mmap", 0, size, RX, library["offset"], library["path"])
    moved = puppet.do("mremap", copy, size, size, puppet.do("mmap", 0, size, 0))
    steps = range(0, size, size // 50)
    names = [
        [row["symbol"] for row in run.ask("resolve", puppet.pid, *(hex(at + n) for n in steps))]
        for at in (int(library["start"], 16), moved, copy)
    ]
    assert any(names[0])
    assert names[1:] == [names[0], [None] * len(steps)]


def test_every_address_with_no_name_has_a_reason(launched, build):
    run, puppet = launched

    def reason(address, *at):
        (row,) = run.ask("resolve", puppet.pid, hex(address), *at)
        assert row["symbol"] is None
        return re.sub(r"[\d.]+ (ns|µs|ms|s) earlier", "T earlier", row["reason"])

    base, top = puppet.do("mmap", 0, 9 * PAGE, RW), puppet.do("sbrk", 2 * PAGE)
    before = now()
    puppet.do("munmap", base, PAGE)
    puppet.do("mremap", base + PAGE, PAGE, PAGE, base + 5 * PAGE)
    puppet.do("sbrk", -2 * PAGE)
    assert "not executable" in reason(base, "--at", before)
    assert reason(base) == "unmapped T earlier"
    moved = f"unmapped T earlier by mremap, which moved it to {base + 5 * PAGE + 1:#x}"
    assert reason(base + PAGE + 1) == moved
    assert reason(top + PAGE) == "unmapped T earlier by brk"
    assert reason(PAGE) == "nothing was mapped there"
    puppet.pid = puppet.do("fork")
    assert reason(base) == "unmapped T earlier"  # by its parent
    code = puppet.do("address")
    puppet.do("exec", 0, 0, 0, 0, build("puppet.c", "-no-pie"))
    assert puppet.do("pid") == puppet.pid
    assert reason(code) == "unmapped T earlier by exec"
    puppet.pid = puppet.do("child", 0)
    assert reason(code, "--at", now()) == "the process had exited T earlier"


@pytest.mark.parametrize("source", ["--socket", "--state-dir"])
def test_watch_shows_changes_as_they_happen_until_the_end(record, build, spawn, source):
    require_root()
    run = record("--", build("puppet.c"), prefix=SHORT_SEGMENTS, **PIPES)
    puppet = Puppet(run.process)
    where = (source, run.socket if source == "--socket" else run.state)
    watcher = spawn(BIN / "perfmapctl", *where, "watch", "--json", stdout=subprocess.PIPE)
    with Client(run.socket) as client:
        changes = client.watch([puppet.pid])
        start = puppet.do("mmap", 0, PAGE, RX)
        assert brief([next(changes)], start) == [("mmap", 0, 1)]
        while not select.select([watcher.stdout], [], [], 0.1)[0]:
            puppet.do("storm", 1)
        since = now()
        for _ in range(20):
            puppet.do("storm", 100)
            puppet.do("child", 50)
        puppet.quit()
        from_client = list(changes)
    rows = [json.loads(line) for line in watcher.stdout]
    assert watcher.wait(10) == 0
    expected = run.wait().ask("history", puppet.pid, "--since", since)
    for row in expected:
        del row["stack"], row["tid"]
    assert len(expected) == 4001
    assert [row for row in rows if row["pid"] == puppet.pid][-4001:] == expected
    assert from_client[-4001:] == expected
    assert [row["kind"] for row in rows if row["pid"] != puppet.pid] == ["fork", "exit"] * 20


def test_the_stock_client_can_watch_and_one_that_leaves_frees_its_place(record, puppet):
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    with varlink.Client(f"unix:{run.socket}") as client, client.open("io.perfmapd") as service:
        replies = service.Watch(_more=True)
        assert next(replies)["rows"] == []
        start = puppet.do("mmap", 0, PAGE, RX)
        assert brief(next(replies)["rows"], start) == [("mmap", 0, 1)]
        threads = set(os.listdir(f"/proc/{run.process.pid}/task"))
    wait_until(lambda: threads - set(os.listdir(f"/proc/{run.process.pid}/task")))


def test_history_and_watch_refuse_what_they_cannot_answer(record, puppet):
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    for command in ("history", "watch"):
        assert_refused(perfmapctl(*run.where(), command, 1), 1, "not in this recording")
    assert_refused(perfmapctl(*run.where(), "history", puppet.pid, "main"), 2, "not an address")
    assert_refused(perfmapctl(*run.stop().where(), "watch"), 1, "history")
