"""Putting the page together. Users' text travels only as JSON, and the script writes it into the page as text."""

from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from compiler.files import FileKind
from npusim import __version__
from npusim.encoding import json_text

REPORT_FILE = FileKind("a report that npusim wrote", "npusim</title>")
_SCRIPTS = ("format", "table", "charts", "timeline", "kernels", "run", "suite")


def page(title: str, data: dict[str, Any]) -> str:
    assets = files(__package__) / "assets"
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        title=escape(title),
        version=__version__,
        style=(assets / "style.css").read_text("utf-8"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        data=json_text(data).replace("<", "\\u003c"),
        script="\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )
