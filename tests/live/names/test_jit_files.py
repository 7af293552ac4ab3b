"""Which perf maps and jitdumps are believed, and what a bad one costs."""

import os
import shutil
import time
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    NOBODY,
    OBEY,
    PROGRAMS,
    ROOT,
    in_own_pid_namespace,
    now,
    perfmapctl,
    require_root,
    rows_of,
    run,
    spare_huge_pages,
    wait_until,
)
from perfmapd.store.recording import Recording


@pytest.mark.parametrize("source", ["bcc", "procfs"])
def test_jit_code_from_before_the_recording_is_named(record, runtime, build, source):
    library = build("image.c", "-fPIC", "-shared", "-DNAME=alpha")
    with spare_huge_pages(1):
        huge = runtime.do("announce(put(memory(HUGE, flags=0x40022)), 'huge')")
        mapped = runtime.do("announce(put(memory()), 'old') and announce(memory(), 'mapped')")
        runtime.do(f"Dump().load({mapped + 64}, 'dumped')")
        image = runtime.do(f"lay_out('{library}') + value_of('alpha', '{library}')")
        recorder = record("--unmap-source", source, "--pid", runtime.pid).begun()
        rows = [runtime.name(recorder, at) for at in (huge, mapped, mapped + 64, image)]
        runtime.do(f"unmap({huge}, HUGE)")
    assert [(row["symbol"], row["source"]) for row in rows] == [
        ("huge", "perf-map"),
        ("mapped", "perf-map"),
        ("dumped", "jitdump"),
        ("alpha", "anon-elf"),
    ]


@pytest.mark.parametrize("is_met_late", [False, True])
def test_a_hugetlbfs_file_is_searched_as_memory_whatever_its_page_size(
    record, runtime, build, mounted, is_met_late
):
    library = build("image.c", "-fPIC", "-shared", "-DNAME=alpha")
    image, folder = f"Path('{library}').read_bytes()", mounted("hugetlbfs")
    recorder = None if is_met_late else record("--pid", runtime.pid).begun()
    with spare_huge_pages(2):
        fd = runtime.do(f"os.open('{folder}/code', os.O_RDWR | os.O_CREAT)")
        view = runtime.do(f"memory(HUGE, RW, flags=MAP_SHARED, fd={fd})")
        runtime.do(f"put({view}, {image}) and put({view + (1 << 20)}, {image})")
        base = runtime.do(f"memory(HUGE, RX, flags=MAP_PRIVATE, fd={fd})")
        at = runtime.do(f"{base + (1 << 20)} + offset_of('alpha', '{library}')")
        work = f"ctypes.CFUNCTYPE(None, ctypes.c_long)({at})(10**8)"
        runtime.do(work)
        recorder = recorder or record("--pid", runtime.pid).begun()

        def is_named_after_more_work():
            runtime.do(work)
            return runtime.name(recorder, at)["symbol"] == "alpha"

        wait_until(is_named_after_more_work)
        runtime.do(f"unmap({base}, HUGE) or unmap({view}, HUGE) or os.unlink('{folder}/code')")


def test_text_that_was_copied_before_the_recording_is_named(record, runtime, build, tmp_path):
    shutil.copy(build("image.c", "-fPIC", "-shared", "-DNAME=alpha"), tmp_path / "alpha.so")
    at = runtime.do("_text_of('alpha.so', 'alpha')[0]")
    page = f"{at} // PAGE * PAGE"
    runtime.do(f"(lambda text: put(memory(at={page}), text))(ctypes.string_at({page}, PAGE))")
    row = runtime.name(record(*NO_PROBE, "--pid", runtime.pid).begun(), at)
    assert (row["symbol"], row["source"], row["path"]) == ("alpha", "elf", f"{tmp_path}/alpha.so")


