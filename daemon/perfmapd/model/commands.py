"""Command lines, which are kept as the kernel has them: each word with a NUL after it."""

import re
import shlex
from functools import lru_cache
from itertools import pairwise

LONGEST = 4096  # in bytes, as /proc gives one. The probe's are shorter
CUT = "…".encode()  # ends one that was longer than could be kept

_INTERPRETER = re.compile(
    r"(python|pypy|ruby|perl|php|lua)[\d.]*|node|deno|bun|java|dotnet|julia|luajit|(ba|da|z)?sh"
)
_SCRIPT = re.compile(
    r"[^-=][^=]*\.(py|[cm]?[jt]s|rb|pl|php|lua|jl|sh|jar|java|dll)"
    r"|([a-z]\w*\.)+[A-Z]\w*"  # a class of Java's
)
_BEFORE_CODE, _BEFORE_MODULE = ("-c", "-e", "--eval"), "-m"
_BEFORE_LIBRARY = ("-cp", "-classpath", "--class-path", "--module-path", "-r", "--require")


def format_command(words: bytes) -> str:
    """Writes the words as a shell would take them. A title that a server gave itself is one."""
    texts = words.rstrip(b"\0").decode(errors="backslashreplace").split("\0")
    return texts[0] if len(texts) == 1 else shlex.join(texts)


@lru_cache(4096)
def program_of(comm: str | None, cmdline: str | None) -> str | None:
    """Gives a process's name and, for an interpreter, its script: `python3 worker.py`.

    It takes no other argument, so it can go where a command line might give a secret away.
    """
    if not (comm and cmdline and _INTERPRETER.fullmatch(comm)):
        return comm
    words = [word.strip("'") for word in cmdline.split()]
    for before, word in pairwise(words):
        if word in _BEFORE_CODE:
            break
        if before == _BEFORE_MODULE or (before not in _BEFORE_LIBRARY and _SCRIPT.fullmatch(word)):
            return f"{comm} {word.rpartition('/')[2]}"
    return comm
