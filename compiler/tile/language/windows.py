"""Reading windows of tensors, reshaping them, and writing them back."""

import math
from collections.abc import Sequence
from typing import Any

from compiler.ir import DType, Shape
from compiler.tile.errors import KernelError, user_place
from compiler.tile.language.extents import note_write, of_reshape, of_window
from compiler.tile.language.scalars import Scalar, expressions_of, fixed_shape
from compiler.tile.language.tensors import Tensor, axis_of, dtype_of, live, method, new_tensor
from compiler.tile.language.tracer import current
from compiler.tile.statements import Expressions, Reshape, View, Write, WriteRows


@method
def view(
    input: Tensor,
    shape: Any = None,
    offsets: Sequence[Any] | None = None,
    *,
    valid_shape: Sequence[Any] | None = None,
    dtype: Any = None,
) -> Tensor:
    """A window of the same rank, which may overhang. With a dtype in place of a shape, the same bytes in that dtype."""
    rank = live(input).dim
    if dtype is not None or isinstance(shape, DType):
        return _reinterpreted(input, dtype_of(dtype or shape))
    if isinstance(shape, Sequence) and any(isinstance(size, Scalar) for size in shape):
        raise KernelError(
            "a view's shape must be plain integers. Give the tile's size, and what varies as valid_shape."
        )
    if len(sizes := fixed_shape(shape, "a view's shape")) != rank:
        raise KernelError(f"a view keeps the rank, but {list(sizes)} has not the {rank} axes of {input.shape}.")
    starts, valid = expressions_of(offsets, rank, "offsets"), _valid(valid_shape, rank)
    result = _window_of(input, sizes, input.dtype)
    result.extent = of_window(input, sizes, offsets or (), valid_shape)
    if not input.is_parameter:
        result.viewed |= {input.root}
    current().emit(View(user_place(), result.number, input.number, sizes, starts, valid))
    return result


def limited(x: Tensor, valid_shape: Sequence[Any] | None) -> Tensor:
    return view(x, x.sizes, [0] * x.dim, valid_shape=valid_shape) if valid_shape else x


@method
def reshape(
    input: Tensor, shape: Sequence[Any], *, valid_shape: Sequence[Any] | None = None, inplace: bool = False
) -> Tensor:
    """With `inplace`, the result shares the input's memory, so writing to it writes to the input."""
    sizes, elements = fixed_shape(shape, "a reshape's shape"), math.prod(live(input).sizes)
    shape = list(shape)
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
        shape[sizes.index(-1)] = elements // others
    result = _window_of(input, shape, input.dtype)
    if math.prod(result.sizes) != elements:
        raise KernelError(f"a tensor of shape {input.shape} cannot be reshaped to {list(sizes)}.")
    if inplace:
        result.root, result.is_parameter, result.name = input.root, input.is_parameter, input.name
    valid, result.extent = _valid(valid_shape, result.dim), of_reshape(input, result.sizes, valid_shape)
    current().emit(Reshape(user_place(), result.number, input.number, input.dtype, result.sizes, valid, bool(inplace)))
    return result


@method
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, (*live(input).sizes, 1))
    return reshape(input, [*input.shape[:axis], 1, *input.shape[axis:]])


@method
def pack(input: Tensor) -> Tensor:
    """Its bytes, in one row."""
    return _reinterpreted(reshape(input, [-1]), DType.UINT8)


@method
def unpack(input: Tensor, dstDataType: Any) -> Tensor:
    return _reinterpreted(live(input), dtype_of(dstDataType))


@method
def assemble(input: Any, offsets: Any, out: Any = None, parallel: bool = False) -> None:
    """Writes a tile's valid part into `out`, axis for axis. Also takes a list of (tile, offsets) pairs, then `out`."""
    if isinstance(input, Sequence):
        for pair in input:
            if not isinstance(pair, Sequence) or len(pair) != 2:
                raise KernelError(f"assemble takes a list of (tensor, offsets) pairs, and got {pair!r:.60}.")
            assemble(pair[0], pair[1], offsets, parallel or out is True)
        return
    tracer = current()
    require_alike(live(input), live(out))
    if out.root in input.viewed and input.scope is tracer.scopes[-1] and len(tracer.scopes) > 1:
        raise KernelError(
            "this makes a cycle: the tile comes from a view of the local tensor into which it is assembled, in one "
            "loop body. Assemble into another tensor, or replace the whole with `x[:] = ...`."
        )
    starts = expressions_of(offsets, out.dim, "offsets")
    note_write(out)
    tracer.emit(Write(user_place(), out.number, input.number, starts, copy_tile(out.dim), bool(parallel)))


