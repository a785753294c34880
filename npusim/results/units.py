"""Figures as people read them."""

from typing import Any


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= scale:
            return f"{microseconds / scale:,.3f} {unit}"
    return f"{microseconds:.1f} us"


def joules_text(joules: float) -> str:
    units = ("MJ", 1e6), ("kJ", 1e3), ("J", 1.0), ("mJ", 1e-3), ("uJ", 1e-6)
    unit, scale = next((own for own in units if joules >= own[1]), units[-1])
    return f"{rate(joules / scale)} {unit}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def size(nbytes: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{nbytes:.0f} B"


def labelled(column: str, value: Any) -> str:
    """A value of a column, whose name carries its unit."""
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value)
    if column.endswith("_bytes"):
        return size(value)
    return f"{value:,.0f}" if abs(value) >= 1000 or value == int(value) else f"{value:.4g}"
