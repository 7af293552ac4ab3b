"""Opens an export's output, so that a file appears whole or not at all."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from perfmapd import interrupts
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.export import Request


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Turns an OSError into a message about writing `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PerfmapdError(
            f"cannot write {path}: {error.strerror or error}.\n"
            "Give -o a name in a folder that exists, that you can write to, and that has room."
        ) from None


def draft_beside(path: Path) -> Path:
    """Makes up a name for a draft. Readers of a folder of Parquet files pass over such names."""
    return path.with_name(f".perfmapd-{os.urandom(6).hex()}.draft")


@contextmanager
def replacing(path: Path, on_commit: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
    """Opens a draft, which takes the place of `path` if the block succeeds.

    No signal can come between `on_commit` and that.
    """
    draft = draft_beside(path)
    with explaining_failure(path), interrupts.draft(draft):
        with draft.open("xb") as file:
            if path.exists():
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        with interrupts.deferred():
            if on_commit:
                on_commit()
            draft.replace(path)


@contextmanager
def opened(request: Request, is_text: bool = True) -> Iterator[BinaryIO]:
    """Opens stdout, a device or pipe, or else a draft of a plain file."""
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
