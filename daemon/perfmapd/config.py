"""The recorder's settings. Each is a flag and a key of the config file; the flag wins."""

import difflib
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from perfmapd import locations
from perfmapd.errors import UsageError
from perfmapd.times import parse_duration

DEFAULT_FILE = Path("/etc/perfmapd/config.toml")
AUTO = "auto"
_MAX_STACK_COPY = 65528  # the kernel's limit
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Config:
    """The settings of one run of the recorder, parsed and checked."""

    state_dir: Path | None = None  # None: whichever suits the run
    socket: Path | None = None
    pid: tuple[int, ...] = ()
    cgroup: Path | None = None
    command: tuple[str, ...] = ()
    user: str | None = None
    event: tuple[str, ...] = (AUTO,)
    freq: int | None = None  # with no period either, it goes by the target
    period: int | None = None
    call_graph: str = "auto"
    stack_size: int | None = None  # None: it goes by the rate
    map_stacks: bool = True
    off_cpu: bool = False
    data: bool = False
    data_period: int = 1
    unmap_source: str = "auto"
    duration: int | None = None  # nanoseconds
    ring_size: int | None = None
    binary_quota: int = 4 << 30
    debug_dir: tuple[Path, ...] = (Path("/usr/lib/debug"),)
    max_size: int | None = None  # None: it goes by the size of the file system
    max_age: int | None = None  # nanoseconds
    access_group: str | None = None
    metrics: tuple[str, int] | None = None
    log_format: str = "auto"
    log_level: str = "info"

    @property
    def has_targets(self) -> bool:
        return bool(self.pid or self.cgroup or self.command)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or not int(text):
        raise ValueError("write a whole number above 0")
    return int(text)


def _freq(text: str) -> int | None:
    return None if text == AUTO else _count(text)


def _text(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("it must not be empty")
    return text


def _path(text: str) -> Path:
    try:
        return Path(_text(text)).expanduser().absolute()
    except RuntimeError:
        raise ValueError("write the home directory out in full") from None


def _pids(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]


def _events(text: str) -> list[str]:
    # The commas between the slashes of pmu/a=1,b=2/ part terms, not events.
    return [_text(name.strip()) for name in re.findall(r"(?:/[^/]*/|[^,])+", text) or [""]]


def _duration(text: str) -> int:
    if not (ns := parse_duration(text)):
        raise ValueError("it must be above 0")
    return ns


def _size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise ValueError("write a size such as 512K, 64M or 4G")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))


def _binary_quota(text: str) -> int:
    size = _size(text)
    has_unit = text.strip()[-1].isalpha()
    if 0 < size < 1 << 20 and not has_unit:  # whoever writes 4 does not mean bytes
        raise ValueError("write a size with its unit, such as 512M or 4G")
    return size


def _ring_size(text: str) -> int | None:
    if text == "auto":
        return None
    size = _size(text)
    if size & (size - 1) or not 8 << 10 <= size <= 1 << 30:
        raise ValueError("write auto, or a power of two from 8K to 1G")
    return size


def _stack_size(text: str) -> int | None:
    if text == "auto":
        return None
    if not 1 << 10 <= (size := _size(text)) <= 64 << 10:
        raise ValueError("write auto, or a size from 1K to 64K")
    return min(size, _MAX_STACK_COPY) & -8


def _call_graph(text: str) -> str:
    if text.startswith("dwarf,"):  # as perf takes it
        raise ValueError("write dwarf alone, and give the size with --stack-size")
    return _one_of("auto", "dwarf", "fp", "none")(text)


def _max_size(text: str) -> int | None:
    if text == "auto":
        return None
    if (size := _size(text)) < 8 << 20:
        raise ValueError("write auto, or a size of 8M or more, with its unit")
    return size


def _max_age(text: str) -> int | None:
    if text.lower() in ("none", "off", "infinity"):
        return None
    if not text.strip()[-1:].isalpha():  # whoever writes 7 does not mean seconds
        raise ValueError("write none, or a duration with its unit, such as 7d or 12h")
    return _duration(text)


