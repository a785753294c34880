"""What a deployment must achieve."""

import math
from dataclasses import dataclass

import numpy as np

from compiler.errors import LimitError, OptionError
from npusim.serving.figures import Floats
from npusim.serving.options import flag

MAX_CHIPS = 1024


@dataclass(frozen=True, slots=True)
class Limits:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    percentile: float | None = None
    """The limits apply to this percentile of the requests, or else to their mean."""
    max_chips: int = 64
    max_layouts: int = 7
    """How many kinds of layout may be simulated. Those of a kind have the same kernels."""

    def __post_init__(self) -> None:
        if self.ttft_ms is None and self.tpot_ms is None:
            raise OptionError("Give a limit to meet: --ttft-ms, --tpot-ms or both.")
        for name in ("ttft_ms", "tpot_ms", "max_chips", "max_layouts"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise OptionError(f"{flag(name)} must be a number above 0, not {value}.")
        if self.percentile is not None and not 1 <= self.percentile <= 100:
            raise OptionError(f"--percentile must be from 1 to 100, such as 99, not {self.percentile:g}.")
        if self.max_chips > MAX_CHIPS:
            raise LimitError(f"--max-chips {self.max_chips} is past the limit of {MAX_CHIPS:,}.")

    @property
    def given(self) -> dict[str, float]:
        return {metric: limit for metric, limit in (("ttft", self.ttft_ms), ("tpot", self.tpot_ms)) if limit}

    @property
    def statistic(self) -> str:
        return "mean" if self.percentile is None else f"p{self.percentile:g}"

    def judged(self, values: Floats) -> float:
        """Requests that have no such time are left out."""
        if not len(values := values[~np.isnan(values)]):
            return 0.0
        return float(values.mean() if self.percentile is None else np.percentile(values, self.percentile))
