"""Ops that work element by element, and tensors made from numbers."""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from compiler.ir import DType
from compiler.tile.errors import KernelError
from compiler.tile.language.operations import Element, literal, operands_of, record
from compiler.tile.language.scalars import Scalar, fixed, fixed_shape, is_integer
from compiler.tile.language.tensors import Tensor, dtype_of, live, method
from compiler.tile.language.windows import limited, reshape

_OF_INTEGERS = ("Bitwise", "LeftShift", "RightShift", "Gcd")


class CastMode(Enum):
    CAST_NONE = ""
    CAST_RINT = "rint"
    CAST_ROUND = "round"
    CAST_FLOOR = "floor"
    CAST_CEIL = "ceil"
    CAST_TRUNC = "trunc"
    CAST_ODD = "odd"


class SaturationMode(Enum):
    OFF = False
    ON = True


def pointwise(op: str, *values: Any, **settings: Any) -> Tensor:
    if not any(isinstance(x, Tensor) for x in values):
        raise KernelError(
            f"{op} needs a tensor, and got {values!r:.80}. For symbolic integers, use a.min(b) or a.max(b)."
        )
    operands = operands_of(*values)
    if op.startswith(_OF_INTEGERS) and operands[0].dtype.is_float:
        raise KernelError(f"{op} takes integers, not {operands[0].dtype}. Cast the tensor first.")
    return record(op, operands, settings)[0]


def unary(name: str, op: str) -> Callable[..., Tensor]:
    def call(input: Tensor, precision_type: Any = None) -> Tensor:
        return pointwise(op, input)

    call.__name__ = call.__qualname__ = name
    return method(call)


def binary(name: str, op: str, **settings: Any) -> Callable[..., Tensor]:
    def call(input: Any, other: Any, precision_type: Any = None, *, alpha: float = 1) -> Tensor:
        return pointwise(op, input, other if alpha == 1 else other * alpha, **settings)

    call.__name__ = call.__qualname__ = name
    return method(call)


add, sub, mul, div = binary("add", "Add"), binary("sub", "Sub"), binary("mul", "Mul"), binary("div", "Div")
maximum, minimum, pow = binary("maximum", "Max"), binary("minimum", "Min"), binary("pow", "Pow")
remainder, fmod = binary("remainder", "Mod"), binary("fmod", "Mod", fmod=1)
eq, lt, le = binary("eq", "Equal"), binary("lt", "Less"), binary("le", "LessOrEqual")
gt, greater, ge = binary("gt", "Greater"), binary("greater", "Greater"), binary("ge", "GreaterOrEqual")
neg, abs, sign, relu = unary("neg", "Neg"), unary("abs", "Abs"), unary("sign", "Sign"), unary("relu", "Relu")
exp, log, sqrt, rsqrt = unary("exp", "Exp"), unary("log", "Log"), unary("sqrt", "Sqrt"), unary("rsqrt", "Rsqrt")
sin, cos, tanh, erf = unary("sin", "Sin"), unary("cos", "Cos"), unary("tanh", "Tanh"), unary("erf", "Erf")
floor, ceil, clone = unary("floor", "Floor"), unary("ceil", "Ceil"), unary("clone", "TensorMove")
sigmoid, reciprocal = unary("sigmoid", "Sigmoid"), unary("reciprocal", "Reciprocal")


@method
def logical_not(input: Tensor) -> Tensor:
    return pointwise("Not", input) if live(input).dtype is DType.BOOL else eq(input, 0)


@method
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return pointwise("And", _truth(input), _truth(other))


@method
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return pointwise("Or", _truth(input), _truth(other))


def _truth(x: Tensor) -> Tensor:
    return x if live(x).dtype is DType.BOOL else ne(x, 0)


@method
def ne(input: Any, other: Any) -> Tensor:
    return logical_not(eq(input, other))


@method
def floor_div(input: Tensor, other: Any) -> Tensor:
    return floor(input / other) if live(input).dtype.is_float else (input - remainder(input, other)) / other


@method
def ceil_div(input: Tensor, other: Any) -> Tensor:
    return -floor_div(-live(input), other)


@method
def axpy_(y: Tensor, x: Tensor, alpha: float = 1) -> Tensor:
    y.move(add(y, cast(x, live(y).dtype), alpha=alpha))
    return y


@method
def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    choices = operands_of(input, other)
    if choices[0].dtype is not choices[1].dtype:
        raise KernelError(f"where chooses between {choices[0].dtype} and {choices[1].dtype}. Cast one of them.")
    return record("Where", [_truth(condition), *choices])[0]


@method
def clip(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    raised = live(input) if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


@method
def round(input: Tensor, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if not fixed(decimals, "decimals"):
        return pointwise("Round", input)
    scale = 10.0**decimals
    return cast(pointwise("Round", cast(input, DType.FP32) * scale) / scale, input.dtype)


@method
def cast(
    input: Tensor, dtype: Any, mode: CastMode = CastMode.CAST_NONE, satmode: SaturationMode | None = None
) -> Tensor:
    """Floats become integers by `mode`, towards zero by default, and saturate unless `satmode` is OFF."""
    source, dtype = live(input).dtype, dtype_of(dtype)
    if not isinstance(mode, CastMode) or not isinstance(satmode, SaturationMode | None):
        raise KernelError(f"cast takes a CastMode and a SaturationMode, not {mode!r:.40} and {satmode!r:.40}.")
    to_integer = source.is_float and not dtype.is_float and dtype is not DType.BOOL
    rounding = (
        "" if mode is CastMode.CAST_ODD or not (to_integer or (source.is_float and dtype is source)) else mode.value
    )
    if dtype is source and not rounding:
        return reshape(input, input.shape)
    saturate = to_integer if satmode is None else satmode.value and dtype is not DType.BOOL
    settings = {"to": dtype, "rounding": rounding or ("trunc" if to_integer else ""), "saturate": saturate}
    return record("Cast", [input], settings)[0]


def full(
    size: Sequence[Any], fill_value: Any, dtype: Any = None, *, valid_shape: Sequence[Any] | None = None
) -> Tensor:
    dtype = dtype_of(dtype or (fill_value.dtype if isinstance(fill_value, Element) else DType.FP32))
    return limited(record("Fill", [literal(fill_value, dtype)], {"shape": fixed_shape(size, "size")})[0], valid_shape)


def zeros(*size: Any, dtype: Any = None) -> Tensor:
    return _filled(size, 0, dtype)


def ones(*size: Any, dtype: Any = None) -> Tensor:
    return _filled(size, 1, dtype)


def _filled(size: tuple[Any, ...], value: int, dtype: Any) -> Tensor:
    """Takes `(2, 3)`, `([2, 3])` and `([2, 3], dtype)`."""
    if size and isinstance(size[0], Sequence):
        return full(size[0], value, size[1] if len(size) > 1 else dtype)
    return full(size, value, dtype)


def arange(*limits: Any) -> Tensor:
    """Takes `range`'s arguments. The result is int32, or fp32 if any of them is a float."""
    if not 1 <= len(limits) <= 3:
        raise KernelError("arange takes (end), (start, end) or (start, end, step).")
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    dtype = DType.INT32 if all(map(is_integer, limits)) else DType.FP32
    operands = [literal(start, dtype), literal(step, dtype)]
    length, step = (fixed(x, "the length of a range") if isinstance(x, Scalar) else x for x in (end - start, step))
    return record("Range", operands, {"count": max(0, math.ceil(length / step)) if step else 0})[0]


@method
def fill_(input: Tensor, value: Any) -> Tensor:
    input.move(full(live(input).sizes, value, input.dtype))
    return input
