"""Compiles and attaches BPF programs, hands their descriptors to the recorder, and exits.

Usage: load.py SOCKET_FD all|pids|cgroup PROGRAM...

A program is a folder beside this file, with its source in PROGRAM.c. Its spec.py lists the forms
that it can take, and gives a `Spec` for each. The first form that the kernel accepts is used.

This runs under the system's Python, the only one that can import the distribution's bcc, and in a
process of its own, because LLVM never gives its memory back. So it must keep to Python 3.9 and
bcc 0.18. It sends a JSON message for each program, in order: {"form": …, "names": […],
"refusals": […]}, with a descriptor for each name. At a failure it sends {"cause": …, "cure": …,
"refusals": […]} instead, and stops. A refusal is a form, its cause, and the verifier's log.
"""

import ctypes
import importlib
import json
import os
import re
import resource
import runpy
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
HOOKS = runpy.run_path(str(HERE / "hooks.py"))
INITIAL_PID_NAMESPACE = 0xEFFFFFFC
LOG_CHARACTERS = 2000  # that are kept, from its end
STRUCTURES = (
    "task_struct signal_struct thread_info pt_regs pid_namespace pid upid ns_common mm_struct "
    "vm_area_struct maple_tree maple_range_64 maple_arange_64 rb_node file inode super_block "
    "nsproxy ipc_namespace cred task_exec_state css_set cgroup kernfs_node backing_file path "
    "dentry qstr fs_struct mount vfsmount"
)


class Spec(NamedTuple):
    """How to compile and attach one form of a program, as its spec.py describes it."""

    defines: dict[str, int]
    map_headers: list[str]  # those that declare or use maps
    maps: list[str]  # those that the recorder needs
    perf_event_functions: list[str]  # the recorder attaches these to its own events
    hooks: list[tuple[str, str, str]]  # function, kind of hook and place, in the order of attaching


class UnavailableError(Exception):
    """A program cannot be loaded. The arguments are the cause and the cure."""


def import_bcc() -> Any:
    sys.path.sort(key=lambda path: path.startswith("/usr/local/"))  # PyPI has an unrelated `bcc`
    try:
        return importlib.import_module("bcc.libbcc") and importlib.import_module("bcc")
    except (ImportError, OSError):
        raise UnavailableError(
            "bcc is not installed", "Run `apt install python3-bpfcc`, or `dnf install python3-bcc`"
        ) from None


def read_btf() -> Any:
    try:
        data = Path("/sys/kernel/btf/vmlinux").read_bytes()
    except OSError:
        raise UnavailableError(
            "this kernel has no BTF", "Use one built with CONFIG_DEBUG_INFO_BTF"
        ) from None
    try:
        return runpy.run_path(str(HERE / "btf.py"))["Btf"](data)
    except ValueError:
        raise UnavailableError("this kernel's BTF cannot be read", "Use a stock kernel") from None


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


def common_flags(machine: str, page_bytes: int, scope: str) -> list[str]:
    """Returns the compiler's flags that every program gets."""
    flags = ["-w", f"-I{HERE}", f"-DTARGET_{machine}", f"-DPAGE_BYTES={page_bytes}"]
    flags += ["-Xclang", "-disable-llvm-passes"]  # bcc runs the optimiser itself, and twice is slow
    if scope != "all":
        flags.append(f"-DFOLLOW_{scope.upper()}")
    if (namespace := os.stat("/proc/self/ns/pid").st_ino) != INITIAL_PID_NAMESPACE:
        flags.append(f"-DPID_NAMESPACE={namespace}u")
    return flags


def compile_program(bcc: Any, btf: Any, program: str, spec: Spec, flags: list[str]) -> Any:
    folder = HERE / program
    source = (folder / f"{program}.c").read_text()
    for header in spec.map_headers:  # bcc understands the methods of maps only in the main file
        source = source.replace(f'#include "{header}"', (folder / header).read_text(), 1)
    for header in spec.map_headers:
        source = source.replace(f'#include "{header}"', "")
    defines = [f"-D{name}={value}" for name, value in spec.defines.items()]
    os.environ["BCC_KERNEL_SOURCE"] = str(HERE / "shim")
    return bcc.BPF(text=source, cflags=[*flags, f"-I{folder}", *defines, *offsets(btf, program)])


def load(bcc: Any, btf: Any, compiled: Any, spec: Spec) -> dict[str, int]:
    """Loads and attaches a program. Returns descriptors, by the name of a map or a function.

    That of a function's hook has "hook:" before its name. After a failure, nothing is attached.
    """
    fds = {name: bcc.libbcc.lib.bpf_table_fd(compiled.module, name.encode()) for name in spec.maps}
    if min(fds.values()) < 0:
        raise UnavailableError("the probe lacks a map", "Reinstall perfmapd")
    for name in spec.perf_event_functions:
        fds[name] = HOOKS["load_function"]("perf_event", name, compiled.dump_func(name))
    with ExitStack() as on_failure:
        for name, kind, place in spec.hooks:
            target_id = btf.function_id(place) if kind == "fentry" else 0
            fds[name] = HOOKS["load_function"](kind, name, compiled.dump_func(name), target_id)
            fds[f"hook:{name}"] = hook = HOOKS["attach"](kind, fds[name], place)
            on_failure.callback(os.close, hook)
        on_failure.pop_all()
    return fds


def load_best_form(
    bcc: Any, btf: Any, program: str, scope: str, refusals: list[tuple[str, str, str]]
) -> tuple[str, dict[str, int]]:
    """Returns the first form that loads, and its descriptors. It adds the others to `refusals`."""
    flags = common_flags(os.uname().machine, os.sysconf("SC_PAGESIZE"), scope)
    specs = runpy.run_path(str(HERE / program / "spec.py"))
    for form in specs["forms"](btf):
        try:
            spec = Spec(**specs["describe"](form, btf, scope))
            return form, load(bcc, btf, compile_program(bcc, btf, program, spec, flags), spec)
        except UnavailableError:
            raise
        except HOOKS["RefusedError"] as error:
            cause, log = error.args
            refusals.append((form, cause, log[-LOG_CHARACTERS:]))
        except Exception as error:  # bcc raises nothing narrower
            refusals.append((form, str(error), ""))
    raise UnavailableError(
        f"no form of the probe could be loaded: {refusals[-1][1]}",
        "It needs Linux 5.4, with CONFIG_FTRACE, and the right to use BPF",
    )


def main() -> None:
    fd, scope, *programs = sys.argv[1:]
    channel = socket.socket(fileno=int(fd))
    with suppress(OSError, ValueError):  # before Linux 5.11, maps and programs are locked memory
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    refusals: list[tuple[str, str, str]] = []
    try:
        bcc, btf = import_bcc(), read_btf()
        shorten_kallsyms(btf)
        for program in programs:
            form, fds = load_best_form(bcc, btf, program, scope, refusals)
            message = json.dumps({"form": form, "names": list(fds), "refusals": refusals})
            socket.send_fds(channel, [message.encode()], list(fds.values()))
            refusals.clear()
    except Exception as error:
        is_foreseen = isinstance(error, UnavailableError)
        cause, cure = (
            error.args if is_foreseen else (f"the loader failed ({error})", "Reinstall perfmapd")
        )
        channel.send(json.dumps({"cause": cause, "cure": cure, "refusals": refusals}).encode())
    os._exit(0)  # bcc's own exit handler would only spend time


if __name__ == "__main__":
    main()
