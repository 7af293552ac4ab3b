"""Names and lines that were stripped from a file, and put somewhere else."""

import os
import shutil
import threading
from ctypes.util import find_library
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    NOBODY,
    PROGRAMS,
    output,
    perfmapctl,
    require,
    require_program,
    require_root,
    rows_of,
)

SOURCE = str(PROGRAMS / "inlined.c")


@pytest.fixture(autouse=True)
def _no_servers(monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


@pytest.fixture
def split(build, tmp_path):
    """Gives a stripped program, and its debug file, which is where nobody looks."""
    require_program("objcopy")

    def split(*flags):
        whole = build("inlined.c", "-g", "-Wl,--build-id", *flags)
        (hidden := tmp_path / "hidden").mkdir(exist_ok=True)
        output("objcopy", "--only-keep-debug", whole, debug := hidden / "app.debug")
        output("strip", whole, "-o", tmp_path / "app")
        return tmp_path / "app", debug

    return split


def build_id(program):
    return output("readelf", "-n", program).split("Build ID: ")[1].split()[0]


def file_under(folder, program, debug):
    digits = build_id(program)
    (place := folder / ".build-id" / digits[:2]).mkdir(parents=True)
    return debug.rename(place / f"{digits[2:]}.debug")


def hottest(recorder):
    return recorder.ask("report")[0]["symbol"]


def assert_has_lines(recorder):
    samples = recorder.ask("samples", "--lines")
    leaf, caller, *_ = next(
        sample["stack"] for sample in samples[9:] if sample["stack"][0]["inlined"]
    )
    assert (leaf["symbol"], leaf["file"], leaf["line"]) == ("local", SOURCE, 9)
    assert leaf["inlined"] == [{"symbol": "innermost", "file": SOURCE, "line": 5}]
    assert (caller["symbol"], caller["line"], caller["inlined"]) == ("main", 13, [])
    shown = perfmapctl(*recorder.where(), "samples", "--lines").stdout
    assert f"innermost at {SOURCE}:5 (inlined) < local at {SOURCE}:9" in shown


@pytest.mark.parametrize("flags", ["-gdwarf-4", "-gdwarf-5", "-g -gz"])
def test_lines_and_inlined_calls_come_on_request(record, build, flags):
    program = build("inlined.c", "-O0", *flags.split())
    assert_has_lines(recorder := record(*NO_PROBE, "--", program).wait())
    assert set(recorder.ask("samples")[0]["stack"][0]) == {"address", "kind", "symbol", "path"}


def test_a_file_in_a_build_id_directory_is_kept_in_the_recording(record, split, tmp_path):
    program, debug = split("-O0")
    file_under(tmp_path / "debug", program, debug)
    recorder = record(*NO_PROBE, "--debug-dir", tmp_path / "debug", "--", program).wait()
    shutil.rmtree(tmp_path / "debug")
    assert_has_lines(recorder)


@pytest.mark.parametrize("damage", ["a name", "a line table", "its end", "its hash"])
def test_a_damaged_copy_of_a_debug_file_gives_nothing_until_it_is_replaced(
    record, split, tmp_path, damage
):
    program, debug = split("-O0")
    original = file_under(tmp_path / "debug", program, debug).read_bytes()
    recorder = record(*NO_PROBE, "--debug-dir", tmp_path / "debug", "--", program).wait()
    shutil.rmtree(tmp_path / "debug")  # or the query would find it again
    (copy,) = (f for f in recorder.state.glob("binaries/*/*.debug") if f.read_bytes() == original)
    victim = Path(f"{copy}.sha256") if damage == "its hash" else copy
    sound = victim.read_bytes()
    damaged = {
        "a name": sound.replace(b"local\0", b"focal\0"),
        "a line table": sound.replace(b"inlined.c", b"unlined.c"),
    }
    victim.write_bytes(damaged.get(damage, sound[:-1]))
    done = perfmapctl(*recorder.where(), "samples", "--lines", "--json")
    frames = [frame for sample in rows_of(done.stdout) for frame in sample["stack"]]
    names = {(f["symbol"], f["file"]) for f in frames if f["path"] == str(program)}
    assert names - {("clock@plt", None)} == {(None, None)}  # a stub needs no debug file
    assert done.stderr.count(f"is damaged; put the original at {copy}") == 1
    victim.write_bytes(sound)
    assert_has_lines(recorder)


@pytest.mark.parametrize("folder", [".", ".debug"])
@pytest.mark.parametrize("flags", [(), ("-Wl,--build-id=none",)])
def test_a_debuglink_leads_to_the_names(record, split, tmp_path, folder, flags):
    program, debug = split(*flags)
    output("objcopy", f"--add-gnu-debuglink={debug}", program)
    (tmp_path / folder).mkdir(exist_ok=True)
    debug.rename(tmp_path / folder / debug.name)
    assert hottest(record(*NO_PROBE, "--", program).wait()) == "local"


@pytest.mark.parametrize("fault", ["another build", "another crc", "another user's", "a FIFO"])
def test_a_debug_file_that_is_not_the_one_gives_no_names(record, split, build, tmp_path, fault):
    require_root()
    program, debug = split(*["-Wl,--build-id=none"] * (fault == "another crc"))
    output("objcopy", f"--add-gnu-debuglink={debug}", program)
    beside = tmp_path / debug.name
    if fault == "a FIFO":
        os.mkfifo(beside)
    elif fault == "another user's":
        os.chown(debug.rename(beside), NOBODY, NOBODY)
    else:
        shutil.copy(build("split.c", "-g"), beside)
    assert hottest(record(*NO_PROBE, "--", program).wait()) is None


def test_mini_debug_info_names_a_stripped_program(record, split):
    require_program("xz")
    program, debug = split()
    output("strip", "--strip-debug", debug)
    output("xz", debug)
    output("objcopy", "--add-section", f".gnu_debugdata={debug}.xz", program)
    assert hottest(record(*NO_PROBE, "--", program).wait()) == "local"


def test_dwarf_that_dwz_has_shared_is_kept_in_the_recording(record, split, tmp_path):
    require_program("dwz")
    program, debug = split("-O0")
    twin, shared = shutil.copy(debug, tmp_path / "twin"), tmp_path / "shared.debug"
    output("dwz", "--multifile", shared, debug, twin)
    file_under(tmp_path / "debug", program, debug)
    recorder = record(*NO_PROBE, "--debug-dir", tmp_path / "debug", "--", program).wait()
    shared.unlink()
    assert_has_lines(recorder)


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_containers_links_lead_within_its_own_root(record, split, tmp_path, is_outside):
    require_root()
    program, debug = split("-static")
    (root := tmp_path / "root").mkdir()
    link = file_under(root / "usr/lib/debug", program, debug)
    target = debug if is_outside else Path(f"{root}{debug}")
    target.parent.mkdir(parents=True, exist_ok=True)
    link.rename(target)
    link.symlink_to(debug)
    program.rename(root / "app")
    script = f"mount -t tmpfs none /mnt; cp -a {root}/. /mnt; exec chroot /mnt /app"
    recorder = record(*NO_PROBE, "--", "unshare", "--mount", "sh", "-ec", script).wait()
    assert hottest(recorder) == (None if is_outside else "local")


@pytest.fixture
def debuginfod(tmp_path):
    """Serves a folder by debuginfod's protocol. The real server cannot be kept to loopback."""
    require(find_library("debuginfod"), "needs libdebuginfod1")
    (folder := tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", folder
        server.shutdown()


def test_debuginfod_is_asked_only_when_configured(record, split, debuginfod, tmp_path):
    program, debug = split("-O0")
    url, folder = debuginfod
    (served := folder / "buildid" / build_id(program)).mkdir(parents=True)
    shutil.copy(debug, served / "debuginfo")
    configured = os.environ | {
        "DEBUGINFOD_URLS": url,
        "DEBUGINFOD_CACHE_PATH": str(tmp_path / "cache"),
        "no_proxy": "127.0.0.1",
    }
    unconfigured = record(*NO_PROBE, "--", program).wait()
    assert hottest(unconfigured) is None
    later = perfmapctl(*unconfigured.where(), "report", "--json", env=configured)
    assert rows_of(later.stdout)[0]["symbol"] == "local"
    recorder = record(*NO_PROBE, "--", program, env=configured).wait()
    shutil.rmtree(served)
    shutil.rmtree(tmp_path / "cache")
    assert_has_lines(recorder)
