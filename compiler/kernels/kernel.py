"""What goes into lowering, and what comes out."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from msgspec import Struct

from compiler.ir import Node, Tensor
from compiler.ir.program import Engine, TileProgram
from compiler.ops.sharing import mutates


@dataclass(frozen=True, slots=True, eq=False)
class Subgraph:
    """Nodes, in topological order, that run as one kernel. Only its inputs and outputs get addresses."""

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    cores: int | None = None
    """The most cores that it may take, where a partitioner has chosen."""
    stream: int | None = None
    """Its stream, where a partitioner has chosen."""
    reason: str = ""
    """Why it ends where it does."""

    @staticmethod
    def of(nodes: Iterable[Node], graph_outputs: Container[Tensor]) -> Subgraph:
        """Its outputs are what others read, the graph returns or a node writes in place, and unread nodes' results."""
        members = dict.fromkeys(nodes)
        inputs = dict.fromkeys(x for node in members for x in node.operands if x.producer not in members)
        outputs: list[Tensor] = []
        for node in members:
            read = [y for y in node.outputs if y in graph_outputs or any(user not in members for user, _ in y.uses)]
            if mutates(node) and node.outputs[0] not in read:
                read.insert(0, node.outputs[0])
            outputs += read if read or any(y.uses for y in node.outputs) else node.outputs
        return Subgraph(tuple(members), tuple(inputs), tuple(outputs))


class Kernel(Struct, frozen=True, cache_hash=True):
    """A lowered subgraph. It names no tensor, so equal subgraphs share one."""

    type: str
    """CANN's name for its main op."""
    ops: tuple[str, ...]
    """CANN's names for all its ops."""
    family: str
    """matmul, conv, attention, elementwise, layout, reduction, topk, pooling, gather, moe, sequence, tile,
    compound or aicpu."""
    dtype: str
    """The dtype of its main op's first input."""
    program: TileProgram
    tiling: str = ""
    """The chosen tile sizes, for people to read."""
    macs: int = 0
    """Multiply-accumulates that the model asks of the Cube, without padding."""
    cube_macs_per_step: int = 0
    workspace_bytes: int = 0

    @property
    def engine(self) -> Engine:
        return self.program.engine
