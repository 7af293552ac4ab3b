"""Data samples: private memory, physical addresses, and who may see them."""

import json
import os
from mmap import MAP_PRIVATE

import pytest
import varlink

from harness import (
    NO_PROBE,
    NOBODY,
    PAGE,
    SHORT_SEGMENTS,
    assert_refused,
    avoidable_losses,
    in_own_pid_namespace,
    output,
    patched,
    perfmapctl,
    require,
    require_root,
    rows_of,
    run,
    wait_until,
)
from perfmapd import Client
from touching import HUGE, SHARED_ANONYMOUS, place, touches

MADV_REMOVE, MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_COLLAPSE = 9, 14, 15, 25
TABLES = ("filled_table", "empty_table", "hidden_table")


def page_history(recorder, process, address, *options):
    """Lists the rows of `pages` for one address: one for each PFN that it has had."""
    (row,) = recorder.ask("resolve", process.pid, hex(address))
    rows = recorder.ask("pages", "--object", row["object_id"], *options)
    return [page for page in rows if page["object_offset"] == row["object_offset"]]


@pytest.mark.parametrize(
    ("how", "flags"),
    [
        ("launched", ()),
        ("launched", ("-fuse-ld=lld",)),
        ("launched", ("-m32",) if os.uname().machine == "x86_64" else ()),
        ("launched without the probe", ("-no-pie",)),
        ("attached", ()),
    ],
)
def test_private_memory_is_a_heap_a_stack_a_variable_or_a_region(
    how, flags, data_run, toucher, record
):
    if how == "attached":
        process = toucher()
        recorder = record("--data", "--pid", process.pid).begun()
    else:
        arguments = () if how == "launched" else NO_PROBE
        recorder, process = data_run(*arguments, flags=flags)
    unsigned = 2**32 if "-m32" in flags else 2**64
    region, heap = process.map(8 * PAGE), process.do("sbrk", 8 * PAGE)
    expected = {
        process.poke(region + 3 * PAGE + 8): ("private", "[anon]"),
        process.poke(heap + 4 * PAGE): ("heap", "[heap]"),
        process.poke(process.do("sbrk", 8 * PAGE) + 4 * PAGE): ("heap", "[heap]"),
        process.do("poke_stack"): ("stack", "[stack]"),
        process.do("poke_thread_stack"): ("stack", "[thread stack]"),
    } | {process.poke(process.do("middle_of", name)): ("global", name) for name in TABLES}
    expected = {address % unsigned: what for address, what in expected.items()}
    found = touches(recorder)
    samples = [found[process.pid, address] for address in expected]
    resolved = recorder.ask("resolve", process.pid, *map(hex, expected))
    for rows in (samples, resolved):
        names = [(row["object_kind"], row["variable"] or row["object_name"]) for row in rows]
        assert names == list(expected.values())
    assert list(map(place, samples)) == list(map(place, resolved))
    assert [row["symbol"] for row in resolved[-3:]] == list(TABLES)
    assert samples[0]["object_offset"] == 3 * PAGE + 8
    assert place(samples[2]) == (samples[1]["object_id"], samples[1]["object_offset"] + 8 * PAGE)
    report = recorder.ask("report", "--by", "object")
    assert set(expected.values()) <= {(row["kind"], row["name"]) for row in report}
    assert all(row["object_id"] for row in report)
    constant = hex(process.do("middle_of", "constant_table") % unsigned)
    (row,) = recorder.ask("resolve", process.pid, constant)
    assert (row["symbol"], row["object_kind"]) == ("constant_table", "file")


def test_a_file_that_is_mapped_by_hand_lends_no_variables_to_its_neighbours(data_run, build):
    recorder, process = data_run()
    program = build("toucher.c", "-rdynamic")
    room = process.map(4 << 20)
    fd, size = process.call("open", program, os.O_RDONLY), program.stat().st_size
    process.map(size, MAP_PRIVATE, fd, prot=5, at=room)
    beyond = [hex(room + offset) for offset in range(size + PAGE, 4 << 20, 16 * PAGE)]
    rows = recorder.ask("resolve", process.pid, *beyond)
    assert {(row["object_kind"], row["symbol"]) for row in rows} == {("private", None)}


def test_a_sample_keeps_the_object_that_was_there_at_its_moment(data_run):
    recorder, process = data_run(prefix=SHORT_SEGMENTS)
    at, kinds = process.poke(process.map(PAGE, SHARED_ANONYMOUS)), ["anon"]
    while len(list((recorder.state / "segments").iterdir())) < 4 or len(kinds) < 9:
        process.poke(process.map(PAGE, at=at))
        process.poke(process.map_file(process.new_memfd("x", PAGE), PAGE, at=at))
        kinds += ["private", "memfd"]
        recorder.ask("ps")
    process.call("munmap", at, PAGE)
    rows = [row for row in recorder.ask("samples") if row.get("address") == hex(at)]
    assert [row["object_kind"] for row in rows] == kinds
    assert len({row["object_id"] for row in rows}) == len(kinds)