def test_an_answer_has_what_was_written_just_before_it_and_keeps_the_past(record, runtime):
    recorder = record("--pid", runtime.pid).begun()
    at = runtime.do("memory()")
    assert "no perf map or jitdump" in runtime.name(recorder, at)["reason"]
    moments = [now()]
    time.sleep(0.05)
    for name in ("first", "second"):
        runtime.do(f"announce({at}, '{name}')")
        assert runtime.name(recorder, at)["symbol"] == name
        moments.append(now())
        time.sleep(0.05)
    runtime.do(f"unmap({at}) or memory(at={at})")
    moments.append(now())
    for _ in ("live", "offline"):
        rows = [runtime.name(recorder, at, "--at", moment) for moment in moments]
        assert [(row["symbol"], row["backdated"]) for row in rows] == [
            ("first", True),
            ("first", False),
            ("second", False),
            (None, False),
        ]
        recorder.stop()


def test_lines_that_came_during_a_pause_name_nothing_between_them(record, runtime):
    at = runtime.do("announce(memory(), 'first')")
    recorder = record("--pid", runtime.pid).begun()
    assert runtime.name(recorder, at)["symbol"] == "first"
    recorder.pause()
    time.sleep(0.05)
    runtime.do(f"announce({at}, 'second')")
    between = now()
    time.sleep(0.05)
    runtime.do(f"announce({at}, 'third')")
    time.sleep(0.05)
    recorder.resume()
    assert runtime.name(recorder, at)["symbol"] == "third"
    row = runtime.name(recorder, at, "--at", between)
    assert (row["symbol"], "changing" in row["reason"]) == (None, True)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_earlier_holder_of_the_pid_is_not_believed(tmp_path, when):
    """It appends to the old file, as Python does, before or after the recorder begins."""
    (tmp_path / "orders").write_text(
        "announce(memory(at=0x70000000) + 64, 'fresh')\n"
        "open('ready', 'w').close()\ntime.sleep(60)\n"
    )
    start = f"""
        echo 499 > /proc/sys/kernel/ns_last_pid
        {" ".join(map(str, OBEY))} < orders > /dev/null &
        until [ -e ready ]; do sleep 0.05; done"""
    recorder = """
        perfmapd --state-dir state --socket socket 2> log &
        until [ -S socket ]; do sleep 0.05; done"""
    script = f"""
        mount --rbind {ROOT} checkout  # which may lie under /tmp
        mount -t tmpfs none /tmp
        mkdir -p {ROOT}; mount --no-canonicalize --rbind checkout {ROOT}
        echo '70000000 40 stale' > /tmp/perf-500.map; sleep 0.05
        {start + recorder if when == "before" else recorder + start}
        perfmapctl --socket socket resolve 500 70000000 70000040 --json
        perfmapctl --socket socket status --json"""
    own_mounts = "exec unshare --mount sh -ec 'mount --bind . /mnt; cd /mnt; . ./script'"
    (tmp_path / "script").write_text(script)
    (tmp_path / "checkout").mkdir()
    stale, fresh, status = rows_of(in_own_pid_namespace(own_mounts, tmp_path))
    # In a process that was already running, the file's old lines cannot be told from its new.
    assert (stale["symbol"], fresh["symbol"]) == (None, "fresh" if when == "after" else None)
    assert status["skipped_jit_records"] == (0 if when == "after" else 2)


def make_link(path, text):
    (secret := path.with_suffix(".secret")).write_text(text)
    path.symlink_to(secret)
    return secret


def make_foreign(path, text):
    (draft := path.with_suffix(".draft")).write_text(text)
    os.chown(draft, NOBODY, NOBODY)
    draft.rename(path)


def make_vast(path, text):
    with path.with_suffix(".draft").open("w") as draft:
        draft.write(text)
        draft.truncate(100 << 30)
    path.with_suffix(".draft").rename(path)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (make_link, "not a regular file"),
        (lambda path, _: os.mkfifo(path), "not a regular file"),
        (lambda path, _: path.mkdir(), "not a regular file"),
        (make_foreign, f"belongs to uid {NOBODY}"),
        (make_vast, "over 1 GiB"),
    ],
)
def test_a_bad_perf_map_is_refused_and_counted(record, runtime, make, problem):
    at = runtime.do("memory()")
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    secret = make(runtime.map, f"{at:x} 40 planted\n")
    assert runtime.name(recorder, at)["symbol"] is None
    assert recorder.status()["refused_jit_files"] == 1
    assert problem in recorder.stop().log
    if secret:
        secret.unlink()


