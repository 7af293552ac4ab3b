"""Recognising CPython in a file, and decoding the texts of its functions."""

import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfmapd.model.events import Function
from perfmapd.native import records
from perfmapd.native.runtimes.python import Shortfall
from perfmapd.runtimes.python.builds import layouts, recognise
from perfmapd.store.journal import decode_entry
from perfmapd.store.totals import JAVA_SHORTFALLS, PYTHON_SHORTFALLS

MINOR = sys.version_info.minor


@cache
def own_python():
    maps = Path("/proc/self/maps").read_text().split()
    library = sysconfig.get_config_var("INSTSONAME")
    return Path(
        next((word for word in maps if word.endswith(library)), sys.executable)
    ).read_bytes()


def build_in(content):
    found = recognise(lambda size, offset: bytes(content[offset : offset + size]))
    return found and found[0]


def test_the_running_python_is_recognised():
    build = build_in(own_python())
    assert (build.shortfall, build.minor) == (Shortfall.NONE, MINOR)
    assert build.layout.keys() == layouts()[9]["fixed"].keys()
    assert min(build.runtime, *build.evaluator) > 0


def test_neither_another_program_nor_an_extension_module_is_taken_for_python():
    import _cffi_backend

    for path in ("/bin/sh", _cffi_backend.__file__, __file__):
        assert build_in(Path(path).read_bytes()) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (f".cpython-3{MINOR}-".encode(), b".cpython-399-"),
        (f".cpython-3{MINOR}-".encode(), b".cpython-310-"),
        (sys.hexversion.to_bytes(8, "little"), (sys.hexversion - 0x4F).to_bytes(8, "little")),
    ],
    ids=["later", "at odds with Py_Version", "an alpha"],
)
def test_a_version_that_is_in_doubt_is_not_read(old, new):
    assert build_in(own_python().replace(old, new)).shortfall is Shortfall.UNKNOWN_VERSION


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(-3000, 1000), st.binary(min_size=1, max_size=8)), max_size=9))
def test_damage_to_pythons_headers_never_throws_or_gives_another_version(harms):
    content = bytearray(own_python())
    for at, harm in harms:
        content[at % len(content) : at % len(content) + len(harm)] = harm
    build = build_in(content)
    assert not build or build.shortfall or build.minor == MINOR


def function_of(name, width, file=b""):
    values = 7, len(name), width, 1, 0
    return decode_entry((records.FUNCTION, 0, 0, 0, 0, 5, *values), [name + file])


@given(st.text(max_size=50))
def test_a_name_is_decoded_from_whichever_width_python_keeps_it_in(name):
    widest = max(map(ord, name), default=0)
    width = 1 if widest < 0x100 else 2 if widest < 0x10000 else 4
    characters = b"".join(ord(character).to_bytes(width, "little") for character in name)
    assert function_of(characters, width, b"caf\xe9.py") == Function(5, 7, name, "café.py", 0)


@given(st.binary(max_size=64), st.sampled_from([1, 2, 4]))
def test_any_characters_give_text_that_can_be_stored(characters, width):
    name = function_of(characters[: len(characters) // width * width], width).name
    assert name.encode().decode() == name


def test_a_name_that_was_cut_says_so_and_an_undecodable_byte_reads_as_in_a_traceback():
    assert function_of(b"x" * records.LONGEST_FUNCTION_TEXT, 1).name.endswith("xx…")
    assert function_of(b"a\0\xe9\xdc", 2).name == "a\\udce9"


def test_every_shortfall_has_its_meaning():
    assert {*PYTHON_SHORTFALLS, *JAVA_SHORTFALLS} == {s.name.lower() for s in Shortfall if s}