@method
def atomic_add(src: Tensor, offsets: Sequence[Any], dst: Tensor) -> None:
    """As `assemble`, but adds the tile to what is there. Tiles may overlap, and do not wait for each other."""
    require_alike(live(src), live(dst))
    starts = expressions_of(offsets, dst.dim, "offsets")
    note_write(dst)
    current().emit(Write(user_place(), dst.number, src.number, starts, copy_tile(dst.dim), adds=True))


@method
def move(target: Tensor, source: Tensor) -> None:
    """`target[:] = source`. A target without a shape takes the source's. A source without values only declares."""
    tracer = current()
    is_blank = live(source).number in tracer.blank and source.scope is tracer.scopes[-1]
    if not target.shape or (is_blank and not target.is_parameter and source.sizes != live(target).sizes):
        target.declare(source.shape, source.dtype)
    if is_blank or source.root == live(target).root:
        return
    same_size = math.prod(source.sizes) == math.prod(target.sizes) and source.dtype is target.dtype
    if same_size and target.is_parameter and source.is_parameter and source.root in tracer.scattered:
        tracer.mirrors[target.root, source.root] = user_place()
        return
    if same_size and source.dim != target.dim:
        source = reshape(source, target.sizes)
    require_alike(source, target)
    if not target.is_parameter and source.sizes != target.sizes:
        raise KernelError(f"a tensor of shape {source.shape} cannot replace one of {target.shape}. Use assemble.")
    note_write(target)
    tracer.emit(Write(user_place(), target.number, source.number, None, copy_tile(target.dim)))


@method
def scatter_update(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Writes the rows of `src` to the rows of `input` that `index` lists, in place, as into a paged KV cache."""
    require_alike(live(src), live(input))
    if axis_of(dim, input.sizes) != input.dim - 2 or live(index).dtype.is_float:
        raise KernelError("scatter_update needs dim=-2 and an index of integers.")
    if math.prod(src.sizes[:-1]) != math.prod(index.sizes) or src.sizes[-1] != input.sizes[-1]:
        raise KernelError(
            f"scatter_update needs a row of {input.sizes[-1]} for each of the indices {index.shape}, not {src.shape}."
        )
    tracer = current()
    tracer.scattered.add(input.root)
    tracer.emit(WriteRows(user_place(), input.number, src.number, index.number, copy_tile(src.dim)))
    return input


def _window_of(x: Tensor, shape: Sequence[Any], dtype: DType) -> Tensor:
    result = new_tensor(shape, dtype, [x])
    result.origin, result.format = x.origin, x.format
    return result


def _valid(valid_shape: Sequence[Any] | None, rank: int) -> Expressions | None:
    return None if valid_shape is None or valid_shape == [] else expressions_of(valid_shape, rank, "valid_shape")


def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    size, rest = divmod(x.sizes[-1] * x.dtype.bits, dtype.bits)
    if rest or min(x.dtype.bits, dtype.bits) < 8:
        raise KernelError(f"rows of {x.sizes[-1]} {x.dtype} cannot be viewed as whole bytes of {dtype}.")
    result = _window_of(x, [*x.shape[:-1], size], dtype)
    current().emit(Reshape(user_place(), result.number, x.number, dtype, result.sizes))
    return result


def require_alike(source: Tensor, target: Tensor) -> None:
    if source.dim != target.dim:
        raise KernelError(f"a tile of shape {source.shape} cannot be written into {target.shape}. Reshape it first.")
    if source.dtype is not target.dtype:
        raise KernelError(f"a tile of {source.dtype} cannot be written into a tensor of {target.dtype}. Cast it first.")
    if source.format is not target.format:
        raise KernelError(f"a tile in format {source.format.value} cannot be written into {target.format.value}.")


def copy_tile(rank: int) -> Shape:
    """A plain copy follows the vector tile if one of its rank is set, and otherwise picks its own."""
    tile = current().settings.vector_tile
    return tile if len(tile) == rank else ()
