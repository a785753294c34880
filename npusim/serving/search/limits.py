"""What a deployment must achieve, and among which deployments to look."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np

from compiler.declared import Flag, flag_of
from compiler.errors import OptionError
from compiler.ir.ranks import MAX_CHIPS
from npusim.serving.figures import Floats

_LEAST_HIGH_PERCENTILE = 90


@dataclass(frozen=True, slots=True)
class Limits:
    ttft_ms: Annotated[float | None, Flag("The limit on the time to the first token.")] = None
    tpot_ms: Annotated[float | None, Flag("The limit on the time for each later token.")] = None
    percentile: Annotated[float | None, Flag("Apply the limits to this percentile.", "P", shown_default="the mean")] = (
        None
    )
    max_chips: Annotated[int, Flag("The most chips to consider.", least=1, most=MAX_CHIPS)] = 64
    chips: Annotated[int | None, Flag("Find the highest load that so many chips hold.", least=1, most=MAX_CHIPS)] = None
    pools: Annotated[Literal["one", "split", "both"], Flag("Whether prefill has a pool of its own.")] = "both"
    whole_servers: Annotated[bool, Flag("Use only counts of chips that fill whole servers.")] = False
    price: Annotated[Mapping[str, Any], Flag("What one chip costs an hour, as SOC=PRICE.")] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        if self.ttft_ms is None and self.tpot_ms is None:
            raise OptionError("Give a limit to meet: --ttft-ms, --tpot-ms or both.")
        for name in ("ttft_ms", "tpot_ms"):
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

    def life_ms(self, output_tokens: float) -> float:
        """The longest that the mean request can take within both limits. A low percentile says nothing of the mean."""
        if not (self.ttft_ms and self.tpot_ms) or (self.percentile or 100) < _LEAST_HIGH_PERCENTILE:
            return math.inf
        return self.ttft_ms + self.tpot_ms * (output_tokens - 1)

    def tightened(self, first: float, later: float) -> "Limits":
        """For a server that may take so many times as long over the first token, and over later ones."""
        return replace(
            self, ttft_ms=self.ttft_ms and self.ttft_ms / first, tpot_ms=self.tpot_ms and self.tpot_ms / later
        )
