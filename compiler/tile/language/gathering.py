"""Reading and writing at the places that a tensor of indices names."""

from collections.abc import Sequence
from typing import Any

from compiler.ir import DType, TensorType
from compiler.tile.errors import KernelError, user_place
from compiler.tile.language.arithmetic import arange, cast, clone, eq, full
from compiler.tile.language.operations import along, record, vector_tile
from compiler.tile.language.scalars import fixed
from compiler.tile.language.tensors import Tensor, axis_of, live, method
from compiler.tile.language.tracer import current, restoring
from compiler.tile.language.windows import copy_tile, move, reshape, unsqueeze
from compiler.tile.statements import WriteRows

_REDUCTIONS = {None: "none", "add": "add", "multiply": "mul"}
_INDEX_TILE = 2048
"""For arithmetic on indices that an op does of its own accord."""
_PAGED_TILE = (16, 512)


@method
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """As torch.gather: the result has the index's shape."""
    axis = axis_of(dim, live(input).sizes)
    _require_within(live(index), input, axis)
    return record("GatherElements", [input, index], {"axis": axis}, axes=[along(input, axis), along(index)])[0]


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
        axes=[along(input), shared, shared],
        whole=tuple(a for a in range(input.dim) if a not in shared),
    )[0]


@method
def scatter_(input: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    move(input, scatter(input, dim, index, src, reduce=reduce))
    return input


@method
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """Adds slice i of `source` to slice `index[i]` of `input`, in place."""
    axis = axis_of(dim, live(input).sizes)
    _write_at(input, (axis, 1), index, source if alpha == 1 else source * alpha, adds=True)
    return input


@method
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return index_add_(clone(input), dim, index, source, alpha=alpha)


@method
def index_put_(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> None:
    """`input[indices] = values`, with one row of indices for each of the leading axes."""
    if not isinstance(indices, Sequence) or not 0 < len(indices) <= live(input).dim:
        raise KernelError("index_put_ takes a tuple of indices, one for each of the tensor's leading axes.")
    flat = indices[0]
    with restoring(vector_tile=(_INDEX_TILE,)):
        for index, size in zip(indices[1:], input.sizes[1:]):
            flat = cast(flat, DType.INT32) * size + cast(index, DType.INT32)
    _write_at(input, (0, len(indices)), flat, values, bool(accumulate))


def _write_at(target: Tensor, axes: tuple[int, int], index: Tensor, source: Tensor, adds: bool) -> None:
    first, count = axes
    expected = (*target.sizes[:first], *live(index).sizes, *target.sizes[first + count :])
    if index.dim != 1 or index.dtype.is_float or live(source).sizes != expected:
        raise KernelError(
            f"this needs one row of integer indices and values of shape {list(expected)}, "
            f"not {index.dtype}{index.shape} and {source.shape}."
        )
    if source.dtype is not target.dtype:
        raise KernelError(f"values of {source.dtype} cannot be written into {target.dtype}. Cast them first.")
    current().emit(
        WriteRows(user_place(), target.number, source.number, index.number, copy_tile(source.dim), axes, adds)
    )


@method
def one_hot(input: Tensor, num_classes: int) -> Tensor:
    with restoring(vector_tile=vector_tile(live(input).dim + 1)[-1:]):
        classes = arange(fixed(num_classes, "num_classes"))
    return cast(eq(cast(unsqueeze(input, -1), DType.INT32), classes), DType.INT64)


def gather_in_ub(param: Tensor, indices: Tensor, block_table: Tensor, block_size: int, axis: int) -> Tensor:
    """The rows of a paged cache that hold the tokens `indices`."""
    if axis_of(axis, live(param).sizes) != 0 or (param.dim, live(indices).dim, live(block_table).dim) != (2, 2, 2):
        raise KernelError("a paged gather takes a cache, indices and a block table of two axes each, and axis=-2.")
    with restoring(vector_tile=(1, _INDEX_TILE)):
        tokens = cast(indices, block_table.dtype)
        rows = gather(block_table, 1, tokens / block_size) * block_size + tokens % block_size
    return index_select(param, 0, reshape(rows, [-1]))


def gather_in_l1(
    src: Tensor, indices: Tensor, block_table: Tensor, block_size: int, size: int, is_b_matrix: bool, is_trans: bool
) -> Tensor:
    """The first `size` columns of those rows. The last two arguments only choose a layout in L1."""
    with restoring(vector_tile=_PAGED_TILE):
        return gather_in_ub(live(src)[:, :size], indices, block_table, block_size, -2)


def _require_within(index: Tensor, x: Tensor, but: int | None) -> None:
    if index.dim != x.dim or any(index.sizes[axis] > x.sizes[axis] for axis in range(x.dim) if axis != but):
        raise KernelError(f"an index of shape {index.shape} does not suit a tensor of shape {x.shape}.")
