"""Ops that fold a tensor along `axes`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.backward import Call, Rule, Value, each_input
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import check_axes, require


def reduction(
    name: str,
    fold: Callable[..., Any],
    mix: Mix,
    cann_type: str,
    dtype: DType | None = None,
    gradient: Rule | None = None,
    **defaults: Any,
) -> None:
    """Register a reduction. `fold` takes the array, `axis` (a tuple), `keepdims` and `defaults`' attributes."""

    def infer(attributes: Attributes, x: TensorType) -> TensorType:
        axes, keep = check_axes(attributes["axes"], len(x.shape)), attributes["keepdims"]
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep or axis not in axes)
        return TensorType(dtype or x.dtype, shape)

    def value(attributes: Attributes, x: Array) -> Any:
        extra = {key: attributes[key] for key in defaults}
        return fold(x, axis=attributes["axes"], keepdims=attributes["keepdims"], **extra)

    traits = Trait.NEEDS_FP32 if mix.fp32 else Trait.NONE
    attributes = {"keepdims": False, **defaults}
    register(Op(name, Family.REDUCE, infer, value, cann_type, mix, traits, attributes, gradient=gradient))


def _spread(call: Call, dy: Value) -> Value:
    shape = call.type(0).shape
    kept = [1 if axis in call.attributes["axes"] else size for axis, size in enumerate(shape)]
    return call.op("Expand", dy.reshape(kept), shape=shape)


def _spread_evenly(call: Call, dy: Value) -> Value:
    return _spread(call, dy / math.prod(call.type(0).shape[axis] for axis in call.attributes["axes"]))


def _position(find: Callable[..., Any]) -> Callable[..., Any]:
    def fold(x: Array, axis: tuple[int], keepdims: bool, last: bool) -> Any:
        found = find(np.flip(x, axis) if last else x, axis=axis[0], keepdims=keepdims)
        return x.shape[axis[0]] - 1 - found if last else found

    return fold


def _extreme(combine: np.ufunc, end: int) -> Callable[..., Any]:
    """`end` picks the lowest (0) or highest (1) value of the dtype, which an empty set gives."""

    def fold(x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
        if x.dtype.kind in "iu":
            ends: tuple[float, float] = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        else:
            ends = (False, True) if x.dtype == bool else (-np.inf, np.inf)
        return combine.reduce(x, axis, keepdims=keepdims, initial=ends[end])

    return fold


def _log_sum_exp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    peak = np.nan_to_num(x.astype(np.result_type(x, np.float32)).max(axis, keepdims=True, initial=-np.inf), posinf=0)
    y = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return y if keepdims else y.squeeze(axis)


def _infer_segments(attributes: Attributes, rows: TensorType, starts: TensorType, ends: TensorType) -> TensorType:
    require(attributes["reduction"] in ("sum", "mean", "max"), "its reduction must be sum, mean or max.")
    require(len(starts.shape) == 1 and starts.shape == ends.shape, "it needs a start and an end for each segment.")
    return TensorType(rows.dtype, (*starts.shape, *rows.shape[1:]))


def _segments(attributes: Attributes, rows: Array, starts: Array, ends: Array) -> Array:
    y = np.zeros((len(starts), *rows.shape[1:]), rows.dtype)
    for position, (start, end) in enumerate(zip(starts, ends)):
        if len(segment := rows[start:end]):
            y[position] = getattr(segment, attributes["reduction"])(0)
    return y


# Folds the rows from each start up to its end. A segment without rows gives zeros.
register(
    Op(
        "SegmentReduce",
        Family.REDUCE,
        _infer_segments,
        _segments,
        "EmbeddingBag",
        Mix(reduce=1, fp32=True),
        defaults={"axes": (0,), "reduction": "sum"},
    )
)
reduction("ReduceSum", np.sum, Mix(reduce=1, fp32=True), "ReduceSumD", gradient=each_input(_spread))
reduction("ReduceMean", np.mean, Mix(unary=1, reduce=1, fp32=True), "ReduceMeanD", gradient=each_input(_spread_evenly))
reduction("ReduceMax", _extreme(np.maximum, 0), Mix(reduce=1), "ReduceMaxD")
reduction("ReduceMin", _extreme(np.minimum, 1), Mix(reduce=1), "ReduceMinD")
reduction("ReduceProd", np.prod, Mix(binary=2, fp32=True), "ReduceProdD")
reduction("ReduceLogSumExp", _log_sum_exp, Mix(binary=1, exp=1, reduce=2, fp32=True), "ReduceLogSumExp")
reduction("ArgMax", _position(np.argmax), Mix(binary=4, reduce=2), "ArgMaxV2", DType.INT64, last=False)
reduction("ArgMin", _position(np.argmin), Mix(binary=4, reduce=2), "ArgMin", DType.INT64, last=False)
