"""Ops that keep, fill or reorder elements by their position."""

from collections.abc import Sequence
from typing import Any

from compiler.ir import DType, TensorType
from compiler.tile.errors import KernelError
from compiler.tile.language.operations import along, literal, operands_of, record, vector_tile
from compiler.tile.language.rows import concat
from compiler.tile.language.scalars import fixed_shape
from compiler.tile.language.tensors import Tensor, live, method

_MASKS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}
"""For each of gathermask's modes: the first element that it keeps, and the step to the next."""


@method
def fillpad(input: Tensor, mode: str = "constant", value: Any = 0) -> Tensor:
    """Makes the whole tensor valid, with `value` outside its valid shape."""
    return _filled(live(input), input.sizes, mode, value, ())


@method
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = 0) -> Tensor:
    """`pad` lists what goes before and after each axis, from the last. As in PyPTO, nothing can go before."""
    amounts = fixed_shape(pad, "pad")
    if len(amounts) % 2 or len(amounts) > 2 * live(input).dim or any(amounts[::2]) or min(amounts, default=0) < 0:
        raise KernelError(f"pad takes (0, right) or (0, right, 0, bottom), with none negative, not {amounts}.")
    added = [*[0] * input.dim, *amounts[::-2]][-input.dim :]
    shape = tuple(size + more for size, more in zip(input.sizes, added))
    return _filled(input, shape, mode, value, tuple(axis for axis, more in enumerate(added) if not more))


def _filled(x: Tensor, shape: tuple[int, ...], mode: str, value: Any, kept: tuple[int, ...]) -> Tensor:
    if mode != "constant":
        raise KernelError(f"padding has only the mode 'constant', not {mode!r:.40}.")
    types = [TensorType(x.dtype, shape)]
    return record("FillPad", operands_of(x, value), {"kept": kept}, types=types, axes=[along(x), ()])[0]


@method
def tril(input: Tensor, diagonal: Any = 0) -> Tensor:
    return record("Trilu", [live(input), literal(diagonal, DType.INT32)], {"upper": False})[0]


@method
def triu(input: Tensor, diagonal: Any = 0) -> Tensor:
    return record("Trilu", [live(input), literal(diagonal, DType.INT32)], {"upper": True})[0]


@method
def tril_(input: Tensor, diagonal: Any = 0) -> Tensor:
    input.move(tril(input, diagonal))
    return input


@method
def triu_(input: Tensor, diagonal: Any = 0) -> Tensor:
    input.move(triu(input, diagonal))
    return input


@method
def gathermask(input: Tensor, pattern_mode: int) -> Tensor:
    """Every second or fourth element of each row."""
    if pattern_mode not in _MASKS:
        raise KernelError(f"gathermask's pattern_mode is 1 to 7, not {pattern_mode!r:.40}.")
    start, step = _MASKS[pattern_mode]
    return _picked(live(input), (start,), step)[0]


@method
def deinterleave(input: Tensor, other: Tensor | None = None) -> tuple[Tensor, ...]:
    """The elements at even places and those at odd ones. `other` continues the rows of `input`."""
    return tuple(_picked(live(input) if other is None else concat([input, other], -1), (0, 1), 2))


@method
def interleave(input: Tensor, other: Tensor) -> tuple[Tensor, ...]:
    """The two halves of the rows that take their elements from `input` and `other` by turns."""
    if (live(input).dtype, input.sizes) != (live(other).dtype, other.sizes):
        raise KernelError(f"interleave needs tensors of one shape and dtype, not {input} and {other}.")
    last, types = input.dim - 1, [TensorType(input.dtype, input.sizes)] * 2
    settings, axes = {"width": input.sizes[last]}, [along(input)] * 2
    return tuple(record("Interleave", [input, other], settings, types=types, axes=axes, whole=(last,)))


def _picked(x: Tensor, starts: tuple[int, ...], step: int) -> list[Tensor]:
    if x.sizes[-1] % step:
        raise KernelError(f"the rows' length, {x.sizes[-1]}, must be a multiple of {step}.")
    types, tile = [TensorType(x.dtype, (*x.sizes[:-1], x.sizes[-1] // step))] * len(starts), vector_tile(x.dim)
    settings, last = {"starts": starts, "step": step}, x.dim - 1
    return record("Pick", [x], settings, types=types, axes=[along(x, last)], tile=tile, whole=(last,))
