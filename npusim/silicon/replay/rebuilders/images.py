"""Pools and resizes. Before the 950 their kernels need channels side by side, so a call converts its tensors."""

import math
from functools import partial

from compiler.ir import ND, DType, Format, Layout, Shape, Tensor, TensorType, ceil_div
from compiler.ir.layout import FRACTAL
from compiler.ops import Family
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View, channel_first
from npusim.silicon.replay.rebuilders.elementwise import finish
from npusim.silicon.replay.rebuilders.windows import KERNEL, spatial, window

_BLOCKS = Layout(Format.NC1HWC0, FRACTAL)


def _converts(draft: Draft) -> bool:
    return draft.is_call and not draft.chip.features.register_vector


def _operands(draft: Draft) -> tuple[Tensor, View]:
    return draft.take(draft.inputs[0], channel_first(draft.inputs[0])), channel_first(draft.outputs[0])


def _in_blocks(draft: Draft, x: Tensor) -> Tensor:
    draft.note("a call on plain tensors: its layout conversions are included")
    return draft.converted(x, _BLOCKS)


def _pool(draft: Draft, op: str, adaptive: bool = False) -> None:
    x, result = _operands(draft)
    sizes, results = x.shape[2:], result.shape[2:]
    given = spatial(draft, len(sizes), *KERNEL)
    if set(results) == {1} and not given:
        fold = "ReduceMax" if "Max" in op else "ReduceMean"
        value = draft.apply(fold, x, axes=tuple(range(2, len(x.shape))), keepdims=True)
    elif adaptive:
        value = _adaptive_pool(draft, op, x, result.shape)
    else:
        kernel = given or tuple(map(_plain_pool, sizes, results))
        x = _in_blocks(draft, x) if _converts(draft) else x
        value = draft.apply(op, x, kernel=kernel, **window(draft, sizes, results, kernel))
        if _converts(draft):
            value.layout = _BLOCKS
            value = draft.converted(value, ND)
    finish(draft, value, (), result)


def _adaptive_pool(draft: Draft, op: str, x: Tensor, shape: Shape) -> Tensor:
    """Its windows have the mean size. A call transposes the channels to the end, and back."""
    sizes, results, rank = x.shape[2:], shape[2:], len(shape)
    kernel = tuple(round((size + result - math.gcd(size, result)) / result) for size, result in zip(sizes, results))
    attributes = {"kernel": kernel, "strides": tuple(map(ceil_div, sizes, results)), "adaptive": True}
    if _converts(draft):
        draft.note("a call on plain tensors: its transposes are included")
        x = draft.alone("Transpose", x, perm=(0, *range(2, rank), 1))
    (pooled,) = draft.declare(op, [x], [TensorType(x.dtype, shape)], **attributes).outputs
    if not _converts(draft):
        return pooled
    channels_last = draft.take(draft.outputs[0], View((shape[0], *results, shape[1])))  # the same bytes as `pooled`
    return draft.alone("Transpose", channels_last, perm=(0, rank - 1, *range(1, rank - 1)))


def _plain_pool(size: int, result: int) -> int:
    """The window that covers the input without padding, or 3 if that would be no pool at all."""
    kernel = size - (result - 1) * max(1, min(ceil_div(size, result), round(size / result)))
    return kernel if kernel > 1 else 3 if size > 1 else 1


def _resize(draft: Draft, mode: str = "nearest") -> None:
    """The 910B has a kernel for plain tensors, which a call reaches only with scales other than 2.

    Otherwise it converts the input and, needlessly, the empty output (ops-cv: aclnn_upsample_bilinear_2d.cpp).
    """
    x, result = _operands(draft)
    mode, dtype = str(draft.attribute("mode", default=mode)), x.dtype
    attributes = {"sizes": result.shape, "mode": "linear" if "linear" in mode else "cubic" if "cubic" in mode else mode}
    scaled = draft.attribute("scale_factor", "scales") is not None
    doubles = result.shape[2:] == tuple(2 * size for size in x.shape[2:]) and dtype is not DType.BF16
    if not _converts(draft) or "linear" not in mode or len(x.shape) != 4:
        finish(draft, draft.apply("Resize", x, **attributes), (), result)
        return
    in_blocks = doubles or not scaled or not draft.chip.library.direct_resize
    empty = draft.take(draft.outputs[0], result)
    if dtype is DType.BF16 or (dtype is DType.FP16 and not in_blocks):
        x, empty = draft.alone("Cast", x, to=DType.FP32), draft.alone("Cast", empty, to=DType.FP32)
    if in_blocks:
        x, _ = _in_blocks(draft, x), _in_blocks(draft, empty)
    value = draft.apply("Resize", x, **attributes)
    value.layout = x.layout
    value = draft.converted(value, ND) if in_blocks else value
    draft.next_kernel()
    draft.give(value, draft.outputs[0], result)


_RANKS = ("", "1D", "2D", "3D")
_RESIZES = {
    "nearest": ("Resize", "ResizeD", "ResizeNearestNeighbor", *(f"UpsampleNearest{rank}" for rank in _RANKS)),
    "linear": ("ResizeBilinear", "UpsampleLinear1d", "UpsampleBilinear2d", "UpsampleTrilinear3d"),
    "cubic": ("ResizeBicubic", "UpsampleBicubic2d"),
}

BY_FAMILY = {Family.POOL: _pool}
BY_TYPE: dict[str, Rebuilder] = {
    **{name: partial(_resize, mode=mode) for mode, names in _RESIZES.items() for name in names},
    **{f"UpsampleNearestExact{rank}": _resize for rank in _RANKS},
    **{
        f"{'Adaptive' * adaptive}{name}Pool{rank}": partial(_pool, op=op, adaptive=adaptive)
        for name, op in (("Max", "MaxPool"), ("Avg", "AveragePool"))
        for adaptive in (False, True)
        for rank in _RANKS
    },
    **dict.fromkeys(("MaxPoolWithArgmax", "MaxPool3DWithArgmax", "Pooling"), partial(_pool, op="MaxPool")),
    "GlobalAveragePool": partial(_pool, op="AveragePool"),
}
