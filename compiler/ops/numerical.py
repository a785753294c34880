"""Fourier transforms, determinants and random numbers, which run on the AICPU."""

import math

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import check_axes, require, with_dim


def _infer_fourier(attributes: Attributes, x: TensorType) -> TensorType:
    (axis,), length = check_axes((attributes["axis"],), len(x.shape) - 1), attributes["length"]
    require(x.shape[-1] in (1, 2), "its last axis must hold a real number, or a real and an imaginary part.")
    halved, real = (attributes["onesided"] and attributes["inverse"] == way for way in (False, True))
    return TensorType(x.dtype, (*with_dim(x.shape[:-1], axis, length // 2 + 1 if halved else length), 1 if real else 2))


def _fourier(attributes: Attributes, x: Array) -> Array:
    signal = x[..., 0] + (1j * x[..., 1] if x.shape[-1] == 2 else 0j)
    length, axis = attributes["length"], attributes["axis"]
    if attributes["inverse"] and attributes["onesided"]:
        return np.fft.irfft(signal, length, axis)[..., None]
    y = (np.fft.ifft if attributes["inverse"] else np.fft.fft)(signal, length, axis)
    y = np.take(y, range(length // 2 + 1), axis) if attributes["onesided"] else y
    return np.stack([y.real, y.imag], -1)


def _infer_determinant(attributes: Attributes, x: TensorType) -> TensorType:
    require(x.shape[-2:] == (attributes["order"],) * 2, "it needs square matrices.")
    return TensorType(x.dtype, x.shape[:-2])


def _random(attributes: Attributes) -> Array:
    generator = np.random.default_rng(attributes["seed"])
    draw = generator.standard_normal if attributes["normal"] else generator.random
    return draw(attributes["shape"]) * attributes["scale"] + attributes["offset"]


register(
    Op(
        "DFT",
        Family.AICPU,
        _infer_fourier,
        _fourier,
        mix=lambda attributes: Mix(scalar=2.5 * math.log2(attributes["length"] + 1)),
        defaults={"inverse": False, "onesided": False},
    )
)
register(
    Op(
        "Det",
        Family.AICPU,
        _infer_determinant,
        lambda _, x: np.linalg.det(x),
        "MatrixDeterminant",
        lambda attributes: Mix(scalar=1 + 2 / 3 * attributes["order"]),
    )
)
register(
    Op(
        "Random",
        Family.AICPU,
        lambda attributes: TensorType(attributes["to"], attributes["shape"]),
        _random,
        mix=lambda attributes: Mix(scalar=40 if attributes["normal"] else 15),
        traits=Trait.STATEFUL,
        defaults={"seed": 0, "normal": False, "scale": 1.0, "offset": 0.0},
    )
)
