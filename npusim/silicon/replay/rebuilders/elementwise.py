"""Kernels that work position by position. A type that the IR lacks is a chain of the ops that it computes."""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from compiler.errors import ShapeError, UnsupportedError
from compiler.ir import Format, Shape, Tensor
from compiler.ops import OPS, Family, Trait
from compiler.ops.rules import broadcast
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.geometry import differing_axis
from npusim.silicon.replay.operands import View, format_of, padded_view
from npusim.silicon.replay.rebuilders.listed import as_listed

_CHAINS = {
    "AddN": "Add",
    "AddV2": "Add",
    "Adds": "Add",
    "BiasAdd": "Add",
    "AssignAdd": "Add",
    "AssignSub": "Sub",
    "Muls": "Mul",
    "DivNoNan": "Div Mul",
    "Subs": "Sub",
    "Divs": "Mul",
    "Pows": "Pow",
    "Trunc": "Floor",
    "Rint": "Round",
    "TruncateDiv": "Div Abs",
    "IsFinite": "IsInf",
    "NanToNum": "IsNaN Clip Mul",
    "Erfc": "Erf Neg",
    "Hardtanh": "Clip",
    "HardShrink": "Shrink",
    "SoftShrink": "Shrink",
    "LogSigmoid": "Softplus Neg",
    "GeluMul": "Gelu Mul",
    "GeluQuant": "Gelu Mul Add",
    "MseLoss": "Sub Square",
    "SmoothL1Loss": "Sub Abs Square Min",
    "KLDiv": "Log Sub Mul",
    "BinaryCrossEntropy": "Log Mul Log Mul Add",
    "SigmoidCrossEntropyWithLogits": "Softplus Mul Sub",
    "BNInference": "Mul Add",
    "FloorDiv": "Div Abs",
    "FloorMod": "Div Abs Mul Sub",
    "Power": "Mul",
    "NotEqual": "Equal",
    "Relu6": "Clip",
    "ClipByValueV2": "Max Min",
    "Axpy": "Mul Add",
    "Addcmul": "Mul Mul Add",
    "Addcdiv": "Div Mul Add",
    "FusedMulAdd": "Mul Add",
    "Lerp": "Sub Mul Add",
    "SquaredDifference": "Sub Square",
    "FastGelu": "Silu",
    "GeluV2": "Gelu",
    "MaskedFill": "Mul Add",
    "Tril": "Mul",
    "Triu": "Mul",
    "DropOutDoMask": "Mul Mul",
    "AscendQuant": "Mul Add",
    "AscendDequant": "Mul",
    "AscendAntiQuant": "Add Mul",
    "BNInfer": "Mul Add",
    "BNTrainingUpdate": "Mul Add",
    "LpNormUpdate": "Sqrt",
    **dict.fromkeys(("SwishGrad", "FastGeluGrad"), "SiluGrad"),
    "ApplyMomentum": "Mul Add Mul Sub",
}
"""Each op takes the value so far, and as many of the row's further inputs as it needs."""


def chain(draft: Draft, op: str) -> None:
    """`op` names one op, or several with spaces between."""
    output = draft.outputs[0]
    if output.elements == 1 < draft.inputs[0].elements:
        _mean_of_chain(draft, op)
        return
    view = padded_view(output)
    try:
        pending = [draft.take(operand, _beside(operand, output, view)) for operand in draft.inputs]
    except ShapeError:
        pending = []
    if not pending or math.prod(broadcast(*(x.shape for x in pending))) < math.prod(view.shape):
        draft.note("its inputs do not broadcast to its output: priced by their sizes")
        as_listed(draft, op.split()[0])
        return
    lead = next((x for x in pending if x.shape == view.shape), pending[0])
    pending.remove(lead)
    pending.sort(key=lambda x: x.elements == 1)
    value = lead
    for name in op.split():
        value = _step(draft, name, value, pending, output)
    if " " in op:
        draft.note(f"modelled as {op.replace(' ', ', ')}")
    while op == "Add" and pending:
        value = _step(draft, op, value, pending, output)
    _store(draft, value, pending, view)


