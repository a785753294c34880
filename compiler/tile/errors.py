"""Mistakes in a kernel, and the line of the user's source that made them."""

import linecache
import os
import sys
from typing import NamedTuple

from compiler.errors import Error

_HOME = os.path.dirname(__file__) + os.sep


class Place(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def user_place() -> Place:
    """The innermost line now running that is not part of the tile language."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_HOME):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


class KernelError(Error):
    """A tile kernel is wrong. `file` and `line` say where."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        self.file, self.line = place = place or user_place()
        super().__init__(message, place)

    def __str__(self) -> str:
        message, place = self.args
        return f"{place}: {message}" + (f"\n    {place.text}" if place.text else "")
