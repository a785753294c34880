"""Vector tile shapes, and recording one op with the tile shape in force."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from compiler.errors import ShapeError
from compiler.ir import DType, Shape, TensorType
from compiler.ir.layout import BLOCK_BYTES
from compiler.ops import OPS, infer
from compiler.tile.errors import KernelError, user_place
from compiler.tile.expressions import Expression
from compiler.tile.footprint import padded_bytes
from compiler.tile.language.extents import of_result
from compiler.tile.language.scalars import expression_of, fixed_shape, is_integer
from compiler.tile.language.tensors import Tensor, dtype_of, live, new_tensor
from compiler.tile.language.tracer import current, in_force, set_tile
from compiler.tile.statements import PRODUCTS, Axes, Literal, Operation

MAX_TILE_RANK = 5
Operand = Tensor | Literal


class Element(NamedTuple):
    """A number with a dtype."""

    dtype: Any
    value: Any


def set_vec_tile_shapes(*sizes: Any) -> None:
    """The tile of the vector ops that follow: one size for each axis of their result."""
    tile = fixed_shape(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes, "a tile shape")
    if not 1 <= len(tile) <= MAX_TILE_RANK or min(tile) < 1:
        raise KernelError(f"a vector tile needs 1 to {MAX_TILE_RANK} positive sizes, not {list(tile)}.")
    set_tile(tile, on_cube=False)


def get_vec_tile_shapes() -> list[int]:
    return list(in_force().vector_tile)


def vector_tile(rank: int) -> Shape:
    tile = current().settings.vector_tile
    if len(tile) < rank:
        found = f"the tile shape is {list(tile)}" if tile else "no tile shape is set"
        raise KernelError(f"this op has {rank} axes, but {found}. Call set_vec_tile_shapes with {rank} sizes first.")
    return tile[:rank]


def literal(value: Any, dtype: DType) -> Literal:
    value = value.value if isinstance(value, Element) else value
    if is_integer(value):
        return Literal(dtype, expression_of(value))
    if value in ("inf", "-inf") if isinstance(value, str) else isinstance(value, Real):
        if dtype.is_float:
            return Literal(dtype, repr(float(value)))
        if float(value).is_integer():
            return Literal(dtype, Expression(int(value)))
        raise KernelError(f"a tensor of {dtype} cannot be combined with {value}. Cast it to a float dtype first.")
    raise KernelError(f"a tensor or a number is needed here, not {value!r:.60}. Pass arrays as arguments.")


def operands_of(*values: Any) -> list[Operand]:
    """Numbers take the dtype of the tensors beside them."""
    dtypes = [x.dtype for x in values if isinstance(x, Tensor)]
    dtypes += [dtype_of(x.dtype) for x in values if isinstance(x, Element)]
    return [live(x) if isinstance(x, Tensor) else literal(x, (*dtypes, DType.FP32)[0]) for x in values]


def broadcast_axes(shape: Shape, result: Shape) -> Axes:
    first = len(result) - len(shape)
    return tuple(axis if size == result[axis] else None for axis, size in enumerate(shape, first))


def along(x: Tensor, but: int | None = None) -> Axes:
    """For an operand whose axes are the result's, all `but` one."""
    return tuple(None if axis == but else axis for axis in range(x.dim))


def result_types(op: str, settings: dict[str, Any], operands: Sequence[Operand]) -> list[TensorType]:
    types = [TensorType(x.dtype, _sizes(x)) for x in operands]
    try:
        return infer(op, settings, types)
    except ShapeError as error:
        listed = " and ".join(f"{x.dtype}{list(x.shape)}" for x in types)
        raise KernelError(f"{op} cannot take {listed}: {error}") from None


def record(
    op: str,
    operands: Sequence[Operand],
    settings: dict[str, Any] | None = None,
    *,
    types: Sequence[TensorType] | None = None,
    axes: Sequence[Axes] | None = None,
    tile: Shape | None = None,
    whole: tuple[int, ...] = (),
) -> list[Tensor]:
    """Append an op. By default its types come from the registry, and its operands broadcast to its result."""
    tracer, settings = current(), {**(OPS[op].defaults if op in OPS else {}), **(settings or {})}
    types = types or result_types(op, settings, operands)
    shape = types[0].shape
    tensors = [x for x in operands if isinstance(x, Tensor)]
    results = [new_tensor(shape, dtype, tensors) for dtype, _ in types]
    axes = axes or [broadcast_axes(_sizes(x), shape) for x in operands]
    tile, tile_bytes = tile or vector_tile(len(shape)), 0
    if op not in (*PRODUCTS, "Concat"):  # a concat's tile passes through UB in as many pieces as it needs
        held = {x.number: (x, own) for x, own in zip(operands, axes) if isinstance(x, Tensor)}
        tile_bytes = sum(_tile_bytes(x, own, tile) for x, own in held.values())
        tile_bytes += sum(_tile_bytes(y, tuple(range(len(shape))), tile) for y in results)
        _check_alignment(results[0] if "perm" in settings else (*tensors, *results)[0], tile)
    operation = Operation(
        user_place(),
        op,
        settings,
        tuple(x.number if isinstance(x, Tensor) else x for x in operands),
        tuple(axes),
        tuple((y.number, y.dtype) for y in results),
        shape,
        tile,
        tile_bytes,
        whole,
        tracer.settings.label,
    )
    tracer.emit(operation)
    for y in results:
        y.extent = of_result(operation, operands)
    return results


def _sizes(x: Operand) -> Shape:
    return x.sizes if isinstance(x, Tensor) else ()


def _tile_bytes(x: Tensor, axes: Axes, tile: Shape) -> int:
    """An axis that the result does not share is cut by the tile's size at the same position."""
    cuts = [tile[min(position, len(tile) - 1) if axis is None else axis] for position, axis in enumerate(axes)]
    return padded_bytes(x.dtype, list(map(min, x.sizes, cuts)))


def _check_alignment(x: Tensor, tile: Shape) -> None:
    if 1 < tile[-1] < x.sizes[-1] and x.dtype.nbytes(tile[-1]) % BLOCK_BYTES:
        current().warn(
            f"the tile's last size, {tile[-1]}, is not a multiple of 32 bytes. PyPTO refuses that for some ops."
        )