def _mean_of_chain(draft: Draft, ops: str) -> None:
    """A loss that is reduced to one number."""
    value, *pending = (draft.take(x) for x in draft.inputs if x.shape == draft.inputs[0].shape)
    for name in ops.split():
        value = _step(draft, name, value, pending, draft.outputs[0])
    draft.note(f"modelled as {ops.replace(' ', ', ')}, ReduceMean")
    draft.give(draft.apply("ReduceMean", value, axes=tuple(range(len(value.shape)))), draft.outputs[0])


def finish(draft: Draft, value: Tensor, fused: Sequence[Operand], view: View | None = None) -> None:
    """End a kernel: add in the inputs that its main op did not take, apply its `fused` attribute, and store."""
    output = draft.outputs[0]
    view = View(value.shape, (view or padded_view(output)).layout)
    value.layout = view.layout
    _store(draft, value, [draft.take(x, _beside(x, output, view)) for x in fused], view)


def _store(draft: Draft, value: Tensor, pending: list[Tensor], view: View) -> None:
    """Further outputs of the first's size each cost an op. Smaller ones (statistics, masks) are left out."""
    names = draft.attribute("fused", default=[])
    for name in names.replace("+", ",").split(",") if isinstance(names, str) else names:
        value = _step(draft, _activation(str(name)), value, pending, draft.outputs[0])
    for x in pending:
        if x.elements > 1:
            draft.note("further inputs taken as fused additions")
            value = _step(draft, "Add", value, [x], draft.outputs[0])
    first, *others = draft.outputs
    draft.give(value, first, view)
    for other in others:
        if other.elements == first.elements > 1:
            draft.give(draft.apply("Neg", value), other, view)


def _activation(name: str) -> str:
    wanted = name.strip().lower().replace("_", "")
    for op in OPS.values():
        if Trait.POINTWISE in op.traits and wanted in (op.name.lower(), op.cann_type.lower()):
            return op.name
    if wanted == "relu6":
        return "Clip"
    raise UnsupportedError(f"there is no model of the fused op '{name[:40]}'")


def _step(draft: Draft, op: str, value: Tensor, pending: list[Tensor], output: Operand) -> Tensor:
    if op == "Cast":
        return draft.apply(op, value, to=draft.dtype(output))
    attributes = {key: draft.attribute(key, default=plain) for key, plain in OPS[op].defaults.items()}
    attributes = {key: given for key, given in attributes.items() if isinstance(given, str | int | float)}
    others = [draft.cast(pending.pop(0), value.dtype) if pending else value for _ in range(_arity(op) - 1)]
    return draft.apply(op, value, *others, **attributes)


@cache
def _arity(op: str) -> int:
    """How many inputs the op's value needs, found by trying it."""
    for count in (1, 2, 3):
        try:
            with np.errstate(all="ignore"):
                OPS[op].value(OPS[op].defaults, *[np.ones(1, np.int32)] * count)
        except (TypeError, ValueError):
            continue
        return count
    return 1


def _beside(operand: Operand, output: Operand, view: View) -> View:
    """A view of the operand that broadcasts to the output's."""
    own = padded_view(operand)
    if operand.elements == 1:
        return View(())
    if operand.elements == output.elements:
        same_storage = format_of(operand) is format_of(output) or format_of(operand) is Format.ND
        return view if same_storage else View(view.shape, own.layout)
    if _broadcasts(own.shape, view.shape):
        return own
    if own.layout.format is view.layout.format is Format.NC1HWC0 and _broadcasts(operand.shape, output.shape):
        return View(tuple(1 if dim == 1 else full for dim, full in zip(own.shape, view.shape)), own.layout)
    rank, size = len(view.shape), math.prod(own.shape)
    for axis in sorted(range(rank), key=lambda axis: (abs(view.shape[axis] - size), axis != 1)):
        if abs(view.shape[axis] - size) < 32:  # a value per channel or column, whatever its padding
            return View((view.shape[axis],) + (1,) * (rank - axis - 1))
    if operand.dtype == "UINT8" and operand.elements * 8 >= output.elements:  # a mask of bits
        return View(())
    raise ShapeError(f"the input {list(operand.shape)} does not broadcast to the output {list(output.shape)}")


def _broadcasts(shape: Shape, full: Shape) -> bool:
    return len(shape) <= len(full) and all(dim in (1, whole) for dim, whole in zip(shape[::-1], full[::-1]))


