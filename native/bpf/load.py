"""Compiles and attaches BPF programs, hands their descriptors to the recorder, and exits.

Usage: load.py SOCKET_FD CACHE_FOLDER PROGRAM[:all|:pids|:cgroup]...

A program is a folder beside this file, with its source in PROGRAM.c. Its spec.py lists the forms
that it can take, and gives a `Spec` for each. The first form that the kernel accepts is used. If
that is the best, it is kept compiled in CACHE_FOLDER, unless that is empty. A program that chooses
among processes is given its scope.

This runs under the system's Python, the only one that can import the distribution's bcc, and in a
process of its own, because LLVM never gives its memory back. So it must keep to Python 3.9 and
bcc 0.18. It sends a JSON message for each program, in order: {"form": …, "names": […],
"refusals": […]}, with a descriptor for each name. At a failure it sends {"cause": …, "cure": …,
"refusals": […]} instead. A refusal is a form, its cause, and the verifier's log.
"""

import ctypes
import importlib
import json
import os
import re
import resource
import runpy
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
HOOKS = runpy.run_path(str(HERE / "hooks.py"))
CACHE = runpy.run_path(str(HERE / "cache.py"))
LOAD_MAP = b"\x18\x01"  # the opcode, and the source register, of an instruction that names a map
JUMP, RESULT_IS_ZERO, EXIT = 0x05, b"\xb7" + bytes(7), b"\x95" + bytes(7)
INITIAL_PID_NAMESPACE = 0xEFFFFFFC
LOG_CHARACTERS = 2000  # that are kept, from its end
STRUCTURES = (
    "task_struct signal_struct thread_info pt_regs pid_namespace pid upid ns_common mm_struct "
    "vm_area_struct maple_tree maple_range_64 maple_arange_64 rb_node file inode super_block "
    "nsproxy ipc_namespace cred task_exec_state css_set cgroup kernfs_node backing_file path "
    "dentry qstr fs_struct mount vfsmount thread_struct perf_event hw_perf_event "
    "hrtimer_clock_base hrtimer_cpu_base hrtimer bpf_perf_event_data_kern cgroup_subsys_state"
)

Refusal = tuple[str, str, str]
Hook = tuple[str, str, str, int]  # a function, the kind of hook, its place and the place's BTF id


class Spec(NamedTuple):
    """How to compile and attach one form of a program, as its spec.py describes it."""

    defines: dict[str, int]
    map_headers: list[str]  # those that declare or use maps
    maps: list[str]  # those that the recorder needs
    perf_event_functions: list[str]  # the recorder attaches these to its own events
    hooks: list[tuple[str, str, str]]  # function, kind of hook and place, in the order of attaching
    steps: Sequence[str] = ()  # functions that the others reach by tail calls, in the map `steps`
    stack_takers: Sequence[str] = ()  # hooks that go on to a reader of frames, by a tail call
    own_maps: Sequence[str] = ()  # of a reader: those that its copies do not share
    borrowed_maps: Sequence[str] = ()  # those that it shares with an earlier program


class Compiled(NamedTuple):
    """A form of a program, as plain values that can be loaded without bcc."""

    form: str
    maps: list[Any]  # a description of each
    named_maps: dict[str, int]  # indexes in `maps`, of those that the recorder needs
    code: dict[str, str]  # by function, in hex. A map is given by its index
    perf_event_functions: list[str]
    hooks: list[Hook]
    steps: Sequence[str]
    stack_takers: Sequence[str]
    own_maps: Sequence[int]  # indexes in `maps`
    borrowed_maps: dict[str, int]  # likewise


class Earlier(NamedTuple):
    """What the programs that have been loaded so far offer to the next."""

    stack_takers: list[Hook]
    fds: dict[str, int]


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
    found, structures = [], "|".join(sorted(STRUCTURES.split(), key=len, reverse=True))
    for structure, member in set(re.findall(rf"AT_({structures})_(\w+)", source)):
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
    if scope not in ("", "all"):
        flags.append(f"-DFOLLOW_{scope.upper()}")
    if scope and (namespace := os.stat("/proc/self/ns/pid").st_ino) != INITIAL_PID_NAMESPACE:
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


