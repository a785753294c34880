"""Tensors that share memory: views, reference ops, and Concat and Split where they need no task.

A channel Concat of convolutions needs no task at any batch size, since each can store with a stride; nor does a channel
Split of one. The long tensor is then held as its pieces one after another, which takes the same bytes and transfers.
"""

import math
from collections.abc import Sequence

from compiler.ir import Format, Graph, Node, Symbolic, Tensor
from compiler.kernels.kernel import Subgraph
from compiler.ops import OPS, Family
from compiler.ops.collectives import is_collective
from compiler.ops.sharing import is_view, mutates
from compiler.options import Decision, Log

PIECE_ALIGNMENT_BYTES = 32
MAX_WRITERS = 64
"""Every reader of a task-free Concat waits for all of its writers, so their number is bounded."""


def whole_and_pieces(node: Node) -> tuple[Tensor, list[Tensor]]:
    """The long tensor of a Concat or a Split, and the short ones in order."""
    return (node.outputs[0], node.operands) if node.op == "Concat" else (node.input(0), node.outputs)


def needs_stride(node: Node) -> bool:
    """Whether it joins or splits blocked channels over several images, so that its pieces interleave."""
    whole, _ = whole_and_pieces(node)
    return whole.layout.format is Format.NC1HWC0 and node.attributes["axis"] == 1 and whole.shape[0] > 1


def why_not_contiguous(node: Node) -> str | None:
    """Why the pieces of a Concat or a Split do not simply lie one after another in the whole, or in each image."""
    whole, pieces = whole_and_pieces(node)
    axis, rank, (kind, c0, _) = node.attributes["axis"], len(whole.shape), whole.layout
    if any(isinstance(dim, Symbolic) for dim in whole.shape):
        return "its shape is dynamic"
    if any(piece.layout != whole.layout for piece in pieces):
        return "its tensors differ in format"
    if kind is Format.FRACTAL_Z or (kind is Format.FRACTAL_NZ and axis == rank - 2):
        return f"{kind} interleaves its axis"
    blocked = (kind, axis) in ((Format.NC1HWC0, 1), (Format.FRACTAL_NZ, rank - 1))
    leading = whole.storage_shape[: axis - (blocked and kind is Format.FRACTAL_NZ)]
    if math.prod(leading) != 1 and not needs_stride(node):
        return "a dimension before its axis is not 1"
    if blocked and any(piece.shape[axis] % c0 for piece in pieces):
        return "its axis is padded"
    if any(math.prod(piece.storage_shape) * piece.dtype.bits % (8 * PIECE_ALIGNMENT_BYTES) for piece in pieces):
        return f"a piece is not a multiple of {PIECE_ALIGNMENT_BYTES} bytes"
    return None


class Aliases:
    """Each tensor lies at an offset in a root tensor, which alone gets a block of memory."""

    def __init__(self, graph: Graph, subgraphs: Sequence[Subgraph], task_free_concat: bool, log: Log) -> None:
        self._parents: dict[Tensor, tuple[Tensor, int]] = {}
        self._writers: dict[Tensor, int] = {}
        self.elided: dict[Node, str] = {}
        """The nodes that need no task, and why."""
        nodes = [node for subgraph in subgraphs for node in subgraph.nodes]
        for node in nodes:
            if is_view(node) or mutates(node):
                self._parents[node.outputs[0]] = node.input(0), 0
        self.mutated = {self.root(node.input(0)) for node in nodes if mutates(node)}
        """Roots that a reference op writes. They are never joined to others."""
        self._returned = {self.root(tensor) for tensor in graph.outputs.values()}
        self._strided: set[Tensor] = set()
        self._of_convolutions = {
            y for each in subgraphs if any(OPS[n.op].family is Family.CONV for n in each.nodes) for y in each.outputs
        }
        for subgraph in subgraphs:
            node = subgraph.nodes[0]
            if all(map(is_view, subgraph.nodes)):
                self.elided |= dict.fromkeys(subgraph.nodes, "a view of its input")
            elif not any(tensor.elements for tensor in subgraph.outputs) and not is_collective(node):
                self.elided |= dict.fromkeys(subgraph.nodes, "its result is empty")
            elif task_free_concat and len(subgraph.nodes) == 1 and node.op in ("Concat", "Split"):
                refusal = why_not_contiguous(node) or self._why_not_strided(node) or self._why_not_shared(node)
                log.decisions.append(
                    Decision("task_free_concat", f"task-free {node.op}", not refusal, node.layers, refusal or "")
                )
                if not refusal:
                    self._join(node)

    def locate(self, tensor: Tensor) -> tuple[Tensor, int]:
        """Its root, and its offset there in bytes."""
        path = []
        while tensor in self._parents:
            path.append(tensor)
            tensor = self._parents[tensor][0]
        offset = 0
        for member in reversed(path):
            offset += self._parents[member][1]
            self._parents[member] = tensor, offset
        return tensor, offset

    def root(self, tensor: Tensor) -> Tensor:
        return self.locate(tensor)[0] if tensor in self._parents else tensor

    def _why_not_strided(self, node: Node) -> str | None:
        whole, _ = whole_and_pieces(node)
        if self._strided.intersection(node.operands):
            return "an input is itself written with a stride"
        if not needs_stride(node):
            return None
        if not all(x in self._of_convolutions and len(x.uses) == 1 for x in node.operands):
            return "its batch is over 1, and an input is not a convolution's result that it alone reads"
        if self.root(whole) in self._returned or any(map(is_view, whole.consumers)):
            return "its batch is over 1, and its long tensor is viewed or is a graph output"
        return None

    def _why_not_shared(self, node: Node) -> str | None:
        whole, pieces = whole_and_pieces(node)
        roots = [self.root(piece) for piece in pieces]
        if node.keep:
            return "it is marked to be kept"
        if any(root in self.mutated for root in (self.root(whole), *roots)):
            return "an in-place op writes one of its tensors"
        if any(root in self._returned for root in roots):
            return "a piece is a graph output"
        if node.op == "Split":
            return None
        if any(root.producer is None for root in roots):
            return "an input is a constant or a graph input"
        if len(set(roots)) < len(roots) or any(root.nbytes != piece.nbytes for root, piece in zip(roots, pieces)):
            return "an input is repeated, or already lies inside another tensor"
        if sum(self._writers.get(root, 1) for root in roots) > MAX_WRITERS:
            return f"it joins the results of more than {MAX_WRITERS} kernels"
        return None

    def _join(self, node: Node) -> None:
        whole, pieces = whole_and_pieces(node)
        offset, concat = 0, node.op == "Concat"
        if concat:
            self._writers[whole] = sum(self._writers.get(self.root(piece), 1) for piece in pieces)
        for piece in pieces:
            self._parents[self.root(piece)] = whole, offset
            offset += piece.nbytes
        self.elided[node] = "its producers write into its output" if concat else "its consumers read from its input"
        if needs_stride(node):
            self._strided.add(whole)
            self.elided[node] += ", with a stride"
