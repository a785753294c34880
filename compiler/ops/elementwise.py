"""Ops that work position by position, with numpy broadcasting."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.errors import ShapeError
from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import broadcast

LARGEST = {
    DType.FP64: float(np.finfo(np.float64).max),
    DType.FP32: float(np.finfo(np.float32).max),
    DType.BF16: (2 - 2**-7) * 2.0**127,
    DType.FP16: 65504.0,
    DType.FP8_E5M2: 57344.0,
    DType.FP8_E4M3: 448.0,
}


def pointwise(
    name: str,
    value: Callable[..., Any],
    mix: Mix | Callable[[Attributes], Mix],
    cann_type: str = "",
    traits: Trait = Trait.NONE,
    dtype: DType | None = None,
    **defaults: Any,
) -> None:
    """Register an op over inputs of one dtype. `value` takes the arrays, then `defaults`' attributes by keyword."""

    arity = value.nin if isinstance(value, np.ufunc) else len(inspect.signature(value).parameters) - len(defaults)

    def infer(attributes: Attributes, *inputs: TensorType) -> TensorType:
        if len(inputs) != arity:
            raise ShapeError(f"it takes {arity} input(s).")
        if any(x.dtype is not inputs[0].dtype for x in inputs):
            raise ShapeError("its inputs differ in dtype; cast one of them.")
        return TensorType(dtype or inputs[0].dtype, broadcast(*(x.shape for x in inputs)))

    def call(attributes: Attributes, *inputs: Array) -> Any:
        return value(*inputs, **{key: attributes[key] for key in defaults})

    register(Op(name, Family.ELEMENTWISE, infer, call, cann_type, mix, traits | Trait.POINTWISE, defaults))


def erf(x: Array) -> Array:
    """Abramowitz and Stegun 7.1.26: within 1.5e-7, and much faster than calling `math.erf` on each element."""
    if x.dtype == np.float64:
        return np.vectorize(math.erf, otypes=[np.float64])(x)
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards zero


def _clip(x: Array, min: float | None, max: float | None) -> Array:
    return x if min is None and max is None else np.clip(x, min, max)


_UNARY, _BINARY = Mix(unary=1), Mix(binary=1)
_BOTH_WAYS = Trait.COMMUTATIVE

pointwise("Add", np.add, _BINARY, traits=_BOTH_WAYS)
pointwise("Sub", np.subtract, _BINARY)
pointwise("Mul", np.multiply, _BINARY, traits=_BOTH_WAYS)
pointwise("Div", _divide, Mix(div=1), "RealDiv")
pointwise("Max", np.maximum, _BINARY, "Maximum", _BOTH_WAYS)
pointwise("Min", np.minimum, _BINARY, "Minimum", _BOTH_WAYS)
pointwise("Neg", np.negative, _UNARY)
pointwise("Abs", np.abs, _UNARY)
pointwise("Square", np.square, _BINARY)
pointwise("Sqrt", np.sqrt, Mix(exp=1))
pointwise("Rsqrt", lambda x: 1 / np.sqrt(x), Mix(exp=1, div=1))
pointwise("Reciprocal", lambda x: 1 / x, Mix(div=1))
pointwise("Exp", np.exp, Mix(exp=1), traits=Trait.NEEDS_FP32)
pointwise("Log", np.log, Mix(exp=1), traits=Trait.NEEDS_FP32)
pointwise("Erf", erf, Mix(unary=8, binary=6, div=1, fp32=True))
pointwise("Tanh", np.tanh, Mix(unary=5, exp=1, div=1, fp32=True))
pointwise("Sin", np.sin, Mix(unary=10, binary=8, fp32=True))
pointwise("Cos", np.cos, Mix(unary=10, binary=8, fp32=True))
pointwise("Relu", lambda x: np.maximum(x, 0), _UNARY, traits=Trait.FIXPIPE)
pointwise("LeakyRelu", lambda x, alpha: np.where(x < 0, x * alpha, x), _UNARY, traits=Trait.FIXPIPE, alpha=0.01)
pointwise("Clip", _clip, Mix(unary=2), "ClipByValue", min=None, max=None)
pointwise("Sigmoid", sigmoid, Mix(unary=2, exp=1, div=1))
pointwise("Silu", lambda x: x * sigmoid(x), Mix(unary=2, exp=1, div=1), "Swish")
pointwise("Gelu", _gelu, Mix(unary=3, binary=3, exp=1, div=1, fp32=True), approximate="none")
pointwise("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0)), Mix(unary=10, binary=12, exp=3, div=3, fp32=True))
pointwise("Equal", np.equal, Mix(binary=2), traits=_BOTH_WAYS, dtype=DType.BOOL)
pointwise("Less", np.less, Mix(binary=2), dtype=DType.BOOL)
pointwise("LessOrEqual", np.less_equal, Mix(binary=2), "LessEqual", dtype=DType.BOOL)
pointwise("Greater", np.greater, Mix(binary=2), dtype=DType.BOOL)
pointwise("GreaterOrEqual", np.greater_equal, Mix(binary=2), "GreaterEqual", dtype=DType.BOOL)
pointwise("And", np.logical_and, _BINARY, "LogicalAnd", _BOTH_WAYS)
pointwise("Or", np.logical_or, _BINARY, "LogicalOr", _BOTH_WAYS)
pointwise("Not", np.logical_not, Mix(unary=2), "LogicalNot")

register(
    Op(
        "Pow",
        Family.ELEMENTWISE,
        lambda _, x, y: TensorType(x.dtype, broadcast(x.shape, y.shape)),
        lambda _, x, y: np.power(x, y.astype(x.dtype)) if x.dtype.kind == "f" else np.float_power(x, y),
        mix=Mix(unary=4, binary=5, exp=2, fp32=True),
        traits=Trait.POINTWISE | Trait.NEEDS_FP32,
    )
)
register(
    Op(
        "Where",
        Family.ELEMENTWISE,
        lambda _, condition, a, b: TensorType(a.dtype, broadcast(condition.shape, a.shape, b.shape)),
        lambda _, condition, a, b: np.where(condition, a, b),
        "SelectV2",
        Mix(unary=1, binary=2),
        Trait.POINTWISE,
    )
)


def _cast(attributes: Attributes, x: Array) -> Array:
    if not attributes["saturate"] or not x.size:
        return x
    largest = LARGEST[attributes["to"]]
    if -largest <= float(x.min()) and float(x.max()) <= largest:
        return x
    return np.where(np.isfinite(x), np.clip(x, -largest, largest), x)


# `saturate` clamps finite values to the target float's range. Kernels price the conversion from the two dtypes.
register(
    Op(
        "Cast",
        Family.ELEMENTWISE,
        lambda attributes, x: TensorType(attributes["to"], x.shape),
        _cast,
        traits=Trait.POINTWISE,
        defaults={"saturate": False},
    )
)
register(
    Op(
        "Fill",
        Family.ELEMENTWISE,
        lambda attributes, value: TensorType(value.dtype, attributes["shape"]),
        lambda attributes, value: np.full(attributes["shape"], value.reshape(())),
        mix=_UNARY,
    )
)