def with_maps_renumbered(code: bytes, number_for: Callable[[int], int]) -> bytes:
    instructions = [bytearray(code[at : at + 8]) for at in range(0, len(code), 8)]
    for instruction in instructions:
        if bytes([instruction[0], instruction[1] >> 4]) == LOAD_MAP:
            number = number_for(int.from_bytes(instruction[4:], "little"))
            instruction[4:] = number.to_bytes(4, "little")
    return b"".join(instructions)


def extract(bcc: Any, btf: Any, form: str, module: Any, spec: Spec) -> Compiled:
    """Takes a program out of bcc."""
    indexes: dict[int, int] = {}  # by descriptor

    def index_of(fd: int) -> int:
        if fd < 0:
            raise UnavailableError("the probe lacks a map", "Reinstall perfmapd")
        return indexes.setdefault(fd, len(indexes))

    def indexes_by_name(names: Sequence[str]) -> dict[str, int]:
        table_fd = bcc.libbcc.lib.bpf_table_fd
        return {name: index_of(table_fd(module.module, name.encode())) for name in names}

    named_maps, borrowed_maps = indexes_by_name(spec.maps), indexes_by_name(spec.borrowed_maps)
    functions = [*spec.perf_event_functions, *spec.steps, *(name for name, _, _ in spec.hooks)]
    code = {
        name: with_maps_renumbered(module.dump_func(name), index_of).hex() for name in functions
    }
    hooks = [
        (name, kind, place, btf.function_id(place) if kind in HOOKS["ATTACH_TYPES"] else 0)
        for name, kind, place in spec.hooks
    ]
    own_maps = list(indexes_by_name(spec.own_maps).values())
    maps = list(map(HOOKS["describe_map"], indexes))
    lists = spec.perf_event_functions, hooks, spec.steps, spec.stack_takers, own_maps
    return Compiled(form, maps, named_maps, code, *lists, borrowed_maps)


def returning_zero(code: bytes) -> bytes:
    """Makes a function return 0 wherever it exits, as one on a hook must."""
    instructions = [code[at : at + 8] for at in range(0, len(code), 8)]
    for index, instruction in enumerate(instructions):
        if instruction == EXIT:
            instructions[index] = struct.pack("<BBhi", JUMP, 0, len(instructions) - index - 1, 0)
    return b"".join([*instructions, RESULT_IS_ZERO, EXIT])


def code_using(compiled: Compiled, maps: list[int]) -> dict[str, bytes]:
    return {
        name: with_maps_renumbered(bytes.fromhex(text), maps.__getitem__)
        for name, text in compiled.code.items()
    }


def load_entries(
    compiled: Compiled, maps: list[int], kind: str = "perf_event", target_id: int = 0
) -> dict[str, int]:
    """Loads the functions that are on no hook. Returns their descriptors, and the named maps'."""
    fds = {name: maps[index] for name, index in compiled.named_maps.items()}
    code = code_using(compiled, maps)

    def load_function(name: str) -> int:
        own = code[name] if kind == "perf_event" else returning_zero(code[name])
        return int(HOOKS["load_function"](kind, name, own, target_id))

    fds |= {name: load_function(name) for name in compiled.perf_event_functions}
    for index, name in enumerate(compiled.steps):
        HOOKS["set_element"](fds["steps"], index, load_function(name))
    return fds


def load_copy(compiled: Compiled, maps: list[int], hook: Hook) -> dict[str, int]:
    """Loads a reader again for a hook, which can call only a program of its own kind.

    It needs maps of its own too, since a sample may interrupt it.
    """
    function, kind, _, target_id = hook
    maps = list(maps)
    for index in compiled.own_maps:
        maps[index] = HOOKS["create_map"](compiled.maps[index])
    fds = load_entries(compiled, maps, kind, target_id)
    shared = {name for name, index in compiled.named_maps.items() if index not in compiled.own_maps}
    return {f"{function}:{name}": fd for name, fd in fds.items() if name not in shared}


