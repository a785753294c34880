"""Cube tile shapes, and the matrix product."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from compiler.errors import suggestion
from compiler.ir import DType, Shape, ceil_div, round_up
from compiler.ir.layout import FRACTAL, c0_of
from compiler.tile.errors import KernelError
from compiler.tile.language.operations import Operand, broadcast_axes, literal, record, result_types
from compiler.tile.language.scalars import fixed_shape
from compiler.tile.language.tensors import Tensor, TileOpFormat, dtype_of, live, method
from compiler.tile.language.tracer import current, in_force, set_tile
from compiler.tile.primitives import MX_BLOCK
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
    set_tile((*tile, int(bool(enable_split_k))), on_cube=True)


def get_cube_tile_shapes() -> tuple[list[int], list[int], list[int], bool]:
    m0, m1, k0, k1, n0, n1, split = in_force().cube_tile or (0,) * 7
    return [m0, m1], [k0, k1], [n0, n1], bool(split)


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
    if live(input).dtype is not live(mat2).dtype:
        raise KernelError(f"matmul's operands are {input.dtype} and {mat2.dtype}. Cast one of them.")
    return _product(input, mat2, out_dtype, a_trans, b_trans, c_matrix_nz, extras_of(extend_params))


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out_dtype: Any,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale_a_trans: bool = False,
    scale_b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """A product of fp8 matrices in which each 32 values along k share a scale, as `quant_mx` gives them."""
    if not all(live(x).dtype in (DType.FP8_E4M3, DType.FP8_E5M2) and x.dim > 1 for x in (mat_a, mat_b)):
        raise KernelError(f"scaled_mm multiplies fp8 matrices, not {mat_a} and {mat_b}.")
    scales = (live(scale_a), bool(scale_a_trans)), (live(scale_b), bool(scale_b_trans))
    return _product(mat_a, mat_b, out_dtype, a_trans, b_trans, c_matrix_nz, extras_of(extend_params), scales)


def transposed_batchmatmul(tensor_a: Tensor, tensor_b: Tensor, out_dtype: Any) -> Tensor:
    """[m, batch, k] times [batch, k, n] gives [m, batch, n]. The loads and stores stride, so nothing is transposed."""
    if (live(tensor_a).dim, live(tensor_b).dim) != (3, 3) or tensor_a.sizes[1] != tensor_b.sizes[0]:
        raise KernelError(f"this takes [m, batch, k] and [batch, k, n], not {tensor_a.shape} and {tensor_b.shape}.")
    result = Tensor([*tensor_a.sizes[:2], tensor_b.sizes[2]], out_dtype)
    for index in range(tensor_b.sizes[0]):
        result[:, index] = matmul(tensor_a[:, index], tensor_b[index], out_dtype)
    return result


def extras_of(extend_params: Mapping[str, Any] | None, known: Sequence[str] = _EXTRAS) -> dict[str, Any]:
    for key in (extend_params or {}).keys() - known:
        raise KernelError(f"extend_params has no '{key}'.{suggestion(str(key), known)}")
    return dict(extend_params or {})


def _product(
    a: Tensor,
    b: Tensor,
    out_dtype: Any,
    a_trans: bool,
    b_trans: bool,
    c_matrix_nz: bool,
    extras: Mapping[str, Any],
    mx_scales: Sequence[tuple[Tensor, bool]] = (),
) -> Tensor:
    if not (tile := in_force().cube_tile):
        raise KernelError("no cube tile shape is set. Call set_cube_tile_shapes before matmul.")
    sum_dtype = DType.FP32 if a.dtype.is_float else DType.INT32
    dtype = dtype_of(out_dtype or (a.dtype if a.dtype.is_float else sum_dtype))
    bias, scale = extras.get("bias_tensor"), extras.get("scale_tensor", extras.get("scale") or None)
    if tile[-1] and (dtype is not sum_dtype or bias is not None or scale is not None):
        raise KernelError(f"split k needs a result of {sum_dtype}, and no bias or scale.")
    settings = {"transpose_a": bool(a_trans), "transpose_b": bool(b_trans), "out_dtype": dtype, "sum_dtype": sum_dtype}
    settings["relu"] = extras.get("relu_type") is ReLuType.RELU
    types = result_types("MatMul", settings, [a, b])
    shape, rows = types[0].shape, len(types[0].shape) - 2
    depth = a.sizes[-2 if a_trans else -1]
    tile = clamped(tile, (shape[-2], depth, shape[-1]), a.dtype)
    _check_tile(tile, a.dtype, bool(a_trans))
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
    for side, (x, (blocks, transposed)) in enumerate(zip((a, b), mx_scales)):
        order = -1 if bool(side) != transposed else 1
        expected = (*x.sizes[:-2], *(shape[rows + side], ceil_div(depth, 2 * MX_BLOCK))[::order], 2)
        if blocks.sizes != expected:
            raise KernelError(f"an MX scale needs the shape {list(expected)} here, not {blocks.shape}.")
        operands.append(blocks)
        axes.append((*axes[side][:-2], *(rows + side, None)[::order], None))
        settings["mx_transposed"] = tuple(flag for _, flag in mx_scales)
    result = record("MatMul", operands, settings, types=types, axes=axes, tile=tile)[0]
    result.format = TileOpFormat.TILEOP_NZ if c_matrix_nz else result.format
    return result


def clamped(tile: Shape, sizes: Shape, dtype: DType) -> Shape:
    """No larger than the operands, once m, k and n are padded to whole blocks."""
    limits = zip(tile, (size for size in sizes for _ in range(2)))
    return (*(own if own < size else round_up(size, _multiple(dtype)) for own, size in limits), tile[-1])


def _multiple(dtype: DType) -> int:
    return max(FRACTAL, c0_of(dtype))


def _check_tile(tile: tuple[int, ...], dtype: DType, a_trans: bool) -> None:
    """m runs along rows in memory, and so must be whole blocks, only where the left operand is transposed."""
    multiple = _multiple(dtype)
    for name, size in zip("mkn", tile[0:6:2]):
        if size % multiple and (name != "m" or a_trans):
            raise KernelError(f"for {dtype}, the cube tile's {name} must be a multiple of {multiple}, not {size}.")
    if tile[0] % FRACTAL:
        current().warn(f"the cube tile's m, {tile[0]}, is not a multiple of 16, so the Cube pads it.")
