"""Gathers and scatters. Each index moves one run, whose length follows from the sizes."""

from compiler.errors import ShapeError
from compiler.ir import DType, ceil_div
from compiler.kernels.indexed import gathers_in_vectors, transposes_itself
from compiler.ops import Family
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View, dtype_of


def _indices(operands: list[Operand]) -> Operand:
    integers = [x for x in operands if not dtype_of(x).is_float]
    if not integers:
        raise ShapeError("it has no indices")
    return integers[0]


def _gather(draft: Draft) -> None:
    (data, *others), output = draft.inputs, draft.outputs[0]
    indices, shape = _indices(others), data.shape
    fitting = [a for a in range(len(shape)) if (*shape[:a], *indices.shape, *shape[a + 1 :]) == output.shape]
    if not fitting:
        _gather_runs(draft)
        return
    (axis,) = draft.axes(len(shape)) or fitting[:1]
    value = draft.apply("Gather", draft.take(data, View(shape)), draft.take(indices), axis=axis)
    draft.give(value, output, View(output.shape))


def _gather_runs(draft: Draft) -> None:
    (data, *others), output = draft.inputs, draft.outputs[0]
    indices = _indices(sorted(others, key=lambda operand: -operand.elements))
    run = output.elements // indices.elements if output.elements % indices.elements == 0 else 1
    draft.note(f"taken as a gather of runs of {run} elements")
    table = draft.take(data, View((ceil_div(data.elements, run), run)))
    value = draft.apply("Gather", table, draft.take(indices, View((output.elements // run,))))
    draft.give(value, output, View(output.shape))


def _gather_elements(draft: Draft) -> None:
    """Before the 950, a call brings the axis to the end, and narrows the indices for the Vector kernel."""
    data, indices = map(draft.take, draft.inputs[:2])
    last = len(data.shape) - 1
    unequal = (at for at, (a, b) in enumerate(zip(data.shape, indices.shape)) if a != b)
    (axis,) = draft.axes(last + 1) or (next(unequal, last),)
    if not draft.is_call or draft.chip.features.register_vector or transposes_itself(data, indices, axis, draft.chip):
        draft.give(draft.apply("GatherElements", data, indices, axis=axis), draft.outputs[0])
        return
    data, indices = draft.swapped_last(data, axis), draft.swapped_last(indices, axis)
    if indices.dtype is not DType.INT32 and gathers_in_vectors(data, indices, last, draft.chip):
        indices = draft.alone("Cast", indices, to=DType.INT32)
    draft.give(draft.swapped_last(draft.apply("GatherElements", data, indices, axis=last), axis), draft.outputs[0])


def _picked_losses(draft: Draft) -> None:
    scores, labels = draft.inputs[:2]
    draft.note("modelled as a gather of each label's score")
    draft.apply("Gather", draft.take(scores, View((scores.elements,))), draft.take(labels))


def _scatter(draft: Draft, op: str = "ScatterUpdate") -> None:
    data, *others = draft.inputs
    indices = _indices(sorted(others, key=lambda operand: (operand.dtype == data.dtype, -operand.elements)))
    others.remove(indices)
    updates = next(x for x in [*others, indices] if x.dtype == data.dtype or x is indices)
    count = indices.elements // (indices.shape[-1] if "scatternd" in draft.row.type.lower() else 1)
    axes = [a for a, (whole, part) in enumerate(zip(data.shape, updates.shape)) if part == count != whole]
    if len(indices.shape) == 1 and len(data.shape) == len(updates.shape) and axes:
        axis, views = axes[0], [View(x.shape) for x in (data, indices, updates)]
    else:
        run = max(1, updates.elements // count)
        draft.note(f"taken as a scatter of runs of {run} elements")
        axis, views = 0, [View((ceil_div(data.elements, run), run)), View((count,)), View((count, run))]
    draft.apply("ScatterUpdate", *map(draft.take, (data, indices, updates), views), axis=axis)


def _segment_sum(draft: Draft) -> None:
    draft.inputs = [draft.outputs[0], draft.inputs[1], draft.inputs[0]]
    _scatter(draft)


BY_FAMILY = {Family.SCATTER: _scatter}
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("Gather", "GatherV2", "Embedding"), _gather),
    "GatherElements": _gather_elements,
    "NLLLoss": _picked_losses,
    **dict.fromkeys(("GatherD", "Index", "IndexSelect", "EmbeddingBag", "RepeatInterleave"), _gather_runs),
    **dict.fromkeys(("Scatter", "ScatterNdUpdate", "ScatterElements", "ScatterAdd", "ScatterList"), _scatter),
    **dict.fromkeys(("ScatterNdAdd", "TensorScatterUpdate", "IndexPut", "IndexAdd", "InplaceIndexAdd"), _scatter),
    "UnsortedSegmentSum": _segment_sum,
}
