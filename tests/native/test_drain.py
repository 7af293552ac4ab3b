"""The ring parser and the sample blocks, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import re
from pathlib import Path

import pytest

from harness import ROOT, output, require_program

SOURCE = Path(__file__).with_name("drain_test.c")
STRICT = ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'native'}"]
DRAIN = [path for path in (ROOT / "native").glob("*.c") if not path.name.startswith("elf_")]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    require_program("cc")
    program = tmp_path_factory.mktemp("native") / "drain_test"
    sanitize = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    output("cc", *STRICT, *sanitize, SOURCE, *DRAIN, "-pthread", "-lzstd", "-lz", "-o", program)
    return program


@pytest.mark.parametrize("case", re.findall(r"^ +CASE\((\w+)\)", SOURCE.read_text(), re.MULTILINE))
def test_drain(program, case):
    # Older sanitizers crash at random under the wider address randomisation of newer kernels.
    assert output("setarch", "-R", program, case) == "ok\n"
