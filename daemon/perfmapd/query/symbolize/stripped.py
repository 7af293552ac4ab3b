"""Says what would name the stripped code in which time is spent."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from perfmapd.query.context import Context
from perfmapd.symbols.packages import DebugSource, origin_of

_MIN_SHARE, _MIN_SAMPLES = 0.05, 3
_MAX_NOTES = 3


class StrippedCode:
    """Adds up the time in each binary's stripped functions."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._periods: Counter[str] = Counter()  # by event
        # By event, copy and path.
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._stripped_periods: Counter[tuple[str, str, str]] = Counter()

    def note(self, event: str, copy: str | None, path: str, count: int, period: int) -> None:
        """Takes some samples. `copy` is that of their binary, if their function is stripped."""
        self._periods[event] += period
        if copy:
            self._counts[event, copy, path] += count
            self._stripped_periods[event, copy, path] += period

    def advice(self) -> Iterator[str]:
        """Yields a note for each of the few binaries that matter most."""
        told: set[str] = set()
        for (event, copy, path), count in self._counts.most_common():
            share = self._stripped_periods[event, copy, path] / (self._periods[event] or 1)
            is_much = share >= _MIN_SHARE and count >= _MIN_SAMPLES
            if is_much and path not in told and len(told) < _MAX_NOTES:
                told.add(path)
                cure = self._cure(self._origin(copy, path))
                yield f"{share:.0%} of the time is in stripped code of {path or 'an image'}. {cure}"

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