@pytest.mark.parametrize("content", ["b'not a dump' * 9", "b'DTiJ\\x09' + bytes(99)"])
def test_a_bad_jitdump_is_refused_and_costs_nothing_else(record, runtime, content):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    runtime.do(f"Path('jit-1.dump').write_bytes({content})")
    runtime.do("memory(PAGE, RX, flags=MAP_PRIVATE, fd=os.open('jit-1.dump', os.O_RDONLY))")
    assert runtime.name(recorder, runtime.do("announce(memory(), 'fine')"))["symbol"] == "fine"
    assert recorder.status()["refused_jit_files"] == 1


def test_past_the_quota_old_names_are_not_given_to_new_code(record, runtime):
    runtime.do(f"os.setuid({NOBODY})")
    recorder = record(*NO_PROBE, "--binary-quota", "20K", "--pid", runtime.pid).begun()
    at = runtime.do("announce(memory(), 'old')")
    assert runtime.name(recorder, at)["symbol"] == "old"
    before = now()
    time.sleep(0.05)
    runtime.do(f"announce({at}, 'n' * 30_000)")
    assert "not been read" in runtime.name(recorder, at)["reason"]
    assert runtime.name(recorder, at, "--at", before)["symbol"] == "old"
    assert recorder.status()["skipped_jit_records"] == 1


def test_an_ordinary_user_gets_names_for_their_own_jit(wheel_bin, public):
    require_root()
    (home := public / "jit-home").mkdir()
    os.chown(home, NOBODY, NOBODY)
    for name in ("plays.py", "stage.py"):
        shutil.copy(PROGRAMS / "jit" / name, home)
    options = {"user": NOBODY, "group": NOBODY, "cwd": home, "env": {"HOME": str(home)}}
    play = ("/usr/bin/python3", "-S", "plays.py", "dump_and_map_together")
    done = run(wheel_bin / "perfmapd", "--freq", 999, "--", *play, **options)
    assert "as dumped" in done.stderr
    assert "only mapped" in done.stderr
    for path in Path("/tmp").glob("perf-*.map"):
        if path.stat().st_uid == NOBODY and b"only mapped" in path.read_bytes():
            path.unlink()


def test_a_damaged_jit_symbol_table_costs_only_its_names(record, runtime):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    at = runtime.do("announce(memory(), 'lost')")
    (tables,) = recorder.stop().state.glob("listings/*.db")
    tables.write_bytes(b"garbage" * 1000)
    done = perfmapctl(*recorder.where(), "resolve", runtime.pid, hex(at), "--json")
    assert rows_of(done.stdout)[0]["symbol"] is None
    assert "cannot be read" in done.stderr


def test_while_a_line_is_arriving_over_an_image_neither_gives_the_name(record, runtime, build):
    library = build("image.c", "-fPIC", "-shared", "-DNAME=alpha")
    recorder = record("--pid", runtime.pid).begun()
    at = runtime.do(f"put(memory(64 * PAGE), Path('{library}').read_bytes())")
    at += runtime.do(f"offset_of('alpha', '{library}')")
    assert runtime.name(recorder, at)["symbol"] == "alpha"
    runtime.do(f"announce({at}, 'said')")
    assert runtime.name(recorder, at)["symbol"] == "said"
    with Recording(recorder.stop().state) as recording:
        (table,) = (tables := recording.symbol_tables(1)).of_pid(runtime.pid)
        (line,) = (said for said in tables.covering(table.id, at) if said.name == b"said")
    moments = (line.since_ns - 1, line.since_ns, line.seen_ns - 1, line.seen_ns)
    found = [runtime.name(recorder, at, "--at", f"mono:{ns}")["symbol"] for ns in moments]
    assert found == ["alpha", None, None, "said"]
