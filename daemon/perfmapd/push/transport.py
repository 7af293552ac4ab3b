"""Makes one HTTP request of the backend, and says what its answer means."""

import ipaddress
import ssl
import urllib.request
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, LocationParseError, SSLError
from urllib3.util import Url, parse_url

from perfmapd.errors import UsageError
from perfmapd.escapes import printable
from perfmapd.push.credentials import read_headers, without_secrets
from perfmapd.push.formats import Request

_TIMEOUT = urllib3.Timeout(connect=10, read=60)
_LONGEST_BODY, _LONGEST_QUOTE = 1 << 16, 300


class Verdict(Enum):
    """What is to become of a request."""

    TAKEN = auto()
    TOO_LARGE = auto()
    REJECTED = auto()  # for what it holds, so that it would be again
    LATER = auto()  # the backend is away or busy
    MISDIRECTED = auto()  # no request will be taken until somebody mends the set-up


class Reply(NamedTuple):
    """The backend's answer, or the lack of one."""

    verdict: Verdict
    text: str  # for the user
    body: bytes = b""
    retry_seconds: float = 0


def _verdict(status: int, content_type: str) -> Verdict:
    if 200 <= status < 300:  # a page is a proxy's, or asks for a login
        return Verdict.MISDIRECTED if content_type.startswith("text/html") else Verdict.TAKEN
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return Verdict.TOO_LARGE
    if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
        return Verdict.REJECTED
    is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    is_away = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
    return Verdict.LATER if is_busy or is_away else Verdict.MISDIRECTED


def _parse(text: str, path: str) -> Url:
    """Checks the URL, and ends it with the format's path. No message repeats it."""
    try:
        url = parse_url(text.strip())
    except LocationParseError:
        url = Url()
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError("--to is no URL of HTTP.\nGive one such as https://profiles.example.org.")
    if url.auth:
        raise UsageError(
            "--to has a user or a password, and every user can read a command line.\n"
            "Put an Authorization header in a file, and name that with --headers."
        )
    return url._replace(path=(url.path or "").rstrip("/").removesuffix(path) + path, fragment=None)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _pool(url: Url, authorities: Path | None) -> urllib3.PoolManager:
    """Makes the pool of connections, which heeds https_proxy, http_proxy and no_proxy."""
    try:
        context = ssl.create_default_context(cafile=authorities)
    except OSError as error:
        raise UsageError(
            f"cannot read certificates from {authorities}: {error.strerror}.\nGive a PEM file."
        ) from None
    address, host = urllib.request.getproxies().get(url.scheme or ""), url.host or ""
    if not address or _is_loopback(host) or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(ssl_context=context)
    try:
        proxy = parse_url(address if "://" in address else f"http://{address}")
        login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
        plain = proxy._replace(auth=None).url
        return urllib3.ProxyManager(plain, proxy_headers=login, ssl_context=context)
    except HTTPError:
        raise UsageError(f"{url.scheme}_proxy is no URL of HTTP.\nMend it, or unset it.") from None


class Transport:
    """The connection to one backend. It follows no redirect, which would take the headers along."""

    def __init__(
        self, url: str, path: str, headers: Path | None, authorities: Path | None, trusts_http: bool
    ) -> None:
        self._url, self._headers_path = _parse(url, path), headers
        self.name = self._url._replace(query=None).url
        self._is_exposed = self._url.scheme == "http" and not (
            trusts_http or _is_loopback(self._url.host or "")
        )
        self._pool = _pool(self._url, authorities)
        self.read_headers()

    def read_headers(self) -> None:
        self._headers = read_headers(self._headers_path) if self._headers_path else {}
        if self._headers and self._is_exposed:
            raise UsageError(
                "--headers would cross the network in the clear.\n"
                "Use https, or add --trust-http if they hold no secret or the network is your own."
            )

    def hide(self, text: str) -> str:
        """Makes something that the backend has said fit for a log."""
        in_query = (value for _, value in parse_qsl(self._url.query or ""))
        secrets = [*self._headers.values(), *in_query, self._url.query or ""]
        return printable(" ".join(without_secrets(text, secrets).split())[:_LONGEST_QUOTE])

    def post(self, request: Request) -> Reply:
        query = "&".join(filter(None, [self._url.query, urlencode(request.query)]))
        try:
            response = self._pool.request(
                "POST",
                self._url._replace(query=query or None).url,
                body=request.body,
                headers={"User-Agent": "perfmapd", **self._headers, **request.headers},
                timeout=_TIMEOUT,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            body = response.read(_LONGEST_BODY)
        except HTTPError as error:
            is_untrusted = isinstance(error, SSLError) and "CERTIFICATE_VERIFY" in str(error)
            cause = getattr(error.__cause__, "strerror", None) or str(error)
            return Reply(Verdict.MISDIRECTED if is_untrusted else Verdict.LATER, self.hide(cause))
        if len(body) == _LONGEST_BODY:
            response.close()
        response.release_conn()
        seconds = 0.0
        with suppress(InvalidHeader, OverflowError, ValueError):
            seconds = urllib3.Retry().get_retry_after(response) or 0
        verdict = _verdict(response.status, response.headers.get("Content-Type", ""))
        said = self.hide(f"{response.reason} {body.decode(errors='replace')}")
        return Reply(verdict, f"it answered {response.status} {said}", body, seconds)
