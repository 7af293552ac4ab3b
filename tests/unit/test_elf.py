import os
import random
import signal
import threading

import psutil
import pytest

from harness import NOBODY, output, require_program, require_root, wait_until
from perfmapd.symbols.elf import ElfNamer, UnreadableError


@pytest.fixture
def namer():
    yield (namer := ElfNamer(patience_seconds=3))
    namer.close()


@pytest.fixture
def library(build):
    return build("plugin.c", "-shared", "-fPIC", "-DNAME=alpha")


def names(namer, path, offsets):
    return [symbol for symbol, _ in namer.look_up(path, offsets)]


def names_in(namer, path):
    return set(names(namer, path, list(range(path.stat().st_size)))) - {None}


def worker():
    (found,) = (c for c in psutil.Process().children() if "elf_worker" in " ".join(c.cmdline()))
    return found


def test_the_worker_has_no_privileges(namer, library):
    require_root()
    assert "alpha" in names_in(namer, library)
    with open(f"/proc/{worker().pid}/status") as file:
        status = dict(line.split(":\t", 1) for line in file.read().splitlines())
    assert status["Uid"].split() == [str(NOBODY)] * 4
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], status["Groups"].strip()) == (
        0,
        "1",
        "",
    )


def test_a_worker_that_has_died_is_started_again(namer, library):
    names_in(namer, library)
    worker().kill()
    assert "alpha" in names_in(namer, library)


def test_a_worker_that_hangs_costs_one_file(namer, library, build):
    names_in(namer, library)
    hung = worker()
    hung.send_signal(signal.SIGSTOP)
    with pytest.raises(UnreadableError, match="too long"):
        names_in(namer, library)
    wait_until(lambda: not hung.is_running())
    assert "sixty" in names_in(namer, build("split.c"))


def test_threads_can_share_the_worker(namer, library):
    found = []
    threads = [
        threading.Thread(target=lambda: found.append(names_in(namer, library))) for _ in "abcd"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [names_in(namer, library)] * 4


def test_a_stripped_function_does_not_take_its_neighbours_name(namer, build, tmp_path):
    require_program("strip")
    output(
        "strip", "--strip-symbol=thirty", "-x", build("split.c"), "-o", part := tmp_path / "part"
    )
    offsets = list(range(part.stat().st_size))
    before = names(namer, build("split.c"), offsets)
    after = names(namer, part, offsets)
    assert "sixty" in after
    assert all(new in (old, None) for old, new in zip(before, after, strict=True))


def test_damaged_files_give_names_or_a_reason(namer, library, tmp_path):
    chance, original, outcomes = random.Random(1), library.read_bytes(), set()
    for number in range(300):
        data = bytearray(
            original[: chance.randrange(len(original))] if number % 5 == 0 else original
        )
        for _ in range(20):
            # The headers are at both ends.
            data[chance.randrange(-min(len(data), 3000), min(len(data), 600))] = chance.randrange(
                256
            )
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
