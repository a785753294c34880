"""ScatterND. PyTorch's exporters write an assignment to a slice as one, and that needs only copies."""

from typing import NamedTuple

import numpy as np

from compiler.frontends.builder import Handle
from compiler.frontends.onnx.building import CallBuilder
from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.slices import spliced
from compiler.ir import Tensor
from compiler.ir.dims import symbols_in
from compiler.ops import Array


class _Stretch(NamedTuple):
    axis: int
    start: int
    step: int


@converts("ScatterND")
def scatter_nd(call: Call) -> Tensor:
    reduction = call.get("reduction", "none")
    copied = _as_copies(call) if reduction == "none" and not symbols_in([x.shape for x in call.inputs]) else None
    return copied.tensor if copied is not None else call.emit("ScatterND", *call.inputs, reduction=reduction)


def _as_copies(call: Call) -> Handle | None:
    if call[2].shape != (*call[1].shape[:-1], *call[0].shape[call[1].shape[-1] :]) or not (stretch := _stretch(call)):
        return None
    whole, _, part = CallBuilder(call).inputs()
    if indices := call[1].producer:
        call.emitter.absorbed.add(indices)
    if (turn := part.tensor.producer) is None or turn.op != "Transpose":
        return spliced(whole, part, *stretch)
    perm = turn.attributes["perm"]  # one exporter brings the axis to the front first
    plain = spliced(_untransposed(whole, perm), _untransposed(part, perm), perm[stretch.axis], *stretch[1:])
    return None if plain is None else plain.permute(perm)


def _stretch(call: Call) -> _Stretch | None:
    """Where the indices lie, if they take all of each axis but one, and evenly spaced places along that."""
    shape, found = call[1].shape[:-1], []
    if len(shape) != call[1].shape[-1] or not call[1].elements:
        return None
    for axis, size in enumerate(call[0].shape[: len(shape)]):
        if (column := _coordinate(call, axis)) is None:
            return None
        places = np.moveaxis(np.broadcast_to(column, shape), axis, -1)[(0,) * (len(shape) - 1)]
        start, step = int(places[0]), int(places[-1] - places[0]) // max(len(places) - 1, 1) or 1
        even = start + step * np.arange(len(places)).reshape(-1, *(1,) * (len(shape) - 1 - axis))
        if step < 0 or start < 0 or places[-1] >= size or (column != even).any():
            return None
        found += [_Stretch(axis, start, step)] * (len(places) != size)
    return found[0] if len(found) == 1 else None


def _coordinate(call: Call, axis: int) -> Array | None:
    """One column of the indices. Where they are joined from broadcast ranges, it is not spelt out."""
    indices = call[1]
    node = indices.producer
    if (
        node
        and node.op == "Concat"
        and [x.shape for x in node.operands] == [(*indices.shape[:-1], 1)] * indices.shape[-1]
    ):
        column = node.input(axis).producer
        spread = column.input(0).producer if column and column.op == "Reshape" else None
        if spread and spread.op == "Expand" and spread.outputs[0].shape == indices.shape[:-1]:
            return call.known(spread.input(0))
    values = call.known(indices)
    return None if values is None else values[..., axis]


def _untransposed(x: Handle, perm: tuple[int, ...]) -> Handle:
    node = x.tensor.producer
    while node and node.op == "Identity":
        node = node.input(0).producer
    if node and node.op == "Transpose" and node.attributes["perm"] == perm:
        return Handle(x.builder, node.input(0))
    return x.permute([perm.index(axis) for axis in range(x.rank)])