def _by_op(draft: Draft, op: str) -> None:
    """An op of the IR. One that is not pointwise is given the row's inputs as they are."""
    (chain if Trait.POINTWISE in OPS[op].traits else as_listed)(draft, op)


def _unnamed_fusion(draft: Draft) -> None:
    draft.note("the profile does not name its ops: took one for each input")
    chain(draft, "Add")


def _quantize(draft: Draft) -> None:
    """CANN's kernel has its scale as an attribute, and an exported one as an input."""
    if len(draft.inputs) == 1 or draft.attribute("to") is None:
        chain(draft, _CHAINS["AscendQuant"])
    else:
        as_listed(draft, "Quantize", to=draft.dtype(draft.outputs[0]))


def _fill(draft: Draft) -> None:
    output = draft.outputs[0]
    value = draft.take(Operand((), output.dtype, "ND"), weight=True)
    draft.give(draft.apply("Fill", value, shape=padded_view(output).shape), output)


def _range(draft: Draft) -> None:
    """Its scalars may be doubles, which the kernel reads once."""
    output = draft.outputs[0]
    start, step = (draft.take(Operand((), output.dtype, "ND"), weight=True) for _ in range(2))
    draft.give(draft.apply("Range", start, step, count=output.elements), output)


def _where(draft: Draft) -> None:
    output = draft.outputs[0]
    view = padded_view(output)
    condition, a, b, *fused = (draft.take(operand, _beside(operand, output, view)) for operand in draft.inputs)
    _store(draft, draft.apply("Where", condition, a, draft.cast(b, a.dtype)), fused, view)


def _swiglu(draft: Draft) -> None:
    x, output = draft.inputs[0], draft.outputs[0]
    if x.elements == output.elements:
        gate, up = map(draft.take, draft.inputs[:2])
        finish(draft, draft.apply("SwiGlu", gate, up), draft.inputs[2:])
        return
    both = draft.take(x)
    finish(draft, draft.apply("SwiGlu", both, axis=differing_axis(both.shape, padded_view(output).shape)), ())


def _swiglu_gradient(draft: Draft) -> None:
    """Its input was kept since the forward pass, so it is as cold as a weight."""
    gradient, x = draft.take(draft.inputs[0]), draft.take(draft.inputs[1], weight=True)
    draft.give(draft.apply("SwiGluGrad", gradient, x), draft.outputs[0])


def _adam(draft: Draft) -> None:
    """It writes the weight and its two means in place, so a profile may list no outputs."""
    largest = max(draft.inputs, key=lambda x: x.elements)
    node = draft.node("AdamW", [draft.take(largest, weight=True) for _ in range(4)])
    for result in node.outputs:
        draft.give(result, largest)


def _embedding_gradient(draft: Draft) -> None:
    """The table was cleared before, so only the rows are added."""
    rows, table = draft.inputs[0], draft.take(draft.outputs[0])
    count = rows.elements // table.shape[1]
    places, added = draft.take(draft.inputs[1], View((count,))), draft.take(rows, View((count, table.shape[1])))
    draft.give(draft.apply("ScatterUpdate", table, places, added), draft.outputs[0])


BY_FAMILY = {Family.ELEMENTWISE: _by_op}
BY_TYPE: dict[str, Rebuilder] = {
    **{name: partial(chain, op=ops) for name, ops in _CHAINS.items()},
    **dict.fromkeys(("Fill", "FillV2", "Fills", "ZerosLike", "OnesLike", "NLLLossGrad", "OneHot", "Eye"), _fill),
    **dict.fromkeys(("Range", "LinSpace"), _range),
    **dict.fromkeys(("Where", "Select", "SelectV2"), _where),
    "AutomaticBufferFusionOp": _unnamed_fusion,
    "AscendQuant": _quantize,
    **dict.fromkeys(("ApplyAdam", "ApplyAdamW", "ApplyAdamWV2"), _adam),
    "SwiGluGrad": _swiglu_gradient,
    "EmbeddingDenseGrad": _embedding_gradient,
    **dict.fromkeys(("SwiGlu", "ClippedSwiglu", "GeGlu", "Glu"), _swiglu),
}
