"""What a deployment must achieve."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from compiler.declared import Flag, flag_of
from compiler.errors import OptionError
from npusim.serving.figures import Floats

MAX_CHIPS = 1024


@dataclass(frozen=True, slots=True)
class Limits:
    ttft_ms: Annotated[float | None, Flag("The limit on the time to the first token.")] = None
    tpot_ms: Annotated[float | None, Flag("The limit on the time for each later token.")] = None
    percentile: Annotated[float | None, Flag("Apply the limits to this percentile.", "P", shown_default="the mean")] = (
        None
    )
    max_chips: Annotated[int, Flag("The most chips to consider.", most=MAX_CHIPS)] = 64
    max_layouts: Annotated[int, Flag("The most kinds of layout to simulate.")] = 7
    """Those of a kind have the same kernels."""

    def __post_init__(self) -> None:
        if self.ttft_ms is None and self.tpot_ms is None:
            raise OptionError("Give a limit to meet: --ttft-ms, --tpot-ms or both.")
        for name in ("ttft_ms", "tpot_ms", "max_chips", "max_layouts"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise OptionError(f"{flag_of(name)} must be a number above 0, not {value}.")
        if self.percentile is not None and not 1 <= self.percentile <= 100:
            raise OptionError(f"--percentile must be from 1 to 100, such as 99, not {self.percentile:g}.")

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
