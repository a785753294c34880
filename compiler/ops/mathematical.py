"""The less common elementwise ops. Those that the vector unit has no instruction for are polynomials in fp32."""

from collections.abc import Callable
from importlib import import_module

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.elementwise import pointwise
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import require


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _shrink(x: Array, bias: float, lambd: float) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def _is_infinite(x: Array, detect_negative: bool, detect_positive: bool) -> Array:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def _special(name: str) -> Callable[[Array], Array]:
    """scipy is slow to import, and timing runs never need it."""
    return lambda x: getattr(import_module("scipy.special"), name)(x)


_ROUNDING = Mix(unary=2, fp32=True)
_EXPONENTIAL_UNIT = Mix(unary=5, binary=1, exp=1)
_SCALED = Mix(unary=1, exp=1, fp32=True)
_ARC = Mix(unary=12, binary=12, exp=1, fp32=True)
_AREA = Mix(unary=3, binary=3, exp=2, fp32=True)
_HYPERBOLIC = Mix(unary=2, binary=1, exp=1, div=1, fp32=True)

pointwise("Floor", np.floor, _ROUNDING)
pointwise("Ceil", np.ceil, _ROUNDING)
pointwise("Round", np.rint, _ROUNDING)
pointwise("Trunc", np.trunc, _ROUNDING)
pointwise("SignBit", np.signbit, Mix(unary=2, binary=1), dtype=DType.BOOL)
pointwise("Sign", np.sign, Mix(unary=2, binary=3))
pointwise("Mod", lambda a, b, fmod: np.fmod(a, b) if fmod else a % b, Mix(unary=2, binary=2, div=1, fp32=True), fmod=0)
pointwise("Expm1", np.expm1, Mix(unary=5, binary=5, exp=1, fp32=True), traits=Trait.NEEDS_FP32)
pointwise("Log1p", np.log1p, Mix(unary=2, binary=3, exp=1, div=1, fp32=True), traits=Trait.NEEDS_FP32)
pointwise("Exp2", np.exp2, _SCALED, traits=Trait.NEEDS_FP32)
pointwise("Log2", np.log2, _SCALED, traits=Trait.NEEDS_FP32)
pointwise("Log10", np.log10, _SCALED, traits=Trait.NEEDS_FP32)
pointwise("Cbrt", np.cbrt, Mix(unary=4, binary=4, exp=2, fp32=True))
pointwise("Hypot", np.hypot, Mix(unary=3, binary=5, exp=1, div=1, fp32=True), traits=Trait.COMMUTATIVE)
pointwise("Erfc", _special("erfc"), Mix(unary=10, binary=10, exp=1, div=2, fp32=True))
pointwise("Digamma", _special("digamma"), Mix(unary=30, binary=30, exp=1, div=12, fp32=True))
pointwise("Gcd", np.gcd, Mix(scalar=30), traits=Trait.COMMUTATIVE)  # Euclid's steps, on the scalar unit
pointwise("Atan2", np.arctan2, Mix(unary=16, binary=18, div=3, fp32=True))
pointwise("Tan", np.tan, Mix(unary=12, binary=10, div=1, fp32=True))
pointwise("Asin", np.arcsin, _ARC)
pointwise("Acos", np.arccos, _ARC)
pointwise("Atan", np.arctan, Mix(unary=12, binary=12, div=2, fp32=True))
pointwise("Sinh", np.sinh, _HYPERBOLIC)
pointwise("Cosh", np.cosh, _HYPERBOLIC)
pointwise("Asinh", np.arcsinh, _AREA)
pointwise("Acosh", np.arccosh, _AREA)
pointwise("Atanh", np.arctanh, Mix(unary=4, exp=1, div=1, fp32=True))

pointwise("Elu", _elu, _EXPONENTIAL_UNIT, alpha=1.0)
pointwise("Celu", lambda x, alpha: np.where(x < 0, alpha * np.expm1(x / alpha), x), _EXPONENTIAL_UNIT, alpha=1.0)
pointwise("Selu", lambda x, alpha, gamma: gamma * _elu(x, alpha), _EXPONENTIAL_UNIT, alpha=1.67326324, gamma=1.05070099)
pointwise("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), Mix(unary=2, binary=2))
pointwise("HardSigmoid", lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), Mix(unary=4), alpha=0.2, beta=0.5)
pointwise("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), Mix(unary=4, binary=1))
pointwise("Softplus", lambda x: np.logaddexp(x, 0), Mix(unary=4, binary=1, exp=2, fp32=True))
pointwise("Softsign", lambda x: x / (1 + np.abs(x)), Mix(unary=2, div=1))
pointwise("ThresholdedRelu", lambda x, alpha: np.where(x > alpha, x, 0), Mix(binary=2), "ThresholdV2", alpha=1.0)
pointwise("Shrink", _shrink, Mix(unary=2, binary=4), bias=0.0, lambd=0.5)

pointwise("IsNaN", np.isnan, Mix(binary=2), "IsNan", dtype=DType.BOOL)
pointwise("IsFinite", np.isfinite, Mix(unary=1, binary=2), dtype=DType.BOOL)
pointwise("IsInf", _is_infinite, Mix(unary=1, binary=2), dtype=DType.BOOL, detect_negative=1, detect_positive=1)
pointwise("Xor", np.logical_xor, Mix(binary=2), "NotEqual", Trait.COMMUTATIVE)
pointwise("BitwiseAnd", np.bitwise_and, Mix(binary=1), traits=Trait.COMMUTATIVE)
pointwise("BitwiseOr", np.bitwise_or, Mix(binary=1), traits=Trait.COMMUTATIVE)
pointwise("BitwiseXor", np.bitwise_xor, Mix(unary=1, binary=3), traits=Trait.COMMUTATIVE)
pointwise("BitwiseNot", np.invert, Mix(unary=1), "Invert")
pointwise("LeftShift", np.left_shift, Mix(binary=1))
pointwise("RightShift", np.right_shift, Mix(binary=1))


def _infer_range(attributes: Attributes, start: TensorType, step: TensorType) -> TensorType:
    return TensorType(start.dtype, (attributes["count"],))


def _infer_trilu(attributes: Attributes, x: TensorType, offset: TensorType | None = None) -> TensorType:
    require(len(x.shape) >= 2, "its input needs rank 2 or more.")
    return x


def _trilu(attributes: Attributes, x: Array, offset: Array | None = None) -> Array:
    return (np.triu if attributes["upper"] else np.tril)(x, 0 if offset is None else offset.item())


# `count` values, from a scalar start by a scalar step.
register(
    Op(
        "Range",
        Family.ELEMENTWISE,
        _infer_range,
        lambda attributes, start, step: start.reshape(()) + np.arange(attributes["count"]) * step.reshape(()),
        mix=Mix(unary=1, scalar=2),  # the scalar unit adds the step, and stores each value
    )
)
# The optional second input moves the diagonal.
register(Op("Trilu", Family.ELEMENTWISE, _infer_trilu, _trilu, mix=Mix(unary=1, binary=1), defaults={"upper": True}))
