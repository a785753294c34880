"""How close an array is to a reference."""

import math
from typing import NamedTuple

import numpy as np

from compiler.ir.casting import convert
from compiler.ops import Array

_SAFE_IN_FP32 = 1e12
"""Sums of squares of values that lie within this factor of 1 neither overflow nor vanish."""


class Closeness(NamedTuple):
    """Places where the reference is not finite, such as a mask's, are left out. None stands for "has no value"."""

    lowest: float
    highest: float
    """Of the reference."""
    not_finite_share: float
    cosine: float | None
    relative_error: float | None
    """The norm of the difference over that of the reference."""
    peak_error: float | None
    """The largest difference over the reference's largest magnitude."""

    @property
    def largest(self) -> float:
        return max(self.highest, -self.lowest)

    @property
    def error(self) -> float:
        """The worse of the two."""
        return max(math.inf if error is None else error for error in (self.relative_error, self.peak_error))


def closeness(found: Array, reference: Array) -> Closeness:
    a, b = (convert(x, np.float64 if x.dtype.itemsize > 4 else np.float32).ravel() for x in (found, reference))
    lowest, highest = float(b.min(initial=0)), float(b.max(initial=0))
    if not math.isfinite(lowest + highest):
        kept = np.isfinite(b)
        return closeness(a[kept], b[kept]) if found.shape == reference.shape else closeness(a[:0, None], b[kept])
    if found.shape != reference.shape:
        return Closeness(lowest, highest, 0.0, None, None, None)
    largest = max(highest, -lowest)
    with np.errstate(all="ignore"):
        if not 1 / _SAFE_IN_FP32 < largest < _SAFE_IN_FP32:
            a, b = a.astype(np.float64), b.astype(np.float64)
        difference = a - b
        peak = max(float(difference.max(initial=0)), -float(difference.min(initial=0)))
        if not math.isfinite(peak):
            return Closeness(lowest, highest, float(np.mean(~np.isfinite(a))), None, None, None)
        if not peak:
            return Closeness(lowest, highest, 0.0, 1.0, 0.0, 0.0)
        if not largest:
            return Closeness(lowest, highest, 0.0, None, None, None)
        own, theirs, apart = (math.sqrt(np.dot(x, x)) for x in (a, b, difference))
    if not math.isfinite(own + apart):
        return (
            closeness(a.astype(np.float64), b)
            if a.dtype != np.float64
            else Closeness(lowest, highest, 0.0, *[None] * 3)
        )
    cosine = (own**2 + theirs**2 - apart**2) / (2 * own * theirs) if apart < own else np.dot(a, b) / (own * theirs or 1)
    return Closeness(lowest, highest, 0.0, max(-1.0, min(1.0, float(cosine))), apart / theirs, peak / largest)
