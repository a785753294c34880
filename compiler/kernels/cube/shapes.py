"""The arithmetic that a Cube op asks for, before any padding."""

import math

from compiler.ir import Node
from compiler.ops import OPS, Family


def is_transposed_conv(node: Node) -> bool:
    return "output_padding" in node.attributes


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
        seen = min(queries, keys)
        pairs = seen * keys - seen * (seen - 1) // 2 if node.attributes["causal"] else queries * keys
        return batch * heads * pairs * int(node.input(0).shape[3] + result.shape[3])
    return 0
