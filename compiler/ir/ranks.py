"""How a model is spread over chips: a mesh of named axes, and a rank's place on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal

from compiler.errors import LimitError, OptionError
from compiler.ir.graph import Graph

MAX_CHIPS = 4096

Group = tuple[int, ...]
"""The ranks that take part in a collective, in order. A rank is a chip's number in its system."""
Axis = Literal["tp", "pp", "dp", "ep", "ulysses", "ring", "cfg", "cp", "data", "etp", "tep", "edp"]
"""The last four are those of a `Mesh`."""
AXES: tuple[Axis, ...] = ("tp", "ulysses", "ring", "cfg", "pp", "dp")
"""In the order in which ranks are numbered, as in vLLM: neighbours differ along the first."""
_SPANS: dict[Axis, tuple[Axis, ...]] = {"ep": ("tp", "dp"), "cp": ("ulysses", "ring")}
"""Axes with no chips of their own, which run across others."""


@dataclass(frozen=True, slots=True)
class Parallelism:
    """The mesh: its size along each of `AXES`."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: bool = False
    """Experts are spread whole over the tp x dp ranks of a stage, not each cut over them."""
    ulysses: int = 1
    ring: int = 1
    """This and the one before cut the tokens, and together are `cp`."""
    cfg: int = 1
    """2 if a denoiser's two passes of guidance each have their own chips."""
    most_chips: ClassVar[int] = MAX_CHIPS

    def __post_init__(self) -> None:
        for name in AXES:
            value = getattr(self, name)
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
                raise OptionError(f"{name} must be a whole number of 1 or more, not {value!r}.")
        if self.chips > self.most_chips:
            raise LimitError(f"{self} takes {self.chips:,} chips, and npusim simulates at most {self.most_chips:,}.")

    @property
    def chips(self) -> int:
        return self.tp * self.ulysses * self.ring * self.cfg * self.pp * self.dp

    @property
    def of_decoder(self) -> dict[str, Any]:
        """The options that give it, if only a language model's axes are used."""
        return {"tp": self.tp, "pp": self.pp, "dp": self.dp, "ep": self.ep}

    @property
    def options(self) -> dict[str, Any]:
        """The options that give it."""
        sizes = {"ulysses_degree": self.ulysses, "ring_degree": self.ring, "cfg_parallel": self.cfg > 1}
        return self.of_decoder | sizes

    def spanned(self, axis: Axis) -> tuple[Axis, ...]:
        return _SPANS.get(axis, (axis,))

    def size(self, axis: Axis) -> int:
        return math.prod(getattr(self, own) for own in self.spanned(axis))

    def stride(self, axis: Axis) -> int:
        """How far apart neighbours along one of `AXES` are numbered."""
        return math.prod(getattr(self, inner) for inner in AXES[: AXES.index(axis)])

    def rank(self, tp: int = 0, pp: int = 0, dp: int = 0) -> int:
        return tp + pp * self.stride("pp") + dp * self.stride("dp")

    def first_ranks(self) -> list["Shard"]:
        """The first rank of each pipeline stage. The others of a stage hold as much, and do the same work."""
        return [Shard(self, self.rank(pp=stage)) for stage in range(self.pp)]

    def __str__(self) -> str:
        named = {"tp": self.tp, "ulysses-degree": self.ulysses, "ring-degree": self.ring, "pp": self.pp, "dp": self.dp}
        sizes = [f"--{name} {size}" for name, size in named.items() if size > 1]
        return " ".join([*sizes, *["--ep"] * self.ep, *["--cfg-parallel"] * (self.cfg > 1)]) or "one chip"


@dataclass(frozen=True, slots=True)
class Mesh(Parallelism):
    """That of training. Ranks are numbered as in Megatron: along tp, ulysses, ring, dp and then pp.

    `data` is ulysses, ring and dp together. Experts see the ranks of a stage in another way: each is
    cut over `etp`, they are spread over `ep`, and `edp` repeats them. `tep` is the first two together.
    """

    expert_ranks: int = 1
    """The size of `ep`."""
    expert_tp: int = 1
    most_chips: ClassVar[int] = 65_536

    def spanned(self, axis: Axis) -> tuple[Axis, ...]:
        return (axis,)

    def size(self, axis: Axis) -> int:
        return self._axes()[axis][1]

    def stride(self, axis: Axis) -> int:
        return self._axes()[axis][0]

    def _axes(self) -> dict[Axis, tuple[int, int]]:
        """The stride and the size of each."""
        cp, stage, experts = self.ulysses * self.ring, self.chips // self.pp, self.expert_tp * self.expert_ranks
        return {
            "tp": (1, self.tp),
            "ulysses": (self.tp, self.ulysses),
            "ring": (self.tp * self.ulysses, self.ring),
            "cp": (self.tp, cp),
            "dp": (self.tp * cp, self.dp),
            "data": (self.tp, cp * self.dp),
            "pp": (stage, self.pp),
            "etp": (1, self.expert_tp),
            "ep": (self.expert_tp, self.expert_ranks),
            "tep": (1, experts),
            "edp": (experts, stage // experts),
        }

    def __str__(self) -> str:
        sizes = [f"{axis} {self.size(axis)}" for axis in ("tp", "pp", "cp", "ep", "dp") if self.size(axis) > 1]
        return ", ".join(sizes) or "one chip"


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's place on the mesh."""

    parallelism: Parallelism = Parallelism()
    rank: int = 0

    def index(self, axis: Axis) -> int:
        """Its place among the ranks along an axis."""
        index = 0
        for own in reversed(self.parallelism.spanned(axis)):
            size = self.parallelism.size(own)
            index = index * size + self.rank // self.parallelism.stride(own) % size
        return index

    def group(self, axis: Axis) -> Group:
        """The ranks that differ from this one along one axis alone."""
        return _group(self, axis)


@lru_cache(maxsize=4096)
def _group(shard: Shard, axis: Axis) -> Group:
    mesh, ranks = shard.parallelism, [shard.rank]
    for own in mesh.spanned(axis):
        moves = [(index - shard.index(own)) * mesh.stride(own) for index in range(mesh.size(own))]
        ranks = [rank + move for move in moves for rank in ranks]
    return tuple(ranks)


@dataclass(frozen=True, slots=True)
class RankGraphs:
    """A model whose ranks each have a graph of their own, which is made when it is asked for."""

    parallelism: Parallelism
    graph_of: Callable[[int], Graph]
    one_model: bool = True
    """They are shards of one model, so the ranks of a stage differ only in their weights. If not, any may differ."""
    folded_of: Callable[[int], Graph] | None = None
    """Like `graph_of`, but it may leave out copies of a repeated block. Such a graph gives times, and no values."""
