"""Says why an answer about Python or Java lacks their frames."""

from collections.abc import Iterator

from perfmapd.query.context import Context
from perfmapd.query.symbolize.names import Name
from perfmapd.store.summary import Setup
from perfmapd.store.totals import JAVA_SHORTFALLS, PYTHON_SHORTFALLS, About

_EVALUATORS = {"_PyEval_EvalFrameDefault", "PyEval_EvalFrameEx"}
_NOTABLE_SHARE, _NOTABLE_COUNT = 0.01, 10
_OF_A_BUILD = {"unknown_version", "free_threaded"}  # every sample of its processes has these


class RuntimeNotes:
    """Watches the names in an answer for any sign of Python or Java."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._has_python = self._has_java = False
        self._problems: set[str] = set()

    def see(self, setup: Setup, names: list[Name]) -> None:
        self._has_java |= any(
            name.source == "jvm" or (name.path or "").endswith("/libjvm.so") for name in names
        )
        if any(name.source == "python" or name.symbol in _EVALUATORS for name in names):
            self._has_python = True
            if setup.python_problem:
                self._problems.add(setup.python_problem)

    def notes(self) -> Iterator[str]:
        for problem in sorted(self._problems):
            yield f"Python's frames were not recorded: {problem}."
        totals = self._context.latest_summary.totals
        if self._has_python:
            lost = totals.lost_python_stacks
            yield from _on_losses("Python", totals.python_stacks, lost, PYTHON_SHORTFALLS)
        if self._has_java:
            yield from _on_losses(
                "Java", totals.java_stacks, totals.lost_java_stacks, JAVA_SHORTFALLS
            )


def _on_losses(
    runtime: str, stacks: int, lost: dict[str, int], causes: dict[str, About]
) -> Iterator[str]:
    notable = max(_NOTABLE_SHARE * (stacks + sum(lost.values())), _NOTABLE_COUNT)
    for cause, count in lost.items():
        if cause in causes and count >= (1 if cause in _OF_A_BUILD else notable):
            why = causes[cause].meaning
            yield f"{count} of the recording's stacks lack {runtime} frames. {why}."
