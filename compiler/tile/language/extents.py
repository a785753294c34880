"""A tensor's valid shape while its kernel is traced, for `x.valid_shape`. `walker.py` has the rules that run."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from compiler.tile.errors import KernelError
from compiler.tile.language.scalars import Scalar, fixed, greatest, least
from compiler.tile.language.tensors import Tensor
from compiler.tile.statements import CONVOLUTIONS, Operation

Extent = Callable[[], list[Scalar] | None]
"""It is worked out only if it is asked for. None where only a run can tell."""


def of_window(source: Tensor, sizes: Sequence[int], offsets: Sequence[Any], given: Sequence[Any] | None) -> Extent:
    earlier = _held(source)

    def extent() -> list[Scalar] | None:
        left = given or ((valid := earlier()) and [size - at for size, at in zip(valid, offsets)])
        return _clamped(left, sizes) if left else None

    return cache(extent)


def of_reshape(source: Tensor, sizes: Sequence[int], given: Sequence[Any] | None) -> Extent:
    """Without `given`, it follows only axes of 1 that come or go."""
    earlier = _held(source)

    def extent() -> list[Scalar] | None:
        if given:
            return _clamped(given, sizes)
        if not (valid := earlier()) or _is_whole(valid, source.sizes):
            return valid and list(map(Scalar, sizes))
        if [size for size in source.sizes if size > 1] != [size for size in sizes if size > 1]:
            return None
        if not all(_is_whole([own], [size]) for own, size in zip(valid, source.sizes) if size == 1):
            return None
        longer = (own for own, size in zip(valid, source.sizes) if size > 1)
        return [next(longer) if size > 1 else Scalar(1) for size in sizes]

    return cache(extent)


def of_result(operation: Operation, operands: Sequence[Any]) -> Extent:
    tensors = [(x, _held(x), axes) for x, axes in zip(operands, operation.axes) if isinstance(x, Tensor)]
    folded = operation.settings["axes"][0] if "keepdims" in operation.settings else None

    def extent() -> list[Scalar] | None:
        result = list(map(Scalar, operation.shape))
        for x, earlier, axes in tensors:
            if not (valid := earlier()):
                return None
            if operation.op in ("FillPad", "Concat", *CONVOLUTIONS) and not _is_whole(valid, x.sizes):
                return None
            for size, axis in zip(valid, axes) if not _is_whole(valid, x.sizes) else ():
                if axis not in (None, folded):
                    result[axis] = least(result[axis], size)
        return result

    return cache(extent)


def note_write(target: Tensor) -> None:
    """A write may change the valid shape of a local tensor, in ways that only a run can follow."""
    if target.is_parameter:
        return
    if target.was_measured:
        raise KernelError("this writes to a tensor whose valid_shape was read. Write to another tensor.")
    target.extent = None


def _held(x: Tensor) -> Extent:
    """Its valid shape as it is now, whatever is written later."""
    extent = (lambda: list(map(Scalar, x.sizes))) if x.is_parameter and not x.extent else x.extent

    def measured() -> list[Scalar] | None:
        x.was_measured = True
        return extent() if extent else None

    return measured


def _clamped(values: Sequence[Any], sizes: Sequence[int]) -> list[Scalar]:
    return [least(greatest(value, 0), size) for value, size in zip(values, sizes)]


def _is_whole(valid: Sequence[Scalar], sizes: Sequence[int]) -> bool:
    return all(not own.expression.terms and fixed(own, "a valid size") == size for own, size in zip(valid, sizes))
