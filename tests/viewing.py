"""Serves the viewer, and drives its page as a user would."""

import gzip
import io
import json
import re
import subprocess
from array import array
from base64 import b64decode
from contextlib import contextmanager
from datetime import UTC, datetime
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlencode, urlsplit

from harness import BIN

CONTAINER = "c0ffee" * 10 + "abcd"
LAPTOP = {"width": 1280, "height": 640}


@contextmanager
def serving(*arguments, prefix=(BIN / "perfmapctl",), **options):
    """Runs `perfmapctl view`, and gives its URL."""
    command = list(map(str, [*prefix, "view", *arguments]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, server.stderr.read()
            yield url
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def get(url, path=None, headers=(), **query):
    """Makes a request of the viewer's server.

    With a path, it sends the URL's secret unless it is given another.
    """
    parts = urlsplit(url)
    if path:
        query = {"token": parse_qs(parts.query)["token"][0]} | query
    connection = HTTPConnection(parts.netloc)
    target = f"{path}?{urlencode(query)}" if path else f"/?{parts.query}"
    connection.request("GET", target, headers=dict(headers))
    response = connection.getresponse()
    return response.status, response.read(), response.headers


def page_leaves(path):
    """Unpacks an exported page as its script does, and gives each cell's leaf and amount."""
    encoded = re.search(r'id="data"[^>]*>([^<]+)', path.read_text())[1]
    packed = io.BytesIO(gzip.decompress(b64decode(encoded)))
    data = json.loads(packed.read(int.from_bytes(packed.read(8), "little")))
    for name, kind, length in data["arrays"]:
        data[name] = array("d" if kind == "f" else "I")
        data[name].fromfile(packed, length)
    leaves = (data["frames"][data["nodes"][2 * node - 1]] for node in data["cellNodes"])
    return zip(leaves, data["cellAmounts"], strict=True)


def stamp(wall_ns):
    return datetime.fromtimestamp(wall_ns // 10**6 / 1000, UTC).isoformat(timespec="milliseconds")


class Tab:
    """A browser's tab. Each action returns once the page has all its answers."""

    def __init__(self, page, url):
        self.page, self.url = page, url

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def ready(self):
        self.page.wait_for_function("() => document.body.classList.contains('ready')")
        return self

    def go(self, **place):
        self.page.goto("about:blank")
        self.page.goto(f"{self.url}#{urlencode(place)}")
        return self.ready()

    def text(self, selector):
        return self.page.inner_text(selector)

    def samples(self, selector="#summary"):
        return int(re.search(r"([\d,]+) samples?", self.text(selector))[1].replace(",", ""))

    def click(self, target):
        (self[target] if isinstance(target, str) else target).click()
        return self.ready()

    def choose(self, selector, value):
        self.page.select_option(selector, value)
        return self.ready()

    def fill(self, selector, text, key=None):
        self.page.fill(selector, text)
        return self.press(key) if key else self.ready()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.ready()
        return self

    def point(self, selector, x, y=0.5):
        """Moves the pointer within an element, and gives the tooltip's text."""
        frame = self[selector].bounding_box()
        self.page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
        return self.text("#tip")

    def drag(self, selector, start, end):
        for place, press in ((start, self.page.mouse.down), (end, self.page.mouse.up)):
            self.point(selector, *place)
            press()
        return self.ready()

    def frame(self, name):
        return self["#flames div"].get_by_text(name, exact=True).first

    def row(self, name, within="#functions"):
        return self[f"{within} tbody tr"].filter(has_text=re.compile(rf"[\d%]{name}")).first

    def table(self, within="#functions"):
        cells = "(rows) => rows.map((row) => [...row.cells].map((c) => c.firstChild?.textContent))"
        return self[f"{within} tbody tr"].evaluate_all(cells)

    def window_ns(self):
        ends = (self.page.input_value(end) + "Z" for end in ("#since", "#until"))
        return [round(datetime.fromisoformat(end).timestamp() * 1000) * 10**6 for end in ends]

    def part_at(self, wall_ns):
        """Gives how far across the window a time is."""
        since_ns, until_ns = self.window_ns()
        return (wall_ns - since_ns) / (until_ns - since_ns)

    def clipboard(self):
        return self.page.evaluate("() => navigator.clipboard.readText()")
