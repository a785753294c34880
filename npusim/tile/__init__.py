"""Tile kernels in the style of PyPTO: `import npusim.tile as pypto`."""

# ruff: noqa: F401

from types import SimpleNamespace
from typing import TYPE_CHECKING

from compiler.errors import suggestion
from compiler.ir import DType as _DType
from compiler.tile.errors import KernelError
from compiler.tile.language import convolution as _convolution
from compiler.tile.language import cube as _cube
from compiler.tile.language import gathering as _gathering
from compiler.tile.language import options as _options
from compiler.tile.language import rows as _rows
from compiler.tile.language.arithmetic import (
    CastMode,
    SaturationMode,
    abs,
    add,
    arange,
    axpy_,
    cast,
    ceil,
    ceil_div,
    clip,
    clone,
    cos,
    div,
    eq,
    erf,
    exp,
    floor,
    floor_div,
    fmod,
    full,
    ge,
    greater,
    gt,
    le,
    log,
    logical_and,
    logical_not,
    logical_or,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    ones,
    pow,
    reciprocal,
    relu,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    sub,
    tanh,
    where,
    zeros,
)
from compiler.tile.language.control import is_loop_begin, is_loop_end, loop, loop_unroll
from compiler.tile.language.convolution import (
    conv,
    conv_backward_input,
    get_conv_tile_shapes,
    get_convbp_input_tile_shapes,
    set_conv_tile_shapes,
    set_convbp_input_tile_shapes,
)
from compiler.tile.language.cube import ReLuType, get_cube_tile_shapes, matmul, scaled_mm, set_cube_tile_shapes
from compiler.tile.language.gathering import (
    gather,
    index_add,
    index_add_,
    index_put_,
    index_select,
    one_hot,
    scatter,
    scatter_,
)
from compiler.tile.language.mathematical import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    cbrt,
    cosh,
    digamma,
    erfc,
    exp2,
    expand_exp_dif,
    expm1,
    gcd,
    hypot,
    isfinite,
    isnan,
    log1p,
    log2,
    log10,
    lrelu,
    normal,
    prelu,
    signbit,
    sinh,
    tan,
    trunc,
    uniform,
)
from compiler.tile.language.operations import Element, get_vec_tile_shapes, set_vec_tile_shapes
from compiler.tile.language.options import (
    CachePolicy,
    PassConfigKey,
    PrecisionType,
    RunMode,
    TopKAlgo,
    TransMode,
    get_codegen_options,
    get_debug_options,
    get_host_options,
    get_pass_config,
    get_pass_configs,
    get_pass_default_config,
    get_pass_options,
    get_runtime_options,
    get_verify_options,
    options,
    reset_options,
    set_codegen_options,
    set_debug_options,
    set_host_options,
    set_matrix_size,
    set_pass_config,
    set_pass_default_config,
    set_pass_options,
    set_runtime_options,
    set_semantic_label,
    set_verify_options,
)
from compiler.tile.language.patterns import deinterleave, fillpad, gathermask, interleave, pad, tril, triu
from compiler.tile.language.quantisation import DequantScaleRoundingMode, dequantize, quant_mx, quantize
from compiler.tile.language.rows import (
    amax,
    amin,
    argmax,
    argmin,
    argsort,
    concat,
    cumprod,
    cumsum,
    expand_clone,
    permute,
    prod,
    rms_norm,
    softmax,
    sum,
    topk,
    transpose,
    var,
)
from compiler.tile.language.scalars import Scalar as SymbolicScalar
from compiler.tile.language.scalars import ceildiv, cond, symbolic_scalar
from compiler.tile.language.scalars import greatest as max
from compiler.tile.language.scalars import least as min
from compiler.tile.language.tensors import Size as _Size
from compiler.tile.language.tensors import Tensor, TileOpFormat
from compiler.tile.language.tensors import UnknownName as _UnknownName
from compiler.tile.language.windows import assemble, atomic_add, pack, reshape, scatter_update, unpack, unsqueeze, view
from npusim.tile.arguments import from_torch
from npusim.tile.kernel import Kernel, jit
from npusim.tile.machine import Platform as _Platform
from npusim.tile.tuning import Trial, Tuning, tune

frontend = SimpleNamespace(jit=jit, dynamic=lambda name="": _Size.DYNAMIC)
experimental = SimpleNamespace(
    assume_divisible=_options.assume_divisible,
    gather_in_l1=_gathering.gather_in_l1,
    gather_in_ub=_gathering.gather_in_ub,
    online_softmax=_rows.online_softmax,
    online_softmax_update=_rows.online_softmax_update,
    transposed_batchmatmul=_cube.transposed_batchmatmul,
    get_operation_options=_options.get_operation_options,
    set_operation_options=_options.set_operation_options,
    set_operation_config=_options.set_operation_options,
    get_runtime_options=get_runtime_options,
    set_runtime_options=set_runtime_options,
)
pypto_impl = SimpleNamespace(
    TileL1Info=_convolution.TileL1Info,
    TileL0Info=_convolution.TileL0Info,
    ConvBpTileL1Info=_convolution.ConvBpTileL1Info,
    ConvBpTileL0Info=_convolution.ConvBpTileL0Info,
)
runtime = SimpleNamespace(_device_synchronize=lambda: None)
"""A kernel has ended when its call returns, so there is nothing to wait for."""
platform = _Platform()
tensor, element, ConvReLuType, index_add_ub, index_add__ub = Tensor, Element, ReLuType, index_add, index_add_
ROUND_UP, ROUND_DOWN = DequantScaleRoundingMode
DYNAMIC, DYN, STATIC = _Size.DYNAMIC, _Size.DYNAMIC, _Size.STATIC
DT_FP32, DT_FP16, DT_BF16, DT_BOOL = _DType.FP32, _DType.FP16, _DType.BF16, _DType.BOOL
DT_FP8E4M3, DT_FP8E5M2, DT_FP8E8M0 = _DType.FP8_E4M3, _DType.FP8_E5M2, _DType.FP8_E8M0
DT_INT64, DT_INT32, DT_INT16, DT_INT8, DT_INT4 = _DType.INT64, _DType.INT32, _DType.INT16, _DType.INT8, _DType.INT4
DT_UINT64, DT_UINT32, DT_UINT16, DT_UINT8 = _DType.UINT64, _DType.UINT32, _DType.UINT16, _DType.UINT8
DataType = type("DataType", (), {name: value for name, value in dict(globals()).items() if name.startswith("DT_")})


def bytes_of(dtype: _DType) -> int:
    return dtype.nbytes(1)


_NOT_PUBLIC = ("SimpleNamespace", "TYPE_CHECKING", "suggestion", "arguments", "kernel", "machine", "tuning")
__all__ = [name for name in dir() if name[0] != "_" and name not in _NOT_PUBLIC]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _UnknownName(f"npusim.tile has no '{name}'.{suggestion(name, __all__)}")
