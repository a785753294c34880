"""Ops that make a tensor out of numbers, and those that make nothing."""

import math
from typing import Any

import numpy as np

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import arange, filled, seed, tensor
from compiler.frontends.torch.registry import aten
from compiler.frontends.torch.sizes import require_fixed
from compiler.ir import DType, TensorType


def _all_of(value: Any) -> Any:
    return lambda *_, meta_outputs, **__: filled(meta_outputs.shape, value, meta_outputs.dtype)


def _random(normal: bool) -> Any:
    def convert(*_: Any, meta_outputs: TensorType, **__: Any) -> Handle:
        return apply("Random", shape=meta_outputs.shape, to=meta_outputs.dtype, seed=seed(), normal=normal)

    return convert


aten("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted")(_all_of(0))
aten("rand rand_like")(_random(normal=False))
aten("randn randn_like")(_random(normal=True))
aten("ones ones_like new_ones")(_all_of(1))
aten("sym_numel numel")(lambda x: math.prod(x.shape))
aten("hann_window")(lambda size, periodic=True, **_: tensor(np.hanning(size + periodic)[:size], DType.FP32))
aten("tril")(lambda x, diagonal=0: apply("Trilu", x, tensor(diagonal, DType.INT64), upper=False))
aten("triu")(lambda x, diagonal=0: apply("Trilu", x, tensor(diagonal, DType.INT64), upper=True))


@aten("full full_like new_full fill scalar_tensor")
def full(*arguments: Any, meta_outputs: TensorType, **_: Any) -> Handle:
    return filled(meta_outputs.shape, arguments[-1], meta_outputs.dtype)


@aten("arange")
def count_up(*numbers: Any, meta_outputs: TensorType, step: Any = 1, **_: Any) -> Handle:
    """Takes the end; or the start and the end; or those and the step."""
    wide = meta_outputs.dtype if meta_outputs.dtype.bits >= 32 else DType.FP32
    return arange(meta_outputs.shape[0], numbers[0] if numbers[1:] else 0, numbers[2] if numbers[2:] else step, wide)


@aten("linspace.default")
def linspace(start: float, end: float, steps: int, **_: Any) -> Handle:
    require_fixed(steps)
    return arange(steps, start, (end - start) / max(steps - 1, 1), DType.FP32)


@aten("eye")
def eye(*_: int, meta_outputs: TensorType, **__: Any) -> Handle:
    rows, columns = map(arange, meta_outputs.shape)
    return apply("Equal", rows[:, None], columns)


@aten("one_hot")
def one_hot(x: Handle, num_classes: int = -1, *, meta_outputs: TensorType) -> Handle:
    return apply("Equal", x[..., None], arange(meta_outputs.shape[-1], dtype=x.dtype))


@aten("_assert_tensor_metadata _assert_scalar _assert_async sym_constrain_range sym_constrain_range_for_size")
@aten("promote_types result_type")
def assertion(*_: Any, **__: Any) -> None:
    """Export's checks on shapes and dtypes, and questions about them: they are no work for the device."""
