"""`leaks` and the events that count bytes, on programs whose memory is known."""

import gzip
import mmap
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import (
    BIN,
    NOBODY,
    PAGE,
    PIPES,
    PUNCTUAL_SEGMENTS,
    Puppet,
    as_user,
    assert_refused,
    kernel_map,
    now,
    output,
    perfmapctl,
    require,
    require_root,
    rows_of,
    wait_until,
)
from makers import MIB, assert_both_leaks, has_in_order, row_of, symbols
from perfmapd import Client

READ, BOTH = mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
ANONYMOUS, FIXED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0x10
MAY_MOVE_TO = 3  # MREMAP_MAYMOVE and MREMAP_FIXED
ARENA, PAGES = 0x20_0000_0000, 96


@pytest.fixture
def leak(record, build):
    """Starts the leaker, and gives the run and the pid when it has leaked."""
    require_root()

    def leak(rounds, churn, pause_us, *flags, **options):
        program = build("leaker.c", "-fomit-frame-pointer")
        run = record(*flags, "--", program, rounds, churn, pause_us, **PIPES, **options)
        return run, int(run.process.stdout.readline())

    return leak


def finish(run):
    run.process.stdin.close()
    return run.wait()


def test_two_leaks_amid_churn_are_reported_to_the_byte(leak):
    run, pid = leak(100, 5, 10_000)
    rows = run.ask("leaks", pid)
    assert_both_leaks(rows, 100)
    assert sum(row["bytes"] for row in rows) == sum(
        int(end, 16) - int(start, 16) for start, end, *_ in kernel_map(pid)
    )
    assert {row["reason"] for row in rows} == {None, "start-up", "stack"}
    assert all(row["exact"] for row in rows)
    assert_both_leaks(finish(run).ask("leaks", pid), 100)
    assert (run.status()["skipped_map_stacks"], run.status()["map_stacks"] >= 1300) == (0, True)
    done = perfmapctl(*run.where(), "leaks", pid)
    assert "100M in 100 mappings; oldest" in done.stdout
    assert "not each allocation" in done.stderr


def test_churn_beyond_the_budget_is_counted_and_spares_the_leaks(leak):
    run, pid = leak(100, 300, 10_000)
    assert_both_leaks(finish(run).ask("leaks", pid), 100)
    status, changes = run.status(), run.ask("history", pid, "--since", "-1h")
    assert status["skipped_map_stacks"] > 30_000
    assert status["map_stacks"] == sum(change["stack"] is not None for change in changes)
    assert 0 <= status["map_stacks"] + status["skipped_map_stacks"] - 100 * 603 < 10
    # None has the stack of another.
    for change in filter(lambda change: change["stack"], changes):
        size, names = int(change["end"], 16) - int(change["start"], 16), symbols(change["stack"])
        assert ("churn" in names) == (size == PAGE)
        assert change["kind"] in names[0] or change["kind"] == "brk"
    mapped = run.ask("report", "--event", "mapped-bytes")
    by_name = {row["symbol"]: row["total_bytes"] for row in mapped}
    assert by_name["leak_large"] == 200 * MIB
    assert 0 < by_name["churn"] < 30_000 * PAGE < by_name["churn"] + by_name["[no stack]"]


def test_with_data_samples_leaks_gives_the_bytes_that_were_touched(leak):
    run, pid = leak(20, 0, 0, "--data")
    rows = finish(run).ask("leaks", pid)
    assert row_of(rows, "leak_small")["touched_bytes"] == 20 * PAGE
    assert row_of(rows, "leak_large")["touched_bytes"] == 0


