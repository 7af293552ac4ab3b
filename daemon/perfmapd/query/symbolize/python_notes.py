"""Says why an answer about Python lacks Python's frames."""

from collections.abc import Iterable, Iterator

from perfmapd.query.context import Context
from perfmapd.query.symbolize.names import Name
from perfmapd.store.summary import Setup
from perfmapd.store.totals import PYTHON_SHORTFALLS

_EVALUATORS = {"_PyEval_EvalFrameDefault", "PyEval_EvalFrameEx"}
_NOTABLE_SHARE, _NOTABLE_COUNT = 0.01, 10
_OF_A_BUILD = {"unknown_version", "free_threaded"}  # every sample of its processes has these


class PythonNotes:
    """Watches the names in an answer for any sign of Python."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._has_python = False
        self._problems: set[str] = set()

    def see(self, setup: Setup, names: Iterable[Name]) -> None:
        if any(name.source == "python" or name.symbol in _EVALUATORS for name in names):
            self._has_python = True
            if setup.python_problem:
                self._problems.add(setup.python_problem)

    def notes(self) -> Iterator[str]:
        for problem in sorted(self._problems):
            yield f"Python's frames were not recorded: {problem}."
        if not self._has_python:
            return
        totals = (self._context.live or self._context.latest.summary).totals
        whole = totals.python_stacks + sum(totals.lost_python_stacks.values())
        notable = max(_NOTABLE_SHARE * whole, _NOTABLE_COUNT)
        for cause, count in totals.lost_python_stacks.items():
            if cause in PYTHON_SHORTFALLS and count >= (1 if cause in _OF_A_BUILD else notable):
                why = PYTHON_SHORTFALLS[cause].meaning
                yield f"{count} of the recording's stacks lack Python frames. {why}."
