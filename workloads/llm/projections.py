"""A decoder's weights and the matrix products over them, in each quantisation scheme."""

from functools import lru_cache
from typing import Any, NamedTuple

from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant, DType
from compiler.ops.constants import derive
from workloads.llm.schemes import Scheme

_ACTIVATION_STEP = 1 / 16
"""The static scale of 8-bit activations: their spread is near 1, so this covers eight times that."""


class Routing(NamedTuple):
    """How many tokens each choose how many of all the experts, on this chip and others. See GroupedMatMul."""

    tokens: int
    active: int
    experts: int
    skew: float = 0.0


class Quantised(NamedTuple):
    """Rows that are quantised already, with the scale of each and the dtype that they stand for."""

    values: Handle
    scales: Handle
    dtype: DType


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
    rows: Handle | Quantised,
    weight: Constant,
    group_sizes: Handle,
    scheme: Scheme,
    routing: Routing,
    bias: Constant | None = None,
) -> Handle:
    """Rows sorted by expert, each times its expert's matrix in [experts, N, K]. Inputs are only scaled dynamically."""
    x, row_scale = (rows.values, rows.scales) if isinstance(rows, Quantised) else (rows, None)
    scale, options = None, {"transpose_b": True}
    if scheme.weights:
        weight, scale, options = _quantised(weight, scheme, rows.dtype)
    if scheme.inputs and row_scale is None:
        x, row_scale = apply("DynamicQuantize", x, to=scheme.inputs)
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
    return None if constant is None else x.builder.parameter(constant, f"{x.builder.layer}.{name}")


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
