"""How a model is spread over chips, and which chip has which part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from compiler.errors import LimitError, OptionError
from compiler.ir.graph import Graph

MAX_CHIPS = 4096

Group = tuple[int, ...]
"""The ranks that take part in a collective, in order. A rank is a chip's number in its system."""


@dataclass(frozen=True, slots=True)
class Parallelism:
    """Ranks are numbered as in vLLM: a tensor-parallel group lies side by side, then come stages, then replicas."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: bool = False
    """Experts are spread whole over the tp x dp ranks of a stage, not each cut over them."""

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "dp"):
            value = getattr(self, name)
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
                raise OptionError(f"{name} must be a whole number of 1 or more, not {value!r}.")
        if self.chips > MAX_CHIPS:
            raise LimitError(f"{self} takes {self.chips:,} chips, and npusim simulates at most {MAX_CHIPS:,}.")

    @property
    def chips(self) -> int:
        return self.tp * self.pp * self.dp

    def rank(self, tp: int = 0, pp: int = 0, dp: int = 0) -> int:
        return (dp * self.pp + pp) * self.tp + tp

    def __str__(self) -> str:
        sizes = [f"--{name} {size}" for name in ("tp", "pp", "dp") if (size := getattr(self, name)) > 1]
        return " ".join([*sizes, *["--ep"] * self.ep]) or "one chip"


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's place in a parallelism."""

    parallelism: Parallelism = Parallelism()
    rank: int = 0

    @property
    def tp_rank(self) -> int:
        return self.rank % self.parallelism.tp

    @property
    def pp_rank(self) -> int:
        return self.rank // self.parallelism.tp % self.parallelism.pp

    @property
    def dp_rank(self) -> int:
        return self.rank // (self.parallelism.tp * self.parallelism.pp)

    def group(self, axis: Literal["tp", "pp", "dp", "ep"]) -> Group:
        """The ranks that differ from this one along one axis alone. `ep` spans tp and dp."""
        whole = self.parallelism
        return tuple(
            whole.rank(tp, pp, dp)
            for dp in (range(whole.dp) if axis in ("dp", "ep") else [self.dp_rank])
            for pp in (range(whole.pp) if axis == "pp" else [self.pp_rank])
            for tp in (range(whole.tp) if axis in ("tp", "ep") else [self.tp_rank])
        )


@dataclass(frozen=True, slots=True)
class RankGraphs:
    """A model whose ranks each have a graph of their own, which is made when it is asked for."""

    parallelism: Parallelism
    graph_of: Callable[[int], Graph]
    one_model: bool = True
    """They are shards of one model, so the ranks of a stage differ only in their weights. If not, any may differ."""
