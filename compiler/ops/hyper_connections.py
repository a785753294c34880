"""A residual of several streams, [tokens, streams, hidden], which each block reads and writes by learnt shares."""

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.elementwise import sigmoid
from compiler.ops.normalisation import softmax
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import require


def _infer_reading(attributes: Attributes, x: TensorType, logits: TensorType) -> list[TensorType]:
    require(len(x.shape) == 3, "it needs streams as [tokens, streams, hidden].")
    require(attributes["rounds"] > 0, "it needs at least one round.")
    tokens, count, hidden = x.shape
    require(logits.shape[1:] == (count * (2 + count),), f"it needs {count * (2 + count)} logits a token.")
    return [TensorType(x.dtype, (tokens, hidden)), TensorType(DType.FP32, (tokens, 1 + count, count))]


def _reading(attributes: Attributes, x: Array, logits: Array) -> list[Array]:
    count, epsilon = x.shape[1], attributes["epsilon"]
    reads, writes, mixing = np.split(logits.reshape(len(x), -1, count), [1, 2], 1)
    mixing = softmax(mixing, (2,)) + epsilon
    for turn in range(2 * attributes["rounds"] - 1):
        mixing = mixing / (mixing.sum(1 + turn % 2, keepdims=True) + epsilon)
    return [((sigmoid(reads) + epsilon) @ x)[:, 0], np.concatenate([2 * sigmoid(writes), mixing], 1)]


def _writing(attributes: Attributes, x: Array, y: Array, shares: Array) -> Array:
    return shares.mT @ np.concatenate([y[:, None], x], 1)


# It gives a block's input, and the shares by which its result and the streams make the next streams. Those of the
# streams are scaled by columns and by rows in turn, for so many `rounds`, until both add up to 1.
register(
    Op(
        "HcPre",
        Family.SEQUENCE,
        _infer_reading,
        _reading,
        mix=Mix(unary=1, binary=1, fp32=True),
        defaults={"epsilon": 1e-6},
    )
)
# From the streams, the block's result and those shares.
register(Op("HcPost", Family.SEQUENCE, lambda _, x, y, shares: x, _writing, mix=Mix(binary=5, fp32=True)))
