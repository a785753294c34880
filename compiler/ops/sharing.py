"""Results that have no memory of their own: views, and what an op writes in place."""

from collections.abc import Container

from compiler.ir import Node, Tensor
from compiler.ops import OPS, Family, Trait


def is_view(node: Node) -> bool:
    return OPS[node.op].family is Family.VIEW


def mutates(node: Node) -> bool:
    """False for an unknown op, which is the verifier's to report."""
    return node.op in OPS and Trait.MUTATES in OPS[node.op].traits


def source_of(tensor: Tensor, within: Container[Node] | None = None) -> Tensor:
    """The tensor whose memory this one is, through any views, or through those `within` some nodes."""
    while (node := tensor.producer) and is_view(node) and (within is None or node in within):
        tensor = node.input(0)
    return tensor


def lender_of(tensor: Tensor) -> Node | None:
    """Its producer, if the tensor lies in that node's first input. An in-place op's later results do not."""
    node = tensor.producer
    return node if node and (is_view(node) or mutates(node)) and node.outputs[0] is tensor else None


def memory_of(tensor: Tensor) -> Tensor:
    """The tensor whose bytes it has, through views and writes in place."""
    while node := lender_of(tensor):
        tensor = node.input(0)
    return tensor
