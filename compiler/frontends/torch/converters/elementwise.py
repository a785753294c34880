"""Arithmetic, comparisons and activations."""

import math
from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import for_inference, promoted, seed, supported, tensor
from compiler.frontends.torch.registry import Aliasing, aten
from compiler.ir import DType, TensorType
from compiler.ops.elementwise import LARGEST

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Mish Neg Reciprocal Relu Rsqrt Selu"
_SAME_NAME += " Sigmoid Sign Silu Sin Sinh Sqrt Square Tan Tanh HardSwish"
_DIRECT = {
    **{op.lower(): op for op in _SAME_NAME.split()},
    "maximum max.other": "Max",
    "minimum min.other": "Min",
    "true_divide": "Div",
    "sgn": "Sign",
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _direct(op: str) -> Any:
    return lambda *operands, meta_outputs: apply(op, *(tensor(x, meta_outputs.dtype) for x in operands))


def _compare(op: str) -> Any:
    return lambda a, b: apply(op, *(tensor(x, promoted(a, b)) for x in (a, b)))


def _logical(op: str) -> Any:
    return lambda *operands: apply(op, *(tensor(x, DType.BOOL) for x in operands))


def _bitwise(op: str) -> Any:
    def convert(*operands: Any, meta_outputs: TensorType) -> Handle:
        name = op if meta_outputs.dtype is DType.BOOL else f"Bitwise{op}"
        return apply(name, *(tensor(x, meta_outputs.dtype) for x in operands))

    return convert


def _rounding(op: str) -> Any:
    return lambda x: apply(op, x) if x.dtype.is_float else x


for _names, _op in _DIRECT.items():
    aten(_names)(_direct(_op))
for _name, _op in _COMPARISONS.items():
    aten(_name)(_compare(_op))
for _op in ("And", "Or", "Xor", "Not"):
    aten(f"logical_{_op.lower()}")(_logical(_op))
    aten(f"bitwise_{_op.lower()} __{_op.lower()}__")(_bitwise(_op))
for _op in ("Floor", "Ceil", "Round"):
    aten(f"{_op.lower()}.default")(_rounding(_op))
aten("ne")(lambda a, b: ~_compare("Equal")(a, b))
aten("isnan")(lambda x: apply("IsNaN", x))
aten("isinf")(lambda x: apply("IsInf", x))
aten("isfinite")(lambda x: ~(apply("IsNaN", x) | apply("IsInf", x)))
aten("relu6")(lambda x: apply("Clip", x, min=0.0, max=6.0))
aten("hardtanh")(lambda x, min_val=-1.0, max_val=1.0: apply("Clip", x, min=min_val, max=max_val))
aten("hardsigmoid")(lambda x: apply("HardSigmoid", x, alpha=1 / 6, beta=0.5))
aten("leaky_relu")(lambda x, negative_slope=0.01: apply("LeakyRelu", x, alpha=negative_slope))
aten("celu")(lambda x, alpha=1.0: apply("Celu", x, alpha=alpha))
aten("gelu")(lambda x, approximate="none": apply("Gelu", x, approximate=approximate))
aten("log_sigmoid")(lambda x: -apply("Softplus", -x))
aten("log2")(lambda x, *, meta_outputs: apply("Log", x.to(meta_outputs.dtype)) * (1 / math.log(2)))
aten("log10")(lambda x, *, meta_outputs: apply("Log", x.to(meta_outputs.dtype)) * (1 / math.log(10)))
aten("exp2")(lambda x, *, meta_outputs: apply("Exp", x.to(meta_outputs.dtype) * math.log(2)))
aten("trunc")(lambda x: apply("Sign", x) * apply("Floor", abs(x)) if x.dtype.is_float else x)
aten("threshold")(lambda x, threshold, value: apply("Where", x <= threshold, value, x))
aten("lerp")(lambda x, end, weight: x + (end - x) * weight)
aten("addcmul")(lambda x, tensor1, tensor2, value=1: x + _scaled(tensor1 * tensor2, value))
aten("addcdiv")(lambda x, tensor1, tensor2, value=1: x + _scaled(tensor1 / tensor2, value))


def _scaled(x: Handle, factor: Any) -> Handle:
    return x if factor == 1 else x * factor


@aten("add")
def add(x: Any, other: Any, alpha: Any = 1, *, meta_outputs: TensorType) -> Handle:
    a, b = (tensor(operand, meta_outputs.dtype) for operand in (x, other))
    return a | b if a.dtype is DType.BOOL else a + _scaled(b, alpha)


@aten("sub")
def subtract(x: Any, other: Any, alpha: Any = 1, *, meta_outputs: TensorType) -> Handle:
    return tensor(x, meta_outputs.dtype) - _scaled(tensor(other, meta_outputs.dtype), alpha)


@aten("rsub")
def subtract_from(x: Any, other: Any, alpha: Any = 1, *, meta_outputs: TensorType) -> Handle:
    return subtract(other, x, alpha, meta_outputs=meta_outputs)


@aten("mul multiply")
def multiply(x: Any, other: Any, *, meta_outputs: TensorType) -> Handle:
    a, b = (tensor(operand, meta_outputs.dtype) for operand in (x, other))
    return a & b if a.dtype is DType.BOOL else a * b


@aten("div")
def divide(x: Any, other: Any, rounding_mode: str | None = None, *, meta_outputs: TensorType) -> Handle:
    """The IR's integer division rounds towards zero."""
    a, b = (tensor(operand, meta_outputs.dtype) for operand in (x, other))
    if rounding_mode == "floor":
        return apply("Floor", a / b) if a.dtype.is_float else (a - apply("Mod", a, b)) / b
    return (a - apply("Mod", a, b, fmod=1)) / b if rounding_mode and a.dtype.is_float else a / b


aten("floor_divide")(lambda x, other, *, meta_outputs: divide(x, other, "floor", meta_outputs=meta_outputs))
aten("remainder")(_direct("Mod"))
aten("fmod")(
    lambda x, y, *, meta_outputs: apply("Mod", x.to(meta_outputs.dtype), tensor(y, meta_outputs.dtype), fmod=1)
)


@aten("pow")
def power(x: Any, exponent: Any, *, meta_outputs: TensorType) -> Handle:
    return tensor(x, meta_outputs.dtype) ** tensor(exponent, meta_outputs.dtype)


@aten("clamp clip clamp_min")
def clamp(x: Handle, min: Any = None, max: Any = None, *, meta_outputs: TensorType) -> Handle:
    x = x.to(meta_outputs.dtype)
    if not isinstance(min, Handle) and not isinstance(max, Handle):
        return apply("Clip", x, min=min, max=max)
    x = x if min is None else apply("Max", x, tensor(min, x.dtype))
    return x if max is None else apply("Min", x, tensor(max, x.dtype))


aten("clamp_max")(lambda x, max, *, meta_outputs: clamp(x, None, max, meta_outputs=meta_outputs))


@aten("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(condition: Handle, x: Any, other: Any, *, meta_outputs: TensorType) -> Handle:
    return apply("Where", condition.to(DType.BOOL), tensor(x, meta_outputs.dtype), tensor(other, meta_outputs.dtype))


aten("masked_fill")(lambda x, mask, value, *, meta_outputs: where(mask, value, x, meta_outputs=meta_outputs))


@aten("nan_to_num")
def nan_to_num(x: Handle, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Handle:
    if not x.dtype.is_float:
        return x
    largest = LARGEST[x.dtype]
    y = apply("Where", apply("IsNaN", x), nan or 0.0, x)
    y = apply("Where", apply("IsInf", x, detect_negative=0), largest if posinf is None else posinf, y)
    return apply("Where", apply("IsInf", x, detect_positive=0), -largest if neginf is None else neginf, y)


@aten("elu")
def elu(x: Handle, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Handle:
    supported(input_scale == 1, "an input_scale")
    return _scaled(apply("Elu", x, alpha=alpha), scale)


@aten("softplus")
def softplus(x: Handle, beta: float = 1, threshold: float = 20) -> Handle:
    """From 20 on, the curve and the line that torch switches to are the same in fp32."""
    y = _scaled(apply("Softplus", _scaled(x, beta)), 1 / beta)
    return y if threshold >= 20 else apply("Where", x * beta > threshold, x, y)


@aten("prelu _prelu_kernel")
def prelu(x: Handle, weight: Handle) -> Handle:
    return apply("PRelu", x, weight.reshape(-1, *(1,) * (x.rank - 2)) if weight.rank == 1 else weight)


@aten("glu")
def gated_linear(x: Handle, dim: int = -1) -> Handle:
    value, gate = apply("Split", x, axis=dim, sizes=[x.shape[dim] // 2] * 2)
    return value * apply("Sigmoid", gate)


@aten("dropout feature_dropout alpha_dropout feature_alpha_dropout", Aliasing.ALWAYS)
def dropout(x: Handle, p: float, train: bool) -> Handle:
    for_inference(train and p > 0)
    return x


@aten("native_dropout")
def dropout_with_mask(x: Handle, p: float, train: bool | None) -> tuple[Handle, Handle]:
    """The form that a training step has."""
    keep = 1.0 if train is False else 1 - p
    mask = apply("DropoutMask", shape=x.shape, seed=seed(), keep=keep)
    return apply("Where", mask, _scaled(x, 1 / keep if keep else 0), 0.0), mask
