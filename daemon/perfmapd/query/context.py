"""What a query runs against, and what its TIMEs mean there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.model.mapping import FOREVER
from perfmapd.open_file import OpenFile
from perfmapd.query.gaps import notes_on_gaps
from perfmapd.query.moments import Moment, moment_of, stretches
from perfmapd.store.copies import binary_path
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Summary
from perfmapd.symbols.elf import ElfNamer
from perfmapd.symbols.elf_headers import Headers
from perfmapd.times import Ago, Mono, parse_time

if TYPE_CHECKING:
    from perfmapd.kernel.files.mounts import LocalMounts


class Viewer(NamedTuple):
    """The user who makes a query, as the access rule needs them."""

    # A uid and gid that see only what they could have ptraced, and nothing of the kernel's.
    user: tuple[int, int] | None = None
    sees_physical: bool = False


class Need(NamedTuple):
    """What the recorder must have read from /proc before a live query can be answered."""

    pid: int | None = None
    uid: int | None = None  # of an ordinary user
    wants_pfns: bool = False
    is_of_a_map: bool = False  # as it is now, and of nothing else
    wants_waits: bool = False


class DebugFileSink(Protocol):
    """A recorder's binary store, which keeps the debug files that a query finds."""

    def add_beside(self, file: str, suffix: str, debug: OpenFile) -> None: ...


@dataclass
class Context:
    """The recording, the viewer and the ELF worker of one query, and the notes for its answer."""

    recording: Recording
    elf: ElfNamer
    live: Summary | None = None  # from the recorder that is answering: its present segment's
    lag_note: str | None = None  # what that recorder has yet to store, if it has not caught up
    asked_ns: int | None = None  # when that recorder was asked
    binary_store: DebugFileSink | None = None
    viewer: Viewer = field(default_factory=Viewer)
    # By a binary's short name: the hash of the build whose stripped functions go by that name.
    labelled: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # for the user, beside the answer

    def copy_path(self, file: str, suffix: str = "") -> Path:
        """Gives the path of a copy in the binary store or, with a suffix, of its debug file."""
        return binary_path(self.recording.directory, file, suffix)

    def open_copy(self, file: str, suffix: str = "") -> OpenFile:
        return OpenFile(self.elf.open(self.copy_path(file, suffix)))

    @contextmanager
    def headers_of(self, file: str) -> Iterator[Headers]:
        """Opens a copy's ELF headers, which are read on demand. Raises OSError or ValueError."""
        with self.open_copy(file) as copy:
            yield Headers.of_file(copy.fd)

    @cached_property
    def local_mounts(self) -> "LocalMounts":
        """The mount table, read once for all the binaries whose debug files are sought."""
        from perfmapd.kernel.files.mounts import LocalMounts  # `status` and `maps` do without

        return LocalMounts()

    def take_notes(self) -> list[str]:
        notes = list(dict.fromkeys(self.notes + self.recording.damage))
        self.notes.clear()
        self.recording.damage.clear()
        return notes

    @cached_property
    def latest(self) -> Segment:
        if segment := next(self.recording.newest_first(), None):
            return segment
        raise PerfmapdError(
            "\n".join(
                [
                    f"nothing has been recorded in {self.recording.directory}.",
                    *self.recording.damage,
                    "Record with perfmapd, or name another directory with --state-dir.",
                ]
            )
        )

    @property
    def latest_summary(self) -> Summary:
        """The newest summary, whose totals are those of the whole recording."""
        return self.live or self.latest.summary

    @cached_property
    def is_recording(self) -> bool:
        return self.live is not None or self.recording.is_being_written()

    @cached_property
    def segments(self) -> list[Segment]:
        """Lists the segments, oldest first. It raises if there is none."""
        latest, found = self.latest, list(self.recording.oldest_first())
        for segment in found:
            if segment is not latest:
                segment.close()
        return found

    def moment(self, text: str, within: Segment | None = None) -> Moment:
        if isinstance(when := parse_time(text), Mono) and within:
            return moment_of(when, [within.summary], self.is_recording)
        if isinstance(when, Ago) and not self.is_recording:
            self.notes.append(f"{text} counts back from the end of the recording")
        summaries = [segment.summary for segment in reversed(self.segments)]
        if self.live and self.live.run != summaries[0].run:  # it has been able to store nothing
            summaries.insert(0, self.live)
        return moment_of(when, summaries, self.is_recording)

    def window(
        self, since: str | None, until: str | None, only: int | None = None
    ) -> Iterator[tuple[Segment, int, int]]:
        """Yields the segments between two TIMEs, oldest first, with both times by their clocks.

        `only` is the number of the one segment to take. A `mono:` time is then of its boot.
        """
        segments = [segment for segment in self.segments if only in (None, segment.number)]
        if not segments:
            return
        alone = None if only is None else segments[0]
        first = None if since is None else self.moment(since, alone)
        last = None if until is None else self.moment(until, alone)
        if first and last and _is_later(first, last):
            raise UsageError(f"--since {since} is later than --until {until}.\nSwap them.")
        walls = (first.wall_ns if first else 0, last.wall_ns if last else FOREVER)
        if not alone:
            self.notes += notes_on_gaps(self.recording, self.segments, *walls)
        for segment in segments:
            for since_ns, until_ns in stretches(segment.summary, first, last):
                if self.live and segment.summary.run == self.live.run:
                    until_ns = min(until_ns, self.live.tracked_ns)
                yield segment, since_ns, until_ns
                segment.close()


def _is_later(one: Moment, other: Moment) -> bool:
    if one.boot_id and one.boot_id == other.boot_id:
        return one.mono_ns > other.mono_ns
    return one.wall_ns > other.wall_ns
