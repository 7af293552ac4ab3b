"""Says how to get a library that only some commands need."""

import sys

from perfmapd.errors import PerfmapdError

_PACKAGED_PYTHON = "/usr/lib/perfmapd/bin/python3"
_EXTRAS = f"/usr/local/lib/perfmapd/python3.{sys.version_info.minor}"
# The Debian package has every other inside it, or depends on it.
_CURES_IF_PACKAGED = {
    "numpy": "sudo apt install python3-numpy",
    # pyarrow refuses a numpy as old as Debian 12's.
    "pyarrow": f"sudo pip install --upgrade --target {_EXTRAS} numpy pyarrow",
}
_NAMES_ON_PYPI = {
    **{name: name for name in ("numpy", "pyarrow", "shtab", "textual", "urllib3", "zstandard")},
    "google": "protobuf",
    "opentelemetry": "opentelemetry-proto",
}


def lack_behind(error: BaseException) -> PerfmapdError | None:
    """Gives the message for an error, if its cause is that such a library is not installed."""
    module = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    if not (name := _NAMES_ON_PYPI.get(module.partition(".")[0])):
        return None
    cure = _CURES_IF_PACKAGED.get(name) if sys.executable == _PACKAGED_PYTHON else None
    return PerfmapdError(
        f"that needs the library {name}, which is not installed.\n"
        f"Get it with: {cure or f'{sys.executable} -m pip install {name}'}"
    )
