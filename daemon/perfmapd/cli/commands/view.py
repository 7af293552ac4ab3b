"""`perfmapctl view`."""

import os
import sys
import threading
import webbrowser
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypedDict

from perfmapd.cli.arguments import count
from perfmapd.cli.sources import Source, directory_source
from perfmapd.errors import PerfmapdError
from perfmapd.sources import Backend

HELP = "look at a recorder or a recording in the browser"
EXAMPLES = [
    "perfmapctl view",
    "perfmapctl --state-dir ./recording view",
    "perfmapctl view --port 8040 --no-open",
]


class ViewRow(TypedDict):
    """Where the page is served."""

    url: str


def _port(text: str) -> int:
    if (port := count(text)) > 65535:
        raise ArgumentTypeError("a port is at most 65535")
    return port


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=_port, default=0, metavar="N", help="of 127.0.0.1; by default, a free one")
    add("--no-open", action="store_true", help="only print the URL")


def _opener(source: Source, state_dir: Path) -> Callable[[], Backend]:
    """Makes a function that opens the source or, if its recorder has ended, the recording."""
    recording = cache(lambda: directory_source(state_dir))

    def open_source() -> Backend:
        try:
            return source.another()
        except PerfmapdError:
            with suppress(PerfmapdError):
                return recording().another()
            raise

    return open_source


def _has_browser() -> bool:
    """Says whether to start one. Root's under sudo, or one in the terminal, would be a surprise."""
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return bool(os.environ.get("BROWSER") or (has_screen and "SUDO_UID" not in os.environ))


def ask(arguments: Namespace, source: Source) -> Iterator[ViewRow]:
    from perfmapd.viewer.server import Server  # slow to import

    with Server(arguments.port, _opener(source, Path(source.status()["state_dir"]))) as server:
        yield {"url": server.url}
        sys.stdout.flush()
        if not arguments.no_open and _has_browser():
            url = server.url_for_browser()
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        if "SSH_CONNECTION" in os.environ:
            port = server.server_address[1]
            source.say(f"from your own machine, reach it with `ssh -L {port}:127.0.0.1:{port} …`")
        source.say("serving until Ctrl-C. Whoever has that URL sees what you may see")
        server.serve_forever()


def show(rows: Iterable[ViewRow], arguments: Namespace, source: Source) -> Iterator[str]:
    return (row["url"] for row in rows)
