"""Reads the file of headers. No message has any of its text."""

import re
from pathlib import Path

from perfmapd.errors import UsageError

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+) *:[ \t]*([!-~][ -~]*)", re.ASCII)
_LARGEST = 1 << 16
_EXAMPLE = "Write one header on each line, such as `Authorization: Bearer TOKEN`."


def parse_headers(text: str, path: Path) -> dict[str, str]:
    headers = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            if not (found := _HEADER.fullmatch(line)):
                raise UsageError(f"line {number} of {path} is no HTTP header in ASCII.\n{_EXAMPLE}")
            headers[found[1]] = found[2]
    return headers


def read_headers(path: Path) -> dict[str, str]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LARGEST)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.\n{_EXAMPLE}") from None
    if len(text) == _LARGEST:
        raise UsageError(f"{path} is over {_LARGEST >> 10} KiB.\n{_EXAMPLE}")
    return parse_headers(text, path)


def without_secrets(text: str, secrets: list[str]) -> str:
    """Hides the secrets in what a server has said, which may repeat the request."""
    words = {word for secret in secrets for word in secret.split()}
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, "…")
    return text
