"""Compiles and attaches BPF programs, hands their descriptors to the recorder, and exits.

Usage: load.py SOCKET_FD all|pids PROGRAM...

A program is a folder beside this file, with its source in PROGRAM.c and its `Spec` in spec.py.

This runs under the system's Python, the only one that can import the distribution's bcc, and in a
process of its own, because LLVM never gives its memory back. It sends a JSON message for each
program, in order: {"variant": …, "names": […]}, with a descriptor for each name. At a failure it
sends {"cause": …, "cure": …} instead, and stops.
"""

import ctypes
import importlib
import json
import os
import re
import runpy
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
INITIAL_PID_NAMESPACE = 0xEFFFFFFC
STRUCTURES = (
    "task_struct signal_struct thread_info pt_regs pid_namespace pid upid ns_common mm_struct "
    "vm_area_struct maple_tree maple_range_64 maple_arange_64 rb_node file inode super_block "
    "nsproxy ipc_namespace cred task_exec_state css_set cgroup kernfs_node"
)


class Spec(NamedTuple):
    """How to compile and attach one program on this kernel, as its spec.py describes it."""

    variant: str  # tells the recorder which form of the program this kernel got
    defines: dict[str, int]
    map_headers: list[str]  # those that declare or use maps
    maps: list[str]  # those that the recorder needs
    perf_event_functions: list[str]  # the recorder attaches these to its own events
    tracepoints: dict[str, str]  # by function, in the order of attaching


class UnavailableError(Exception):
    """A program cannot be loaded. The arguments are the cause and the cure."""


def import_bcc() -> Any:
    # First on the path, so that PyPI's unrelated `bcc` is not found instead.
    sys.path.insert(0, "/usr/lib/python3/dist-packages")
    try:
        return importlib.import_module("bcc.libbcc") and importlib.import_module("bcc")
    except (ImportError, OSError):
        raise UnavailableError(
            "bcc is not installed", "Install the distribution's: `apt install python3-bpfcc`"
        ) from None


def read_btf() -> Any:
    try:
        data = Path("/sys/kernel/btf/vmlinux").read_bytes()
    except OSError:
        raise UnavailableError(
            "this kernel has no BTF", "Use one built with CONFIG_DEBUG_INFO_BTF"
        ) from None
    return runpy.run_path(str(HERE / "btf.py"))["Btf"](data)


def offsets(btf: Any, program: str) -> list[str]:
    """Returns a definition for each AT_<struct>_<member> in the source that this kernel has."""
    paths = [*(HERE / "common").glob("*.h"), *(HERE / program).glob("*.[ch]")]
    source = "".join(path.read_text() for path in paths)
    found = []
    for structure, member in set(re.findall(rf"AT_({STRUCTURES.replace(' ', '|')})_(\w+)", source)):
        try:
            found.append(f"-DAT_{structure}_{member}={btf.offset(structure, member)}")
        except ValueError:
            continue  # another kernel's; the compiler says so if it is needed after all
    return found


def spec_of(program: str, btf: Any, follows_pids: bool) -> Spec:
    describe = runpy.run_path(str(HERE / program / "spec.py"))["describe"]
    return Spec(**describe(btf, follows_pids))


def shorten_kallsyms(btf: Any) -> None:
    """Shows bcc a short /proc/kallsyms, in a mount namespace that ends with this process.

    It reads every kernel symbol to learn of two, which is a third of its time.
    """
    libc = ctypes.CDLL(None)
    new_mounts, all_private, bind = 0x20000, ctypes.c_ulong(0x44000), ctypes.c_ulong(0x1000)
    if not btf.has_name("BPF_FUNC_probe_read_kernel") or libc.unshare(new_mounts):
        return
    if libc.mount(None, b"/", None, all_private, None) == 0:
        libc.mount(bytes(HERE / "shim/kallsyms"), b"/proc/kallsyms", None, bind, None)


def common_flags(machine: str, page_bytes: int, follows_pids: bool) -> list[str]:
    """Returns the compiler's flags that every program gets."""
    flags = ["-w", f"-I{HERE}", f"-DTARGET_{machine}", f"-DPAGE_BYTES={page_bytes}"]
    flags += ["-Xclang", "-disable-llvm-passes"]  # bcc runs the optimiser itself, and twice is slow
    if follows_pids:
        flags.append("-DFOLLOW_PIDS")
    if (namespace := os.stat("/proc/self/ns/pid").st_ino) != INITIAL_PID_NAMESPACE:
        flags.append(f"-DPID_NAMESPACE={namespace}u")
    return flags


def compile_program(bcc: Any, btf: Any, program: str, spec: Spec, flags: list[str]) -> Any:
    folder = HERE / program
    source = (folder / f"{program}.c").read_text()
    for header in spec.map_headers:  # bcc understands the methods of maps only in the main file
        source = source.replace(f'#include "{header}"', (folder / header).read_text())
    defines = [f"-D{name}={value}" for name, value in spec.defines.items()]
    os.environ["BCC_KERNEL_SOURCE"] = str(HERE / "shim")
    return bcc.BPF(text=source, cflags=[*flags, f"-I{folder}", *defines, *offsets(btf, program)])


def attach(bcc: Any, compiled: Any, function: str, tracepoint: str) -> int:
    loaded = compiled.load_func(function, bcc.BPF.RAW_TRACEPOINT)
    fd = int(bcc.libbcc.lib.bpf_attach_raw_tracepoint(loaded.fd, tracepoint.encode()))
    if fd < 0:
        raise UnavailableError(
            f"the kernel refused the tracepoint {tracepoint}", "Use one built with CONFIG_FTRACE"
        )
    return fd


def load(bcc: Any, compiled: Any, spec: Spec) -> dict[str, int]:
    """Loads and attaches a program. Returns descriptors, by the name of a map or a function."""
    fds = {}
    for name in spec.maps:
        fds[name] = bcc.libbcc.lib.bpf_table_fd(compiled.module, name.encode())
        if fds[name] < 0:
            raise UnavailableError(f"the probe has no map {name}", "Reinstall perfmapd")
    for name in spec.perf_event_functions:
        fds[name] = compiled.load_func(name, bcc.BPF.PERF_EVENT).fd
    for name, tracepoint in spec.tracepoints.items():
        fds[name] = attach(bcc, compiled, name, tracepoint)
    return fds


def send_programs(channel: socket.socket, programs: list[str], follows_pids: bool) -> None:
    bcc, btf = import_bcc(), read_btf()
    shorten_kallsyms(btf)
    flags = common_flags(os.uname().machine, os.sysconf("SC_PAGESIZE"), follows_pids)
    for program in programs:
        spec = spec_of(program, btf, follows_pids)
        fds = load(bcc, compile_program(bcc, btf, program, spec, flags), spec)
        message = json.dumps({"variant": spec.variant, "names": list(fds)})
        socket.send_fds(channel, [message.encode()], list(fds.values()))


def send_failure(channel: socket.socket, cause: str, cure: str) -> None:
    channel.send(json.dumps({"cause": cause, "cure": cure}).encode())


def main() -> None:
    fd, mode, *programs = sys.argv[1:]
    channel = socket.socket(fileno=int(fd))
    try:
        send_programs(channel, programs, follows_pids=mode == "pids")
    except UnavailableError as error:
        send_failure(channel, *error.args)
    except Exception as error:  # bcc raises nothing narrower
        cause = f"bcc could not load the probe ({error})"
        send_failure(channel, cause, "It needs Linux 5.4 and the right to use BPF")
    os._exit(0)  # bcc's own exit handler would only spend time


if __name__ == "__main__":
    main()
