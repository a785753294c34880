"""Python numbers, lists and arrays as constants."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import ModelError
from compiler.frontends.builder.spelling import to_dtype
from compiler.ir import Constant, DType, Symbolic
from compiler.ir.constant import Dims, Inline
from compiler.ops import Family, Op
from compiler.ops.constants import derive


def to_constant(value: Any, dtype: DType | None = None) -> Constant:
    """Without a dtype, a float is fp32, an empty list int32, and the rest is as numpy or torch has it."""
    if isinstance(value, Constant):
        return value if dtype in (None, value.dtype) else derive("Cast", [value], {"to": dtype})[0]
    if isinstance(value, Symbolic):
        return to_constant(Constant(DType.INT64, (), Dims((value,))), dtype)
    if hasattr(value, "detach"):  # a torch tensor; numpy cannot hold its narrow floats
        dtype, value = dtype or to_dtype(value.dtype), value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if dtype is None and type(value) is float:
        dtype = DType.FP32
    elif dtype is None and isinstance(value, list | tuple) and not value:
        dtype = DType.INT32
    if dtype is DType.BF16 and isinstance(value, int | float) and abs(value) < 3e38:
        (bits,) = struct.unpack("<I", struct.pack("<f", value))  # by hand, because ml_dtypes is slow to import
        return Constant(dtype, (), Inline(struct.pack("<H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)))
    try:
        if np.asarray(value).dtype.kind in "OUS":
            raise TypeError("it does not hold numbers")
        with np.errstate(over="ignore"):
            return Constant.of(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{value!r:.80} cannot be a{f' {dtype}' if dtype else ''} constant: {error}.") from None


def operand_constant(value: Any, op: Op, partners: Sequence[DType]) -> Constant:
    """A literal among an op's inputs takes the dtype of the tensors beside it, as far as that loses no meaning."""
    if isinstance(value, Constant) or hasattr(value, "detach"):
        return to_constant(value)
    constant = to_constant(value)
    if constant.dtype.is_float:
        return to_constant(value, next((dtype for dtype in partners if dtype.is_float), DType.FP32))
    if op.family is Family.ELEMENTWISE and constant.dtype is not DType.BOOL:
        return to_constant(value, next((dtype for dtype in partners if dtype is not DType.BOOL), None))
    return constant
