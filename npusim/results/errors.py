"""How far predictions are from measurements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Errors(NamedTuple):
    """Of |predicted / measured - 1|."""

    rows: int
    median_percent: float
    p90_percent: float
    mean_percent: float
    bias_percent: float
    """The median of the signed error: above zero, predictions are too high."""

    @staticmethod
    def of(pairs: Iterable[tuple[float, float]]) -> Errors:
        """From at least one pair of (predicted, measured)."""
        signed = np.array([100 * (predicted / measured - 1) for predicted, measured in pairs])
        median, p90 = np.percentile(np.abs(signed), (50, 90)).tolist()
        return Errors(len(signed), median, p90, float(np.abs(signed).mean()), float(np.median(signed)))
