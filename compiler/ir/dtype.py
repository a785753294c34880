"""Element types. Bit widths are kept here because numpy stores sub-byte types in whole bytes."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

import numpy as np

from compiler.errors import UnsupportedError


class DType(StrEnum):
    bits: int
    numpy_name: str
    is_float: bool

    FP64 = "fp64", 64, "float64"
    FP32 = "fp32", 32, "float32"
    FP16 = "fp16", 16, "float16"
    BF16 = "bf16", 16, "bfloat16"
    FP8_E4M3 = "fp8_e4m3", 8, "float8_e4m3fn"
    FP8_E5M2 = "fp8_e5m2", 8, "float8_e5m2"
    FP8_E8M0 = "fp8_e8m0", 8, "float8_e8m0fnu"  # a power of two: the scale of a block of MX values
    INT64 = "int64", 64, "int64"
    INT32 = "int32", 32, "int32"
    INT16 = "int16", 16, "int16"
    INT8 = "int8", 8, "int8"
    INT4 = "int4", 4, "int4"
    UINT64 = "uint64", 64, "uint64"
    UINT32 = "uint32", 32, "uint32"
    UINT16 = "uint16", 16, "uint16"
    UINT8 = "uint8", 8, "uint8"
    UINT4 = "uint4", 4, "uint4"
    BOOL = "bool", 8, "bool"

    def __new__(cls, value: str, bits: int = 0, numpy_name: str = "") -> DType:
        member = str.__new__(cls, value)
        member._value_ = value
        member.bits = bits
        member.numpy_name = numpy_name
        member.is_float = "float" in numpy_name
        return member

    @property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # slow to import, and timing runs never need it

        return np.dtype(getattr(ml_dtypes, self.numpy_name))

    def nbytes(self, elements: int) -> int:
        return (int(elements) * self.bits + 7) // 8

    @staticmethod
    def of(numpy_dtype: Any) -> DType:
        name = np.dtype(numpy_dtype).name
        if name not in _BY_NUMPY_NAME:
            raise UnsupportedError(f"The dtype {name} is not supported. Supported: {', '.join(_BY_NUMPY_NAME)}.")
        return _BY_NUMPY_NAME[name]


_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DType}