def test_leaks_have_stacks_from_frame_pointers(record, build):
    require_root()
    command = build("leaker.c"), 5, 0, 0
    run = record(
        "--call-graph", "fp", "--", *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    rows = run.wait().ask("leaks", int(run.process.stdout.read()))
    assert (rows[0]["bytes"], "main" in symbols(rows[0]["stack"])) == (5 * MIB, True)


class Model:
    """Makes random calls in an arena, and knows whose each page is."""

    def __init__(self, puppet, seed):
        self.puppet, self.random = puppet, random.Random(seed)
        self.pages = {}  # by number: its permissions, and the calls that mapped it and opened it
        self.calls = 0

    def call(self, name, *arguments):
        self.calls += 1
        self.maker = (self.calls % 8, self.calls)
        return self.puppet.do(name, self.maker[0], *arguments)

    def step(self):
        first = self.random.randrange(PAGES - 12)
        span = range(first, first + self.random.randint(1, 12))
        where = ARENA + first * PAGE, len(span) * PAGE
        prot = self.random.choice([0, READ, BOTH, BOTH])
        action = self.random.choice(["map"] * 4 + ["unmap"] * 2 + ["protect"] * 4 + ["remap"] * 4)
        if action == "map":
            assert self.call("map", *where, prot, ANONYMOUS | FIXED, -1, 0) == where[0]
            self.pages |= dict.fromkeys(span, (prot, self.maker, None))
        elif action == "unmap":
            self.call("unmap", *where)
            self.pages = {page: own for page, own in self.pages.items() if page not in span}
        elif action == "protect":
            self.protect(span, where, prot)
        else:
            self.remap(first)

    def protect(self, span, where, prot):
        self.call("protect", *where, prot)
        for page in span:
            if page not in self.pages:  # where the call has failed
                break
            before, mapper, opener = self.pages[page]
            self.pages[page] = prot, mapper, self.maker if prot and not before else opener

    def remap(self, first):
        """Moves a part of one of the kernel's mappings, and may grow or shrink it."""
        address = ARENA + first * PAGE
        lines = Path(f"/proc/{self.puppet.pid}/maps").read_text().splitlines()
        spans = ([int(edge, 16) for edge in line.split()[0].split("-")] for line in lines)
        room = next(((end - address) // PAGE for start, end in spans if start <= address < end), 0)
        count, new_count = self.random.randint(1, max(room, 1)), self.random.randint(1, 12)
        to = self.random.randrange(PAGES - 12)
        if not room or (first < to + new_count and to < first + count):
            return
        target = ARENA + to * PAGE
        assert (
            self.call("remap", address, count * PAGE, new_count * PAGE, MAY_MOVE_TO, target)
            == target
        )
        moved = [self.pages.pop(page) for page in range(first, first + count)]
        moved += [(moved[0][0], self.maker, None)] * new_count
        self.pages |= dict(zip(range(to, to + new_count), moved, strict=False))

    def expected(self, since_call=0):
        """Gives each site's bytes, reserved bytes and mappings."""
        found = {}
        for prot, mapper, opener in self.pages.values():
            site, call = opener if prot and opener else mapper
            if call > since_call:
                found.setdefault(f"site_{site}", []).append((prot, call))
        return {
            site: (
                len(own) * PAGE,
                sum(PAGE for prot, _ in own if not prot),
                len({c for _, c in own}),
            )
            for site, own in found.items()
        }


def by_site(rows):
    rows = [
        row
        for row in rows
        if row["stack"] and (row["stack"][1]["symbol"] or "").startswith("site_")
    ]
    return {
        row["stack"][1]["symbol"]: (row["bytes"], row["reserved_bytes"], row["mappings"])
        for row in rows
    }


@pytest.mark.parametrize("seed", range(3))
def test_leaks_agree_with_a_model_through_merges_moves_forks_and_segments(record, build, seed):
    require_root()
    run = record("--", build("sites.c"), prefix=PUNCTUAL_SEGMENTS, **PIPES).begun()
    model, moments = Model(puppet := Puppet(run.process), seed), []
    with Client(run.socket) as client:
        for turn in range(24):
            since, since_call = now(), model.calls
            for _ in range(30):
                model.step()
            if turn % 5 == 4:
                puppet.pid = puppet.do("fork")
            moments.append((puppet.pid, now(), model.expected()))
            assert by_site(client.leaks(puppet.pid)) == model.expected()
            assert by_site(client.leaks(puppet.pid, since=since)) == model.expected(since_call)
        for pid, at, expected in moments:
            assert by_site(client.leaks(pid, at=at)) == expected
            rows = client.report(event="live-bytes", pids=[pid], until=at)
            live = {row["symbol"]: row["total_bytes"] for row in rows if row["symbol"] in expected}
            assert live == {
                site: size - idle for site, (size, idle, _) in expected.items() if size > idle
            }
        owners = client.report(event="live-bytes", pids=[puppet.pid], by="process")
        assert [row["pid"] for row in owners] == [puppet.pid]
    assert len(list(run.state.glob("segments/*"))) > 3


def test_a_call_that_fails_lends_its_stack_to_no_other(record, build):
    require_root()
    run = record("--", build("sites.c"), **PIPES).begun()
    puppet = Puppet(run.process)
    for _ in range(8000):
        assert puppet.do("map", 1, 1, PAGE, BOTH, ANONYMOUS | FIXED, -1, 0) < 0
        puppet.do("map", 2, 0, PAGE, BOTH, ANONYMOUS, -1, 0)
    rows = run.ask("leaks", puppet.pid)
    (skipped,) = [row for row in rows if row["reason"] == "skipped"]
    assert list(by_site(rows)) == ["site_2"]
    assert by_site(rows)["site_2"][0] + skipped["bytes"] == 8000 * PAGE


def test_history_and_resolve_have_the_stacks(record, build):
    require_root()
    run = record("--", build("sites.c"), **PIPES).begun()
    puppet = Puppet(run.process)
    address = puppet.do("map", 1, ARENA, PAGE, BOTH, ANONYMOUS, -1, 0)
    puppet.do("protect", 2, address, PAGE, READ)
    mapped_at = now()
    puppet.do("unmap", 3, address, PAGE)
    changes = [row for row in run.ask("history", puppet.pid, hex(address)) if row["effect"]]
    assert [(row["kind"], row["stack"][1]["symbol"], row["tid"]) for row in changes] == [
        (kind, f"site_{site}", puppet.pid)
        for site, kind in enumerate(["mmap", "mprotect", "munmap"], 1)
    ]
    (gone,), (there,) = (
        run.ask("resolve", puppet.pid, hex(address), *at) for at in ([], ["--at", mapped_at])
    )
    assert (gone["mapped_by"], gone["unmapped_by"]) == (changes[0]["stack"], changes[2]["stack"])
    assert (there["mapped_by"], there["unmapped_by"]) == (changes[0]["stack"], None)
    text = output(BIN / "perfmapctl", *run.where(), "resolve", puppet.pid, hex(address))
    assert text.index("unmapped by") < text.index("site_3") < text.index("site_1")


def test_the_heap_shared_memory_and_python_have_stacks_too(record, spawn, tmp_path):
    require_root()
    (script := tmp_path / "script.py").write_text(
        "import ctypes, sys\n"
        "libc = ctypes.CDLL(None)\n"
        "def grow(): libc.sbrk(8 << 20)\n"
        "def attach(id): libc.shmat(id, None, 0); libc.shmctl(id, 0, None)\n"
        "print(flush=True); input()\n"
        "grow(); attach(libc.shmget(0, 4 << 20, 0o600))\n"
        "print(flush=True); input()\n"
    )
    python = spawn(sys.executable, script, **PIPES)
    python.stdout.readline()
    run = record("--pid", python.pid).begun()
    print(file=python.stdin, flush=True)
    python.stdout.readline()
    rows = run.ask("leaks", python.pid, "--frames", "python")
    for function, line, size in (("grow", 3, 8 * MIB), ("attach", 4, 4 * MIB)):
        row = row_of(rows, function)
        assert [(f["symbol"], f["line"]) for f in row["stack"]] == [
            (function, line),
            ("<module>", 6),
        ]
        assert row["bytes"] == size
    assert "earlier" in {row["reason"] for row in rows}


def test_leaks_with_no_pid_ranks_processes_by_growth(record, build, spawn):
    require_root()
    slow, fast = (Puppet(spawn(build("puppet.c"), **PIPES)) for _ in range(2))
    slow.do("mmap", 0, 64 * MIB, BOTH)
    run = record("--pid", f"{slow.pid},{fast.pid}", prefix=PUNCTUAL_SEGMENTS).begun()
    slow.do("mmap", 0, 16 * MIB, BOTH)
    wait_until(lambda: len(list(run.state.glob("segments/*"))) > 3)
    since = now()
    slow.do("mmap", 0, MIB, BOTH)
    slow.do("mmap", 0, 64 * MIB, 0)
    fast.do("mmap", 0, 8 * MIB, BOTH)

    def ranking(*more):
        return [(row["pid"], row["growth_bytes"]) for row in run.ask("leaks", *more)]

    assert ranking() == [(slow.pid, 17 * MIB), (fast.pid, 8 * MIB)]
    assert ranking("--since", since) == [(fast.pid, 8 * MIB), (slow.pid, MIB)]
    assert_refused(perfmapctl(*run.where(), "leaks", "--lines"), 2, "Give its PID")
    backwards = "leaks", slow.pid, "--at", since, "--since", now()
    assert_refused(perfmapctl(*run.where(), *backwards), 2, "Swap them")


def test_status_and_the_log_warn_near_the_limit_on_mappings(watched):
    run, puppet = watched
    assert run.begun().status()["near_max_map_count"] == []
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    require(limit <= 100_000, "needs the kernel's own vm.max_map_count, 65530")
    puppet.do("fill")
    (near,) = wait_until(lambda: run.status()["near_max_map_count"])
    assert (near["pid"], near["limit"], near["mappings"] > 0.9 * limit) == (puppet.pid, limit, True)
    assert run.log.count(f"vm.max_map_count is {limit:,}") == 1
    assert "vm.max_map_count" in output(BIN / "perfmapctl", *run.where(), "status")


def test_bytes_are_exported_and_compared(leak, tmp_path):
    small, _ = leak(10, 3, 0)
    large, _ = leak(30, 3, 0)
    finish(small)
    finish(large)
    folded = large.export("folded", tmp_path / "folded", "--event", "live-bytes").read_text()
    sizes = Counter()
    for stack, size in (line.rsplit(" ", 1) for line in folded.splitlines()):
        sizes.update(dict.fromkeys(stack.split(";"), int(size)))
    assert (sizes["leak_large"], sizes["leak_small"], sizes["churn"]) == (30 * MIB, 90 * PAGE, 0)
    for format in ("pprof", "firefox", "html", "parquet", "perf"):
        large.export(format, tmp_path / format, "--event", "mapped-bytes")
    assert b"\x05bytes" in gzip.decompress((tmp_path / "pprof").read_bytes())
    samples = large.ask("samples", "--event", "mapped-bytes")
    assert sum(s["period"] for s in samples if "churn" in symbols(s["stack"])) == 90 * PAGE
    question = "diff", small.state, large.state, "--event", "live-bytes", "--json"
    changes = {
        r["symbol"]: r["total_period_change"]
        for r in rows_of(output(BIN / "perfmapctl", *question))
    }
    assert changes["leak_large"] == 20 * MIB


def test_a_user_sees_only_their_own_leaks_and_crashes(record, build, spawn, open_folder, wheel_bin):
    require_root()
    crasher = build("crasher.c", "-w")
    roots, own = (
        Puppet(spawn(*user, build("puppet.c"), **PIPES)) for user in ((), as_user(NOBODY))
    )
    doomed = [spawn(*user, crasher, "unmapped", **PIPES) for user in ((), as_user(NOBODY))]
    wait_until(lambda: Path(f"/proc/{doomed[1].pid}/comm").read_text() == "crasher\n")
    pids = ",".join(str(process.pid) for process in (roots, own, *doomed))
    run = record("--pid", pids, folder=open_folder).begun()
    for puppet in (roots, own):
        puppet.do("mmap", 0, 64 * MIB, BOTH)
    for process in doomed:
        process.communicate()

    def ask(*question):
        command = as_user(NOBODY, wheel_bin / "perfmapctl", *run.where(), *question, "--json")
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)

    assert len(run.ask("crashes")) == 2
    (crash,) = rows_of(ask("crashes").stdout)
    assert crash["pid"] == doomed[1].pid
    assert has_in_order(crash["unmapped_by"], "free_buffer")
    assert rows_of(ask("leaks", own.pid).stdout)[0]["bytes"] == 64 * MIB
    assert_refused(ask("leaks", roots.pid), 1, "not yours")
    assert [row["pid"] for row in rows_of(ask("leaks").stdout)] == [own.pid]
    for event in ("live-bytes", "mapped-bytes"):
        seen = {row["pid"] for row in rows_of(ask("samples", "--event", event).stdout)}
        assert {own.pid} <= seen <= {own.pid, doomed[1].pid}
