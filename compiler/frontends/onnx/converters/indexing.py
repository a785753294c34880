"""The Gather and Scatter families, and ops whose size depends on the data."""

import math

from compiler.frontends.onnx.call import Call, converts
from compiler.ir import DType, Tensor


def _axis(call: Call, default: int = 0) -> int:
    return call.axis(call.get("axis", default), len(call[0].shape))


@converts("Gather")
def gather(call: Call) -> Tensor:
    x, indices, axis = call[0], call[1], _axis(call)
    index = call.known(indices) if indices.elements == 1 else None
    if index is None or not -x.shape[axis] <= index.item() < x.shape[axis]:
        return call.emit("Gather", x, indices, axis=axis)
    one = call.narrow(x, axis, index.item() + (x.shape[axis] if index.item() < 0 else 0), 1)
    return call.reshape(one, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("GatherElements")
def gather_elements(call: Call) -> Tensor:
    return call.emit("GatherElements", call[0], call[1], axis=_axis(call))


@converts("GatherND")
def gather_nd(call: Call) -> Tensor:
    return call.emit("GatherND", call[0], call[1], batch_dims=call.get("batch_dims", 0))


@converts("Scatter", "ScatterElements")
def scatter_elements(call: Call) -> Tensor:
    reduction = call.get("reduction", "none")
    return call.emit("ScatterElements", call[0], call[1], call[2], axis=_axis(call), reduction=reduction)


@converts("TensorScatter")
def tensor_scatter(call: Call) -> Tensor:
    """Each batch entry writes its update at its own place along the sequence axis."""
    cache, update, axis = call[0], call[1], _axis(call, -2)
    rank = len(cache.shape)
    places = call.arange(update.shape[axis], trailing_axes=rank - 1 - axis)
    if starts := call.optional(2):
        places = call.emit("Add", places, call.reshape(starts, (-1, *(1,) * (rank - 1))))
    if call.get("mode", "linear") == "circular":
        places = call.emit("Mod", places, cache.shape[axis])
    rows = (*update.shape[: axis + 1], *(1,) * (rank - 1 - axis))
    outer = math.prod(cache.shape[:axis])
    places = call.reshape(call.emit("Expand", places, shape=rows), (outer, -1))
    places = call.emit("Add", places, call.scale(call.arange(outer, trailing_axes=1), cache.shape[axis]))
    flat_cache, flat_update = (call.reshape(x, (-1, *x.shape[axis + 1 :])) for x in (cache, update))
    return call.reshape(call.emit("ScatterND", flat_cache, call.reshape(places, (-1, 1)), flat_update), cache.shape)


@converts("Trilu")
def trilu(call: Call) -> Tensor:
    return call.emit("Trilu", call[0], call.optional(1), upper=bool(call.get("upper", 1)))


@converts("OneHot")
def one_hot(call: Call) -> Tensor:
    indices, depth = call.cast(call[0], DType.INT64), call.numbers(1)[0]
    depth = depth if isinstance(depth, int) else int(depth)
    rank = len(indices.shape) + 1
    axis = call.axis(call.get("axis", -1), rank)
    indices = call.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    indices = call.emit("Where", call.emit("Less", indices, 0), call.emit("Add", indices, depth), indices)
    hot = call.emit("Equal", indices, call.arange(depth, trailing_axes=rank - 1 - axis))
    off, on = call.unstack(call[2], 0)
    return call.emit("Where", hot, on, off)


@converts("ReverseSequence")
def reverse_sequence(call: Call) -> Tensor:
    x, rank = call[0], len(call[0].shape)
    time, batch = call.get("time_axis", 0), call.get("batch_axis", 1)
    steps = call.arange(x.shape[time], trailing_axes=rank - 1 - time)
    last = call.emit("Sub", call.reshape(call[1], (-1, *(1,) * (rank - 1 - batch))), 1)
    sources = call.emit("Where", call.emit("Greater", steps, last), steps, call.emit("Sub", last, steps))
    return call.emit("GatherElements", x, call.emit("Expand", sources, shape=x.shape), axis=time)


@converts("NonZero")
def non_zero(call: Call) -> Tensor:
    known = call.known(call[0])
    count = call.data_size(call[0].elements) if known is None else int((known != 0).sum())
    return call.emit("NonZero", call[0], count=count)


@converts("Compress")
def compress(call: Call) -> Tensor:
    x = call[0] if "axis" in call.attributes else call.reshape(call[0], (-1,))
    axis, known = _axis(call), call.known(call[1])
    count = call.data_size(min(call[1].elements, x.shape[axis])) if known is None else int(known.sum())
    return call.emit("Gather", x, call.reshape(call.emit("NonZero", call[1], count=count), (count,)), axis=axis)


@converts("Unique")
def unique(call: Call) -> tuple[Tensor, ...]:
    x = call[0] if "axis" in call.attributes else call.reshape(call[0], (-1,))
    axis = _axis(call)
    count = call.data_size(x.shape[axis])
    return tuple(call.emit_all("Unique", x, axis=axis, sorted=bool(call.get("sorted", 1)), count=count))
