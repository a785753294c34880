"""Ops that work position by position, with numpy broadcasting."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.errors import ShapeError
from compiler.ir import Attributes, DType, TensorType
from compiler.ops.backward import Rule, broadcasting, each_input, unchanged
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
    gradient: Rule | None = None,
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

    traits |= Trait.POINTWISE
    register(Op(name, Family.ELEMENTWISE, infer, call, cann_type, mix, traits, defaults, gradient=gradient))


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


def gelu_slope(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        wave = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * (1 + wave + x * (1 - wave * wave) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x))
    return 0.5 * (1 + erf(x / math.sqrt(2))) + x * np.exp(-x * x / 2) / math.sqrt(math.tau)


def silu_slope(x: Array) -> Array:
    return sigmoid(x) * (1 + x * sigmoid(-x))


def _from_input(op: str) -> Rule:
    """The rule of an activation whose gradient is one kernel, over the result's gradient and the input."""
    return each_input(lambda call, dy: call.op(op, dy, call.input(0), **call.attributes))


def _from_result(op: str) -> Rule:
    return each_input(lambda call, dy: call.op(op, dy, call.output()))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards zero


def _clip(x: Array, min: float | None, max: float | None) -> Array:
    return x if min is None and max is None else np.clip(x, min, max)


_UNARY, _BINARY = Mix(unary=1), Mix(binary=1)
_BOTH_WAYS = Trait.COMMUTATIVE

pointwise("Add", np.add, _BINARY, traits=_BOTH_WAYS, gradient=broadcasting(unchanged, unchanged))
pointwise("Sub", np.subtract, _BINARY, gradient=broadcasting(unchanged, lambda _, dy: -dy))
_OF_PRODUCT = broadcasting(lambda call, dy: dy * call.input(1), lambda call, dy: dy * call.input(0))
pointwise("Mul", np.multiply, _BINARY, traits=_BOTH_WAYS, gradient=_OF_PRODUCT)
_OF_QUOTIENT = broadcasting(lambda call, dy: dy / call.input(1), lambda call, dy: -dy * call.output() / call.input(1))
pointwise("Div", _divide, Mix(div=1), "RealDiv", gradient=_OF_QUOTIENT)
pointwise("Max", np.maximum, _BINARY, "Maximum", _BOTH_WAYS)
pointwise("Min", np.minimum, _BINARY, "Minimum", _BOTH_WAYS)
pointwise("Neg", np.negative, _UNARY, gradient=each_input(lambda _, dy: -dy))
pointwise("Abs", np.abs, _UNARY)
pointwise("Square", np.square, _BINARY, gradient=each_input(lambda call, dy: dy * (call.input(0) * 2)))
pointwise("Sqrt", np.sqrt, Mix(exp=1))
pointwise("Rsqrt", lambda x: 1 / np.sqrt(x), Mix(exp=1, div=1), gradient=_from_result("RsqrtGrad"))
pointwise("Reciprocal", lambda x: 1 / x, Mix(div=1))
pointwise("Exp", np.exp, Mix(exp=1), traits=Trait.NEEDS_FP32)
pointwise("Log", np.log, Mix(exp=1), traits=Trait.NEEDS_FP32)
pointwise("Erf", erf, Mix(unary=8, binary=6, div=1, fp32=True))
pointwise("Tanh", np.tanh, Mix(unary=5, exp=1, div=1, fp32=True), gradient=_from_result("TanhGrad"))
pointwise("Sin", np.sin, Mix(unary=10, binary=8, fp32=True))
pointwise("Cos", np.cos, Mix(unary=10, binary=8, fp32=True))
pointwise("Relu", lambda x: np.maximum(x, 0), _UNARY, traits=Trait.FIXPIPE, gradient=_from_result("ReluGrad"))
pointwise("LeakyRelu", lambda x, alpha: np.where(x < 0, x * alpha, x), _UNARY, traits=Trait.FIXPIPE, alpha=0.01)
pointwise("Clip", _clip, Mix(unary=2), "ClipByValue", min=None, max=None)
pointwise("Sigmoid", sigmoid, Mix(unary=2, exp=1, div=1), gradient=_from_result("SigmoidGrad"))
pointwise("Silu", lambda x: x * sigmoid(x), Mix(unary=2, exp=1, div=1), "Swish", gradient=_from_input("SiluGrad"))
_GELU = Mix(unary=3, binary=3, exp=1, div=1, fp32=True)
pointwise("Gelu", _gelu, _GELU, gradient=_from_input("GeluGrad"), approximate="none")
pointwise("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0)), Mix(unary=10, binary=12, exp=3, div=3, fp32=True))
pointwise("Equal", np.equal, Mix(binary=2), traits=_BOTH_WAYS, dtype=DType.BOOL)
pointwise("Less", np.less, Mix(binary=2), dtype=DType.BOOL)
pointwise("LessOrEqual", np.less_equal, Mix(binary=2), "LessEqual", dtype=DType.BOOL)
pointwise("Greater", np.greater, Mix(binary=2), dtype=DType.BOOL)
pointwise("GreaterOrEqual", np.greater_equal, Mix(binary=2), "GreaterEqual", dtype=DType.BOOL)
pointwise("And", np.logical_and, _BINARY, "LogicalAnd", _BOTH_WAYS)
pointwise("Or", np.logical_or, _BINARY, "LogicalOr", _BOTH_WAYS)
pointwise("Not", np.logical_not, Mix(unary=2), "LogicalNot")

# From the gradient of a result, and that result; or for the last two, the input.
pointwise("ReluGrad", lambda dy, y: np.where(y > 0, dy, 0), Mix(binary=2))
pointwise("RsqrtGrad", lambda dy, y: -0.5 * dy * y**3, Mix(unary=1, binary=3))
pointwise("SigmoidGrad", lambda dy, y: dy * y * (1 - y), Mix(binary=3))
pointwise("TanhGrad", lambda dy, y: dy * (1 - y * y), Mix(binary=3))
pointwise("SiluGrad", lambda dy, x: dy * silu_slope(x), Mix(unary=2, binary=4, exp=1, div=1))
_GELU_SLOPE = Mix(unary=3, binary=7, exp=2, div=1, fp32=True)
pointwise("GeluGrad", lambda dy, x, approximate: dy * gelu_slope(x, approximate), _GELU_SLOPE, approximate="none")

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
        gradient=each_input(lambda call, dy: dy.to(call.type(0).dtype)),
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
