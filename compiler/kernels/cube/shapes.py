"""The arithmetic that a Cube op asks for, before any padding."""

import math

from compiler.ir import DType, Node
from compiler.ops import OPS, Family

CUBE_FAMILIES = (Family.MATMUL, Family.CONV, Family.ATTENTION)


def is_transposed_conv(node: Node) -> bool:
    return "output_padding" in node.attributes


def cube_dtype(node: Node) -> DType:
    """Its first input's dtype, except that 8-bit pixels become the filter's floats on their way into L1."""
    first, second = node.input(0).dtype, node.input(1).dtype
    return second if second.is_float and not first.is_float else first


def visible_keys(node: Node, first: int, queries: int) -> int:
    """How many keys are seen by any of these consecutive queries."""
    _, _, _, all_queries, keys = attention_sizes(node)
    window = node.attributes.get("window") or keys
    end = keys - all_queries + first + queries if node.attributes["causal"] else keys
    return max(0, min(end, keys, window + queries - 1))


def attention_sizes(node: Node) -> tuple[int, int, int, int, int]:
    """Batch, query heads, key heads, queries and keys."""
    heads, tokens = map(node.attributes["layout"].index, "NS")
    q, k = node.input(0).shape, node.input(1).shape
    return q[0], q[heads], k[heads], q[tokens], k[tokens]


def useful_macs(node: Node) -> int:
    family, result = OPS[node.op].family, node.outputs[0]
    if family is Family.MATMUL:
        return result.elements * int(node.input(0).shape[-2 if node.attributes["transpose_a"] else -1])
    if family is Family.CONV:
        positions = node.input(0) if is_transposed_conv(node) else result
        return positions.elements * int(math.prod(node.input(1).shape[1:]))
    if family is Family.ATTENTION:
        batch, heads, _, queries, keys = map(int, attention_sizes(node))
        pairs = queries * keys
        if node.attributes["causal"]:  # the last query sees all that its window holds, and each before it one less
            window = min(keys, node.attributes.get("window") or keys)
            full = min(queries, keys - window + 1)
            rest = min(queries - full, window - 1)
            pairs = full * window + rest * (2 * window - rest - 1) // 2
        return batch * heads * pairs * int(node.input(0).shape[3] + result.shape[3])
    return 0
