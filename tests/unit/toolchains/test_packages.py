"""Where a stripped binary's debug file is said to be."""

import json
import random
import struct
from pathlib import Path

import pytest

from harness import output, require, require_program
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.packages import origin_of


def origin(file, path):
    with open(file, "rb") as opened:
        return origin_of(Headers.of_file(opened.fileno()), str(path))


def with_note(program, folder, text):
    (folder / "note").write_bytes(struct.pack("<3I4s", 4, len(text), 0xCAFE1A7E, b"FDO") + text)
    output("objcopy", f"--add-section=.note.package={folder}/note", program, folder / "noted")
    return folder / "noted"


@pytest.mark.parametrize(
    ("name", "package"), [("sleep", "coreutils-dbgsym"), ("ldconfig", "libc-bin-dbgsym")]
)
def test_dpkg_says_whose_an_installed_binary_is(name, package):
    require_program("dpkg-query")
    path = next(filter(Path.exists, (Path("/usr", folder, name) for folder in ("bin", "sbin"))))
    found = origin(path, path)
    assert found.package == package
    require(found.server, "needs Debian or Ubuntu")
    assert found.server.startswith("https://debuginfod.")


def test_another_build_at_that_path_is_of_no_package(build):
    assert origin(build("split.c"), "/usr/bin/sleep")[1:] == (None, None)


def test_a_binary_from_another_distribution_goes_by_its_own_note(build, tmp_path):
    note = {"type": "rpm", "name": "nginx", "osCpe": "cpe:/o:fedoraproject:fedora:41"}
    note["debugInfoUrl"] = "https://elsewhere.invalid"
    found = origin(with_note(build("split.c"), tmp_path, json.dumps(note).encode()), "/usr/sbin/x")
    assert found[1:] == ("nginx-debuginfo", "https://debuginfod.fedoraproject.org")


def test_a_damaged_note_gives_no_advice_of_its_own(build, tmp_path):
    chance, sound = random.Random(7), b'{"type":"rpm","name":"a; b","os":["x"]}'
    for text in (sound, b"[1]", b"[" * 4000, *(chance.randbytes(40) for _ in range(10))):
        found = origin(with_note(build("split.c"), tmp_path, text), "/usr/sbin/x")
        assert (found.package, found.server) == (None, None)
