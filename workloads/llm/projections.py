"""A decoder's weights and the matrix products over them, in each quantisation scheme."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from compiler.frontends.builder import Builder, Handle, apply
from compiler.ir import Constant, DType, Shape
from compiler.ops.constants import derive
from workloads.layers import spread
from workloads.llm.schemes import Scheme

_GROUP_SIZE = 128
"""Weights along K that share a scale in w4a16."""
_ACTIVATION_STEP = 1 / 16
"""The static scale of 8-bit activations: their spread is near 1, so this covers eight times that."""
_STORED_AS = {"w8a8": DType.INT8, "w8a16": DType.INT8, "w4a16": DType.INT4, "fp8": DType.FP8_E4M3}


class Routing(NamedTuple):
    """How many tokens each choose how many of all the experts, on this chip and others. See GroupedMatMul."""

    tokens: int
    active: int
    experts: int
    skew: float = 0.0


def project(x: Handle, weight: Constant, scheme: Scheme, bias: Constant | None = None) -> Handle:
    """Rows times a weight [N, K] of floats, which is quantised lazily. Constants are named after the open scope."""
    offset = _held(x, "bias", bias)
    if scheme.weights is None:
        return apply("MatMul", x, _held(x, "weight", weight), *_trimmed([offset]), transpose_b=True)
    stored, scale, options = _quantised(weight, scheme, x.dtype)
    if scheme.inputs is None:
        return apply(
            "WeightQuantMatMul", x, _held(x, "weight", stored), _held(x, "scale", scale), None, offset, **options
        )
    if scheme.dynamic:
        rows, row_scale = apply("DynamicQuantize", x, to=scheme.inputs)
    else:
        rows, row_scale = _statically(x, scheme.inputs), None
        (scale,) = derive("Mul", [scale, Constant.of(_ACTIVATION_STEP, scale.dtype)])
    operands = [rows, _held(x, "weight", stored), _held(x, "scale", scale), offset, None, None, row_scale]
    return apply("QuantMatMul", *_trimmed(operands), out_dtype=x.dtype, **options)


def project_experts(
    rows: Handle, weight: Constant, group_sizes: Handle, scheme: Scheme, routing: Routing, bias: Constant | None = None
) -> Handle:
    """Rows sorted by expert, each times its expert's matrix in [experts, N, K]. Inputs are only scaled dynamically."""
    x, scale, row_scale, options = rows, None, None, {"transpose_b": True}
    if scheme.weights:
        weight, scale, options = _quantised(weight, scheme, rows.dtype)
    if scheme.inputs:
        x, row_scale = apply("DynamicQuantize", rows, to=scheme.inputs)
    operands = [x, _held(x, "weight", weight), group_sizes, _held(x, "scale", scale), _held(x, "bias", bias), row_scale]
    dtype = rows.dtype if scheme.inputs else None
    return apply("GroupedMatMul", *_trimmed(operands), out_dtype=dtype, **options, **routing._asdict())


def cached(fresh: Handle, dtype: DType) -> Handle:
    """Keys or values as a cache of this dtype holds them."""
    return fresh if dtype.is_float else _statically(fresh, dtype)


def cache_scale(cache: Handle) -> Handle | None:
    """The scale that Attention takes with this cache."""
    return None if cache.dtype.is_float else cache.builder.const(_ACTIVATION_STEP, DType.FP32)


def _statically(x: Handle, dtype: DType) -> Handle:
    return apply("Quantize", x, x.builder.const(_ACTIVATION_STEP, x.dtype), to=dtype)


def _held(x: Handle, name: str, constant: Constant | None) -> Handle | None:
    return constant and x.builder.const(constant, name=f"{x.builder.layer}.{name}")


def _trimmed(operands: list[Handle | None]) -> list[Handle | None]:
    return _trimmed(operands[:-1]) if operands and operands[-1] is None else operands


@lru_cache(maxsize=256)  # a weight that is used again must give the same recipes, or it would be stored twice
def _quantised(weight: Constant, scheme: Scheme, dtype: DType) -> tuple[Constant, Constant, dict[str, Any]]:
    """The stored weight, its scales, and the attributes of a product with it. Each group's largest fills the range."""
    *channels, depth = weight.shape
    group_size = scheme.group_size_for(depth)
    groups = (*channels, depth // group_size) if group_size else tuple(channels)
    (in_groups,) = derive("Reshape", [weight], {"shape": (*groups, group_size or depth)})
    _, scale = derive("DynamicQuantize", [in_groups], {"axes": (len(groups),), "to": scheme.weights})
    (scale,) = derive("Cast", [scale], {"to": scheme.scale_dtype(dtype)})
    (stored,) = derive("Quantize", [in_groups, scale], {"to": scheme.weights})
    (stored,), (scale,) = (
        derive("Reshape", [stored], {"shape": weight.shape}),
        derive("Reshape", [scale], {"shape": groups}),
    )
    return stored, scale, {"transpose_b": True, "group_size": group_size}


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
