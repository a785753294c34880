"""Putting the page together. Users' text travels only as JSON, and the script writes it into the page as text."""

from base64 import b64encode
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from npusim import __version__
from npusim.export.html.causes import cause_looks
from npusim.results.encoding import json_text

REPORT_FILE = "a report"
_ASSETS = files(__package__) / "assets"


def page(kind: str, title: str, data: dict[str, Any]) -> str:
    """`kind` is that of the folder which it shows."""
    return Template((_ASSETS / "page.html").read_text("utf-8")).substitute(
        title=escape(title),
        version=__version__,
        style=(_ASSETS / "style.css").read_text("utf-8"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        data=json_text({"kind": kind, "title": title, "causes": cause_looks(), **data}).replace("<", "\\u003c"),
        modules=json_text({"imports": _modules()}),
    )


def _modules() -> dict[str, str]:
    """A page that is opened as a file cannot fetch modules, so an import map holds each as a URL of its own text."""
    modules = {}
    for path in sorted(_ASSETS.iterdir(), key=lambda path: path.name):
        if path.name.endswith(".js"):
            text = path.read_text("utf-8").replace('from "./', 'from "npusim/') + f"//# sourceURL={path.name}"
            modules[f"npusim/{path.name}"] = f"data:text/javascript;base64,{b64encode(text.encode()).decode()}"
    return modules
