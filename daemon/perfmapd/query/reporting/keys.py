"""What tells the rows of a report apart, for each thing that it can be by."""

from collections.abc import Callable
from typing import Any

from perfmapd.model.units import RUNNING
from perfmapd.query.cgroups import unit_of
from perfmapd.query.rows.reports import ReportKey
from perfmapd.query.selection import Thread
from perfmapd.query.symbolize.tree_frames import Frame
from perfmapd.store.copies import content_of

Key = tuple[Any, ...]


def _innermost(frame: Frame) -> Key:
    symbol, file, line = frame.places[0] if frame.places else (None, None, None)
    return symbol or frame.symbol, frame.path, file, line, frame.label, frame.copy


def _function(symbol: str | None, path: str | None, label: str | None, copy: str) -> ReportKey:
    if label:
        return {"symbol": None, "path": path, "label": label, "build": content_of(copy)}
    return {"symbol": symbol, "path": path}


_KeyFields = Callable[..., ReportKey]
_NO_CODE: ReportKey = {"symbol": None, "path": None}

# For each `by`: the key that tells rows apart, and the fields that it becomes.
BY_FRAME: dict[str, tuple[Callable[[Frame], Key], _KeyFields]] = {
    "function": (lambda frame: (frame.symbol, frame.path, frame.label, frame.copy), _function),
    "binary": (
        lambda frame: (frame.path,),
        lambda path: {"symbol": None, "path": path},
    ),
    "file": (
        lambda frame: _innermost(frame)[1:3],
        lambda path, file: {"symbol": None, "path": path, "file": file},
    ),
    "line": (
        _innermost,
        lambda symbol, path, file, line, label, copy: {
            **_function(symbol, path, label, copy),
            "file": file,
            "line": line,
        },
    ),
}
BY_THREAD: dict[str, tuple[Callable[[Thread], Key], _KeyFields]] = {
    "process": (
        lambda thread: (thread.pid, thread.process, thread.cmdline),
        lambda pid, comm, cmdline: {**_NO_CODE, "pid": pid, "comm": comm, "cmdline": cmdline},
    ),
    "comm": (
        lambda thread: (thread.comm,),
        lambda comm: {**_NO_CODE, "comm": comm},
    ),
    "thread": (
        lambda thread: (thread.pid, thread.tid, thread.comm),
        lambda pid, tid, comm: {**_NO_CODE, "pid": pid, "tid": tid, "comm": comm},
    ),
    "cgroup": (
        lambda thread: (thread.cgroup,),
        lambda cgroup: {**_NO_CODE, "cgroup": cgroup},
    ),
    "state": (
        lambda thread: (thread.state or RUNNING,),
        lambda state: {**_NO_CODE, "state": state},
    ),
    "unit": (
        lambda thread: (unit_of(thread.cgroup),),
        lambda unit: {**_NO_CODE, "unit": unit},
    ),
}
