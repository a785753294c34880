"""A model as stages that repeat: encode a text once, denoise 50 times, decode."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.errors import OptionError, suggestion
from compiler.ir import Graph
from compiler.ir.ranks import Parallelism, Shard


class StageGraphs(NamedTuple):
    name: str
    kind: str
    repeats: float
    layout: Parallelism
    """Its own, which may leave some of the model's chips idle."""
    graph_of: Callable[[Shard, bool], Graph]
    """From a rank, and whether copies of a repeated block may be left out."""


@dataclass
class Staged:
    name: str
    batch: int
    stages: list[StageGraphs] = field(default_factory=list)
    uncounted: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    image_tokens: int | None = None
    diffuses: bool = False


def chosen_kinds(text: str, kinds: Collection[str]) -> list[str]:
    """From the parameter `stages`."""
    named = text.lower().replace("+", ",").translate(str.maketrans("", "", "[]()'\" ")).split(",")
    for name in named:
        if name not in (*kinds, "all"):
            raise OptionError(f"stages cannot hold '{name:.40}'.{suggestion(name, ['all', *kinds])}")
    return [kind for kind in kinds if kind in named or "all" in named]
