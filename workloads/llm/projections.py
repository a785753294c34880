"""A decoder's weights and the matrix products over them, in each quantisation scheme."""

import math
from dataclasses import dataclass
from typing import Any

from compiler.frontends.builder import Builder, Handle, apply
from compiler.ir import DType, Shape
from workloads.layers import spread

_GROUP_SIZE = 128
"""Weights along K that share a scale in w4a16."""
_ACTIVATION_STEP = 1 / 16
"""The static scale of 8-bit activations: their spread is near 1, so this covers eight times that."""
_STORED_AS = {"w8a8": DType.INT8, "w8a16": DType.INT8, "w4a16": DType.INT4, "fp8": DType.FP8_E4M3}


@dataclass
class Projections:
    builder: Builder
    dtype: DType
    quant: str
    parameters: int = 0
    """Counted as publishers do: weights and biases, without quantisation scales."""

    def parameter(self, name: str, shape: Shape, values: tuple[float, float], dtype: DType | None = None) -> Handle:
        self.parameters += math.prod(shape)
        return self.builder.weight(shape, dtype or self.dtype, values=values, name=f"{self.builder.layer}.{name}")

    def linear(
        self, x: Handle, name: str, features: int, bias: bool = False, gain: float = 1.0, quantise: bool = True
    ) -> Handle:
        depth = x.shape[-1]
        with self.builder.scope(name):
            offset = self.parameter("bias", (features,), (-0.1, 0.1)) if bias else None
            if self.quant == "none" or not quantise:
                weight = self.parameter("weight", (features, depth), spread(depth, gain))
                return apply("MatMul", x, weight, *([] if offset is None else [offset]), transpose_b=True)
            weight, step = self._quantised((depth, features), gain)
            if self.quant in ("w8a8", "fp8"):
                scale = self._scales((features,), step * _ACTIVATION_STEP, DType.FP32)
                y = apply("QuantMatMul", self._quantise(x), weight, scale, out_dtype=self.dtype)
                return y if offset is None else y + offset
            group_size = _GROUP_SIZE if self.quant == "w4a16" and depth % _GROUP_SIZE == 0 else 0
            scale = self._scales((depth // group_size, features) if group_size else (features,), step, self.dtype)
            return apply("WeightQuantMatMul", x, weight, scale, None, offset, group_size=group_size)

    def grouped(self, x: Handle, name: str, features: int, group_sizes: Handle, gain: float = 1.0) -> Handle:
        """Rows sorted by expert, each multiplied by its expert's matrix."""
        shape = (group_sizes.shape[0], x.shape[-1], features)
        with self.builder.scope(name):
            if self.quant == "none":
                return apply("GroupedMatMul", x, self.parameter("weight", shape, spread(shape[1], gain)), group_sizes)
            weight, step = self._quantised(shape, gain)
            if self.quant in ("w8a8", "fp8"):
                x, step = self._quantise(x), step * _ACTIVATION_STEP
            scale = self._scales((shape[0], features), step, DType.FP32 if x.dtype.bits == 8 else self.dtype)
            return apply("GroupedMatMul", x, weight, group_sizes, scale, out_dtype=self.dtype)

    def _quantised(self, shape: Shape, gain: float) -> tuple[Handle, float]:
        """A weight that fills its dtype's range, and the size of one step of it."""
        dtype = _STORED_AS[self.quant]
        largest = 7 if dtype is DType.INT4 else 127
        weight = self.parameter("weight", shape, (-largest, largest + (not dtype.is_float)), dtype)
        return weight, spread(shape[-2], gain)[1] / largest

    def _scales(self, shape: Shape, step: float, dtype: DType) -> Handle:
        return self.builder.weight(shape, dtype, values=(0.9 * step, 1.1 * step), name=f"{self.builder.layer}.scale")

    def _quantise(self, x: Handle) -> Any:
        return apply("Quantize", x, self.builder.const(_ACTIVATION_STEP, x.dtype), to=_STORED_AS[self.quant])
