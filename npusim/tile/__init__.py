"""Tile kernels in the style of PyPTO: `import npusim.tile as pypto`."""

# ruff: noqa: F401

from types import SimpleNamespace
from typing import TYPE_CHECKING

from compiler.errors import suggestion
from compiler.ir import DType as _DType
from compiler.tile.errors import KernelError
from compiler.tile.language.arithmetic import (
    CastMode,
    SaturationMode,
    abs,
    add,
    arange,
    cast,
    ceil,
    clip,
    clone,
    cos,
    div,
    eq,
    erf,
    exp,
    fillpad,
    floor,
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
from compiler.tile.language.cube import ReLuType, matmul, set_cube_tile_shapes
from compiler.tile.language.hints import (
    CachePolicy,
    PrecisionType,
    RunMode,
    TopKAlgo,
    TransMode,
    experimental,
    set_codegen_options,
    set_debug_options,
    set_host_options,
    set_matrix_size,
    set_pass_options,
    set_runtime_options,
    set_semantic_label,
    set_verify_options,
)
from compiler.tile.language.operations import Element, get_vec_tile_shapes, set_vec_tile_shapes
from compiler.tile.language.rows import (
    amax,
    amin,
    concat,
    cumsum,
    expand_clone,
    gather,
    index_select,
    permute,
    rms_norm,
    scatter,
    scatter_,
    softmax,
    sum,
    topk,
    transpose,
)
from compiler.tile.language.scalars import Scalar as SymbolicScalar
from compiler.tile.language.scalars import ceildiv, cond, symbolic_scalar
from compiler.tile.language.scalars import greatest as max
from compiler.tile.language.scalars import least as min
from compiler.tile.language.tensors import Size as _Size
from compiler.tile.language.tensors import Tensor, TileOpFormat
from compiler.tile.language.tensors import UnknownName as _UnknownName
from compiler.tile.language.windows import assemble, reshape, scatter_update, unsqueeze, view
from npusim.tile.kernel import Kernel, jit
from npusim.tile.tuning import Trial, Tuning, tune

frontend = SimpleNamespace(jit=jit, dynamic=lambda name="": _Size.DYNAMIC)
tensor = Tensor
DYNAMIC, STATIC = _Size.DYNAMIC, _Size.STATIC
DT_FP32, DT_FP16, DT_BF16, DT_BOOL = _DType.FP32, _DType.FP16, _DType.BF16, _DType.BOOL
DT_FP8E4M3, DT_FP8E5M2 = _DType.FP8_E4M3, _DType.FP8_E5M2
DT_INT64, DT_INT32, DT_INT16, DT_INT8, DT_INT4 = _DType.INT64, _DType.INT32, _DType.INT16, _DType.INT8, _DType.INT4
DT_UINT64, DT_UINT32, DT_UINT16, DT_UINT8 = _DType.UINT64, _DType.UINT32, _DType.UINT16, _DType.UINT8
DataType = type("DataType", (), {name: value for name, value in dict(globals()).items() if name.startswith("DT_")})

_NOT_PUBLIC = ("SimpleNamespace", "TYPE_CHECKING", "suggestion", "arguments", "kernel", "tuning")
__all__ = [name for name in dir() if name[0] != "_" and name not in _NOT_PUBLIC]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _UnknownName(f"npusim.tile has no '{name}'.{suggestion(name, __all__)}")
