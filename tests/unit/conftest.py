import pytest

from perfmapd.symbols.elf import ElfNamer


@pytest.fixture
def namer():
    yield (namer := ElfNamer(timeout_seconds=3))
    namer.close()
