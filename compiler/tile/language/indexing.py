"""Square brackets: slices read and write windows, and a full index reads or writes one integer."""

import math
from typing import Any

from compiler.tile import ranges
from compiler.tile.errors import KernelError, user_place
from compiler.tile.expressions import upper_bound, variable
from compiler.tile.language.operations import literal, record
from compiler.tile.language.scalars import Scalar, expression_of, expressions_of, is_integer
from compiler.tile.language.tensors import Tensor, live, method
from compiler.tile.language.tracer import current
from compiler.tile.language.windows import assemble, move, reshape, view
from compiler.tile.statements import Fetch

_ALL = slice(None)


@method
def _read(x: Tensor, key: Any) -> Tensor | Scalar:
    keys, tracer = _keys(live(x), key), current()
    if all(map(_is_all, keys)):
        return x
    starts, lengths = _spans(x, keys)
    if not any(isinstance(key, slice) for key in keys):
        if x.dtype.is_float:
            raise KernelError(f"only integers can be read one at a time, and this is {x.dtype}. Slice it: x[i:i + 1].")
        number = tracer.number()
        tracer.emit(Fetch(user_place(), number, x.number, expressions_of(starts, x.dim, "an index")))
        tracer.integers[number] = ranges.Interval()
        tracer.fetched.add(x.origin)
        return Scalar(variable(number))
    # A length that varies makes a window of the largest that it can be, with a valid shape.
    expressions = [expression_of(length) for length in lengths]
    bounds = [upper_bound(length, tracer.integers) for length in expressions]
    shape = [int(min(bound, size) if e.terms else bound) for e, bound, size in zip(expressions, bounds, x.sizes)]
    valid = None
    if any(length.terms for length in expressions):
        valid = [length.min(size - start) for start, length, size in zip(starts, lengths, x.sizes)]
    window = view(x, shape, starts, valid_shape=valid)
    kept = [size for size, key in zip(shape, keys) if isinstance(key, slice)]
    return window if len(kept) == x.dim else reshape(window, kept)


@method
def _write(x: Tensor, key: Any, value: Any) -> None:
    if not x.shape and (key is Ellipsis or _is_all(key)):
        move(x, value)
        return
    keys = _keys(live(x), key)
    starts, lengths = _spans(x, keys)
    if not isinstance(value, Tensor):
        if any(length.expression.terms for length in lengths):
            raise KernelError("a number can only fill a slice of fixed size. Use full() with a valid_shape.")
        shape = tuple(length.expression.constant for length in lengths)
        tile = (1,) * x.dim if math.prod(shape) == 1 else None
        value = record("Fill", [literal(value, x.dtype)], {"shape": shape}, tile=tile)[0]
    if all(map(_is_all, keys)):
        move(x, value)
        return
    if live(value).dim == sum(isinstance(key, slice) for key in keys) < x.dim:
        sizes = iter(value.sizes)
        value = reshape(value, [next(sizes) if isinstance(key, slice) else 1 for key in keys])
    for key, length, size in zip(keys, lengths, value.sizes):
        if isinstance(key, slice) and key.stop is not None and not length.expression.terms and length != size:
            current().warn(f"a slice of {length} receives a tile of {size}. Only the slice's start is used.")
    assemble(value, starts, x)


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None


def _keys(x: Tensor, key: Any) -> list[Any]:
    """An integer or a slice for each axis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, key in enumerate(keys) if key is Ellipsis]
    if len(dots) > 1 or len(keys) - len(dots) > x.dim:
        raise KernelError(f"too many indices for a tensor of shape {x.shape}.")
    at = dots[0] if dots else len(keys)
    keys[at : at + 1] = [_ALL] * (x.dim - len(keys) + len(dots))
    for key in keys:
        if not (is_integer(key) or (isinstance(key, slice) and (key.step is None or key.step == 1))):
            raise KernelError(
                f"an index is an integer or a slice without a step, not {key!r:.60}. See gather and reshape."
            )
    return keys


def _spans(x: Tensor, keys: list[Any]) -> tuple[list[Scalar], list[Scalar]]:
    """The start and length on each axis. Negative constants count from the end."""
    starts, lengths = [], []
    for key, size in zip(keys, x.sizes):
        start = _position(key.start if isinstance(key, slice) else key, 0, size)
        starts.append(start)
        lengths.append(_position(key.stop, size, size) - start if isinstance(key, slice) else Scalar(1))
    return starts, lengths


def _position(value: Any, default: int, size: int) -> Scalar:
    at = Scalar(default if value is None else value)
    return at + size if not at.expression.terms and at.expression.constant < 0 else at
