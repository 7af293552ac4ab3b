"""The viewer's page: one HTML file, whether it is served or exported.

The scripts in model/ hold and add up the data, and those in views/ draw it. They are joined as they
are, so there is nothing to build.
"""

from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from string import Template

_FOLDER = Path(__file__).parent
_SCRIPTS = (
    *("model/format", "model/served", "model/embedded", "model/place", "model/search"),
    *("model/load", "model/tree", "model/branches", "model/session"),
    *("views/dom", "views/axis", "views/timeline", "views/controls", "views/flames"),
    *("views/functions", "views/function", "views/space", "views/incidents", "views/page"),
)


def page(data: str = "") -> str:
    """Gives the page with its data in base64 or, with none, one that asks its server.

    No name is ever part of the markup.
    """
    scripts = ((_FOLDER / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    script = "\n".join(['"use strict";', *scripts])
    style = (_FOLDER / "page.css").read_text("utf-8")
    hashes = {
        f"{name}_hash": b64encode(sha256(text.encode()).digest()).decode()
        for name, text in (("script", script), ("style", style))
    }
    template = Template((_FOLDER / "page.html").read_text("utf-8"))
    connect = "'none'" if data else "'self'"
    return template.substitute(hashes, script=script, style=style, data=data, connect=connect)
