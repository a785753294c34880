"""TopK as a model states it, and the two kernels that the TopK rewrite turns it into."""

import math

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import check_axes, require, with_dim


def _infer(attributes: Attributes, x: TensorType, second: TensorType | None = None) -> list[TensorType]:
    (axis,), k = check_axes((attributes["axis"],), len(x.shape)), attributes["k"]
    require(0 <= k <= x.shape[axis], f"k = {k} does not suit an axis of {x.shape[axis]}.")
    shape = with_dim(x.shape, axis, k)
    return [TensorType(x.dtype, shape), TensorType(attributes["indices_dtype"], shape)]


def _top(attributes: Attributes, x: Array, second: Array | None = None) -> tuple[Array, Array]:
    """Ties go to the lowest index."""
    axis, k = attributes["axis"], attributes["k"]
    if second is not None and second.dtype.kind in "iu":
        k = int(second.reshape(()))
    if attributes["largest"]:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _through_a_heap(attributes: Attributes) -> Mix:
    return Mix(scalar=1 + math.log2(max(2, int(attributes["k"]))))


# The attribute `k` sizes the outputs. The second input of TopK and TopKV2, if present, is k itself; where that is
# known only at run time, the attribute is a bounded symbol. The second input of TopKD is its assist sequence.
_DEFAULTS = {"largest": True, "sorted": True, "indices_dtype": DType.INT64}
register(Op("TopK", Family.AICPU, _infer, _top, mix=_through_a_heap, defaults=_DEFAULTS))
register(Op("TopKV2", Family.SORT, _infer, _top, defaults={**_DEFAULTS, "indices_dtype": DType.INT32}))
register(Op("TopKD", Family.SORT, _infer, _top, defaults={**_DEFAULTS, "indices_dtype": DType.INT32}))
# Sort orders the whole axis, and also returns the indices.
register(
    Op(
        "Sort",
        Family.SORT,
        lambda attributes, x: _infer({**attributes, "k": x.shape[attributes["axis"]]}, x),
        lambda attributes, x: _top({**attributes, "k": x.shape[attributes["axis"]]}, x),
        defaults={**_DEFAULTS, "largest": False},
    )
)
