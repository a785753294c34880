"""Assigning to a slice, as copies: what lies before it, the new part, and what lies after it, joined."""

from compiler.frontends.builder import Handle, apply
from compiler.ir.dims import symbols_in


def spliced(whole: Handle, part: Handle, axis: int, start: int, step: int) -> Handle | None:
    """`whole` with `part` at every `step`th place from `start` along one axis, or None if copies cannot do that."""
    size, count = whole.shape[axis], part.shape[axis]
    if symbols_in((size, count, start)) or not count or (step > 1 and (size != count * step or start >= step)):
        return None
    if step > 1:  # one column of the axis, seen as [count, step]
        lead, rest = whole.shape[:axis], whole.shape[axis + 1 :]
        columns = spliced(
            _reshaped(whole, (*lead, count, step, *rest)), part.reshape(*lead, count, 1, *rest), axis + 1, start, 1
        )
        return None if columns is None else columns.reshape(whole.shape)
    pieces = [*_pieces(whole, axis, 0, start), part, *_pieces(whole, axis, start + count, size)]
    return apply("Concat", pieces, axis=axis) if len(pieces) > 1 else part


def _reshaped(x: Handle, shape: tuple[int, ...]) -> Handle:
    node = x.tensor.producer
    undoes = node and node.op == "Reshape" and node.input(0).shape == shape
    return Handle(x.builder, node.input(0)) if node and undoes else x.reshape(shape)


def _pieces(x: Handle, axis: int, start: int, end: int) -> list[Handle]:
    """A stretch of the axis, taken from what `x` was joined from, so that a run of writes ends as one Concat."""
    node = x.tensor.producer
    if start >= end:
        return []
    if (
        node is None
        or node.op != "Concat"
        or node.attributes["axis"] != axis
        or symbols_in([y.shape[axis] for y in node.operands])
    ):
        return [x[(slice(None),) * axis + (slice(start, end),)]]
    found, first = [], 0
    for y in node.operands:
        if (low := max(start - first, 0)) < (high := min(end - first, y.shape[axis])):
            found.append(Handle(x.builder, y)[(slice(None),) * axis + (slice(low, high),)])
        first += y.shape[axis]
    return found
