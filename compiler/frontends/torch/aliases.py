"""Making in-place ops functional. A write to a view is carried up to its base, and other views are then made anew."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Builder, Handle, apply
from compiler.frontends.slices import spliced
from compiler.ir import Shape, Tensor

_MOST_PIECES, _SHORT_RUN_BYTES, _BYTES_WORTH_A_RUN = 16, 64, 256


@dataclass(eq=False, slots=True)
class Cell:
    """The present value of one of the program's tensors."""

    tensor: Tensor
    base: Cell | None = None
    made_from: Tensor | None = None
    """The base's value that `tensor` is a view of."""
    remake: Callable[[Tensor], Tensor] | None = None

    @property
    def lineage(self) -> list[Cell]:
        """Itself, its base, and so on."""
        cells = [self]
        while cells[-1].base:
            cells.append(cells[-1].base)
        return cells

    def read(self) -> Tensor:
        for cell in reversed(self.lineage):
            if cell.base and cell.remake and cell.made_from is not cell.base.tensor:
                cell.made_from, cell.tensor = cell.base.tensor, cell.remake(cell.base.tensor)
        return self.tensor

    def write(self, value: Handle) -> None:
        view, root = self.read(), self.lineage[-1]
        while view is not root.tensor:
            view, value = _undo(value.builder, view, value)
        root.tensor = value.tensor


def put_slice(whole: Handle, part: Handle, starts: Shape, steps: Shape) -> Handle:
    """`whole` with `part` written at these starts and steps, one axis at a time."""
    cut = [axis for axis in range(whole.rank) if part.shape[axis] != whole.shape[axis]]
    if not cut:
        return part
    axis, *others = cut
    if others:
        slab = whole[(slice(None),) * axis + (slice(starts[axis], None, steps[axis]),)]
        part = put_slice(slab[(slice(None),) * axis + (slice(part.shape[axis]),)], part, starts, steps)
    if (
        _is_cheaper_copied(whole, part, axis)
        and (copied := spliced(whole, part, axis, starts[axis], steps[axis])) is not None
    ):
        return copied
    start, step = (whole.builder.const(number, "int32") for number in (starts[axis], steps[axis]))
    places = apply("Range", start, step, count=part.shape[axis])
    return apply("ScatterUpdate", whole.alias(), places, part, axis=axis, consecutive=steps[axis] == 1)


def _is_cheaper_copied(whole: Handle, part: Handle, axis: int) -> bool:
    """A write in place moves only the part, but pays for each run of it. A blank tensor need not be made at all."""
    run = math.prod(map(int, part.shape[axis + 1 :]))
    runs, maker = part.tensor.elements // max(run, 1), whole.tensor.producer
    blank = (
        maker is not None and maker.op in ("Fill", "Concat") and part.shape[axis] * _MOST_PIECES >= whole.shape[axis]
    )
    return blank or (part.dtype.nbytes(run) < _SHORT_RUN_BYTES and runs * _BYTES_WORTH_A_RUN > whole.tensor.nbytes)


def _undo(builder: Builder, view: Tensor, value: Handle) -> tuple[Tensor, Handle]:
    """The tensor that `view` was taken from, and what that becomes when the view takes this value."""
    node = view.producer
    if node is None or node.op not in ("Identity", "Reshape", "Transpose", "Slice", "Split"):
        raise UnsupportedError("it writes to a view whose elements share memory; clone the view first.")
    source, attributes = node.input(0), node.attributes
    ones = (1,) * len(source.shape)
    if node.op == "Transpose":
        return source, value.permute([attributes["perm"].index(axis) for axis in range(value.rank)])
    if node.op == "Slice":
        return source, put_slice(Handle(builder, source), value, attributes["starts"], attributes["steps"] or ones)
    if node.op == "Split":
        start = sum(attributes["sizes"][: node.outputs.index(view)])
        starts = tuple(start if axis == attributes["axis"] else 0 for axis in range(value.rank))
        return source, put_slice(Handle(builder, source), value, starts, ones)
    return source, value.reshape(source.shape)
