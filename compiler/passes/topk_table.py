"""Which kernel CANN's TopKFusionPass picks for a TopK, or why it declines."""

import math
from typing import NamedTuple

from compiler.ir import DType, Shape
from compiler.ir.dims import symbols_in

_REGBASE_ARCHITECTURES = (3510, 5102)
_FP16, _FP16_FP32 = (DType.FP16,), (DType.FP16, DType.FP32)
_FLOATS = (*_FP16_FP32, DType.BF16)
_REGBASE_DTYPES = (*_FLOATS, *(DType(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)))
_LEGACY_DTYPES: dict[str, tuple[tuple[DType, ...], tuple[DType, ...]]] = {  # with a constant k, with a dynamic k
    "Ascend910B": (_FLOATS, _FLOATS),
    "Ascend910_93": (_FLOATS, _FLOATS),
    "Ascend910": (_FP16, _FP16),
    "Ascend310B": (_FP16, _FP16_FP32),
    "Ascend310P": (_FP16_FP32, _FP16_FP32),
    "Ascend610": (_FP16_FP32, _FP16_FP32),
    "Ascend031": (_FP16, ()),
}
_SMALL_K, _MOST_ELEMENTS_FOR_SMALL_K = range(1, 8), 32768

ALREADY_REWRITTEN = "it is already a TopKV2 on the last axis"


class Query(NamedTuple):
    """All that the decision depends on."""

    family: str
    architecture: int
    op: str
    dtype: DType
    shape: Shape
    axis: int
    k: int | None
    """None where k is known only at run time."""
    k_dtype: DType
    sorted: bool

    @property
    def is_regbase(self) -> bool:
        return self.architecture in _REGBASE_ARCHITECTURES

    @property
    def is_static(self) -> bool:
        return not symbols_in(self.shape)

    @property
    def kernel(self) -> str:
        """The op that it becomes unless it is refused."""
        return "TopKV2" if self.is_regbase or self.k is None else "TopKD"


def refusal(query: Query) -> str | None:
    dynamic, legacy, rank = query.k is None, not query.is_regbase, len(query.shape)
    allowed = _LEGACY_DTYPES.get(query.family, ((), ()))[dynamic] if legacy else _REGBASE_DTYPES
    if query.dtype not in allowed:
        return f"{query.family} has no TopK kernel for {query.dtype} with a {'dynamic' if dynamic else 'constant'} k"
    if not rank:
        return "its input is a scalar"
    if legacy and not query.sorted:
        return f"the kernel of {query.family} always sorts, but `sorted` is false"
    if not dynamic and query.k_dtype not in (DType.INT32, DType.INT64):
        return "a constant k must be int32 or int64"
    if legacy and dynamic and query.k_dtype is DType.INT64:
        return f"a dynamic k cannot be int64 on {query.family}"
    if not -rank <= query.axis < rank:
        return "its axis is out of range"
    if legacy and not dynamic and int(query.shape[query.axis]) == 1:
        return "the axis has length 1"
    small_k = legacy and query.family != "Ascend910B" and query.k in _SMALL_K
    if small_k and query.is_static and math.prod(query.shape) > _MOST_ELEMENTS_FOR_SMALL_K:
        return f"k is under {_SMALL_K.stop} and the input has more than {_MOST_ELEMENTS_FOR_SMALL_K} elements"
    if query.op == query.kernel == "TopKV2" and query.axis % rank == rank - 1:
        return ALREADY_REWRITTEN
    return None


def has_long_assist(query: Query) -> bool:
    return query.family in ("Ascend310B", "Ascend031") and not query.is_static
