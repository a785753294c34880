"""Ops that no model contains: only passes make them."""

import math

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import require, same_size


def _infer_confusion(attributes: Attributes, x: TensorType) -> TensorType:
    sizes = [math.prod(shape) for shape in (attributes["shape"], attributes["result_shape"])]
    require(all(same_size(size, math.prod(x.shape)) for size in sizes), "its shapes differ in size.")
    return TensorType(x.dtype, attributes["result_shape"])


def _confusion(attributes: Attributes, x: Array) -> Array:
    return x.reshape(attributes["shape"]).transpose(attributes["perm"]).reshape(attributes["result_shape"])


def _causal_mask(attributes: Attributes) -> Array:
    queries, keys = attributes["shape"]
    return np.where(np.tri(queries, keys, keys - queries, dtype=bool), 0, -np.inf)


# A layout conversion that also reshapes to `shape`, permutes whole rows by `perm` and reshapes to `result_shape`.
register(Op("ConfusionTranspose", Family.TRANSDATA, _infer_confusion, _confusion, "ConfusionTransposeD"))
# What causal attention adds to its scores, for `shape` = (queries, keys).
register(
    Op(
        "CausalMask",
        Family.ELEMENTWISE,
        lambda attributes: TensorType(attributes["dtype"], attributes["shape"]),
        _causal_mask,
        mix=Mix(unary=1),
        defaults={"dtype": DType.FP32},
    )
)
