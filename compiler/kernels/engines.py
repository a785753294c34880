"""The hand-written kernels with which serving engines run several of a decoder's ops at once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from compiler.ir import ND, Node

CACHE_WRITE = "ScatterPaKvCache"
_CHAINS = {
    ("GroupedMatMul", "SwiGlu", "DynamicQuantize"): "GroupedMatmulSwigluQuant",
    ("MoeRoute", "DynamicQuantize"): "MoeInitRoutingV3",
    ("SwiGlu", "DynamicQuantize"): "DequantSwigluQuant",
    ("AddRmsNorm", "DynamicQuantize"): "AddRmsNormDynamicQuant",
    ("AddRmsNorm", "Quantize"): "AddRmsNormQuant",
    ("RmsNorm", "DynamicQuantize"): "RmsNormDynamicQuant",
    ("RmsNorm", "Quantize"): "RmsNormQuant",
}
_FIRST_OPS = {ops[0] for ops in _CHAINS}


def engine_type(nodes: Sequence[Node]) -> str | None:
    """CANN's name for the kernel that runs just these nodes, if it has one."""
    ops = tuple(node.op for node in nodes)
    if ops == ("ScatterUpdate", "ScatterUpdate"):
        return CACHE_WRITE if _writes_two_caches(*nodes) else None
    if ops not in _CHAINS or (ops[0] == "GroupedMatMul" and nodes[0].input(0).dtype.bits > 8):
        return None
    last = len(nodes[0].outputs[0].shape) - 1
    along_rows = all(n.attributes.get("axes", (n.attributes.get("axis", -1),)) in ((last,), (-1,)) for n in nodes)
    chained = all(list(a.outputs[0].uses) == [(b, 0)] for a, b in pairwise(nodes))
    return _CHAINS[ops] if along_rows and chained and all(node.input(0).layout == ND for node in nodes) else None


def candidates(node: Node) -> Iterator[list[Node]]:
    """Groups that start with this node, and that may be such a kernel."""
    if node.op == "ScatterUpdate":
        yield from ([node, other] for other in node.input(1).consumers if other is not node)
    elif node.op in _FIRST_OPS:
        chain = [node]
        while len(chain) < 3 and len(readers := chain[-1].outputs[0].consumers) == 1:
            chain = [*chain, *readers]
            yield chain


def _writes_two_caches(keys: Node, values: Node) -> bool:
    same_places = keys.input(1) is values.input(1) and keys.attributes == values.attributes
    apart = keys not in values.predecessors and keys.input(0) is not values.input(0)
    return same_places and apart and all(node.input(2).elements for node in (keys, values))
