"""Cutting and joining lazy constants. Nothing is evaluated."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from compiler.ir import Constant, DType, Shape
from compiler.ops.constants import derive


class Cut(NamedTuple):
    """One of so many equal parts."""

    part: int = 0
    parts: int = 1

    def run(self, size: int) -> tuple[int, int]:
        """Its start and its size."""
        return self.part * (size // self.parts), size // self.parts


WHOLE = Cut()


def derived(op: str, *inputs: Constant, **attributes: Any) -> Constant:
    """Asked twice, it gives the same object, so that a weight that is used twice is held once."""
    return _derived(op, inputs, tuple(attributes.items()))


@lru_cache(maxsize=1024)
def _derived(op: str, inputs: tuple[Constant, ...], attributes: tuple[tuple[str, Any], ...]) -> Constant:
    return derive(op, inputs, dict(attributes))[0]


def cast(x: Constant, dtype: DType) -> Constant:
    return x if x.dtype is dtype else derived("Cast", x, to=dtype)


def reshape(x: Constant, shape: Shape) -> Constant:
    shape = tuple(math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape)
    return x if shape == x.shape else derived("Reshape", x, shape=shape)


def swap_last_axes(x: Constant) -> Constant:
    rank = len(x.shape)
    return derived("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2))


def concat(parts: Sequence[Constant], axis: int) -> Constant:
    return parts[0] if len(parts) == 1 else derived("Concat", *parts, axis=axis % len(parts[0].shape))


def take(x: Constant, axis: int, start: int, size: int) -> Constant:
    starts, sizes = [0] * len(x.shape), list(x.shape)
    starts[axis], sizes[axis] = start, size
    return x if size == x.shape[axis] else derived("Slice", x, starts=tuple(starts), sizes=tuple(sizes))


def cut(x: Constant, axis: int, share: Cut) -> Constant:
    return take(x, axis, *share.run(x.shape[axis]))


def split(x: Constant, axis: int, sizes: Sequence[int], groups: int = 1) -> list[Constant]:
    """The parts along an axis. With `groups`, they take turns: each group holds a piece of every part."""
    axis %= len(x.shape)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if groups == 1:
        return [take(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    pieces = split(reshape(x, (*before, groups, -1, *after)), axis + 1, [size // groups for size in sizes])
    return [reshape(piece, (*before, size, *after)) for piece, size in zip(pieces, sizes)]
