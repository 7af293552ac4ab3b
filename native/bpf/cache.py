"""Keeps compiled programs in files, so that a later start on this boot needs no compiler."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

_MOST_FILES = 16  # each pid namespace needs its own


def key_of(sources: Path, *settings: object) -> str:
    """Names all that a program is compiled from. The boot stands for what BTF does not say."""
    digest = hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    digest.update(repr(settings).encode())
    with suppress(OSError):  # then compiling will say that it has none
        digest.update(Path("/sys/kernel/btf/vmlinux").read_bytes())
    for path in sorted(sources.rglob("*")):
        if path.suffix in (".c", ".h", ".py"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def read(folder: str, key: str) -> Any:
    """Returns what was kept under a key, or None. Nobody else may have been able to write it."""
    with suppress(OSError, ValueError):
        fd = os.open(Path(folder, f"bpf-{key}"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(fd, "rb") as file:
            found = os.fstat(fd)
            if found.st_uid == os.geteuid() and not found.st_mode & 0o022:
                checksum, _, text = (file.read() or b"").partition(b"\n")
                return json.loads(text) if checksum == _checksum(key, text) else None
    return None


def write(folder: str, key: str, value: object) -> None:
    """Keeps a value if it can, and drops the oldest."""
    text = json.dumps(value).encode()
    with suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(prefix="bpf-", dir=folder, delete=False) as file:
            file.write(_checksum(key, text) + b"\n" + text)
        os.rename(file.name, Path(folder, f"bpf-{key}"))
        for path in sorted(Path(folder).glob("bpf-*"), key=os.path.getmtime)[:-_MOST_FILES]:
            path.unlink()


def _checksum(key: str, text: bytes) -> bytes:
    return hashlib.sha256(key.encode() + text).hexdigest().encode()
