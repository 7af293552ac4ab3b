"""Which runtime a process is, by the files that it maps, and what makes it name its code."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from perfmapd.model.mapping import undeleted


class Runtime(NamedTuple):
    """A runtime with a JIT, and how to have it name its code."""

    file: str  # a pattern for the name of its program or library
    advice: str  # may hold {pid}
    writes_snapshots: bool = False  # its whole perf map, when it is asked to
    while_alive: str = ""  # advice that needs no restart


JVM = Runtime(
    r"libjvm\.so",
    "A JVM is read with no flag, and `perfmapctl status` says why its stacks lack frames",
    writes_snapshots=True,
    while_alive="`jcmd {pid} Compiler.perfmap` names its present code from then on",
)
# One that may be embedded in another comes before it.
_RUNTIMES = [
    JVM,
    Runtime(
        r"_?(lib)?wasmtime.*",
        "Start wasmtime with --profile=jitdump, or set the profiler in its Config",
    ),
    Runtime(r"llvmjit\.so", "Set jit_profiling_support = on in PostgreSQL"),
    Runtime(r"libcoreclr\.so", "Start .NET with DOTNET_PerfMapEnabled=1"),
    Runtime(r"node(js)?|libnode\.so.*", "Start node with --perf-basic-prof or --perf-prof"),
    Runtime(r"deno", "Start deno with --v8-flags=--perf-basic-prof"),
    Runtime(r"beam\.smp", "Start erl with +JPperf true"),
    Runtime(r"libjulia\.so.*", "Start julia with ENABLE_JITPROFILING=1"),
    Runtime(r"(lib)?ruby[\d.]*(\.so.*)?", "Start ruby with --yjit-perf"),
    Runtime(r"opcache\.so", "Start PHP with opcache.jit_debug=0x10"),
    Runtime(r"(lib)?python3[\d.]*(\.so.*)?", "Start Python 3.12 or later with -X perf"),
]
_UNKNOWN = Runtime("", "Have its runtime write /tmp/perf-{pid}.map or a jitdump")


def runtime_of(paths: Iterable[bytes]) -> Runtime:
    names = {undeleted(path).rpartition(b"/")[2].decode("latin-1") for path in paths}
    fitting = (r for r in _RUNTIMES if any(re.fullmatch(r.file, name) for name in names))
    return next(fitting, _UNKNOWN)
