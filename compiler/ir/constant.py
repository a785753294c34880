"""Lazy constants. A recipe says how to get the values, so a timing run never reads a weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.dims import Shape
from compiler.ir.dtype import DType


@dataclass(frozen=True, slots=True)
class Inline:
    """The values as numpy holds them: little-endian, row-major, sub-byte types one to a byte."""

    data: bytes


@dataclass(frozen=True, slots=True)
class FileSlice:
    """Bytes of a file that may be absent. Sub-byte types are packed, low bits first."""

    path: str
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Seeded:
    """Pseudo-random values, uniform in [low, high)."""

    seed: int
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Dims:
    """Integers, in row-major order, of which some are symbolic: what folding leaves of a dynamic shape."""

    values: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Absent:
    """Values that the model does not carry."""

    reason: str


@dataclass(frozen=True, slots=True, eq=False)
class Derived:
    """One output of an op over other constants."""

    op: str
    inputs: tuple[Constant | None, ...]
    attributes: Mapping[str, Any]
    output: int = 0


Recipe = Inline | FileSlice | Seeded | Dims | Absent | Derived


@dataclass(frozen=True, slots=True)
class Constant:
    """A recipe for values in the origin view. The tensor that holds it decides the storage format."""

    dtype: DType
    shape: Shape
    recipe: Recipe

    @staticmethod
    def of(values: Any, dtype: DType | None = None) -> Constant:
        array = np.asarray(values, dtype=dtype.numpy if dtype else None)
        return Constant(DType.of(array.dtype), array.shape, Inline(array.tobytes()))
