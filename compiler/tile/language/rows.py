"""Ops that fold, sort, join or rearrange axes."""

from collections.abc import Sequence
from typing import Any

from compiler.ir import DType, TensorType
from compiler.tile.errors import KernelError
from compiler.tile.language.arithmetic import cast, exp, full, rsqrt
from compiler.tile.language.operations import MAX_TILE_RANK, record, vector_tile
from compiler.tile.language.scalars import fixed, fixed_shape
from compiler.tile.language.tensors import Tensor, axis_of, live, method
from compiler.tile.language.windows import limited, move, reshape
from compiler.tile.statements import Axes

_REDUCTIONS = {None: "none", "add": "add", "multiply": "mul"}


def _along(x: Tensor, but: int | None = None) -> Axes:
    return tuple(None if axis == but else axis for axis in range(x.dim))


def _fold(op: str, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    axis = axis_of(dim, live(x).sizes)
    result = record(op, [x], {"axes": (axis,), "keepdims": True}, axes=[_along(x)])[0]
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
def cumsum(input: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, live(input).sizes)
    return record("CumSum", [input], {"axes": (axis,)}, whole=(axis,))[0]


@method
def softmax(input: Tensor, dim: int) -> Tensor:
    x = cast(input, DType.FP32)
    powers = exp(x - amax(x, dim, keepdim=True))
    return cast(powers / sum(powers, dim, keepdim=True), input.dtype)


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
    values, indices = record("TopKV2", [input], settings, axes=[_along(input, axis)], whole=(axis,))
    return values, indices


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
    return record("Concat", parts, {"axis": axis_of(dim, parts[0].sizes)}, axes=[_along(x) for x in parts])[0]


@method
def expand_clone(input: Tensor, shape: Sequence[Any], *, valid_shape: Sequence[Any] | None = None) -> Tensor:
    sizes = fixed_shape(shape, "shape")
    result = record("Expand", [live(input)], {"shape": sizes})[0]
    if result.sizes != sizes:
        raise KernelError(f"a tensor of shape {input.shape} cannot be expanded to {list(sizes)}.")
    return limited(result, valid_shape)


@method
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """As torch.gather: the result has the index's shape."""
    axis = axis_of(dim, live(input).sizes)
    _require_within(live(index), input, axis)
    return record("GatherElements", [input, index], {"axis": axis}, axes=[_along(input, axis), _along(index)])[0]


@method
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, extra = axis_of(dim, live(input).sizes), live(index).dim - 1
    of_input = (*range(axis), None, *range(axis + 1 + extra, input.dim + extra))
    return record("Gather", [input, index], {"axis": axis}, axes=[of_input, tuple(range(axis, axis + index.dim))])[0]


@method
def scatter(input: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    """As torch.scatter. `src` is a number, or a tensor at least as large as the index."""
    axis = axis_of(dim, live(input).sizes)
    _require_within(live(index), input, axis)
    if reduce not in _REDUCTIONS or index.dtype.is_float:
        raise KernelError("scatter needs an index of integers, and reduce=None, 'add' or 'multiply'.")
    if not isinstance(src, Tensor):
        src = full(index.sizes, src, input.dtype)
    _require_within(index, live(src), None)
    if src.dtype is not input.dtype:
        raise KernelError(f"a source of {src.dtype} cannot be scattered into {input.dtype}. Cast it first.")
    # An index that is shorter than the input leaves the other rows as they are.
    shared = tuple(a if a != axis and index.sizes[a] == input.sizes[a] else None for a in range(input.dim))
    return record(
        "ScatterElements",
        [input, index, src],
        {"axis": axis, "reduction": _REDUCTIONS[reduce]},
        types=[TensorType(input.dtype, input.sizes)],
        axes=[_along(input), shared, shared],
        whole=tuple(a for a in range(input.dim) if a not in shared),
    )[0]


@method
def scatter_(input: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    move(input, scatter(input, dim, index, src, reduce=reduce))
    return input


def _require_within(index: Tensor, x: Tensor, but: int | None) -> None:
    if index.dim != x.dim or any(index.sizes[axis] > x.sizes[axis] for axis in range(x.dim) if axis != but):
        raise KernelError(f"an index of shape {index.shape} does not suit a tensor of shape {x.shape}.")
