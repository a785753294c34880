"""Kernels of several stages. A group's nodes share tiles, a stage's groups run side by side, and stages take turns."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiler.ir import Node, Tensor
from compiler.kernels.kernel import Subgraph
from compiler.ops.sharing import is_view


class Group(NamedTuple):
    members: tuple[int, ...]
    """Positions in the subgraph's nodes. A view between two groups belongs to neither."""
    cores: int | None = None
    """The most cores that it may take."""


Stages = tuple[tuple[Group, ...], ...]


@dataclass(frozen=True, slots=True, eq=False)
class StagedSubgraph(Subgraph):
    """With no stages, it is an ordinary subgraph."""

    stages: Stages = ()


class Refusal(Exception):
    """Some nodes cannot be lowered together. The text says why."""


def stages_of(subgraph: Subgraph) -> Stages:
    return subgraph.stages if isinstance(subgraph, StagedSubgraph) else ()


def enclose(nodes: Iterable[Node], returned: Container[Tensor], cores: int | None = None) -> Subgraph:
    return replace(Subgraph.of(nodes, returned), cores=cores)


def part_of(whole: Subgraph, nodes: Sequence[Node], cores: int | None = None) -> Subgraph:
    """Some of its nodes, without the views that do not lie between two of them."""
    members = set(nodes)
    for node in nodes:
        if is_view(node) and node.input(0).producer not in members:
            members.remove(node)
    for node in reversed(nodes):
        if is_view(node) and not any(reader in members for reader in node.outputs[0].consumers):
            members.discard(node)
    return enclose([node for node in nodes if node in members], whole.outputs, cores)
