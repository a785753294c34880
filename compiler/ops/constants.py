"""Composing and evaluating the recipes of lazy constants."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from compiler.errors import ModelError
from compiler.ir import Attributes, Constant, DType
from compiler.ir.casting import convert
from compiler.ir.constant import Absent, Derived, Dims, FileSlice, Inline, Seeded
from compiler.ir.dims import bind
from compiler.ir.graph import TensorType
from compiler.ops.registry import Array, evaluate, infer, lookup


def derive(op: str, inputs: Sequence[Constant | None], attributes: Attributes | None = None) -> list[Constant]:
    """The op's results as recipes; nothing is evaluated."""
    attributes = {**lookup(op).defaults, **(attributes or {})}
    types = infer(op, attributes, [TensorType(x.dtype, x.shape) if x else None for x in inputs])
    return [Constant(*type_, Derived(op, tuple(inputs), attributes, index)) for index, type_ in enumerate(types)]


def sources(constant: Constant) -> Iterator[Constant]:
    """The constant and all that it derives from, each once, inputs first."""
    seen: set[int] = set()
    stack = [(constant, False)]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif id(current) not in seen:
            seen.add(id(current))
            stack.append((current, True))
            if isinstance(current.recipe, Derived):
                stack += [(x, False) for x in current.recipe.inputs if x]


def materialise(constant: Constant, sizes: Mapping[str, int] | None = None) -> Array:
    """The values, in the origin view, with symbols bound to `sizes`. Raises `ModelError` if they are absent."""
    values: dict[int, Array] = {}
    for source in sources(constant):
        recipe = source.recipe
        if isinstance(recipe, Derived):
            inputs = [values[id(x)] if x else None for x in recipe.inputs]
            values[id(source)] = evaluate(recipe.op, bind(recipe.attributes, sizes or {}), inputs)[recipe.output]
        else:
            values[id(source)] = _read(source, sizes or {}).reshape(bind(source.shape, sizes or {}))
    return values[id(constant)]


def unpack_nibbles(data: bytes, dtype: DType, count: int) -> Array:
    packed = np.frombuffer(data, np.uint8)
    return np.stack([packed & 15, packed >> 4], -1).reshape(-1)[:count].view(dtype.numpy)


def _read(constant: Constant, sizes: Mapping[str, int]) -> Array:
    dtype, count = constant.dtype, math.prod(bind(constant.shape, sizes))
    match constant.recipe:
        case Inline(data):
            return np.frombuffer(data, dtype.numpy)
        case Dims(values):
            return np.array(bind(values, sizes), dtype.numpy)
        case Seeded(seed, low, high):
            uniform = np.random.default_rng(seed).random(count, np.float32) * (high - low) + low
            return convert(uniform if dtype.is_float else np.floor(uniform), dtype.numpy)
        case FileSlice(path, offset, length):
            data = _read_slice(Path(path), offset, length)
            return unpack_nibbles(data, dtype, count) if dtype.bits < 8 else np.frombuffer(data, dtype.numpy)
        case Absent(reason):
            raise ModelError(f"Values need the model's weights, but {reason}. Leave out --values to get timing only.")
    raise TypeError(constant.recipe)


def _read_slice(path: Path, offset: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(length)
    except OSError as error:
        message = f"Values need the weights in '{path}': {error.strerror}. Leave out --values to get timing only."
        raise ModelError(message) from None
    if len(data) < length:
        raise ModelError(f"The weights file '{path}' is truncated: it ends before byte {offset + length}.")
    return data
