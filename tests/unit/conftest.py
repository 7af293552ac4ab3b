import pytest

from perfmapd.symbols.elf import ElfNamer


@pytest.fixture
def namer():
    yield (namer := ElfNamer(patience_seconds=3))
    namer.close()
