"""Reductions, softmax and the norms."""

import math
from functools import partial

from compiler.errors import ShapeError
from compiler.ir import ND, DType, Format, Tensor, TensorType
from compiler.ir.layout import FRACTAL
from compiler.ops import Family
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.geometry import folded_axes
from npusim.silicon.replay.operands import View, padded_view
from npusim.silicon.replay.rebuilders.elementwise import finish
from npusim.silicon.replay.rebuilders.topk import give_indices

_USUAL_GROUPS = 32
_FRAMEWORK_NAMES = {
    **{name: f"Reduce{name}" for name in ("Sum", "Mean", "Prod", "LogSumExp")},
    "Amax": "ReduceMax",
    "Amin": "ReduceMin",
    "ReduceNansum": "ReduceSum",
}


def _unpadded(source: View, result: View) -> tuple[View, View]:
    """A plain result tells the sizes that its source padded. A blocked one pads the axes that were folded to 1."""
    if source.layout == ND:
        return source, result
    rank, block = len(source.shape), max(source.layout.c0, FRACTAL)
    padded = (rank - 2, rank - 1) if source.layout.format is Format.FRACTAL_NZ else (1,)
    if result.layout == ND:
        true = {a: dim for a in padded for dim in result.shape if dim > 1 and 0 <= source.shape[a] - dim < block}
        return View(tuple(true.get(axis, dim) for axis, dim in enumerate(source.shape)), source.layout), result
    folded = [axis for axis in padded if len(result.shape) == rank and result.shape[axis] < source.shape[axis]]
    return source, View(tuple(1 if axis in folded else dim for axis, dim in enumerate(result.shape)), result.layout)


def _fold(draft: Draft, op: str) -> tuple[Tensor, View]:
    source, result = _unpadded(padded_view(draft.inputs[0]), padded_view(draft.outputs[0]))
    x = draft.take(draft.inputs[0], View(source.shape or (1,), source.layout))
    if not (axes := draft.axes(len(x.shape))):
        axes = folded_axes(x.shape, result.shape)
        if any(x.shape.count(x.shape[axis]) > 1 and x.shape[axis] in result.shape for axis in axes):
            draft.note(f"the shapes leave the axes open: took {list(axes)}")
    return draft.apply(op, x, axes=axes, keepdims=len(result.shape) == len(x.shape)), result


def _reduce(draft: Draft, op: str) -> None:
    value, result = _fold(draft, op)
    if op.startswith("Arg"):
        value.dtype = draft.dtype(draft.outputs[0])
    draft.give(value, draft.outputs[0], result)


def _position_call(draft: Draft, op: str) -> None:
    if draft.is_exported:
        _reduce(draft, op)
        return
    value, _ = _fold(draft, op)
    value.layout = ND
    give_indices(draft, value, draft.outputs[0])


def _variance(draft: Draft) -> None:
    draft.note("modelled as a reduction of two passes")
    _reduce(draft, "ReduceLogSumExp")


def _cross_entropy(draft: Draft) -> None:
    scores = draft.take(draft.inputs[0])
    draft.note("modelled as LogSoftmax")
    draft.apply("LogSoftmax", scores, axes=(len(scores.shape) - 1,))


def _batch_statistics(draft: Draft) -> None:
    """The sum and the sum of squares of each channel."""
    x = draft.take(draft.inputs[0])
    axes = (0, *range(2, len(x.shape)))
    total = draft.apply("ReduceSum", draft.apply("Square", draft.cast(x, DType.FP32)), axes=axes, keepdims=True)
    draft.note("modelled as Square, ReduceSum")
    draft.give(total, draft.outputs[0])


def _norm(draft: Draft, op: str, images: int = 1) -> None:
    """The first `images` inputs are whole tensors. Scale and shift follow, and tell the length of a row."""
    images = 2 if op.startswith("Add") else images
    view = padded_view(draft.inputs[0])
    shape, rank = view.shape, len(view.shape)
    vectors = [
        x
        for x in draft.inputs[images : images + 2]
        if x.elements < draft.inputs[0].elements or rank < 2 or shape[0] == 1
    ]
    vectors = vectors if "Norm" in op else []
    if vectors and view.layout.format is Format.FRACTAL_NZ and 0 <= shape[-1] - vectors[0].elements < view.layout.c0:
        view = View(shape := (*shape[:-1], vectors[0].elements), view.layout)
    spanned = [tuple(range(a, rank)) for a in range(rank) if vectors and math.prod(shape[a:]) == vectors[0].elements]
    if not (axes := draft.axes(rank) if not spanned else spanned[-1]):
        axes = (1,) if view.layout.format is Format.NC1HWC0 else (rank - 1,)
        if sum(dim > 1 for dim in shape) > 1:
            draft.note(f"the shapes do not tell the axis: took {axes[0]}")
    inputs = [draft.take(x, view if x.shape == draft.inputs[0].shape else None) for x in draft.inputs[:images]]
    node = draft.node(op, [*inputs, *(draft.take(x, weight=True) for x in vectors)], axes=axes)
    whole = [y for y in draft.outputs if y.elements == draft.outputs[0].elements]
    if len(node.outputs) > 1:
        for result, operand in zip(node.outputs, whole):
            draft.give(result, operand, view)
    else:
        draft.outputs = whole[:1]
        finish(draft, node.outputs[0], draft.inputs[images + len(vectors) :])


