"""Ops that move or rename elements without changing them. Shapes, axes and bounds are attributes."""

import math

import numpy as np

from compiler.ir import Attributes, Constant, Shape, TensorType
from compiler.ir.dims import dim_max
from compiler.ops.backward import Call, Value, broadcasting, each_input, unchanged
from compiler.ops.registry import Array, Family, Op, Trait, register
from compiler.ops.rules import broadcast, check_axes, like_first, require, same_size, with_dim


def _infer_reshape(attributes: Attributes, x: TensorType) -> TensorType:
    shape = attributes["shape"]
    require(same_size(math.prod(shape), math.prod(x.shape)), f"it cannot take the shape {list(shape)}.")
    return TensorType(x.dtype, shape)


def _infer_transpose(attributes: Attributes, x: TensorType) -> TensorType:
    perm = attributes["perm"]
    require(sorted(perm) == list(range(len(x.shape))), f"{list(perm)} is not a permutation of its axes.")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in perm))


def _infer_slice(attributes: Attributes, x: TensorType) -> TensorType:
    """Each axis has a first index, a count and a step, already clamped to the tensor."""
    starts, sizes, steps = attributes["starts"], attributes["sizes"], attributes["steps"] or (1,) * len(x.shape)
    require(len(starts) == len(sizes) == len(steps) == len(x.shape), "it needs a start and a size for every axis.")
    for dim, start, size, step in zip(x.shape, starts, sizes, steps):
        require(
            not size or (0 <= start < dim and 0 <= start + (size - 1) * step < dim), "it reaches outside its input."
        )
    return TensorType(x.dtype, sizes)


def _slice(attributes: Attributes, x: Array) -> Array:
    x = x[
        tuple(slice(*pair) for pair in zip(attributes["starts"], [None] * x.ndim, attributes["steps"] or [1] * x.ndim))
    ]
    return x[tuple(slice(size) for size in attributes["sizes"])]


def _infer_concat(attributes: Attributes, *inputs: TensorType) -> TensorType:
    dtype, shape = inputs[0]
    (axis,) = check_axes((attributes["axis"],), len(shape))
    others = {(x.dtype, *map(int, with_dim(x.shape, axis, 0))) for x in inputs}
    require(len(others) == 1, f"its inputs must agree in dtype and on every axis but {axis}.")
    return TensorType(dtype, with_dim(shape, axis, sum(x.shape[axis] for x in inputs)))


def _infer_split(attributes: Attributes, x: TensorType) -> list[TensorType]:
    (axis,), sizes = check_axes((attributes["axis"],), len(x.shape)), attributes["sizes"]
    require(same_size(sum(sizes), x.shape[axis]), f"the sizes {list(sizes)} do not add up to {x.shape[axis]}.")
    return [TensorType(x.dtype, with_dim(x.shape, axis, size)) for size in sizes]


def _split(attributes: Attributes, x: Array) -> list[Array]:
    return np.split(x, np.cumsum(attributes["sizes"][:-1], dtype=int), attributes["axis"])


def _infer_pad(attributes: Attributes, x: TensorType, value: TensorType | None = None) -> TensorType:
    """`pads` lists every axis's leading padding, then every trailing one; a negative one crops."""
    pads, rank = attributes["pads"], len(x.shape)
    require(len(pads) == 2 * rank, f"it needs {2 * rank} pads.")
    return TensorType(x.dtype, tuple(dim_max(dim + a + b, 0) for dim, a, b in zip(x.shape, pads, pads[rank:])))


def _pad(attributes: Attributes, x: Array, value: Array | None = None) -> Array:
    pairs = list(zip(attributes["pads"], attributes["pads"][x.ndim :]))
    crop = tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)
    widths = [(max(a, 0), max(b, 0)) for a, b in pairs]
    if attributes["mode"] != "constant":
        return np.pad(x[crop], widths, attributes["mode"])
    return np.pad(x, widths, constant_values=0 if value is None else value.reshape(()))[crop]


