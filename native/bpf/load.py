"""Compile and attach the probe, hand its descriptors to the recorder, and exit.

Usage: load.py SOCKET_FD all|pids

This runs under the system's Python, the only one that can import the distribution's bcc, and in a
process of its own, because LLVM never gives its memory back. It sends one message: the name of the
hook, with the descriptors of MAPS, for `pids` of the filter of samples, and then of the
attachments; or else, with none, the cause of the failure, a NUL, and its cure.
"""

import ctypes
import importlib
import os
import re
import runpy
import socket
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
INITIAL_PID_NAMESPACE = 0xEFFFFFFC
STRUCTURES = (
    "task_struct signal_struct thread_info pt_regs pid_namespace pid upid ns_common mm_struct "
    "vm_area_struct maple_tree maple_range_64 maple_arange_64 rb_node file inode super_block "
    "nsproxy ipc_namespace cred task_exec_state css_set cgroup kernfs_node"
)
MAPS = (b"reports", b"bells", b"cgroup_migrations", b"targets", b"missed")
PROCESS_HOOKS = {
    "forked": "sched_process_fork",
    "loaded": "sched_process_exec",
    "exited": "sched_process_exit",
}
LOCK_HOOKS = {
    "released": "mmap_lock_released",
    "searched": "vm_unmapped_area",
    "acquired": "mmap_lock_acquire_returned",  # last, so that no call is begun and never finished
}
SYSCALL_HOOKS = {"returned": "sys_exit", "entered": "sys_enter"}


class UnavailableError(Exception):
    """Its arguments are the cause and the cure."""


def import_bcc() -> Any:
    # First on the path, so that PyPI's unrelated `bcc` cannot stand in for it.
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


def offsets(btf: Any) -> list[str]:
    """A definition for each AT_<struct>_<member> in the source that this kernel has."""
    source = "".join(path.read_text() for path in HERE.glob("*.[ch]"))
    found = []
    for structure, member in set(re.findall(rf"AT_({STRUCTURES.replace(' ', '|')})_(\w+)", source)):
        try:
            found.append(f"-DAT_{structure}_{member}={btf.offset(structure, member)}")
        except ValueError:
            continue  # another kernel's; the compiler says so if it is needed after all
    return found


def can_hook_the_lock(btf: Any) -> bool:
    """From Linux 5.15. The variable lets a newer kernel be treated as an older."""
    needs = ["BPF_FUNC_task_pt_regs", *(f"btf_trace_{name}" for name in LOCK_HOOKS.values())]
    return os.environ.get("PERFMAPD_PROBE_HOOK") != "syscalls" and all(map(btf.has_name, needs))


def shorten_kallsyms(btf: Any) -> None:
    """bcc reads every kernel symbol to learn of two, which is a third of its time.

    If we may, we show it a list of just those, in a mount namespace that ends with this process.
    """
    libc = ctypes.CDLL(None)
    new_mounts, all_private, bind = 0x20000, ctypes.c_ulong(0x44000), ctypes.c_ulong(0x1000)
    if not btf.has_name("BPF_FUNC_probe_read_kernel") or libc.unshare(new_mounts):
        return
    if libc.mount(None, b"/", None, all_private, None) == 0:
        libc.mount(bytes(HERE / "shim/kallsyms"), b"/proc/kallsyms", None, bind, None)


def attach(bcc: Any, program: Any, function: str, tracepoint: str) -> int:
    loaded = program.load_func(function, bcc.BPF.RAW_TRACEPOINT)
    fd = int(bcc.libbcc.lib.bpf_attach_raw_tracepoint(loaded.fd, tracepoint.encode()))
    if fd < 0:
        raise UnavailableError(
            f"the kernel refused the tracepoint {tracepoint}", "Use one built with CONFIG_FTRACE"
        )
    return fd


def hooks_of(btf: Any) -> dict[str, str]:
    """The tracepoint for each function."""
    hooks = PROCESS_HOOKS | (LOCK_HOOKS if can_hook_the_lock(btf) else SYSCALL_HOOKS)
    if btf.has_name("btf_trace_cgroup_attach_task"):
        hooks["moved"] = "cgroup_attach_task"
    return hooks


def compile_for(bcc: Any, btf: Any, machine: str, page_bytes: int, follow_pids: bool) -> Any:
    under_lock = can_hook_the_lock(btf)
    flags = [
        *("-w", f"-I{HERE}", f"-DTARGET_{machine}", *offsets(btf)),
        *("-Xclang", "-disable-llvm-passes"),  # bcc runs the optimiser itself, and twice is slow
        f"-DPAGE_BYTES={page_bytes}",
        f"-DUNDER_LOCK={int(under_lock)}",
    ]
    if under_lock:
        flags.append(f"-DLOCK_ARGUMENTS={btf.tracepoint_arguments(LOCK_HOOKS['acquired'])}")
    if follow_pids:
        flags.append("-DFOLLOW_PIDS")
    if (namespace := os.stat("/proc/self/ns/pid").st_ino) != INITIAL_PID_NAMESPACE:
        flags.append(f"-DPID_NAMESPACE={namespace}u")
    os.environ["BCC_KERNEL_SOURCE"] = str(HERE / "shim")
    shorten_kallsyms(btf)
    # bcc understands the methods of maps only in the main file.
    pending, main_file = ((HERE / name).read_text() for name in ("pending.h", "unmaps.c"))
    return bcc.BPF(text=main_file.replace('#include "pending.h"', pending), cflags=flags)


def load(follow_pids: bool) -> tuple[str, list[int]]:
    bcc, btf = import_bcc(), read_btf()
    program = compile_for(bcc, btf, os.uname().machine, os.sysconf("SC_PAGESIZE"), follow_pids)
    table = bcc.libbcc.lib.bpf_table_fd
    fds = [table(program.module, name) for name in MAPS]
    if follow_pids:
        fds.append(program.load_func("sampled", bcc.BPF.PERF_EVENT).fd)
    fds += [attach(bcc, program, *hook) for hook in hooks_of(btf).items()]
    return "lock" if can_hook_the_lock(btf) else "syscalls", fds


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        hook, fds = load(follow_pids=sys.argv[2] == "pids")
        socket.send_fds(channel, [hook.encode()], fds)
    except UnavailableError as error:
        channel.send("\0".join(error.args).encode())
    except Exception as error:  # bcc raises nothing narrower
        reason = (
            f"bcc could not load the probe ({error})\0It needs Linux 5.4 and the right to use BPF"
        )
        channel.send(reason.encode())
    os._exit(0)  # bcc's own exit handler would only spend time


if __name__ == "__main__":
    main()