def test_a_page_that_is_dropped_and_faulted_again_shows_each_pfn_with_its_times(data_run):
    recorder, process = data_run(prefix=SHORT_SEGMENTS)
    at, spare, truth = process.map(PAGE, SHARED_ANONYMOUS), process.map(HUGE), []
    for turn in range(3):
        since_ns = recorder.status()["tracked_ns"]
        truth.append((since_ns, process.physical(process.poke(at))))
        page_history(recorder, process, at)
        process.call("madvise", at, PAGE, MADV_REMOVE)
        for page in range(64):  # or it would get the same PFN back
            process.poke(spare + (64 * turn + page) * PAGE)
    rows = page_history(recorder, process, at)
    assert [row["physical"] for row in rows] == [physical for _, physical in truth]
    assert all(row["first_ns"] > since for row, (since, _) in zip(rows, truth, strict=True))
    times = [row[end] for row in rows for end in ("first_ns", "last_ns")]
    assert times == sorted(set(times))
    assert {(row["samples"], row["node"] is None) for row in rows} == {(1, False)}
    owners = recorder.ask("pages", "--physical", hex(int(truth[1][1], 16) + 100))
    assert rows[1] in owners
    assert {row["physical"] for row in owners} == {truth[1][1]}


def test_copy_on_write_changes_the_pfn_and_not_the_object(data_run):
    recorder, parent = data_run()
    before = parent.physical(at := parent.poke(parent.map(PAGE)))
    parent.do("beget")
    after = parent.physical(parent.poke(at))
    assert [row["physical"] for row in page_history(recorder, parent, at)] == [before, after]


def test_a_migration_is_noticed_though_it_makes_no_fault(data_run):
    recorder, process = data_run()
    at = process.map(2 * HUGE) + HUGE & -HUGE
    process.call("madvise", at, HUGE, MADV_NOHUGEPAGE)
    before = process.physical(process.poke(at))
    process.call("madvise", at, HUGE, MADV_HUGEPAGE)
    require(process.do("madvise", at, HUGE, MADV_COLLAPSE) == 0, "needs MADV_COLLAPSE")
    after = process.physical(at)
    (id,) = (row["object_id"] for row in recorder.ask("resolve", process.pid, hex(at)))

    def stored():  # a live query would itself have it looked up
        text = perfmapctl("--state-dir", recorder.state, "pages", "--object", id, "--json").stdout
        return [(row["physical"], row["samples"]) for row in rows_of(text)]

    wait_until(lambda: stored() == [(before, 1), (after, 0)])


def test_any_address_in_a_huge_page_leads_to_its_row(data_run):
    recorder, process = data_run()
    at = process.map(2 * HUGE) + HUGE & -HUGE
    process.call("madvise", at, HUGE, MADV_HUGEPAGE)
    physical = process.physical(process.poke(at + PAGE))
    require(touches(recorder)[process.pid, at + PAGE]["page_size"] == HUGE, "needs THP")
    (row,) = page_history(
        recorder, process, at + PAGE, "--physical", process.physical(at + HUGE - 1)
    )
    assert (row["physical"], row["page_size"]) == (physical, HUGE)


def test_a_major_fault_has_its_physical_address(data_run, tmp_path):
    recorder, process = data_run()
    with (path := tmp_path / "file").open("wb") as file:
        file.write(bytes(PAGE))
        file.flush()
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    process.do("peek", at := process.map_file(path, PAGE))
    sample = touches(recorder)[process.pid, at]
    assert (sample["data_source"], sample["physical"]) == ("major fault", process.physical(at))


REPEATED = 5  # the kernel may end a fault with no page in place, and then take it again


@pytest.mark.parametrize("period", [1, 7])
def test_every_nth_fault_is_sampled_and_never_added_to_cpu_samples(period, record, build, tmp_path):
    with (tmp_path / "out").open("w") as out:
        command = (build("faults.c"), 2, 0.3, 50_000)
        options = ("--data-period", period, "--freq", 5000, *NO_PROBE)
        recorder = record(*options, "--", *command, stdout=out).wait()
    faults, status = int((tmp_path / "out").read_text().split()[0]), recorder.status()
    assert "page faults" in recorder.log
    assert (status["data_events"], avoidable_losses(status)) == (["page-faults"], 0)
    hottest = recorder.ask("shared")[0]
    assert (0 if period == 1 else -5) <= hottest["samples"] - faults / period <= REPEATED
    cpu_samples = status["samples"] - status["data_samples"]
    assert sum(row["self"] for row in recorder.ask("report")) == cpu_samples > 0
    assert sum(row["samples"] for row in recorder.ask("ps")) == cpu_samples
    by_function = recorder.ask("report", "--event", "page-faults")
    by_object = recorder.ask("report", "--by", "object")
    assert sum(row["self"] for row in by_function) == status["data_samples"]
    assert sum(row["samples"] for row in by_object) == status["data_samples"]
    assert (by_function[0]["symbol"], by_object[0]["object_id"]) == ("fault", hottest["object_id"])
    wrong = perfmapctl(*recorder.where(), "pages", "--event", status["event"])
    assert_refused(wrong, 1, "no data addresses", "page-faults")


