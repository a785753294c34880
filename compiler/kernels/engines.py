"""The hand-written kernels with which serving engines run several of a decoder's ops at once."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice, pairwise

from compiler.ir import ND, Node
from compiler.ops.sharing import is_view

_CACHE_WRITES = {(): "ScatterPaKvCache", ("RmsNorm", "Rotary"): "KvRmsNormRopeCache"}
"""By the ops that make what they write."""
_CHAINS = {
    ("GroupedMatMul", "SwiGlu", "DynamicQuantize"): "GroupedMatmulSwigluQuant",
    ("MoeRoute", "DynamicQuantize"): "MoeInitRoutingV3",
    ("SwiGlu", "DynamicQuantize"): "DequantSwigluQuant",
    ("AddRmsNorm", "DynamicQuantize"): "AddRmsNormDynamicQuant",
    ("AddRmsNorm", "Quantize"): "AddRmsNormQuant",
    ("RmsNorm", "SwiGlu"): "GatedRmsNorm",
    ("RmsNorm", "DynamicQuantize"): "RmsNormDynamicQuant",
    ("RmsNorm", "Quantize"): "RmsNormQuant",
}
_FIRST_OPS = {ops[0] for ops in _CHAINS}


def engine_type(nodes: Sequence[Node]) -> str | None:
    """CANN's name for the kernel that runs just these nodes, if it has one."""
    ops = tuple(node.op for node in nodes)
    if ops.count("ScatterUpdate") == 2:
        return _cache_write_type(nodes)
    if ops not in _CHAINS or (ops[0] == "GroupedMatMul" and nodes[0].input(0).dtype.bits > 8):
        return None
    last = len(nodes[0].outputs[0].shape) - 1
    along_rows = all(n.attributes.get("axes", (n.attributes.get("axis", -1),)) in ((last,), (-1,)) for n in nodes)
    chained = all(_alone_reads(b, a) and b.input(0).elements == a.outputs[0].elements for a, b in pairwise(nodes))
    return _CHAINS[ops] if along_rows and chained and all(node.input(0).layout == ND for node in nodes) else None


def candidates(node: Node) -> Iterator[list[Node]]:
    """Groups that start with this node, and that may be such a kernel."""
    if node.op == "ScatterUpdate":
        for other in _next_write(node):
            yield [*_makers(node), node, *_makers(other), other]
            yield [node, other]
    elif node.op in _FIRST_OPS:
        chain = [node]
        while len(chain) < 3 and len(readers := chain[-1].outputs[0].consumers) == 1:
            chain = [*chain, *readers]
            yield chain


def _alone_reads(reader: Node, node: Node) -> bool:
    return [user for user, _ in node.outputs[0].uses] == [reader]


def _next_write(write: Node) -> list[Node]:
    """Every layer writes at the same places, so only the nearest can be this one's partner."""
    later = dropwhile(lambda node: node is not write, write.input(1).consumers)
    return list(islice(later, 1, 2))


def _makers(write: Node) -> list[Node]:
    """The node that makes a write's rows for it alone, and the views between them."""
    chain = [write]
    while (node := chain[0].operands[-1 if chain[0] is write else 0].producer) and _alone_reads(chain[0], node):
        chain.insert(0, node)
        if not is_view(node):
            return chain[:-1]
    return []


def _cache_write_type(nodes: Sequence[Node]) -> str | None:
    keys, values = (node for node in nodes if node.op == "ScatterUpdate")
    same_places = keys.input(1) is values.input(1) and keys.attributes == values.attributes
    apart = keys not in values.predecessors and keys.input(0) is not values.input(0)
    makers = [node for node in nodes if node not in (keys, values)]
    only_makers = not makers or set(makers) == {*_makers(keys), *_makers(values)}
    if not (same_places and apart and only_makers and all(node.input(2).elements for node in (keys, values))):
        return None
    return _CACHE_WRITES.get(tuple(sorted(node.op for node in makers if not is_view(node))))
