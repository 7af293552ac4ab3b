"""Compile and attach the probe, hand its descriptors to the recorder, and exit.

Usage: load.py SOCKET_FD all|pids

This runs under the system's Python, the only one that can import the distribution's bcc, and in a
process of its own, because LLVM never gives its memory back. It sends one message: "ok" with the
descriptors of the maps `calls`, `targets` and `unfollowed` and then of the attachments, or else
the reason it could not.
"""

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
STRUCTURES = "task_struct signal_struct thread_info pt_regs pid_namespace pid upid ns_common"


class UnavailableError(Exception):
    pass


def import_bcc() -> Any:
    # First on the path, so that PyPI's unrelated `bcc` cannot stand in for it.
    sys.path.insert(0, "/usr/lib/python3/dist-packages")
    try:
        return importlib.import_module("bcc.libbcc") and importlib.import_module("bcc")
    except (ImportError, OSError):
        raise UnavailableError(
            "bcc is not installed. Install the distribution's: `apt install python3-bpfcc`"
        ) from None


def offsets(source: str) -> list[str]:
    """A definition for each AT_<struct>_<member> in the source that this kernel has."""
    try:
        data = Path("/sys/kernel/btf/vmlinux").read_bytes()
    except OSError:
        raise UnavailableError(
            "this kernel has no BTF. Use one built with CONFIG_DEBUG_INFO_BTF"
        ) from None
    btf = runpy.run_path(str(HERE / "btf.py"))["Btf"](data)
    found = []
    for structure, member in set(re.findall(rf"AT_({STRUCTURES.replace(' ', '|')})_(\w+)", source)):
        try:
            found.append(f"-DAT_{structure}_{member}={btf.offset(structure, member)}")
        except ValueError:
            continue  # another architecture's; the compiler says so if it is needed after all
    return found


def attach(bcc: Any, program: Any, function: str, tracepoint: str) -> int:
    loaded = program.load_func(function, bcc.BPF.RAW_TRACEPOINT)
    return int(bcc.libbcc.lib.bpf_attach_raw_tracepoint(loaded.fd, tracepoint.encode()))


def load(follow_pids: bool) -> list[int]:
    bcc = import_bcc()
    source = (HERE / "unmaps.c").read_text()
    flags = ["-w", f"-DTARGET_{os.uname().machine}", *offsets(source)]
    if follow_pids:
        flags.append("-DFOLLOW_PIDS")
    if (namespace := os.stat("/proc/self/ns/pid").st_ino) != INITIAL_PID_NAMESPACE:
        flags.append(f"-DPID_NAMESPACE={namespace}u")
    os.environ["BCC_KERNEL_SOURCE"] = str(HERE / "shim")
    program = bcc.BPF(text=source, cflags=flags)

    locked = attach(bcc, program, "locked_4", "mmap_lock_acquire_returned")
    if locked < 0:
        locked = attach(bcc, program, "locked_3", "mmap_lock_acquire_returned")
    attached = [locked]
    if follow_pids:
        attached.append(attach(bcc, program, "exited", "sched_process_exit"))
        attached.append(attach(bcc, program, "forked", "sched_process_fork"))
    if min(attached) < 0:
        raise UnavailableError("the kernel refused the probe's tracepoints. It needs Linux 5.15")
    table = bcc.libbcc.lib.bpf_table_fd
    return [
        table(program.module, name) for name in (b"calls", b"targets", b"unfollowed")
    ] + attached


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        socket.send_fds(channel, [b"ok"], load(follow_pids=sys.argv[2] == "pids"))
    except UnavailableError as error:
        channel.send(str(error).encode())
    except Exception as error:  # bcc raises nothing narrower
        reason = (
            f"bcc could not load the probe ({error}). It needs Linux 5.15 and the right to use BPF"
        )
        channel.send(reason.encode())
    os._exit(0)  # bcc's own exit handler would only spend time


if __name__ == "__main__":
    main()