def test_a_cgroup_and_the_whole_machine_have_every_fault(record, build, cgroup, tmp_path):
    recorder = record("--data", "--cgroup", cgroup).begun()
    storm = f"{build('faults.c')} 2 0.2 50000"
    faults = output("sh", "-c", f"echo $$ >{cgroup}/cgroup.procs; exec {storm}").split()[0]
    assert 0 <= recorder.ask("shared")[0]["samples"] - int(faults) <= REPEATED
    script = f"""
        perfmapd --data --state-dir all --socket all.sock 2>log &
        until [ -e all.sock ]; do sleep 0.05; done
        {storm}; kill $!; wait $!
        perfmapctl --state-dir all shared --json --comm faults"""
    made, hottest, *_ = in_own_pid_namespace(script, tmp_path).splitlines()
    assert 0 <= json.loads(hottest)["samples"] - int(made.split()[0]) <= REPEATED


def test_without_data_samples_the_cure_is_named(record, puppet):
    recorder = record(*NO_PROBE, "--pid", puppet.pid).begun()
    puppet.do("fork")
    for question in (("pages",), ("report", "--by", "object")):
        assert_refused(perfmapctl(*recorder.where(), *question), 1, "perfmapd --data")
    done = perfmapctl(*recorder.where(), "shared")
    assert ("libc" in done.stdout, "perfmapd --data" in done.stderr) == (True, True)
    assert_refused(perfmapctl(*recorder.where(), "pages", "--physical", "zz"), 2, "not an address")
    assert_refused(perfmapctl(*recorder.where(), "shared", "--top", "-1"), 2, "whole number")


def test_the_socket_and_the_client_give_the_described_fields(data_run):
    recorder, parent = data_run()
    parent.descend().poke(parent.map(PAGE))
    with varlink.Client(f"unix:{recorder.socket}") as stock:
        members = stock.get_interface("io.perfmapd").members
    with Client(recorder.socket) as client:
        sharing, page = client.shared(by="cacheline", top=1)[0], next(client.pages())
        rows = {
            "Sample": next(client.samples(event="page-faults")),
            "Object": client.objects()[0],
            "Page": next(client.pages(physical=int(page["physical"], 16))),
            "Sharing": sharing,
            "User": sharing["processes"][0],
            "Place": sharing["processes"][0]["mappings"][0],
            "Toucher": sharing["functions"][0],
            "Offset": sharing["hottest"][0],
        }
        for wrong in ({"by": "word"}, {"top": -1}):
            with pytest.raises(Client.Error, match="cannot"):
                client.shared(**wrong)
    only_in_waits = "state", "estimated", "goes_on", "ended_by", "waker"
    rows["Sample"] |= dict.fromkeys(only_in_waits)
    for kind, row in rows.items():
        assert set(members[kind].type.fields) == set(row)
    for question in (("pages",), ("samples",), ("report", "--by", "object"), ("ps",), ("status",)):
        assert perfmapctl(*recorder.where(), *question).returncode == 0


def test_from_a_directory_only_root_is_shown_physical_addresses(record, wheel_bin, open_folder):
    require_root()
    recorder = record("--data", *NO_PROBE, "--", "sleep", 0.1, folder=open_folder).wait()
    assert any(row["physical"] for row in recorder.ask("pages"))
    run("chown", "-R", NOBODY, recorder.state)

    def ask(*question):
        return run(wheel_bin / "perfmapctl", *recorder.where(), *question, user=NOBODY, cwd="/")

    for question in ("samples", "pages"):
        rows = rows_of(ask(question, "--json").stdout)
        assert rows
        assert not any(row.get("physical") or row.get("node") is not None for row in rows)
        assert "only to root" in ask(question).stderr
    assert_refused(ask("pages", "--physical", "0x1000"), 1, "only to root", "sudo")


def test_precise_events_are_decoded_when_software_ones_play_their_part(data_run, tmp_path):
    """The kernel lays out a sample, and schedules a group, the same way for any PMU."""
    for name, text in {
        "type": "1",
        "format/event": "config:0-7",
        "format/ldlat": "config1:0-15",
        "events/mem-loads": "event=5,ldlat=3",
        "events/mem-loads-aux": "event=2",
        "events/mem-stores": "event=5",
    }.items():
        (path := tmp_path / "pmus/cpu" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    prefix = patched(
        "import pathlib", f"replace('kernel.perf.pmu.SYSFS', pathlib.Path('{tmp_path}/pmus'))"
    )
    options = ("--event", "page-faults", "--period", 1)
    recorder, process = data_run(*options, prefix=prefix)
    at = process.poke(process.map(PAGE))
    assert "Intel PEBS" in recorder.status()["data_method"]
    rows = [row for row in recorder.ask("samples") if row.get("address") == hex(at)]
    assert sorted(row["event"] for row in rows) == ["mem-loads", "mem-stores", "page-faults:data"]
    assert {(row["physical"], row["page_size"]) for row in rows} == {(process.physical(at), PAGE)}
    shares = [row["share"] for row in recorder.ask("report", "--by", "object")]
    assert sum(shares) == pytest.approx(3)