def _infer_gather(attributes: Attributes, data: TensorType, indices: TensorType) -> TensorType:
    (axis,) = check_axes((attributes["axis"],), len(data.shape))
    require(not indices.dtype.is_float, "its indices must be integers.")
    return TensorType(data.dtype, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def _scatter_update(attributes: Attributes, ref: Array, indices: Array, updates: Array) -> Array:
    result = ref.copy()
    result[(slice(None),) * attributes["axis"] + (indices,)] = updates
    return result


def _infer_expand(attributes: Attributes, x: TensorType) -> TensorType:
    return TensorType(x.dtype, broadcast(x.shape, attributes["shape"]))


def _expand(attributes: Attributes, x: Array) -> Array:
    return np.broadcast_to(x, broadcast(x.shape, attributes["shape"]))


def _infer_tile(attributes: Attributes, x: TensorType) -> TensorType:
    require(len(attributes["repeats"]) == len(x.shape), "it needs a repeat count for every axis.")
    return TensorType(x.dtype, tuple(dim * count for dim, count in zip(x.shape, attributes["repeats"])))


def _same(attributes: Attributes, x: Array) -> Array:
    return x


def _reshape(attributes: Attributes, x: Array) -> Array:
    return x.reshape(attributes["shape"])


def _transpose(attributes: Attributes, x: Array) -> Array:
    return x.transpose(attributes["perm"])


def _concat(attributes: Attributes, *inputs: Array) -> Array:
    return np.concatenate(inputs, attributes["axis"])


def _slice_gradient(call: Call, dy: Value) -> Value:
    starts = call.attributes["starts"]
    require(set(call.attributes["steps"]) <= {1}, "a slice with steps has no gradient rule.")
    ends = (whole - start - size for whole, start, size in zip(call.type(0).shape, starts, dy.shape))
    return call.op("Pad", dy, pads=(*starts, *ends))


def _concat_gradient(call: Call, dy: Value) -> list[Value]:
    axis = call.attributes["axis"]
    return list(call.op("Split", dy, axis=axis, sizes=[call.type(at).shape[axis] for at in range(call.given)]))


def _split_gradient(call: Call, *gradients: Value) -> list[Value]:
    axis, sizes = call.attributes["axis"], call.attributes["sizes"]
    parts = [
        _zeros(call, with_dim(call.type(0).shape, axis, size)) if dy is None else dy
        for dy, size in zip(gradients, sizes)
    ]
    return [call.op("Concat", *parts, axis=axis)]


def _gather_gradient(call: Call, dy: Value) -> Value:
    """As for an embedding: the whole table is cleared, and the rows are added into it."""
    require(call.attributes["axis"] == 0, "only a gather along the first axis has a gradient rule.")
    return call.op("ScatterND", _zeros(call, call.type(0).shape), call.input(1)[..., None], dy, reduction="add")


def _zeros(call: Call, shape: Shape) -> Value:
    return call.op("Fill", Constant.of(0, call.type(0).dtype), shape=shape)


_RESHAPED = each_input(lambda call, dy: dy.reshape(call.type(0).shape))
_TURNED_BACK = each_input(lambda call, dy: dy.permute(np.argsort(call.attributes["perm"]).tolist()))

register(Op("Identity", Family.VIEW, like_first, _same, gradient=each_input(unchanged)))
register(Op("Reshape", Family.VIEW, _infer_reshape, _reshape, gradient=_RESHAPED))
register(Op("Transpose", Family.TRANSPOSE, _infer_transpose, _transpose, gradient=_TURNED_BACK))
register(Op("TransData", Family.TRANSDATA, like_first, _same))  # the layouts are on its tensors
register(Op("TensorMove", Family.COPY, like_first, _same, gradient=each_input(unchanged)))
register(
    Op(
        "Slice",
        Family.COPY,
        _infer_slice,
        _slice,
        "StridedSliceD",
        defaults={"steps": ()},
        gradient=each_input(_slice_gradient),
    )
)
register(Op("Concat", Family.COPY, _infer_concat, _concat, "ConcatD", gradient=_concat_gradient))
register(Op("Split", Family.COPY, _infer_split, _split, "SplitVD", gradient=_split_gradient))
register(Op("Pad", Family.COPY, _infer_pad, _pad, "PadV3", defaults={"mode": "constant"}))
register(Op("Expand", Family.COPY, _infer_expand, _expand, "BroadcastTo", gradient=broadcasting(unchanged)))
register(Op("Tile", Family.COPY, _infer_tile, lambda attributes, x: np.tile(x, attributes["repeats"]), "TileD"))
register(
    Op(
        "Gather",
        Family.GATHER,
        _infer_gather,
        lambda a, x, i: np.take(x, i, a["axis"]),
        "GatherV2",
        defaults={"axis": 0},
        gradient=each_input(_gather_gradient),
    )
)

# Reference ops. ScatterUpdate is Gather's inverse: it writes `updates` at `indices` along `axis`, as into a KV cache.
# `consecutive` changes timing only: it promises that the indices count up by one, so that they make one run.
_SCATTER = {"axis": 0, "consecutive": False}
register(Op("Assign", Family.COPY, like_first, lambda _, ref, x: np.broadcast_to(x, ref.shape), traits=Trait.MUTATES))
register(Op("ScatterUpdate", Family.SCATTER, like_first, _scatter_update, traits=Trait.MUTATES, defaults=_SCATTER))
