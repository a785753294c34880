"""How much of a run lies where the simulator was checked against silicon, and the error found there."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compiler.files import PathLike, read_toml, write_atomically
from compiler.target import Chip

RECORD = Path(__file__).with_name("validated.toml")
MIN_ROWS = 3
"""Fewer measurements than this validate nothing."""


class Validation(NamedTuple):
    share: float
    """Of the kernels' time, from 0 to 1."""
    expected_error_percent: float | None
    """The median error of each validated kernel's kind, averaged by time. None if there is no such kernel."""
    p90_error_percent: float | None


class Checked(NamedTuple):
    """One measured kernel beside its prediction."""

    architecture: int
    family: str
    dtype: str
    predicted_us: float
    measured_us: float


def validate(chip: Chip, kernels: Iterable[tuple[str, str, float]], record: PathLike = RECORD) -> Validation:
    """`kernels` holds each one's family, dtype and duration."""
    known = _load(Path(record)).get(str(chip.architecture), {})
    total = validated = median = p90 = 0.0
    for family, dtype, duration_us in kernels:
        total += duration_us
        if errors := known.get(f"{family} {dtype}"):
            validated += duration_us
            median += duration_us * errors["median_percent"]
            p90 += duration_us * errors["p90_percent"]
    return (
        Validation(validated / total, median / validated, p90 / validated) if validated else Validation(0, None, None)
    )


def write_record(checks: Iterable[Checked], path: PathLike = RECORD) -> None:
    """Summarise the checks by architecture, family and dtype, in the file that `validate` reads."""
    errors: dict[tuple[int, str], list[float]] = defaultdict(list)
    for architecture, family, dtype, predicted_us, measured_us in checks:
        errors[architecture, f"{family} {dtype}"].append(100 * abs(predicted_us / measured_us - 1))
    lines = ["# Generated with the fitted presets: the error against silicon, by architecture, family and dtype."]
    for (architecture, kind), found in sorted(errors.items()):
        if len(found) >= MIN_ROWS:
            median, p90 = np.percentile(found, (50, 90))
            figures = f"rows = {len(found)}, median_percent = {median:.1f}, p90_percent = {p90:.1f}"
            lines.append(f'{architecture}."{kind}" = {{ {figures} }}')
    write_atomically(path, "\n".join(lines) + "\n")
    _load.cache_clear()


@cache
def _load(path: Path) -> dict[str, dict[str, dict[str, float]]]:
    return read_toml(path)
