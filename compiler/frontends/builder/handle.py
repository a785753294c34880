"""A tensor of a graph under construction, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import ModelError, ShapeError
from compiler.frontends.builder.spelling import from_front, to_dtype
from compiler.ir import DType, Shape, Tensor, ceil_div
from compiler.ir.dims import dim_max, dim_min

if TYPE_CHECKING:
    from compiler.frontends.builder.builder import Builder


def _operator(op: str, reflected: bool = False) -> Callable[..., Handle]:
    def method(self: Handle, *other: Any) -> Handle:
        return self.builder.op(op, *((*other, self) if reflected else (self, *other)))

    return method


class Handle:
    """After an in-place op on it, a handle stands for the new value."""

    __slots__ = ("builder", "tensor")
    __array_ufunc__ = None  # numpy then leaves `array + handle` to the handle

    def __init__(self, builder: Builder, tensor: Tensor) -> None:
        self.builder, self.tensor = builder, tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    def __repr__(self) -> str:
        return f"<{self.tensor}>"

    def __bool__(self) -> bool:
        raise ModelError(f"{self} has no value while the graph is being built; select with the op Where instead.")

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __invert__ = _operator("And"), _operator("Or"), _operator("Not")
    __neg__, __abs__ = _operator("Neg"), _operator("Abs")

    def reshape(self, *shape: Any) -> Handle:
        """One size may be -1. Adds no node if the shape stays as it is."""
        shape = _spread(shape)
        return self if shape == self.shape else self.builder.op("Reshape", self, shape=shape)

    def permute(self, *perm: Any) -> Handle:
        """Takes every axis, in its new order."""
        order = [from_front(axis, self.rank) for axis in _spread(perm)]
        return self if order == list(range(self.rank)) else self.builder.op("Transpose", self, perm=order)

    def transpose(self, *axes: Any) -> Handle:
        """Swaps two axes, by default the last two. Given more axes, it is `permute`."""
        order = [from_front(axis, self.rank) for axis in _spread(axes) or (-1, -2)]
        swap = dict(zip(order, reversed(order)))
        return self.permute([swap.get(axis, axis) for axis in range(self.rank)] if len(order) == 2 else order)

    def alias(self) -> Handle:
        """Another handle on the present value: an in-place op on it leaves this one as it is."""
        return Handle(self.builder, self.tensor)

    def to(self, dtype: Any) -> Handle:
        """A Cast, if the dtype differs."""
        return self if to_dtype(dtype) is self.dtype else self.builder.op("Cast", self, to=dtype)

    def __iter__(self) -> Iterator[Handle]:
        raise ModelError(f"{self} is one tensor, not several; index it, or use the op Split.")

    def __getitem__(self, key: Any) -> Handle:
        """numpy's basic indexing: integers, slices with a positive step, `None` and `...`."""
        given = key if isinstance(key, tuple) else (key,)
        items: list[Any] = [int(item) if isinstance(item, np.integer) else item for item in given]
        spare = self.rank - sum(item is not None and item is not ... for item in items)
        if spare < 0:
            raise ShapeError(f"{self} has too few axes for the index {key}.")
        position = next((index for index, item in enumerate(items) if item is ...), len(items))
        items[position : position + 1] = [slice(None)] * spare
        ranges: list[tuple[int, int, int]] = []
        shape = []
        for item in items:
            if item is not None:
                ranges.append(_range(item, self.shape[len(ranges)]))
            if not isinstance(item, int):
                shape.append(1 if item is None else ranges[-1][1])
        starts, sizes, steps = zip(*ranges) if ranges else ((), (), ())
        if sizes == self.shape:
            return self.reshape(shape)
        return self.builder.op("Slice", self, starts=starts, sizes=sizes, steps=steps).reshape(shape)


def _spread(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def _range(item: Any, dim: int) -> tuple[int, int, int]:
    """The start, count and step that an index selects."""
    if isinstance(item, int):
        if not -dim <= item < dim:
            raise ShapeError(f"The index {item} is outside an axis of size {dim}.")
        return item + dim if item < 0 else item, 1, 1
    if not isinstance(item, slice) or (item.step is not None and item.step < 1):
        raise ModelError(f"{item!r} is not an integer or a slice with a positive step; use the op Gather or Slice.")

    def clamped(index: int | None, default: int) -> int:
        return default if index is None else dim_max(index + dim, 0) if index < 0 else dim_min(index, dim)

    start, step = clamped(item.start, 0), item.step or 1
    return start, ceil_div(dim_max(clamped(item.stop, dim) - start, 0), step), step
