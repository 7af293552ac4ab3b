"""Loads compiled BPF functions into the kernel, and attaches them.

bcc could, but it writes the verifier's log to stderr, and for fentry it needs a libbpf that can
read the kernel's BTF, which one that is older than the kernel cannot.
"""

import ctypes
import os
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

_BPF, _PERF_EVENT_OPEN = {"x86_64": (321, 298), "aarch64": (280, 241)}[os.uname().machine]
_MAP_CREATE, _MAP_UPDATE, _PROG_LOAD = 0, 2, 5
_OBJ_GET_INFO_BY_FD, _RAW_TRACEPOINT_OPEN, _LINK_CREATE = 15, 17, 28
_PROGRAM_TYPES = {"kprobes": 2, "perf_event": 7, "tracepoint": 17, "fentry": 26, "iterator": 26}
ATTACH_TYPES = {"fentry": 24, "iterator": 28}  # of the kinds whose place is a function in the BTF
_IOC_SET_BPF = 0x40042408
_LOG_BYTES = (1 << 24) - 1  # the most that every kernel takes
_KPROBE_TYPE = Path("/sys/bus/event_source/devices/kprobe/type")

_libc = ctypes.CDLL(None, use_errno=True)


class RefusedError(Exception):
    """The kernel has refused a program. The arguments are the cause and the verifier's log."""


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _bpf(command: int, attributes: bytes) -> int:
    return _checked(_libc.syscall(_BPF, command, attributes, len(attributes)))


def describe_map(fd: int) -> "tuple[int, int, int, int, int, str]":
    """Gives a map's type, size of key and of value, number of entries, flags and name."""
    info = ctypes.create_string_buffer(40)  # of struct bpf_map_info, as far as its name
    _bpf(_OBJ_GET_INFO_BY_FD, struct.pack("=IIQ", fd, len(info), ctypes.addressof(info)))
    kind, _, key_size, value_size, entries, flags, name = struct.unpack("=6I16s", info.raw)
    return kind, key_size, value_size, entries, flags, name.rstrip(b"\0").decode()


def create_map(description: "tuple[int, int, int, int, int, str]") -> int:
    """Makes an empty map like one that was described."""
    return _bpf(_MAP_CREATE, struct.pack("=5I8x16s", *description[:5], description[5].encode()))


def set_element(fd: int, index: int, number: int) -> None:
    key, value = ctypes.c_uint32(index), ctypes.c_uint32(number)
    _bpf(_MAP_UPDATE, struct.pack("=I4xQQ8x", fd, ctypes.addressof(key), ctypes.addressof(value)))


def _load(
    kind: str, name: str, code: bytes, target_id: int, log: "ctypes.Array[ctypes.c_char] | None"
) -> int:
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"GPL")
    attributes = struct.pack(
        "=IIQQIIQ8x16s4xI36xI",  # of union bpf_attr, from prog_type to attach_btf_id
        *(_PROGRAM_TYPES[kind], len(code) // 8, ctypes.addressof(instructions)),
        ctypes.addressof(licence),
        *((1, len(log), ctypes.addressof(log)) if log else (0, 0, 0)),
        name.encode()[:15],
        *(ATTACH_TYPES.get(kind, 0), target_id),
    )
    return _bpf(_PROG_LOAD, attributes)


def load_function(kind: str, name: str, code: bytes, target_id: int = 0) -> int:
    """Has the kernel verify a function. For fentry, `target_id` is the hooked one's in the BTF."""
    try:
        return _load(kind, name, code, target_id, None)
    except OSError as error:
        cause = f"the kernel refused the function {name} ({error.strerror})"
    log = ctypes.create_string_buffer(_LOG_BYTES)  # only now, since writing it is slow
    try:
        return _load(kind, name, code, target_id, log)
    except OSError:
        raise RefusedError(cause, log.value.decode(errors="replace")) from None


def _attach_kprobe_to_any(program_fd: int, spellings: list[str]) -> int:
    for function in spellings[:-1]:
        with suppress(OSError):
            return _attach_kprobe(program_fd, function)
    return _attach_kprobe(program_fd, spellings[-1])


def _attach_kprobe(program_fd: int, function: str) -> int:
    name = ctypes.create_string_buffer(function.encode())
    # Of struct perf_event_attr: type, size and kprobe_func.
    attributes = struct.pack("=II48xQ8x", int(_KPROBE_TYPE.read_text()), 72, ctypes.addressof(name))
    everyone, first_cpu, no_group = -1, min(os.sched_getaffinity(0)), -1
    # The program runs on every CPU, whichever the event is on.
    with ExitStack() as on_failure:
        fd = _libc.syscall(
            _PERF_EVENT_OPEN, attributes, everyone, first_cpu, no_group, ctypes.c_long(0)
        )
        on_failure.callback(os.close, _checked(fd))
        _checked(_libc.ioctl(fd, _IOC_SET_BPF, program_fd))
        on_failure.pop_all()
    return int(fd)


def attach(kind: str, program_fd: int, place: str) -> int:
    """Attaches a loaded function, for as long as the descriptor that this returns is open."""
    name = ctypes.create_string_buffer(place.encode())
    try:
        if kind == "kprobes":
            return _attach_kprobe_to_any(program_fd, place.split())
        if kind == "iterator":
            return _bpf(_LINK_CREATE, struct.pack("=I4xI4x", program_fd, ATTACH_TYPES[kind]))
        tracepoint = ctypes.addressof(name) if kind == "tracepoint" else 0
        return _bpf(_RAW_TRACEPOINT_OPEN, struct.pack("=QI", tracepoint, program_fd))
    except OSError as error:
        raise RefusedError(f"the kernel refused a hook on {place} ({error.strerror})", "") from None
