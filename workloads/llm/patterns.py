"""Regular expressions from a config, matched within a limit of time, since one can backtrack for ever."""

import math
import re
import time
from functools import cache
from typing import Any

from compiler.errors import LimitError, ModelError

MAX_PATTERN_CHARACTERS = 20_000
MAX_REPEATS = 10_000
MOST_SLOW_S = 0.5
"""The time that a config's slow matches may take together."""
_SLOW_S = 2e-4


def checked_pattern(text: str, source: str) -> str:
    """The text, if it is a regular expression of a size that compiles at once."""
    repeats = math.prod(max(1, int(count)) for count in re.findall(r"\{(\d{1,18})", text[:MAX_PATTERN_CHARACTERS]))
    if len(text) > MAX_PATTERN_CHARACTERS or repeats > MAX_REPEATS:
        raise LimitError(f"{source}: the regular expression '{text[:80]}' is too large. List the modules by name.")
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ModelError(f"{source}: '{text[:80]}' is not a regular expression: {error}.") from None
    return text


class Matcher:
    """Matches the patterns of one config, and counts the time that the slow ones take."""

    def __init__(self) -> None:
        self._left_s = MOST_SLOW_S

    def matches(self, pattern: str, name: str) -> bool:
        compiled = _compiled(pattern)
        start_s = time.thread_time()
        try:
            found = compiled.match(name, timeout=max(self._left_s, 1e-6))
        except TimeoutError:
            raise LimitError(
                f"The config's pattern '{pattern[:80]}' takes too long to match '{name}'. List the modules by name."
            ) from None
        if (spent_s := time.thread_time() - start_s) > _SLOW_S:
            self._left_s -= spent_s
        return found is not None


@cache
def _compiled(pattern: str) -> Any:
    import regex

    return regex.compile(pattern)
