"""A file that appears whole or not at all."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.export import Request


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PerfmapdError(
            f"cannot write {path}: {error.strerror or error}.\n"
            "Give -o a name in a folder that exists, that you can write to, and that has room."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The draft's name is one that the readers of a folder of Parquet files pass over."""
    draft = path.with_name(f".perfmapd-{os.urandom(6).hex()}.draft")
    with explaining_failure(path):
        try:
            with draft.open("xb") as file:
                if path.exists():
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def opened(request: Request, is_text: bool = True) -> Iterator[BinaryIO]:
    path = Path(request.output)
    if request.is_to_stdout:
        if sys.stdout.isatty() and not is_text:
            raise UsageError("this format is not text.\nGive -o a file, or send it to a pipe.")
        yield sys.stdout.buffer
    elif os.path.exists(path) and not path.is_file():  # such as /dev/null, which must stay
        with explaining_failure(path), path.open("wb") as file:
            yield file
    else:
        with replacing(Path(os.path.realpath(path))) as file:
            yield file