def load(compiled: Compiled, earlier: Earlier) -> dict[str, int]:
    """Loads and attaches a program. Returns descriptors, by the name of a map or a function.

    That of a function's hook has "hook:" before its name, and those of a copy have the name of the
    hook that it is for. After a failure, nothing is attached.
    """
    borrowed = {index: earlier.fds[name] for name, index in compiled.borrowed_maps.items()}
    maps = [
        borrowed[index] if index in borrowed else HOOKS["create_map"](description)
        for index, description in enumerate(compiled.maps)
    ]
    fds = load_entries(compiled, maps)
    if compiled.steps:  # only a reader has those
        for stack_taker in earlier.stack_takers:
            fds |= load_copy(compiled, maps, stack_taker)
    code = code_using(compiled, maps)
    with ExitStack() as on_failure:
        for name, kind, place, target_id in compiled.hooks:
            fds[name] = HOOKS["load_function"](kind, name, code[name], target_id)
            fds[f"hook:{name}"] = hook = HOOKS["attach"](kind, fds[name], place)
            on_failure.callback(os.close, hook)
        on_failure.pop_all()
    return fds


@cache
def compiler() -> tuple[Any, Any]:
    """Returns bcc, and the kernel's BTF."""
    bcc, btf = import_bcc(), read_btf()
    shorten_kallsyms(btf)
    return bcc, btf


def load_best_form(
    program: str, flags: list[str], earlier: Earlier, refusals: list[Refusal]
) -> tuple[Compiled, dict[str, int]]:
    """Returns the first form that loads, and its descriptors. It adds the others to `refusals`."""
    bcc, btf = compiler()
    specs = runpy.run_path(str(HERE / program / "spec.py"))
    for form in specs["forms"](btf):
        try:
            spec = Spec(**specs["describe"](form, btf))
            module = compile_program(bcc, btf, program, spec, flags)
            compiled = extract(bcc, btf, form, module, spec)
            return compiled, load(compiled, earlier)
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


def load_or_compile(
    program: str, scope: str, folder: str, earlier: Earlier, refusals: list[Refusal]
) -> tuple[Compiled, dict[str, int]]:
    flags = common_flags(os.uname().machine, os.sysconf("SC_PAGESIZE"), scope)
    key = CACHE["key_of"](HERE, program, flags, os.environ.get("PERFMAPD_PROBE_HOOK"))
    if kept := folder and CACHE["read"](folder, key):
        with suppress(OSError, HOOKS["RefusedError"]):  # then compiling finds the cause
            return Compiled(*kept), load(Compiled(*kept), earlier)
    compiled, fds = load_best_form(program, flags, earlier, refusals)
    if folder and not refusals:  # a better form may be accepted next time
        CACHE["write"](folder, key, compiled)
    return compiled, fds


def send_program(
    channel: socket.socket, program: str, scope: str, folder: str, earlier: Earlier
) -> None:
    """Loads a program and, if it is a reader, a copy for each hook so far that takes stacks."""
    refusals: list[Refusal] = []
    try:
        compiled, fds = load_or_compile(program, scope, folder, earlier, refusals)
        earlier.stack_takers.extend(h for h in compiled.hooks if h[0] in compiled.stack_takers)
        earlier.fds.update(fds)
        message = json.dumps({"form": compiled.form, "names": list(fds), "refusals": refusals})
        socket.send_fds(channel, [message.encode()], list(fds.values()))
    except Exception as error:
        is_foreseen = isinstance(error, UnavailableError)
        cause, cure = (
            error.args if is_foreseen else (f"the loader failed ({error})", "Reinstall perfmapd")
        )
        channel.send(json.dumps({"cause": cause, "cure": cure, "refusals": refusals}).encode())


def main() -> None:
    fd, folder, *programs = sys.argv[1:]
    channel = socket.socket(fileno=int(fd))
    with suppress(OSError, ValueError):  # before Linux 5.11, maps and programs are locked memory
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    earlier = Earlier([], {})
    for program, _, scope in (argument.partition(":") for argument in programs):
        send_program(channel, program, scope, folder, earlier)
    os._exit(0)  # bcc's own exit handler would only spend time


if __name__ == "__main__":
    main()
