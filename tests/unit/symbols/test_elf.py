"""The ELF worker: its confinement, its recovery, and the names that it reads from odd files."""

import os
import platform
import random
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import NOBODY, output, require, require_program, require_root, wait_until
from perfmapd.symbols.elf import DebugFds, UnreadableError


@pytest.fixture
def library(build):
    return build("plugin.c", "-shared", "-fPIC", "-DNAME=alpha")


def names(namer, path, offsets):
    return [answer.symbol for answer in namer.look_up(path, offsets)]


def all_names(namer, path):
    return set(names(namer, path, list(range(path.stat().st_size)))) - {None}


def worker():
    (found,) = (c for c in psutil.Process().children() if "elf_worker" in " ".join(c.cmdline()))
    return found


def test_the_worker_has_no_privileges(namer, library):
    require_root()
    assert "alpha" in all_names(namer, library)
    with open(f"/proc/{worker().pid}/status") as file:
        status = dict(line.split(":\t", 1) for line in file.read().splitlines())
    assert status["Uid"].split() == [str(NOBODY)] * 4
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], status["Groups"].strip()) == (
        0,
        "1",
        "",
    )


def test_a_worker_that_has_died_is_started_again(namer, library):
    all_names(namer, library)
    worker().kill()
    assert "alpha" in all_names(namer, library)


def test_a_worker_that_hangs_costs_one_file(namer, library, build):
    all_names(namer, library)
    hung = worker()
    hung.send_signal(signal.SIGSTOP)
    with pytest.raises(UnreadableError, match="too long"):
        all_names(namer, library)
    wait_until(lambda: not hung.is_running())
    assert "sixty" in all_names(namer, build("split.c"))


def test_threads_can_share_the_worker(namer, library):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: all_names(namer, library), range(4)))
    assert "alpha" in found[0]
    assert found == [all_names(namer, library)] * 4


def test_a_stripped_function_does_not_take_its_neighbours_name(namer, build, tmp_path):
    require_program("strip")
    output(
        "strip", "--strip-symbol=thirty", "-x", build("split.c"), "-o", part := tmp_path / "part"
    )
    offsets = list(range(part.stat().st_size))
    before = names(namer, build("split.c"), offsets)
    after = names(namer, part, offsets)
    assert ("thirty" in before, "thirty" in after, "sixty" in after) == (True, False, True)
    assert all(new in (old, None) for old, new in zip(before, after, strict=True))


def test_damaged_files_give_names_or_a_reason(namer, library, tmp_path):
    chance, original, outcomes = random.Random(1), library.read_bytes(), set()
    for number in range(300):
        data = bytearray(
            original[: chance.randrange(len(original))] if number % 5 == 0 else original
        )
        for _ in range(20):
            # The headers are at both ends.
            byte = chance.randrange(256)
            data[chance.randrange(-min(len(data), 3000), min(len(data), 600))] = byte
        (path := tmp_path / str(number)).write_bytes(data)
        try:
            outcomes.add(len(names(namer, path, [0, 0x1100, 2**64 - 1])))
        except UnreadableError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}


def test_a_fifo_in_a_recording_does_not_block(namer, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(UnreadableError):
        names(namer, tmp_path / "fifo", [0])


@pytest.mark.parametrize(
    "flags",
    [
        "-pie",
        "-no-pie -Wl,-z,now",
        "-pie -fcf-protection -Wl,-z,ibtplt",
        "-pie -fuse-ld=lld",
        "-m32 -pie",
        "-m32 -no-pie",
    ],
)
def test_plt_entries_have_the_names_that_objdump_gives(namer, build, flags):
    require_program("objdump")
    require(platform.machine() == "x86_64" or "-m32" not in flags, "needs x86_64")
    program = build("split.c", *flags.split())
    found = re.findall(r"<(\w+@plt)> \(File Offset: (\w+)\):", output("objdump", "-dF", program))
    assert len(found) >= 2
    for within in (0, 5):
        offsets = [int(offset, 16) + within for _, offset in found]
        assert names(namer, program, offsets) == [name for name, _ in found]


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_a_file_with_no_section_headers_has_its_dynamic_symbols(namer, build, tmp_path, style):
    data = bytearray(build("split.c", "-rdynamic", f"-Wl,--hash-style={style}").read_bytes())
    data[40:48], data[60:64] = bytes(8), bytes(4)
    (path := tmp_path / "bare").write_bytes(data)
    assert {"sixty", "thirty", "ten", "main"} <= all_names(namer, path)


def test_damaged_dwarf_and_debug_files_cost_no_symbols(namer, build, tmp_path):
    chance, original = random.Random(2), build("inlined.c", "-g", "-rdynamic")
    offsets = list(range(0x1000, 0x1200, 3))
    for number in range(60):
        data = bytearray(original.read_bytes())
        for _ in range(30):
            data[chance.randrange(0x3000, len(data))] = chance.randrange(256)
        (debug := tmp_path / "debug").write_bytes(data)
        path = shutil.copy(original, tmp_path / str(number))
        with debug.open("rb") as file:
            answers = namer.look_up(path, offsets, DebugFds(file.fileno()), lines=True)
        assert any(answer.symbol for answer in answers)
        debug.unlink()
