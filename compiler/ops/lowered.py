"""Ops that no model contains: only passes make them."""

import dataclasses
import math

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops import movement  # noqa: F401
from compiler.ops.registry import OPS, Array, Family, Mix, Op, register
from compiler.ops.rules import require, same_size


def _infer_confusion(attributes: Attributes, x: TensorType) -> TensorType:
    sizes = [math.prod(shape) for shape in (attributes["shape"], attributes["result_shape"])]
    require(all(same_size(size, math.prod(x.shape)) for size in sizes), "its shapes differ in size.")
    return TensorType(x.dtype, attributes["result_shape"])


def _confusion(attributes: Attributes, x: Array) -> Array:
    return x.reshape(attributes["shape"]).transpose(attributes["perm"]).reshape(attributes["result_shape"])


def _causal_mask(attributes: Attributes) -> Array:
    queries, keys = attributes["shape"]
    visible = np.tri(queries, keys, keys - queries, dtype=bool)
    if window := attributes.get("window"):  # saved plans may lack it
        visible &= ~np.tri(queries, keys, keys - queries - window, dtype=bool)
    return np.tile(np.where(visible, 0, -np.inf), (attributes["repeats"], 1))


# A layout conversion that also reshapes to `shape`, permutes whole rows by `perm` and reshapes to `result_shape`.
register(Op("ConfusionTranspose", Family.TRANSDATA, _infer_confusion, _confusion, "ConfusionTransposeD"))
# What causal attention adds to its scores, for `shape` = (queries, keys), once for each of `repeats` stacked heads.
register(
    Op(
        "CausalMask",
        Family.ELEMENTWISE,
        lambda a: TensorType(a["dtype"], (a["repeats"] * a["shape"][0], a["shape"][1])),
        _causal_mask,
        mix=Mix(unary=1),
        defaults={"dtype": DType.FP32, "repeats": 1},
    )
)
# Transpose under the name that it has where the permutation is compiled into the kernel.
register(dataclasses.replace(OPS["Transpose"], name="TransposeD", cann_type=""))
