"""Which memory is one object, and which only looks like it."""

import os
from mmap import MADV_DONTNEED, MAP_PRIVATE, MAP_SHARED
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    PAGE,
    PROGRAMS,
    SHORT_SEGMENTS,
    avoidable_losses,
    output,
    perfmapctl,
    prepare_runtime,
    require,
    require_program,
    spare_huge_pages,
    wait_until,
)
from touching import (
    CLONE_NEWIPC,
    HUGE,
    MAP_HUGETLB,
    SHARED_ANONYMOUS,
    SHM_HUGETLB,
    place,
    touches,
)

SIZE = 2 * HUGE


def new_file(path, size=SIZE):
    path.touch()
    os.truncate(path, size)
    return path


@pytest.mark.parametrize("source", ["bcc", "procfs"])
@pytest.mark.parametrize("already_mapped", [0, 1, 2])
def test_each_kind_is_one_object_at_two_addresses_as_pagemap_agrees(
    already_mapped, source, toucher, record, mounted, tmp_path, request
):
    one, other = toucher(), toucher()
    posix = new_file(Path(f"/dev/shm/perfmapd-test-{os.getpid()}"))
    request.addfinalizer(posix.unlink)
    files = {
        "posix": posix,
        "memfd": one.new_memfd("pool", SIZE),
        "hugetlb": new_file(mounted("hugetlbfs") / "huge"),
        "file": new_file(tmp_path / "file"),
    }
    shmid = one.call("shmget", 0, SIZE, 0o600)
    request.addfinalizer(lambda: output("ipcrm", "-m", shmid))
    bases, recorder = {}, None
    with spare_huge_pages(2):
        for turn, process in enumerate([one, other, None]):
            if turn == already_mapped:
                pids = f"{one.pid},{other.pid}"
                recorder = record("--data", "--unmap-source", source, "--pid", pids).begun()
            if process:
                bases[process] = {k: process.map_file(path, SIZE) for k, path in files.items()}
                bases[process]["sysv"] = process.attach(shmid)
        offsets = [5 * PAGE + 72, HUGE + 9 * PAGE]
        physical = {}  # noted at once, since compaction may move a page at any time
        for process, at in bases.items():
            for address in (base + offset for base in at.values() for offset in offsets):
                process.poke(address)
                physical[process, address] = process.physical(address)
        found, shared = touches(recorder), {r["object_id"]: r for r in recorder.ask("shared")}
        pages = {place(row): row for row in recorder.ask("pages")}
        for kind in bases[one]:
            assert bases[one][kind] != bases[other][kind]
            (resolved,) = recorder.ask("resolve", one.pid, hex(bases[one][kind] + 1))
            row = shared[id := resolved["object_id"]]
            assert (row["kind"], row["samples"], resolved["object_offset"]) == (kind, 4, 1)
            assert row["pids"] == row["touched_by"] == sorted([one.pid, other.pid])
            assert [(f["symbol"], f["samples"]) for f in row["functions"]] == [("poke", 4)]
            for process, offset in ((p, o) for p in bases for o in offsets):
                sample = found[process.pid, address := bases[process][kind] + offset]
                assert place(sample) == (id, offset)
                assert sample["physical"] == physical[process, address]
                assert sample["page_size"] == (HUGE if kind == "hugetlb" else PAGE)
                page = pages[id, offset & -PAGE]
                assert page["pids"] == row["pids"]
                then = [physical[p, bases[p][kind] + offset] for p in bases]
                starts = {int(at, 16) & -PAGE for at in (*then, process.physical(address))}
                assert int(page["physical"], 16) in starts
                (user,) = (user for user in row["processes"] if user["pid"] == process.pid)
                assert [m["start"] for m in user["mappings"]] == [hex(bases[process][kind])]
        one.quit()
        other.quit()
        recorder.wait()


