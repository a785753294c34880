"""TopK, as one kernel or as the framework call with its transposes and its cast of the indices."""

from functools import partial

from compiler.ir import DType, Tensor
from compiler.ops import Family
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.geometry import differing_axis

_REGISTER_BASED = (3510, 5102)
"""Architectures whose AI Core sorts every dtype and writes 64-bit indices."""


def give_indices(draft: Draft, indices: Tensor, operand: Operand) -> None:
    """Indices leave the AI Core as int32, and a call that promises int64 casts them in a further kernel."""
    indices.dtype = _index_dtype(draft, operand)
    if indices.dtype is not draft.dtype(operand):
        draft.note("a call with int64 indices: their cast is included")
        draft.next_kernel()
    draft.give(indices, operand)


def _index_dtype(draft: Draft, operand: Operand) -> DType:
    return draft.dtype(operand) if draft.chip.architecture in _REGISTER_BASED else DType.INT32


def _selection(draft: Draft) -> tuple[Tensor, int, dict]:
    x, result = draft.take(draft.inputs[0]), draft.outputs[0].shape
    (axis,) = draft.axes(len(x.shape)) or (differing_axis(x.shape, result),)
    return x, axis, {"k": result[axis], "largest": draft.flag("largest") is not False}


def _kernel(draft: Draft, op: str) -> None:
    x, axis, attributes = _selection(draft)
    last = draft.dtype(draft.outputs[-1])
    has_indices = len(draft.outputs) > 1 or last is not x.dtype
    assist = [draft.take(own, weight=True) for own in draft.inputs[1:2] if op == "TopKD"]
    node = draft.node(op, [x, *assist], axis=axis, indices_dtype=last if has_indices else DType.INT32, **attributes)
    for result, operand in zip(node.outputs[:: -1 if has_indices else 1], draft.outputs[::-1]):
        draft.give(result, operand)


def _call(draft: Draft) -> None:
    """A call has one input and int64 indices. In a profile, `TopK` is the AICPU's kernel."""
    if len(draft.inputs) > 1 or len(draft.outputs) < 2 or draft.dtype(draft.outputs[1]) is not DType.INT64:
        _kernel(draft, "TopK")
        return
    x, axis, attributes = _selection(draft)
    last = len(x.shape) - 1
    if not _on_ai_core(draft, x.dtype):
        draft.note(f"this chip sorts {x.dtype} on the AICPU")
        _kernel(draft, "TopK")
        return
    dtype = _index_dtype(draft, draft.outputs[1])
    values, indices = draft.node(
        "TopKV2", [draft.swapped_last(x, axis)], axis=last, indices_dtype=dtype, **attributes
    ).outputs
    draft.give(draft.swapped_last(values, axis), draft.outputs[0])
    give_indices(draft, draft.swapped_last(indices, axis), draft.outputs[1])


def _on_ai_core(draft: Draft, dtype: DType) -> bool:
    if draft.chip.architecture in _REGISTER_BASED:
        return dtype is not DType.FP64
    return dtype in (DType.FP16, DType.BF16) or (dtype is DType.FP32 and draft.chip.architecture in (2201, 2002))


BY_FAMILY = {Family.SORT: _kernel}
BY_TYPE: dict[str, Rebuilder] = {"TopK": _call, **dict.fromkeys(("Sort", "ArgSort"), partial(_kernel, op="TopKV2"))}
