"""Says why binaries in which time is spent give no names, and what would name them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from perfmapd.query.context import Context
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.tree_frames import Frame
from perfmapd.symbols.packages import DebugSource, origin_of

_MIN_SHARE, _MIN_SAMPLES = 0.05, 3
_MAX_NOTES = 3


class UnnamedFiles:
    """Adds up the time in each binary that is stripped, or of which no sound copy was made."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._periods: Counter[str] = Counter()  # by event
        # By event, copy and path.
        self._counts: Counter[tuple[str, str | None, str]] = Counter()
        self._unnamed_periods: Counter[tuple[str, str | None, str]] = Counter()
        self._why_no_copy: dict[str, str | None] = {}  # by path

    def see(self, names: Iterable[Name]) -> None:
        """Learns which files have no copy. Call it before `note` is given their samples."""
        self._why_no_copy |= {name.path or "": name.reason for name in names if name.lacks_copy}

    def note(self, event: str, leaf: Frame, count: int, period: int) -> None:
        """Takes the samples that ended in a frame."""
        self._periods[event] += period
        path = leaf.path or ""
        if leaf.copy or (not leaf.symbol and path in self._why_no_copy):
            self._counts[event, leaf.copy, path] += count
            self._unnamed_periods[event, leaf.copy, path] += period

    def advice(self) -> Iterator[str]:
        """Yields a note for each of the few binaries that matter most."""
        told: set[str] = set()
        for (event, copy, path), count in self._counts.most_common():
            share = self._unnamed_periods[event, copy, path] / (self._periods[event] or 1)
            is_much = share >= _MIN_SHARE and count >= _MIN_SAMPLES
            if is_much and path not in told and len(told) < _MAX_NOTES:
                told.add(path)
                yield f"{share:.0%} of the time is in {self._explain(copy, path)}"

    def _explain(self, copy: str | None, path: str) -> str:
        if not copy:
            return f"{path}, and has no names, since {self._why_no_copy[path]}"
        return f"stripped code of {path or 'an image'}. {self._cure(self._origin(copy, path))}"

    def _origin(self, copy: str, path: str) -> DebugSource | None:
        with suppress(OSError, ValueError), self._context.headers_of(copy) as headers:
            return origin_of(headers, path)
        return None

    def _cure(self, origin: DebugSource | None) -> str:
        if not origin:
            return "Record a build that has its symbols, or a build id and a debug file"
        if origin.package:
            cure = f"To name it, install {origin.package}, and ask again"
        else:
            cure = f"To name it, put its debug file at {origin.path}, and ask again"
        if origin.server and origin.server not in os.environ.get("DEBUGINFOD_URLS", ""):
            cure += f". Or ask with DEBUGINFOD_URLS={origin.server}"
            if self._context.live:  # the service has no network
                cure += f" and --state-dir {self._context.recording.directory}"
        return cure
