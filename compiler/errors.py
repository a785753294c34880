"""Errors caused by bad input. Each message names the cause and, where there is one, the remedy."""

import re
from collections.abc import Iterable

OUT_OF_MEMORY = (
    "This computer ran out of memory. Values need the most: leave them out, or use fewer layers or smaller sizes."
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Error(Exception):
    """Base of every error that bad input causes."""


class ModelError(Error):
    """The model cannot be read, or is not a valid graph."""


class ShapeError(ModelError):
    """A shape or dtype is unbound, or does not suit the op that receives it."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that npusim or the chip does not have."""


class ChipError(Error):
    """A chip name, file or override is wrong, or the chip is too small for any tile."""


class OptionError(Error):
    """An option, parameter or argument is wrong."""


class PlanError(Error):
    """A plan is damaged, or fails the plan checker."""


class FileError(Error):
    """A file or folder cannot be read or written as asked."""


class LimitError(Error):
    """The work exceeds a stated size limit, or the model exceeds the chip's memory."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message: the nearest choice, else all of them if they are few."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(word.lower(), by_lower_case, n=1):
        return f" Did you mean '{by_lower_case[near[0]]}'?"
    return f" Choose from: {', '.join(by_lower_case.values())}." if 0 < len(by_lower_case) <= 24 else ""


def reason_of(error: Exception) -> str:
    """Why the system refused, as the end of a sentence."""
    return (getattr(error, "strerror", None) or str(error)).lower()


def printable(value: object) -> str:
    """Text from a user's file as one line that cannot command a terminal."""
    return "" if value is None else _CONTROL_CHARACTERS.sub("?", str(value))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
