"""The less common ops that work element by element, and random numbers."""

from collections.abc import Sequence
from typing import Any

from compiler.ir import DType, TensorType
from compiler.tile.errors import KernelError
from compiler.tile.language.arithmetic import binary, exp, pointwise, unary
from compiler.tile.language.operations import Element, record
from compiler.tile.language.scalars import fixed_shape
from compiler.tile.language.tensors import Tensor, dtype_of, live, method
from compiler.tile.language.windows import reshape

tan, sinh, cosh = unary("tan", "Tan"), unary("sinh", "Sinh"), unary("cosh", "Cosh")
asin, acos, atan = unary("asin", "Asin"), unary("acos", "Acos"), unary("atan", "Atan")
asinh, acosh, atanh = unary("asinh", "Asinh"), unary("acosh", "Acosh"), unary("atanh", "Atanh")
exp2, expm1, cbrt = unary("exp2", "Exp2"), unary("expm1", "Expm1"), unary("cbrt", "Cbrt")
log2, log10, log1p = unary("log2", "Log2"), unary("log10", "Log10"), unary("log1p", "Log1p")
erfc, digamma, trunc = unary("erfc", "Erfc"), unary("digamma", "Digamma"), unary("trunc", "Trunc")
isnan, isfinite, signbit = unary("isnan", "IsNaN"), unary("isfinite", "IsFinite"), unary("signbit", "SignBit")
hypot, gcd, bitwise_not = binary("hypot", "Hypot"), binary("gcd", "Gcd"), unary("bitwise_not", "BitwiseNot")
bitwise_and, bitwise_or = binary("bitwise_and", "BitwiseAnd"), binary("bitwise_or", "BitwiseOr")
bitwise_xor = binary("bitwise_xor", "BitwiseXor")
bitwise_left_shift = binary("bitwise_left_shift", "LeftShift")
bitwise_right_shift = binary("bitwise_right_shift", "RightShift")


@method
def atan2(y: Any, x: Any) -> Tensor:
    return pointwise("Atan2", y, x)


@method
def expand_exp_dif(input: Tensor, other: Tensor) -> Tensor:
    return exp(input - other)


@method
def lrelu(input: Tensor, negative_slope: float | Element = 0.01) -> Tensor:
    slope = negative_slope.value if isinstance(negative_slope, Element) else negative_slope
    return pointwise("LeakyRelu", input, alpha=float(slope))


@method
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`weight` has a slope for each index of axis 1."""
    return pointwise("PRelu", input, reshape(weight, [-1, *[1] * (live(input).dim - 2)]))


def uniform(shape: Sequence[int], key: Sequence[int], counter: Sequence[int], alg: Any, dtype: Any) -> Tensor:
    """In [0, 1), from the Philox generator. As in PyPTO, the first half of the counter is not used."""
    return _random("Uniform", shape, key, counter, dtype_of(dtype))


def normal(shape: Sequence[int], key: Sequence[int], counter: Sequence[int], alg: Any, dtype: Any) -> Tensor:
    return _random("Normal", shape, key, counter, dtype_of(dtype))


def _random(op: str, shape: Sequence[int], key: Sequence[int], counter: Sequence[int], dtype: DType) -> Tensor:
    sizes, key, counter = fixed_shape(shape, "shape"), fixed_shape(key, "key"), fixed_shape(counter, "counter")
    if (len(key), len(counter)) != (1, 2) or dtype not in (DType.FP32, DType.FP16, DType.BF16):
        raise KernelError("random numbers need a key of one integer, a counter of two, and fp32, fp16 or bf16.")
    settings = {"shape": sizes, "key": key[0], "counter": counter[1], "dtype": dtype}
    return record(op, [], settings, types=[TensorType(dtype, sizes)])[0]
