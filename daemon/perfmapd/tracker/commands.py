"""Tracks each program's command line.

A program may rewrite its own, to hide a password or to give itself a title. So a reading from its
first seconds takes the place of the one before. Later ones are ignored, since some titles change
with each request.
"""

from perfmapd.model import events
from perfmapd.model.facts import CommandFact
from perfmapd.tracker.process_table import LiveProcess, ProcessTable

_SETTLING_NS = 10_000_000_000


def _is_settling(process: LiveProcess, time_ns: int) -> bool:
    return not process.command or time_ns - process.mm_binding.since_ns < _SETTLING_NS


class Commands:
    """Turns readings from the probe and from /proc into facts."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table

    def is_news(self, process: LiveProcess, words: bytes, time_ns: int) -> bool:
        if not words or (process.command and process.command.words == words):
            return False
        may_have_missed_exec = process.command_read_ns <= self._table.lossy_until_ns
        return may_have_missed_exec or _is_settling(process, time_ns)

    def inherit(self, child: LiveProcess, parent: LiveProcess) -> None:
        if parent.command:
            self._set(child, child.mm_binding.since_ns, parent.command.words)
            child.command_read_ns = parent.command_read_ns

    def on_command(self, event: events.Command) -> None:
        time_ns, pid, words, read_since_ns = event
        process = self._table.live.get(pid)
        if not process or read_since_ns < process.mm_binding.since_ns:
            return  # it may be of an earlier program
        if self.is_news(process, words, time_ns):
            is_after_loss = process.command_read_ns <= self._table.lossy_until_ns
            is_of_another = process.command and is_after_loss
            known_ns = process.command.since_ns if process.command else process.mm_binding.since_ns
            self._set(process, time_ns if is_of_another else known_ns, words)
            process.command_read_ns = time_ns

    def _set(self, process: LiveProcess, since_ns: int, words: bytes) -> None:
        process.command = CommandFact(process.fact.id, since_ns, words)
        self._table.facts.commands.append(process.command)
