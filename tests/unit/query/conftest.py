import pytest

from kept import unpack


@pytest.fixture
def state(tmp_path):
    """A recording of format 1, with two runs of one segment each."""
    return unpack("format-1", tmp_path) / "state"