@pytest.mark.parametrize(("kind", "flags"), [("anon", 0), ("hugetlb", MAP_HUGETLB)])
def test_shared_anonymous_memory_is_one_object_across_fork_and_mremap(kind, flags, data_run):
    recorder, parent = data_run()
    with spare_huge_pages(4):
        at, twin = (parent.map(SIZE, SHARED_ANONYMOUS | flags) for _ in range(2))
        parent.poke(at + HUGE)
        parent.poke(twin + HUGE)
        child = parent.descend()
        room = child.map(2 * SIZE, prot=0) + HUGE & -HUGE
        moved = child.poke(child.do("mremap", at, SIZE, SIZE, 3, room) + HUGE)
        found = touches(recorder)
        sample = found[child.pid, moved]
        assert place(sample) == place(found[parent.pid, at + HUGE]) == (sample["object_id"], HUGE)
        assert sample["object_id"] != found[parent.pid, twin + HUGE]["object_id"]
        assert sample["physical"] == child.physical(moved) == parent.physical(at + HUGE)
        (row,) = recorder.ask("shared", "--object", sample["object_id"])
        assert (row["kind"], row["touched_by"]) == (kind, [parent.pid, child.pid])
        child.leave()
        parent.quit()
        recorder.wait()


@pytest.mark.parametrize("flags", [0, SHM_HUGETLB], ids=["small", "huge"])
@pytest.mark.parametrize("is_found", [False, True], ids=["reported", "found"])
def test_segments_and_memfds_that_look_alike_stay_apart(is_found, flags, toucher, record):
    processes = [toucher(), toucher()]
    arguments = ("--data", "--pid", ",".join(str(process.pid) for process in processes))
    recorder = None if is_found else record(*arguments).begun()
    with spare_huge_pages(2):
        addresses = []
        for process in processes:
            process.call("unshare", CLONE_NEWIPC)
            shmid, segment = process.new_segment(HUGE, flags)
            assert shmid == 0
            addresses.append((segment, process.map_file(process.new_memfd("twin", PAGE), PAGE)))
        recorder = recorder or record(*arguments).begun()
        # Each has a second view of its own segment, which is the same object.
        keys = [
            (process.pid, process.poke(address))
            for process, own in zip(processes, addresses, strict=True)
            for address in (*own, process.attach(0))
        ]
        found = touches(recorder)
        ids = [found[key]["object_id"] for key in keys]
        assert [ids.index(id) for id in ids] == [0, 1, 0, 3, 4, 3]
        assert [row for row in recorder.ask("shared") if row["kind"] != "file"] == []
        for process in processes:
            process.quit()
        recorder.wait()


@pytest.mark.parametrize("flags", [0, SHM_HUGETLB], ids=["small", "huge"])
def test_a_reused_shmid_is_a_new_object(flags, data_run):
    recorder, process = data_run()
    with spare_huge_pages(1):
        for _ in range(2):  # the second namespace may well get the first one's number
            process.call("unshare", CLONE_NEWIPC)
            process.call("unshare", CLONE_NEWIPC)
            shmid, address = process.new_segment(HUGE, flags)
            assert (shmid, process.call("shmdt", process.poke(address))) == (0, 0)
    rows = [row for row in recorder.ask("report", "--by", "object") if row["kind"] == "sysv"]
    assert [row["samples"] for row in rows] == [1, 1]


def test_a_reused_inode_is_a_new_object_and_a_renamed_one_is_not(data_run, tmp_path):
    recorder, process = data_run(prefix=SHORT_SEGMENTS)

    def object_of(path):
        address = process.poke(process.map_file(path, PAGE))
        (row,) = recorder.ask("resolve", process.pid, hex(address))
        process.call("munmap", address, PAGE)
        return row["object_id"]

    seen, path = {}, tmp_path / "file"
    while (inode := new_file(path, PAGE).stat().st_ino) not in seen:
        require(len(seen) < 100, "needs a filesystem that reuses inodes")
        seen[inode] = object_of(path)
        path.unlink()
    assert (id := object_of(path)) not in seen.values()
    segments = len(list((recorder.state / "segments").iterdir()))
    wait_until(lambda: len(list((recorder.state / "segments").iterdir())) > segments + 1)
    assert object_of(path.rename(tmp_path / "renamed")) == id


