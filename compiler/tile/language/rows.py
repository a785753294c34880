"""Ops that fold, sort, join or rearrange axes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from compiler.ir import DType, TensorType
from compiler.tile.errors import KernelError
from compiler.tile.language.arithmetic import cast, exp, maximum, rsqrt
from compiler.tile.language.operations import MAX_TILE_RANK, along, record, vector_tile
from compiler.tile.language.scalars import fixed, fixed_shape
from compiler.tile.language.tensors import Tensor, axis_of, live, method
from compiler.tile.language.windows import limited, reshape


def _fold(op: str, x: Tensor, dim: int, keepdim: bool, dtype: DType | None = None) -> Tensor:
    axis = axis_of(dim, live(x).sizes)
    types = [TensorType(dtype or x.dtype, (*x.sizes[:axis], 1, *x.sizes[axis + 1 :]))]
    result = record(op, [x], {"axes": (axis,), "keepdims": True}, types=types, axes=[along(x)])[0]
    return result if keepdim or x.dim == 1 else reshape(result, [*x.sizes[:axis], *x.sizes[axis + 1 :]])


@method
def sum(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _fold("ReduceSum", input, dim, keepdim)


@method
def amax(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _fold("ReduceMax", input, dim, keepdim)


@method
def amin(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _fold("ReduceMin", input, dim, keepdim)


@method
def prod(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _fold("ReduceProd", input, dim, keepdim)


@method
def argmax(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _fold("ArgMax", input, dim, keepdim, DType.INT32)


@method
def argmin(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return _fold("ArgMin", input, dim, keepdim, DType.INT32)


@method
def var(
    input: Tensor, dim: int | Sequence[int] | None = None, *, correction: float = 1, keepdim: bool = False
) -> Tensor:
    """Over the whole of each axis, whatever its valid shape."""
    listed = range(live(input).dim) if dim in (None, [], ()) else dim if isinstance(dim, Sequence) else [dim]
    axes = {axis_of(axis, input.sizes) for axis in listed}
    count, x = math.prod(input.sizes[axis] for axis in axes), cast(input, DType.FP32)

    def total(x: Tensor) -> Tensor:
        return reduce(lambda x, axis: sum(x, axis, keepdim=True), axes, x)

    deviations = x - total(x) / count
    result = cast(total(deviations * deviations) / float(max(0, count - correction)), input.dtype)
    return result if keepdim else reshape(result, [n for axis, n in enumerate(input.sizes) if axis not in axes] or [1])


@method
def cumprod(input: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, live(input).sizes)
    return record("CumProd", [input], {"axes": (axis,)}, whole=(axis,))[0]


@method
def cumsum(input: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, live(input).sizes)
    return record("CumSum", [input], {"axes": (axis,)}, whole=(axis,))[0]


@method
def softmax(input: Tensor, dim: int) -> Tensor:
    x = cast(input, DType.FP32)
    powers = exp(x - amax(x, dim, keepdim=True))
    return cast(powers / sum(powers, dim, keepdim=True), input.dtype)


def online_softmax(scores: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """For each column of one block of scores: the powers in bf16, the largest scaled score, and the powers' sum."""
    scaled = live(scores) * scale
    peak = amax(scaled, 0, keepdim=True)
    powers = exp(scaled - peak)
    return cast(powers, DType.BF16), peak, sum(powers, 0, keepdim=True)


def online_softmax_update(
    previous_max: Tensor,
    previous_sum: Tensor,
    previous_output: Tensor,
    current_max: Tensor,
    current_sum: Tensor,
    current_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    peak = maximum(previous_max, current_max)
    old, new = exp(previous_max - peak), exp(current_max - peak)
    return peak, previous_sum * old + current_sum * new, previous_output * old + current_output * new


def rms_norm(input: Tensor, gamma: Tensor | None = None, epsilon: float = 1e-6) -> Tensor:
    x = cast(input, DType.FP32)
    y = x * rsqrt(sum(x * x, -1, keepdim=True) * (1 / x.sizes[-1]) + epsilon)
    return cast(y if gamma is None else y * cast(gamma, DType.FP32), input.dtype)


@method
def topk(
    input: Tensor, k: int, dim: int | None = None, largest: bool = True, algo: Any = None
) -> tuple[Tensor, Tensor]:
    """The values, and their positions as int32."""
    axis = axis_of(-1 if dim is None else dim, live(input).sizes)
    settings = {"axis": axis, "k": fixed(k, "k"), "largest": bool(largest)}
    values, indices = record("TopKV2", [input], settings, axes=[along(input, axis)], whole=(axis,))
    return values, indices


@method
def argsort(input: Tensor, dim: int | None = None, descending: bool = False) -> Tensor:
    """Equal values keep their order."""
    axis = axis_of(-1 if dim is None else dim, live(input).sizes)
    return topk(input, input.sizes[axis], axis, descending)[1]


@method
def permute(input: Tensor, perm: Sequence[int]) -> Tensor:
    """The tile shape cuts the input's axes."""
    if live(input).dim > MAX_TILE_RANK:
        raise KernelError(f"permute takes up to {MAX_TILE_RANK} axes. Merge neighbouring ones with reshape.")
    order = tuple(axis_of(axis, input.sizes) for axis in fixed_shape(perm, "a permutation"))
    if sorted(order) != list(range(input.dim)):
        raise KernelError(f"{list(order)} is not a permutation of the {input.dim} axes.")
    tile, axes = vector_tile(input.dim), tuple(map(order.index, range(input.dim)))
    return record("Transpose", [input], {"perm": order}, axes=[axes], tile=tuple(tile[axis] for axis in order))[0]


@method
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = sorted(axis_of(dim, live(input).sizes) for dim in (dim0, dim1))
    if a != b and ((input.dim == 4 and (a, b) in ((0, 1), (0, 3))) or (input.dim > 4 and (a, b) != (3, 4))):
        raise KernelError(f"transpose cannot swap axes {a} and {b} of {input.dim}. Use permute.")
    return permute(input, [b if axis == a else a if axis == b else axis for axis in range(input.dim)])


def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not isinstance(tensors, Sequence) or not tensors:
        raise KernelError(f"concat takes a list of tensors, not {tensors!r:.60}.")
    parts = [live(x) for x in tensors]
    return record("Concat", parts, {"axis": axis_of(dim, parts[0].sizes)}, axes=[along(x) for x in parts])[0]


@method
def expand_clone(input: Tensor, shape: Sequence[Any], *, valid_shape: Sequence[Any] | None = None) -> Tensor:
    sizes = fixed_shape(shape, "shape")
    result = record("Expand", [live(input)], {"shape": sizes})[0]
    if result.sizes != sizes:
        raise KernelError(f"a tensor of shape {input.shape} cannot be expanded to {list(sizes)}.")
    return limited(result, valid_shape)
