"""Cube tile shapes, and the matrix product."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from compiler.errors import suggestion
from compiler.ir import DType
from compiler.tile.errors import KernelError
from compiler.tile.language.operations import Operand, broadcast_axes, literal, record, result_types
from compiler.tile.language.scalars import fixed_shape
from compiler.tile.language.tensors import Tensor, TileOpFormat, dtype_of, live, method
from compiler.tile.language.tracer import current
from compiler.tile.statements import Axes

_EXTRAS = ("bias_tensor", "scale", "scale_tensor", "relu_type", "trans_mode")


class ReLuType(Enum):
    NO_RELU = False
    RELU = True


def set_cube_tile_shapes(m: Sequence[int], k: Sequence[int], n: Sequence[int], enable_split_k: bool = False) -> None:
    """Each of m, k and n is [size in L0, size in L1]. k may give the two operands an L1 size each."""
    tile: list[int] = []
    for name, given in (("m", m), ("k", k), ("n", n)):
        sizes = fixed_shape(given, f"the cube tile's {name}")
        if len(sizes) not in ((2, 3) if name == "k" else (2,)):
            raise KernelError(f"the cube tile's {name} must be [size in L0, size in L1], not {list(sizes)}.")
        if sizes[0] < 1 or any(size < sizes[0] or size % sizes[0] for size in sizes):
            raise KernelError(
                f"in the cube tile's {name}, {list(sizes)}, the L0 size must be positive and divide L1's."
            )
        tile += sizes[0], min(sizes[1:])
    current().set_tile((*tile, int(bool(enable_split_k))), on_cube=True)


@method
def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: Any = None,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """Sums in fp32 or int32, adds `bias_tensor`, applies `scale` or `scale_tensor` and `relu_type`, and rounds once."""
    a, b, extras, tile = live(input), live(mat2), dict(extend_params or {}), current().settings.cube_tile
    if not tile:
        raise KernelError("no cube tile shape is set. Call set_cube_tile_shapes before matmul.")
    if a.dtype is not b.dtype:
        raise KernelError(f"matmul's operands are {a.dtype} and {b.dtype}. Cast one of them.")
    for key in extras.keys() - _EXTRAS:
        raise KernelError(f"extend_params has no '{key}'.{suggestion(str(key), _EXTRAS)}")
    sum_dtype = DType.FP32 if a.dtype.is_float else DType.INT32
    dtype = dtype_of(out_dtype or (a.dtype if a.dtype.is_float else sum_dtype))
    _check_tile(tile, a.dtype, bool(a_trans))
    bias, scale = extras.get("bias_tensor"), extras.get("scale_tensor", extras.get("scale") or None)
    if tile[-1] and (dtype is not sum_dtype or bias is not None or scale is not None):
        raise KernelError(f"split k needs a result of {sum_dtype}, and no bias or scale.")
    settings = {"transpose_a": bool(a_trans), "transpose_b": bool(b_trans), "out_dtype": dtype, "sum_dtype": sum_dtype}
    settings["relu"] = extras.get("relu_type") is ReLuType.RELU
    types = result_types("MatMul", settings, [a, b])
    shape, rows = types[0].shape, len(types[0].shape) - 2
    operands: list[Operand] = [a, b]
    axes: list[Axes] = [
        (*broadcast_axes(a.sizes[:-2], shape[:-2]), *(rows, None)[:: -1 if a_trans else 1]),
        (*broadcast_axes(b.sizes[:-2], shape[:-2]), *(None, rows + 1)[:: -1 if b_trans else 1]),
    ]
    vectors = [] if bias is None else [bias]
    for vector in vectors if scale is None else [*(vectors or [0]), scale]:
        if isinstance(vector, Tensor) and live(vector).sizes[-2:] not in ((shape[-1],), (1, shape[-1])):
            raise KernelError(f"a bias or scale needs the shape [1, {shape[-1]}], not {vector.shape}.")
        operands.append(vector if isinstance(vector, Tensor) else literal(vector, DType.FP32))
        axes.append(broadcast_axes(vector.sizes, shape) if isinstance(vector, Tensor) else ())
    result = record("MatMul", operands, settings, types=types, axes=axes, tile=tile)[0]
    result.format = TileOpFormat.TILEOP_NZ if c_matrix_nz else result.format
    return result


def _check_tile(tile: tuple[int, ...], dtype: DType, a_trans: bool) -> None:
    """m runs along rows in memory, and so must be whole blocks, only where the left operand is transposed."""
    multiple = max(16, 256 // dtype.bits)
    for name, size in zip("mkn", tile[0:6:2]):
        if size % multiple and (name != "m" or a_trans):
            raise KernelError(f"for {dtype}, the cube tile's {name} must be a multiple of {multiple}, not {size}.")
    if tile[0] % 16:
        current().warn(f"the cube tile's m, {tile[0]}, is not a multiple of 16, so the Cube pads it.")