def _group_norm(draft: Draft, instance: bool = False) -> None:
    x = draft.take(draft.inputs[0])
    channels = x.shape[1]
    statistics = draft.outputs[1].elements // x.shape[0] if len(draft.outputs) > 1 else 0
    groups = channels if instance else int(draft.attribute("num_groups", "groups", "group", default=statistics))
    if groups < 1:
        groups = math.gcd(channels, _USUAL_GROUPS)
        draft.note(f"the shapes do not tell the groups: took {groups}")
    scale, shift = (draft.take(draft.inputs[0], View((channels,)), weight=True) for _ in range(2))
    draft.outputs = draft.outputs[:1]
    finish(draft, draft.apply("GroupNorm", x, scale, shift, groups=groups), ())


def _softmax_gradient(draft: Draft) -> None:
    y, gradient = map(draft.take, draft.inputs[:2])
    finish(draft, draft.apply("SoftmaxGrad", gradient, y, axes=(len(y.shape) - 1,)), ())


def _norm_gradient(draft: Draft, op: str) -> None:
    whole = [x for x in draft.inputs if x.elements == draft.outputs[0].elements]
    if len(whole) < 2:
        raise ShapeError("it lacks the gradient or the input of the norm")
    gradient, x = draft.take(whole[0]), draft.take(whole[1], weight=True)  # kept since the forward pass, so as cold
    draft.give(draft.apply(op, gradient, x, axes=(len(x.shape) - 1,)), draft.outputs[0])


def _dynamic_quantize(draft: Draft) -> None:
    x = draft.take(draft.inputs[0])
    results = [TensorType(draft.dtype(y), padded_view(y).shape) for y in draft.outputs]
    node = draft.declare("DynamicQuantize", [x], results, axes=(len(x.shape) - 1,))
    for result, operand in zip(node.outputs, draft.outputs):
        draft.give(result, operand)


BY_FAMILY = {Family.REDUCE: _reduce, Family.NORM: _norm}
BY_TYPE: dict[str, Rebuilder] = {
    **{op: partial(_position_call, op=op) for op in ("ArgMax", "ArgMin")},
    **{f"{op}{suffix}": partial(_reduce, op=op) for op in ("ArgMax", "ArgMin") for suffix in ("V2", "D", "WithValue")},
    "ReduceAny": partial(_reduce, op="ReduceMax"),
    "ReduceAll": partial(_reduce, op="ReduceMin"),
    "ReduceMeanWithCount": partial(_reduce, op="ReduceMean"),
    **dict.fromkeys(("LpNormReduce", "LpNorm", "SquareSumV1"), partial(_reduce, op="Length")),
    **{name: partial(_reduce, op=op) for name, op in _FRAMEWORK_NAMES.items()},
    **dict.fromkeys(("ReduceStd", "ReduceStdWithMean", "ReduceVar", "Std", "Var"), _variance),
    **dict.fromkeys(("CrossEntropyLoss", "SoftmaxCrossEntropyWithLogits"), _cross_entropy),
    **dict.fromkeys(("L2Normalize", "Renorm", "RmsNormQuant"), partial(_norm, op="RmsNorm")),
    **dict.fromkeys(("DeepNorm", "AddLayerNormQuant"), partial(_norm, op="AddLayerNorm")),
    **dict.fromkeys(("Cummin", "Cummax"), partial(_norm, op="CumSum")),
    "BiasAddGrad": partial(_reduce, op="ReduceSum"),
    "BNTrainingReduce": _batch_statistics,
    "ScaledMaskedSoftmax": partial(_norm, op="Softmax"),
    "GemmaRmsNorm": partial(_norm, op="RmsNorm"),
    **dict.fromkeys(
        ("InplaceAddRmsNorm", "AddRmsNormQuant", "AddRmsNormBias", "AddRmsNormCast"), partial(_norm, op="AddRmsNorm")
    ),
    **dict.fromkeys(("GroupNorm", "GroupNormSilu", "GroupNormSwish"), _group_norm),
    "InstanceNorm": partial(_group_norm, instance=True),
    **dict.fromkeys(("SoftmaxGrad", "LogSoftmaxGrad", "ScaledMaskedSoftmaxGrad"), _softmax_gradient),
    "RmsNormGrad": partial(_norm_gradient, op="RmsNormGrad"),
    **dict.fromkeys(("LayerNormGrad", "LayerNormXBackprop"), partial(_norm_gradient, op="LayerNormGrad")),
    **dict.fromkeys(("DynamicQuant", "DynamicQuantize"), _dynamic_quantize),
}