def test_files_on_overlayfs_are_told_apart_with_no_generation(data_run, mounted, tmp_path):
    recorder, process = data_run()
    for name in ("lower", "upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    folder = mounted("overlay", "-o", layers)
    for name, times in (("first", 2), ("second", 1)):
        path = new_file(folder / name, PAGE)
        for _ in range(times):
            process.call("munmap", process.poke(process.map_file(path, PAGE)), PAGE)
        path.unlink()
    rows = recorder.ask("report", "--by", "object")
    assert [r["samples"] for r in rows if r["name"].endswith(("/first", "/second"))] == [2, 1]


@pytest.mark.parametrize("options", [(), NO_PROBE], ids=["bcc", "procfs"])
def test_a_private_copy_is_not_shared_even_once_it_is_read_only(options, data_run, tmp_path):
    recorder, parent = data_run(*options)
    path = new_file(tmp_path / "file")
    anonymous, copy = parent.map(PAGE), parent.map_file(path, PAGE, MAP_PRIVATE, offset=PAGE)
    view = parent.map_file(path, PAGE, MAP_PRIVATE, prot=1, offset=PAGE)
    whole = parent.map_file(path, SIZE, MAP_SHARED)
    parent.poke(anonymous)
    parent.poke(copy)
    child = parent.descend()
    child.poke(anonymous)
    child.poke(copy)
    child.call("mprotect", copy, PAGE, 1)
    asked = list(map(hex, (anonymous, copy, view, whole + PAGE)))
    ours, theirs = ([*map(place, recorder.ask("resolve", p.pid, *asked))] for p in (parent, child))
    assert ours[2] == ours[3] == theirs[2] == theirs[3]
    assert len({*ours, *theirs}) == 5
    assert ours[1][1] == theirs[1][1] == PAGE
    (row,) = (row for row in recorder.ask("shared") if row["name"] == str(path))
    assert row["samples"] == 0


def test_relro_is_private_in_a_process_that_was_already_running(toucher, record):
    processes = [toucher(), toucher()]
    recorder = record(*NO_PROBE, "--pid", ",".join(str(p.pid) for p in processes)).begun()
    ids = []
    for process in processes:
        rows = recorder.ask("maps", process.pid)
        resolved = recorder.ask("resolve", process.pid, *(row["start"] for row in rows))
        assert all(row["object_id"] and row["object_offset"] >= 0 for row in resolved)
        ids.append([row["object_id"] for row in resolved if "libc" in row["path"]])
    assert [ours == theirs for ours, theirs in zip(*ids, strict=True)] == [True] * 3 + [False] * 2


def test_shared_ranks_offsets_by_page_and_by_cache_line(data_run):
    recorder, parent = data_run()
    at = parent.map(SIZE, SHARED_ANONYMOUS)
    parent.poke(at + 3 * PAGE + 130)
    child = parent.descend()
    for offset in (3 * PAGE + 70, PAGE, 3 * PAGE + 80):
        child.poke(at + offset)
        child.call("madvise", at, SIZE, MADV_DONTNEED)

    def hottest(*options):
        (row,) = (row for row in recorder.ask("shared", *options) if row["kind"] == "anon")
        assert row["pids"] == [parent.pid, child.pid]
        return [(o["object_offset"], o["samples"], len(o["pids"])) for o in row["hottest"]]

    assert hottest() == [(3 * PAGE, 3, 2), (PAGE, 1, 1)]
    assert hottest("--by", "cacheline", "--top", 2) == [(3 * PAGE + 64, 2, 1), (PAGE, 1, 1)]
    assert hottest("--pid", parent.pid) == [(3 * PAGE, 1, 1)]
    (row,) = (row for row in recorder.ask("shared") if row["kind"] == "anon")
    text = perfmapctl(*recorder.where(), "shared", "--object", row["object_id"]).stdout
    status = recorder.status()
    assert avoidable_losses(status) == 0
    lost = f"lost: {status['lost']}"
    assert all(phrase in text for phrase in (f"{at:x}-", f"{3 * PAGE:#x}", "poke 3", lost))


def test_postgresqls_buffers_are_one_object_that_every_backend_touches(record, public):
    require_program("setpriv")
    (folder := public / "pgbench").mkdir()
    folder.chmod(0o777)
    script = PROGRAMS / "runtimes/run"
    prepare_runtime("pgbench", folder)
    recorder = record("--data", "--", script, "play", "pgbench", cwd=folder).wait()
    backends = {int(pid) for pid in (folder / "backends").read_text().split()}
    buffers, *others = recorder.ask("shared", "--comm", "postgres")
    assert len(backends) == 4
    assert backends <= set(buffers["touched_by"])
    assert (buffers["kind"], buffers["size"] > 128 << 20) == ("anon", True)
    assert all(row["size"] < 128 << 20 for row in others if row["kind"] != "file")
    assert {"sysv", "posix"} <= {row["kind"] for row in others}
    assert avoidable_losses(recorder.status()) == 0
    assert all(row["object_id"] for row in recorder.ask("report", "--by", "object"))


def test_a_private_page_that_was_written_before_the_recording_is_not_shared(
    toucher, record, tmp_path
):
    path, processes = new_file(tmp_path / "file"), [toucher() for _ in range(3)]
    addresses = [process.map_file(path, SIZE, MAP_PRIVATE) for process in processes]
    processes[0].poke(addresses[0] + PAGE)
    for process, address in zip(processes, addresses, strict=True):
        process.call("mprotect", address, SIZE, 1)
    recorder = record("--pid", ",".join(str(process.pid) for process in processes)).begun()
    (written,) = recorder.ask("resolve", processes[0].pid, hex(addresses[0] + PAGE))
    assert written["object_kind"] == "copy"
    (row,) = (row for row in recorder.ask("shared") if row["name"] == str(path))
    assert row["pids"] == sorted(process.pid for process in processes[1:])


@pytest.mark.parametrize("is_found", [False, True], ids=["reported", "found"])
def test_a_file_and_its_btrfs_snapshot_are_two_objects(
    is_found, toucher, record, mounted, tmp_path
):
    require_program("mkfs.btrfs")
    os.truncate(image := new_file(tmp_path / "image"), 128 << 20)
    output("mkfs.btrfs", "-q", image)
    top = mounted("btrfs", "-o", "loop", source=image)
    output("btrfs", "subvolume", "create", top / "one")
    new_file(top / "one/data")
    output("btrfs", "subvolume", "snapshot", top / "one", top / "other")
    processes = [toucher() for _ in range(3)]
    arguments = "--pid", ",".join(str(process.pid) for process in processes)
    recorder = None if is_found else record(*arguments).begun()
    for process, name in zip(processes, ("one", "one", "other"), strict=True):
        process.map_file(top / name / "data", PAGE)
    recorder = recorder or record(*arguments).begun()
    rows = [row for row in recorder.ask("shared") if row["name"].endswith("/data")]
    assert [row["pids"] for row in rows] == [sorted(process.pid for process in processes[:2])]


def test_pages_and_shared_offsets_are_ranked_by_period(data_run):
    """The same recording goes on with a longer period, so its few samples weigh more."""
    recorder, parent = data_run()
    at = parent.map(SIZE, SHARED_ANONYMOUS)
    for _ in range(12):
        parent.call("madvise", parent.poke(at), PAGE, MADV_DONTNEED)
    parent.descend().leave()
    parent.quit()
    recorder.wait()
    recorder, parent = data_run("--data-period", 10, state=recorder.state)
    at = parent.map(SIZE, SHARED_ANONYMOUS)
    for _ in range(60):
        parent.call("madvise", parent.poke(at), PAGE, MADV_DONTNEED)
    parent.descend().leave()
    parent.quit()
    recorder.wait()
    for question in ("pages", "shared"):
        heavy, light = (row for row in recorder.ask(question) if row["kind"] == "anon")
        assert (heavy["samples"] < light["samples"], light["period"]) == (True, 12)
        assert heavy["period"] == 10 * heavy["samples"]
