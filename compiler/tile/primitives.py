"""Ops that only tile kernels have: their values, and the Vector instructions of one pass over their largest tensor."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from compiler.ir import Attributes
from compiler.ir.program import Unit
from compiler.ops import Array

MX_BLOCK = 32
"""This many values share a scale, and scales come in pairs."""
_LARGEST_E4M3 = 448.0
_PHILOX_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint64)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 2**32 - 1
_FRACTION_BITS = {"fp32": 23, "fp16": 10, "bf16": 7}


class Primitive(NamedTuple):
    value: Callable[..., list[Array]]
    instructions: dict[Unit, float]


def _pick(attributes: Attributes, x: Array) -> list[Array]:
    return [x[..., start :: attributes["step"]] for start in attributes["starts"]]


def _interleave(attributes: Attributes, a: Array, b: Array) -> list[Array]:
    both = np.stack([a, b], -1).reshape(*a.shape[:-1], -1)
    return [both[..., : attributes["width"]], both[..., attributes["width"] :]]


def _mx_scale(attributes: Attributes, x: Array) -> list[Array]:
    """[..., n] gives [..., n / 64, 2]; along the axis before the last, [..., m, n] gives [..., m / 64, n, 2]."""
    rows = np.moveaxis(np.abs(x.astype(np.float64)), attributes["axis"], -1)
    rows = np.pad(rows, [*[(0, 0)] * (x.ndim - 1), (0, -rows.shape[-1] % (2 * MX_BLOCK))])
    peaks = rows.reshape(*rows.shape[:-1], -1, 2, MX_BLOCK).max(-1)
    if attributes["round_up"]:
        exponents = np.ceil(np.log2(peaks / _LARGEST_E4M3))
    else:
        exponents = np.floor(np.log2(peaks)) - math.floor(math.log2(_LARGEST_E4M3))
    return [np.moveaxis(np.exp2(exponents.clip(-127, 127)), -2, attributes["axis"])]


def _mx_quantise(attributes: Attributes, x: Array, scale: Array) -> list[Array]:
    spread = mx_spread(scale, attributes["axis"] - x.ndim, x.shape)
    return [(x.astype(np.float32) / spread).clip(-_LARGEST_E4M3, _LARGEST_E4M3)]


def mx_spread(scale: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """A scale for each element of a tensor of this shape, whose blocks run along `axis`, which is -1 or -2."""
    pairs = np.moveaxis(scale.astype(np.float32), axis - 1, -2)
    each = np.moveaxis(pairs.reshape(*pairs.shape[:-2], -1).repeat(MX_BLOCK, -1), -1, axis)
    return each[tuple(map(slice, shape))]


def _philox(key: int, counter: int, count: int) -> Array:
    """Philox4x32-10: four 32-bit numbers for each step of the counter's lower half, which starts at 0."""
    steps = np.arange(-(-count // 4), dtype=np.uint64)
    state = np.stack(np.broadcast_arrays(steps, *map(np.uint64, (0, counter & _LOW, counter >> 32 & _LOW))))
    keys = [key & _LOW, key >> 32 & _LOW]
    for _ in range(10):
        a, b = state[::2] * _PHILOX_MULTIPLIERS[:, None]
        state = np.stack([b >> 32 ^ state[1] ^ keys[0], b & _LOW, a >> 32 ^ state[3] ^ keys[1], a & _LOW])
        keys = [(own + step) & _LOW for own, step in zip(keys, _PHILOX_KEY_STEPS)]
    return state.T.reshape(-1)


def _fractions(attributes: Attributes, bits: int) -> Array:
    numbers = _philox(attributes["key"], attributes["counter"], math.prod(attributes["shape"]))
    return (numbers & (2**bits - 1)) / 2**bits


def _uniform(attributes: Attributes) -> list[Array]:
    fractions = _fractions(attributes, _FRACTION_BITS[attributes["dtype"]])
    return [np.resize(fractions, attributes["shape"])]


def _normal(attributes: Attributes) -> list[Array]:
    """By Box and Muller's rule."""
    first, second = _fractions(attributes, _FRACTION_BITS["fp32"]).reshape(-1, 2).T
    radius, angle = np.sqrt(-2 * np.log(first.clip(1e-7))), 2 * np.pi * second
    return [np.resize(np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1), attributes["shape"])]


PRIMITIVES = {
    "Pick": Primitive(_pick, {Unit.SHUFFLE_REPEAT: 1}),
    "Interleave": Primitive(_interleave, {Unit.SHUFFLE_REPEAT: 2}),
    "MxScale": Primitive(_mx_scale, {Unit.UNARY_REPEAT: 1, Unit.REDUCE_REPEAT: 1}),
    "MxQuantise": Primitive(_mx_quantise, {Unit.UNARY_REPEAT: 3, Unit.BINARY_REPEAT: 1}),
    "Uniform": Primitive(_uniform, {Unit.UNARY_REPEAT: 3, Unit.BINARY_REPEAT: 20}),
    "Normal": Primitive(_normal, {Unit.UNARY_REPEAT: 14, Unit.BINARY_REPEAT: 28, Unit.EXP_REPEAT: 1}),
}
