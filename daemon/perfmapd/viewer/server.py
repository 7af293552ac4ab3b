"""Serves the page, its answers and pprof's, over HTTP on loopback."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qsl

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.libraries import lack_behind
from perfmapd.page import page
from perfmapd.sources import Backend
from perfmapd.viewer import pprof
from perfmapd.viewer.admission import Admission, why_foreign
from perfmapd.viewer.answers import ANSWERS, Question

_ADDRESS = "127.0.0.1"
_TEXT = "text/plain; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the page has the rest
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Go-Pprof": "1",  # has pprof print the text of an error
}
_NO_SECRET = "The secret is missing or old.\nOpen the whole URL that `perfmapctl view` printed."


class Server(ThreadingTCPServer):
    """Answers each request on a thread, from a source of its own."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, port: int, open_source: Callable[[], Backend]) -> None:
        self.open_source, self.admission = open_source, Admission()
        try:
            super().__init__((_ADDRESS, port), _Handler)
        except OSError as error:
            raise PerfmapdError(
                f"cannot listen on {_ADDRESS}:{port}: {error.strerror}.\n"
                "Choose another --port, or leave it out to take a free one."
            ) from None
        self._origin = f"http://{_ADDRESS}:{self.server_address[1]}"

    @property
    def url(self) -> str:
        return f"{self._origin}/?token={self.admission.token}"

    def url_for_browser(self) -> str:
        return f"{self._origin}/?ticket={self.admission.issue_ticket()}"


def _sentence(error: Exception) -> str:
    text = str(lack_behind(error) or error)
    return text[:1].upper() + text[1:]


class _Handler(BaseHTTPRequestHandler):
    """Answers one request. The end of the connection is the end of the answer."""

    server: Server
    timeout = 60
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since each URL has the secret."""

    def handle(self) -> None:
        with suppress(ConnectionError):  # the page drops a question once it has another
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        given, admission = dict(parse_qsl(query, True)), self.server.admission
        headers = (self.headers.get_all(name, []) for name in ("Host", "Origin"))
        if refusal := why_foreign(*headers):
            self._send(HTTPStatus.FORBIDDEN, refusal.encode())
        elif "ticket" in given and admission.redeem(given["ticket"], self.connection):
            self._begin(HTTPStatus.SEE_OTHER, _TEXT, {"Location": f"/?token={admission.token}"})
        elif not admission.admits(given.get("token", "")):
            self._send(HTTPStatus.FORBIDDEN, _NO_SECRET.encode())
        else:
            try:
                self._route(path, given)
            except (PerfmapdError, ModuleNotFoundError) as error:
                is_usage = isinstance(error, UsageError)
                status = HTTPStatus.BAD_REQUEST if is_usage else HTTPStatus.SERVICE_UNAVAILABLE
                self._send(status, _sentence(error).encode(errors="backslashreplace"))

    def _route(self, path: str, given: dict[str, str]) -> None:
        if path == "/":
            self._send(HTTPStatus.OK, page().encode(), "text/html; charset=utf-8")
        elif path == "/debug/pprof/profile":
            packed = pprof.profile(self.server.open_source, given.get("seconds"))
            self._send(HTTPStatus.OK, packed, "application/octet-stream")
        elif path.startswith("/api/") and (answer := ANSWERS.get(path.removeprefix("/api/"))):
            self._stream(answer, _parameters(given.get("q", "{}")))
        else:
            self._send(HTTPStatus.NOT_FOUND, b"There is no such page.")

    def _begin(self, status: HTTPStatus, kind: str, more: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": kind, **_HEADERS, **more}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, status: HTTPStatus, body: bytes, kind: str = _TEXT) -> None:
        self._begin(status, kind, {"Content-Length": str(len(body))})
        self.wfile.write(body)

    def _stream(
        self, answer: Callable[[Question], Iterator[object]], parameters: dict[str, object]
    ) -> None:
        """Sends a line of JSON for each row, and then one with the notes or an error."""
        with closing(self.server.open_source()) as source:
            self._begin(HTTPStatus.OK, "application/x-ndjson", {})
            try:
                for row in answer(Question(source, parameters, self._keep_alive)):
                    self._send_line({"row": row})
            except (PerfmapdError, ModuleNotFoundError) as error:
                self._send_line({"error": _sentence(error)})
            else:
                self._send_line({"notes": source.notes()})

    def _send_line(self, message: object) -> None:
        text = json.dumps(message, default=lambda packed: b64encode(packed).decode())
        self.wfile.write(f"{text}\n".encode())

    def _keep_alive(self) -> None:
        self.wfile.write(b"\n")


def _parameters(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(parameters := json.loads(text), dict):
            return parameters
    raise UsageError("the question is no JSON object.\nReload the page.")
