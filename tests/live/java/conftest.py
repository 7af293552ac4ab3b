import pytest

from harness import output, require_root
from hotspot import SOURCES, tool


@pytest.fixture(scope="session")
def classes(public):
    """The options with which java finds the compiled programs, and leaves no file behind."""
    require_root()
    output(tool("17", "javac"), "-nowarn", "-d", public / "classes", *SOURCES.glob("*.java"))
    return "-XX:+PerfDisableSharedMem", "-cp", public / "classes"