def _loopback(text: str) -> tuple[str, int] | None:
    if text.lower() in ("none", "off"):
        return None
    host, _, port = text.strip().rpartition(":")
    host = "127.0.0.1" if host in ("", "localhost") else host.strip("[]")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 1 << 16:
        raise ValueError("write off, a port such as 9464, or an address such as 127.0.0.1:9464")
    if host != "::1" and not re.fullmatch(r"127(\.[0-9]{1,3}){3}", host):
        raise ValueError("metrics have no access control, so write a loopback address, or a port")
    return host, int(port)


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("write true or false")
    return text.lower() == "true"


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return text

    return parse


class Option(NamedTuple):
    """A setting: its key, which also gives its flag, and how its text is parsed."""

    key: str
    metavar: str | None  # None: the flag takes no value
    parse: Callable[[str], Any]
    help: str
    repeats: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")


OPTIONS = [
    Option("pid", "PID", _pids, "record this process and its descendants (repeatable)", True),
    Option("cgroup", "PATH", _path, "record a cgroup v2 and those below it"),
    Option("user", "NAME", _text, "run the command as this user"),
    Option("duration", "TIME", _duration, "stop after this long, such as 30s"),
    Option("event", "NAME", _events, "sample on this event (repeatable; default auto)", True),
    Option("freq", "HZ", _freq, "samples a second (default 999 for --pid or a command, or 99)"),
    Option("period", "N", _count, "sample every Nth event instead"),
    Option(
        "call_graph",
        "auto|dwarf|fp|none",
        _call_graph,
        "how stacks are taken; auto is dwarf, unless the event fires too often",
    ),
    Option("stack_size", "SIZE", _stack_size, "how much of a stack dwarf sees (default auto)"),
    Option("map_stacks", None, _switch, "take the stack of each change to a map (default on)"),
    Option("off_cpu", None, _switch, "also record where threads wait, and who wakes them"),
    Option("data", None, _switch, "also sample data addresses and physical pages"),
    Option("data_period", "N", _count, "sample every Nth page fault (default 1); implies --data"),
    Option(
        "unmap_source",
        "auto|bcc|procfs",
        _one_of("auto", "bcc", "procfs"),
        "where unmaps come from; bcc fails rather than falls back (default auto)",
    ),
    Option("state_dir", "DIR", _path, "where the recording lives; it is continued if it exists"),
    Option("socket", "PATH", _path, "where perfmapctl can ask"),
    Option("ring_size", "SIZE", _ring_size, "the size of each of a CPU's rings (default auto)"),
    Option(
        "binary_quota", "SIZE", _binary_quota, "keep this much of each user's binaries (default 4G)"
    ),
    Option(
        "debug_dir",
        "DIR",
        lambda text: [_path(text)],
        "look here for debug files (repeatable; default /usr/lib/debug)",
        True,
    ),
    Option("max_size", "SIZE", _max_size, "drop the oldest data beyond this size (default auto)"),
    Option("max_age", "TIME", _max_age, "drop data that is older, such as 7d (default none)"),
    Option("access_group", "GROUP", _text, "its members see everything, as root does"),
    Option(
        "metrics", "[HOST:]PORT", _loopback, "serve Prometheus metrics on loopback (default off)"
    ),
    Option(
        "log_format",
        "auto|text|json",
        _one_of("auto", "text", "json"),
        "auto is the journal's own fields under systemd, and otherwise text",
    ),
    Option(
        "log_level",
        "debug|info|warning|error",
        _one_of("debug", "info", "warning", "error"),
        "debug also says why a file was skipped or a stack cut (default info)",
    ),
]


def suggest(word: str, known: list[str]) -> str:
    """Returns `Did you mean ...? ` if a known word is close to this one, or else nothing."""
    close = difflib.get_close_matches(word, known, n=1) or [
        name for name in known if word.startswith(name)
    ]
    return f"Did you mean {close[0]}? " if close else ""


