"""Recovering axes, permutations and windows from shapes alone. Where several fit, the plainest is taken."""

import math
from collections.abc import Iterator

from compiler.errors import ShapeError
from compiler.ir import Shape, ceil_div


def folded_axes(shape: Shape, result: Shape) -> tuple[int, ...]:
    """The axes whose removal leaves `result`: the last ones if they do, else the first, else any."""
    if len(shape) == len(result) and all(after in (before, 1) for before, after in zip(shape, result)):
        axes = [axis for axis, (before, after) in enumerate(zip(shape, result)) if before != after]
    else:
        long = [axis for axis, dim in enumerate(shape) if dim != 1]
        kept = [dim for dim in result if dim != 1]
        dims, count = [shape[axis] for axis in long], len(long) - len(kept)
        if dims[: len(kept)] != kept and dims[max(count, 0) :] == kept:
            return tuple(long[:count])
        axes = []
        for axis in long:
            if kept and kept[0] == shape[axis]:
                kept.pop(0)
            else:
                axes.append(axis)
        if kept:
            raise ShapeError(f"no axes of {list(shape)} fold to {list(result)}")
    return tuple(axes) or tuple(axis for axis, dim in enumerate(shape) if dim == 1)[-1:]


def differing_axis(shape: Shape, other: Shape) -> int:
    """The one axis on which two shapes differ; the last if they are equal."""
    axes = [axis for axis, (a, b) in enumerate(zip(shape, other)) if a != b]
    if len(shape) != len(other) or len(axes) > 1 or not shape:
        raise ShapeError(f"{list(shape)} and {list(other)} do not differ on just one axis")
    return axes[0] if axes else len(shape) - 1


def permutation(shape: Shape, result: Shape) -> tuple[int, ...]:
    """Axes of equal length keep their order, unless nothing would move: then the last two such change places."""
    if sorted(shape) != sorted(result):
        raise ShapeError(f"{list(result)} is not a permutation of {list(shape)}")
    order: list[int] = []
    for dim in result:
        order.append(next(axis for axis, own in enumerate(shape) if own == dim and axis not in order))
    twins = [(a, b) for b in range(len(shape)) for a in range(b) if shape[a] == shape[b] > 1]
    if shape == result and twins:
        a, b = twins[-1]
        order[a], order[b] = b, a
    return tuple(order)


def plain_stride(size: int, result: int, extent: int) -> int:
    """The stride that takes `size` to `result`: their ratio if that is whole, else the least that does."""
    if size % result == 0 and result > 1 and size - result != extent - 1:
        return size // result
    return max(1, ceil_div(size - extent + 1, result))


def padding(size: int, result: int, extent: int, stride: int) -> tuple[int, int]:
    """The least padding, even on both sides if it can be, under which a window gives `result` outputs."""
    least = (result - 1) * stride + extent - size
    total = max(least, 0)
    if total >= least + stride:
        raise ShapeError(f"a window of {extent} with stride {stride} does not take {size} to {result}")
    total += total % 2 and total + 1 < least + stride
    return total // 2, total - total // 2


def plain_kernel(positions: int, sizes: Shape, results: Shape) -> Shape:
    """The window of so many positions that needs no odd padding or strides, and is closest to a square."""

    def oddness(kernel: Shape) -> tuple[bool, int, int]:
        strides = list(map(plain_stride, sizes, results, kernel))
        pads = map(padding, sizes, results, kernel, strides)
        return any(sum(pad) >= extent for pad, extent in zip(pads, kernel)), len(set(strides)), max(kernel)

    return min(_factorings(positions, len(sizes)), key=oddness)


def divisors(value: int) -> list[int]:
    small = [factor for factor in range(1, min(math.isqrt(value), 2**12) + 1) if value % factor == 0]
    return sorted({*small, *(value // factor for factor in small)})


def _factorings(value: int, count: int) -> Iterator[Shape]:
    if count <= 1:
        yield (value,)
        return
    for factor in divisors(value):
        yield from ((factor, *rest) for rest in _factorings(value // factor, count - 1))
