"""The arithmetic that a Cube op asks for, before any padding."""

import math
from collections import Counter
from typing import NamedTuple

from compiler.ir import DType, Node
from compiler.kernels.cube.loads import group_loads
from compiler.ops import OPS, Family
from compiler.ops.attention import CHOSEN, QUERY_ROPE

CUBE_FAMILIES = (Family.MATMUL, Family.CONV, Family.ATTENTION, Family.RECURRENT)


def is_transposed_conv(node: Node) -> bool:
    return "output_padding" in node.attributes


def cube_dtype(node: Node) -> DType:
    """Its first input's dtype, except that 8-bit pixels become the filter's floats on their way into L1."""
    first, second = node.input(0).dtype, node.input(1).dtype
    return second if second.is_float and not first.is_float else first


class Sight(NamedTuple):
    """Which keys a query sees. A sequence's queries are its last tokens."""

    causal: bool
    window: int
    chunk: int
    chosen: int
    stride: int = 1
    """Each key stands for so many tokens."""

    @staticmethod
    def of(node: Node) -> "Sight":
        attributes, chosen = node.attributes, node.optional_input(CHOSEN)
        count = int(chosen.shape[-1]) * attributes.get("block", 1) if chosen else 0
        limits = attributes.get("window", 0), attributes.get("chunk", 0), count
        return Sight(attributes["causal"], *limits, attributes.get("stride", 1))

    def span(self, queries: int, keys: int, first: int, end: int) -> int:
        """How many keys lie in sight of any of the queries from `first` up to `end`."""
        if not self.causal:
            return keys
        if self.stride > 1:
            return max(0, keys - (queries - min(end, queries)) // self.stride)
        place = keys - queries + first
        start = max(0, place - self.window + 1 if self.window else 0, place - place % self.chunk if self.chunk else 0)
        return max(0, keys - queries + min(end, queries) - start)

    def pairs(self, queries: int, keys: int) -> int:
        """The scores that count, for one head."""
        most = min(self.window or keys, self.chosen or keys)
        if not self.causal:
            return queries * min(keys, self.chosen or keys)
        if self.stride > 1:
            return max(queries, queries * keys - queries * (queries - 1) // (2 * self.stride))

        def triangle(tokens: int) -> int:
            rising = min(tokens, most)
            return rising * (rising + 1) // 2 + (tokens - rising) * most

        def among_first(tokens: int) -> int:
            chunks, rest = divmod(tokens, self.chunk) if self.chunk else (0, tokens)
            return chunks * triangle(self.chunk) + triangle(rest)

        return among_first(keys) - among_first(max(0, keys - queries))


def sequences_of(node: Node) -> Counter[tuple[int, int]]:
    """How many sequences have each number of queries and of keys."""
    batch, _, _, queries, keys = map(int, attention_sizes(node))
    return Counter(zip(node.attributes["query_lens"], node.attributes["kv_lens"])) or Counter({(queries, keys): batch})


def score_depth(node: Node) -> int:
    rope = node.optional_input(QUERY_ROPE)
    return int(node.input(0).shape[3] + (rope.shape[3] if rope else 0))


def attention_sizes(node: Node) -> tuple[int, int, int, int, int]:
    """Batch, query heads, key heads, queries and keys."""
    heads, tokens = map(node.attributes["layout"].index, "NS")
    q, k = node.input(0).shape, node.input(1).shape
    return q[0], q[heads], k[heads], q[tokens], k[tokens]


def useful_macs(node: Node) -> int:
    family, result = OPS[node.op].family, node.outputs[0]
    if family is Family.MATMUL:
        elements = result.elements
        if node.op == "GroupedMatMul":
            elements = min(elements, sum(count * rows for count, rows in group_loads(node)) * int(result.shape[1]))
        elif node.op == "GroupedMatMulGrad":
            elements //= int(result.shape[0])
        return elements * int(node.input(0).shape[-2 if node.attributes["transpose_a"] else -1])
    if family is Family.CONV:
        positions = node.input(0) if is_transposed_conv(node) else result
        return positions.elements * int(math.prod(node.input(1).shape[1:]))
    if family is Family.ATTENTION:
        sight, values = Sight.of(node), 0 if node.op == "SparseIndexer" else int(node.input(2).shape[3])
        pairs = sum(count * sight.pairs(*lengths) for lengths, count in sequences_of(node).items())
        depth = score_depth(node)
        for_a_pair = 3 * depth + 2 * values if node.op == "FlashAttentionGrad" else depth + values
        return int(attention_sizes(node)[1]) * pairs * for_a_pair
    if family is Family.RECURRENT:
        return int(math.prod(result.shape[:2])) * (node.input(1).elements + node.input(2).elements)
    return 0