def _parse_all(given: dict[str, Any], name_of: Callable[[Option], str]) -> dict[str, Any]:
    """Parses the values that are given, by key. `name_of` names an option in a message."""
    parsed = {}
    for option in OPTIONS:
        if (value := given.get(option.key)) is None:
            continue
        items = value if option.repeats and isinstance(value, list) else [value]
        try:
            if option.metavar and any(type(item) not in (str, int, float) for item in items):
                raise ValueError(f"write one {option.metavar}, as a string or a number")
            results = [option.parse(str(item)) for item in items]
        except ValueError as error:
            shown = items[0] if len(items) == 1 else items
            cure = str(error)[0].upper() + str(error)[1:]
            raise UsageError(f"{name_of(option)} cannot be {shown!r}.\n{cure}.") from None
        flat = (item for result in results for item in result)
        parsed[option.key] = tuple(dict.fromkeys(flat)) if option.repeats else results[0]
    for pair in (("freq", "period"), ("pid", "cgroup")):
        if all(parsed.get(key) for key in pair):
            one, other = (name_of(option) for option in OPTIONS if option.key in pair)
            raise UsageError(f"{one} and {other} exclude each other.\nKeep one.")
    return parsed


def read_file(path: Path) -> dict[str, Any]:
    """Reads a config file, and returns its parsed values by key."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"cannot read the config file {path}: {error.strerror}.\nName another with --config."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(
            f"{path} is not UTF-8 text, which TOML requires.\nSave it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.\n"
            'Write one setting a line, with text in quotes: call_graph = "fp".'
        ) from None
    keys = [option.key for option in OPTIONS]
    given: dict[str, Any] = {}
    for written, value in document.items():
        if isinstance(value, dict):
            raise UsageError(
                f"{path} has a section [{written}], and the config has none.\n"
                "Put every key at the top level, as in config.example.toml."
            )
        if (key := written.replace("-", "_")) not in keys:
            raise UsageError(
                f"{path} has an unknown key {written!r}.\n"
                f"{suggest(key.lower(), keys)}The keys are: {', '.join(keys)}."
            )
        if key in given:
            raise UsageError(f"{path} sets {key} twice.\nKeep one.")
        given[key] = value
    return _parse_all(given, lambda option: f"{option.key} in {path}")


def load(flags: dict[str, Any], command: list[str], file: Path | None) -> Config:
    """Combines the flags with the config file.

    `flags` has the text of each flag given, or a list of them, by key.
    """
    chosen = _parse_all(flags, lambda option: option.flag)
    has_own_targets = bool(command or chosen.get("pid") or chosen.get("cgroup"))
    if command and (chosen.get("pid") or chosen.get("cgroup")):
        raise UsageError("a command cannot be combined with --pid or --cgroup.\nKeep one.")
    if "user" in chosen and not command:
        raise UsageError(
            "--user needs a command to run.\nAdd one: perfmapd --user NAME -- COMMAND."
        )
    settings = read_file(file or DEFAULT_FILE) if file or _is_readable(DEFAULT_FILE) else {}
    if has_own_targets:
        settings |= {"pid": (), "cgroup": None}
        # The service's config is for the service's recording. Never mix this run into it.
        for key, services in (("state_dir", locations.STATE_DIR), ("socket", locations.SOCKET)):
            if file is None or settings.get(key) == services:
                settings.pop(key, None)
        if file is None:
            for key in ("max_size", "max_age", "metrics"):
                settings.pop(key, None)
    if "data_period" in chosen:
        chosen.setdefault("data", True)
    if "freq" in chosen:
        settings.pop("period", None)
    settings |= chosen
    if settings.get("period"):
        settings["freq"] = None
    if settings.get("event") == ():
        del settings["event"]
    if settings.get("off_cpu") and settings.get("call_graph") == "none":
        raise UsageError("--off-cpu needs stacks, and --call-graph none takes none.\nKeep one.")
    return Config(**settings, command=tuple(command))


def _is_readable(path: Path) -> bool:
    """Says whether a file can be opened.

    The service's config may be for root alone, which must not stop a user's own run.
    """
    try:
        path.open().close()
    except (FileNotFoundError, PermissionError, NotADirectoryError):
        return False
    return True
