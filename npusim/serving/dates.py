"""Dates and times as logs and spreadsheets write them. What could be read in two ways is refused."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from compiler.errors import FileError

_YEAR = re.compile(r"(?<![\d:])(?<!:\d\d[.,])(?<!:\d\d[-+])\d{4}")
"""Four digits that are no fraction of a second and no time zone."""
_NUMERIC_DAY = re.compile(r"(\d{1,2})[-/.](\d{1,2})[-/.]\d{4}")
_EXAMPLE = "2023-11-16 18:15:46.68"


def times_us(cells: Sequence[str], places: Sequence[str]) -> list[float]:
    """Microseconds since 1970. `places` name each cell's line and column, as the start of an error."""
    day_first = _is_day_first(cells, places)
    moments = (_moment(cell, place, day_first) for cell, place in zip(cells, places))
    return [round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6) for moment in moments]


def _is_day_first(cells: Sequence[str], places: Sequence[str]) -> bool:
    """Whether the day or the month comes first must show, unless all times fall on one day."""
    days: dict[tuple[int, int], int] = {}
    for position, cell in enumerate(cells):
        if match := _NUMERIC_DAY.match(cell):
            days.setdefault((int(match[1]), int(match[2])), position)
    day_first = any(first > 12 for first, _ in days)
    month_first = any(second > 12 for _, second in days)
    if len(days) > 1 and day_first == month_first:
        at = min(days.values())
        raise FileError(f"{places[at]} '{cells[at]}' may start with the day or the month. Write dates as {_EXAMPLE}.")
    return day_first


def _moment(cell: str, place: str, day_first: bool) -> datetime:
    with suppress(ValueError):  # fifty times as quick, for a million lines
        return datetime.fromisoformat(cell)
    from dateutil import parser

    if ":" in cell and re.search(r"\d[-/.]\d+[-/.]\d|[a-z]{3}", cell, re.IGNORECASE) and not _YEAR.search(cell):
        raise FileError(f"{place} '{cell[:40]}' is ambiguous, since its year lacks four digits. Write {_EXAMPLE}.")
    try:
        if not (":" in cell and _YEAR.search(cell)):
            raise ValueError
        return parser.parse(cell, dayfirst=day_first and bool(_NUMERIC_DAY.match(cell)))
    except (ValueError, OverflowError):
        raise FileError(f"{place} must be a date and time such as {_EXAMPLE}, not '{cell[:40]}'.") from None
