"""The record of what was measured on each architecture, and of the errors that held-out predictions had there."""

from __future__ import annotations

import math
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from compiler.files import PathLike
from compiler.files.toml import toml_text
from compiler.ir import DType
from compiler.kernels import Kernel
from npusim.results.errors import Errors
from npusim.results.tables import (
    KernelRow,
)

RECORD = Path(__file__).with_name("validated.toml")
LEAST_ROWS = 3
"""Fewer measurements of a type validate nothing."""
LEAST_ERRORS = 6
"""Fewer errors give no range."""
KERNEL_WIDENING, NETWORK_WIDENING = 1.2, 1.3
"""Folds hold out parameters, but mechanisms are chosen on all rows, so new work errs more. These are judgements."""


class Work(NamedTuple):
    """What a kernel is compared with measured ones by."""

    type: str
    family: str
    dtypes: tuple[str, ...]
    """Of both operands of a product, else of the first."""
    nbytes: float
    macs: float

    @staticmethod
    def of(kernel: Kernel, input_dtypes: Sequence[str] = ()) -> Work:
        nbytes = sum(access.read_bytes + access.written_bytes for access in kernel.program.accesses[:-1])
        return Work(kernel.type, kernel.family, _dtypes(kernel.dtype, input_dtypes, kernel.macs), nbytes, kernel.macs)

    @staticmethod
    def of_row(row: KernelRow) -> Work:
        """From a run's table of kernels. A kernel that moves less than its operands hold reads only a part."""
        macs = row["macs"] or 0
        nbytes = min(row["l2_bytes"], (row["input_bytes"] or 0) + (row["output_bytes"] or 0) or math.inf)
        dtypes = _dtypes(row["dtype"], row["input_dtypes"] or (), macs) if row["dtype"] else ()
        return Work(row["type"], row["family"] or "", dtypes, nbytes, macs)

    @property
    def kind(self) -> str:
        return " ".join((self.family, self.type, *self.dtypes))

    @property
    def like(self) -> str:
        """Shared by the types of a family, and by dtypes of one width."""
        return " ".join((self.family, *(f"{DType(dtype).bits}-bit" for dtype in self.dtypes)))

    @property
    def macs_per_byte(self) -> float:
        return self.macs / max(1, self.nbytes)


def _dtypes(main: str, inputs: Sequence[str], macs: float) -> tuple[str, ...]:
    return (str(main), str(inputs[1] if len(inputs) > 1 else main)) if macs else (str(main),)


class Sizes(Struct, frozen=True, array_like=True):
    """The range that was measured. Multiply-accumulates per byte tell a few rows of a product from many."""

    least_bytes: float
    most_bytes: float
    least_macs_per_byte: float
    most_macs_per_byte: float

    @staticmethod
    def of(works: Sequence[Work]) -> Sizes:
        """Up to powers of two."""
        sizes, densities = [work.nbytes for work in works], [work.macs_per_byte for work in works]
        return Sizes(*_outwards(sizes), *_outwards(densities))

    def holds(self, work: Work) -> bool:
        dense_alike = self.least_macs_per_byte <= work.macs_per_byte <= self.most_macs_per_byte
        return dense_alike and self.least_bytes <= work.nbytes <= self.most_bytes


def _outwards(values: Sequence[float]) -> tuple[float, float]:
    least, most = min(values), max(values)
    return least and 2 ** math.floor(math.log2(least)), most and 2 ** math.ceil(math.log2(most))


class Range(Struct, frozen=True, array_like=True):
    """Four in five measurements should lie between `low` and `high` times their prediction."""

    low: float
    high: float
    median_percent: float

    @staticmethod
    def of(pairs: Iterable[tuple[float, float]], widening: float = KERNEL_WIDENING) -> Range:
        """From held-out (predicted, measured) times. The range always holds the prediction."""
        predicted, measured = np.array(list(pairs)).T
        low, middle, high = np.quantile(np.log(measured / predicted), (0.1, 0.5, 0.9), method="weibull")
        low, high = min(0, middle + widening * (low - middle)), max(0, middle + widening * (high - middle))
        median_percent = Errors.of(zip(predicted, measured)).median_percent
        return Range(round(math.exp(low), 3), round(math.exp(high), 3), round(median_percent, 1))


class Measured(Struct, frozen=True):
    """What is known of one architecture."""

    kinds: dict[str, Sizes] = {}
    """By `Work.kind`, the kernels that were timed one by one."""
    likes: dict[str, tuple[Sizes, Range]] = {}
    """The same by `Work.like`."""
    in_networks: dict[str, Sizes] = {}
    """By `Work.kind`, the kernels of the networks that were timed whole."""
    networks: tuple[int, Range] | None = None
    """The fewest kernels that one of those had, and their errors."""


class Checked(NamedTuple):
    """A measured kernel, or a whole network with all its kernels, beside its held-out prediction."""

    architecture: int
    works: tuple[Work, ...]
    predicted_us: float
    measured_us: float


@cache
def read_record(path: Path) -> dict[int, Measured]:
    return msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8")), dict[int, Measured], str_keys=True)


def write_record(checks: Iterable[Checked], path: PathLike = RECORD) -> None:
    by_architecture: dict[int, list[Checked]] = defaultdict(list)
    for check in checks:
        by_architecture[check.architecture].append(check)
    heading = (
        "Generated with the fitted presets. Sizes: least and most bytes, least and most multiply-accumulates a byte.\n"
        "Errors: the range of measured / predicted, and the median error in percent."
    )
    tables = {}
    for architecture, own in sorted(by_architecture.items()):
        sections = msgspec.json.decode(msgspec.json.encode(_summarised(own), order="sorted"))
        tables[str(architecture)] = {name: entries for name, entries in sections.items() if entries}
    Path(path).write_text(toml_text(tables, heading), encoding="utf-8")
    read_record.cache_clear()


def _summarised(checks: Sequence[Checked]) -> Measured:
    kinds: dict[str, list[Work]] = defaultdict(list)
    likes: dict[str, list[Checked]] = defaultdict(list)
    for check in (check for check in checks if len(check.works) == 1):
        kinds[check.works[0].kind].append(check.works[0])
        likes[check.works[0].like].append(check)
    networks = [check for check in checks if len(check.works) > 1]
    inside: dict[str, list[Work]] = defaultdict(list)
    for work in {work for check in networks for work in check.works} if len(networks) >= LEAST_ERRORS else ():
        inside[work.kind].append(work)

    def errors(own: Sequence[Checked], widening: float = KERNEL_WIDENING) -> Range:
        return Range.of(((check.predicted_us, check.measured_us) for check in own), widening)

    return Measured(
        {kind: Sizes.of(works) for kind, works in kinds.items() if len(works) >= LEAST_ROWS},
        {
            like: (Sizes.of([check.works[0] for check in own]), errors(own))
            for like, own in likes.items()
            if len(own) >= LEAST_ERRORS
        },
        {kind: Sizes.of(works) for kind, works in inside.items()},
        (min(len(check.works) for check in networks), errors(networks, NETWORK_WIDENING)) if inside else None,
    )
