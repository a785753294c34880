"""The look that all of npusim's plots share."""

import io
from contextlib import AbstractContextManager
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

FRONT_COLOUR = "#d1495b"
BESIDE: Any = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.fontsize": 8,
}


def drawing() -> AbstractContextManager[None]:
    return rc_context(_STYLE)


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()
