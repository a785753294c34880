"""The kernels of a mixture of experts."""

import math
from itertools import pairwise

from compiler.errors import ShapeError
from compiler.ir import ND, DType, Format, Node, Shape, Tensor, TensorType
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View, dtype_of, format_of, native_layout, padded_view
from npusim.silicon.replay.rebuilders.elementwise import finish
from npusim.silicon.replay.rebuilders.matmul import matrices


def _as_rows(operand: Operand) -> View:
    return View((math.prod(operand.shape[:-1]), operand.shape[-1]))


def _unlisted(draft: Draft, shape: Shape, dtype: str = "INT32") -> Tensor:
    """An operand that the kernel needs, whether or not the row shows it."""
    return draft.take(Operand(shape, dtype, "ND"))


def _gating(draft: Draft) -> None:
    logits, shares = draft.take(draft.inputs[0], _as_rows(draft.inputs[0])), draft.outputs[0]
    biases = [
        draft.take(x, weight=True) for x in draft.inputs[1:2] if x.shape == logits.shape[1:] and x.dtype != "BOOL"
    ]
    groups = int(draft.attribute("groups", "group_count", default=1))
    kept = int(draft.attribute("kept_groups", "k_group", default=groups))
    node = draft.node("MoeGating", [logits, *biases], k=shares.shape[-1], groups=groups, kept_groups=kept)
    node.outputs[0].dtype = draft.dtype(shares)
    draft.give(node.outputs[0], shares)


def _route(draft: Draft) -> None:
    x = draft.take(draft.inputs[0], _as_rows(draft.inputs[0]))
    slots, rows = draft.inputs[1].elements, draft.outputs[0]
    listed = [y.elements for y in draft.outputs[1:] if len(y.shape) == 1 and y.elements != slots]
    count = int(draft.attribute("count", default=listed[0] if listed else 1))
    experts = int(draft.attribute("experts", "expert_num", default=0))
    chosen = draft.take(draft.inputs[1], View((x.shape[0], slots // x.shape[0])))
    node = draft.node("MoeRoute", [x, chosen], count=count, experts=max(count, experts))
    node.outputs[0].dtype, node.outputs[0].shape = (
        draft.dtype(rows),
        _as_rows(rows).shape,
    )  # it may quantise or drop rows
    draft.give(node.outputs[0], rows)


def _unpermute(draft: Draft) -> None:
    """MoeFinalizeRouting may also add one or two residuals to each token, and its expert's bias to each row."""
    rows, *others = draft.inputs
    result = draft.outputs[0]
    tokens, hidden = _as_rows(result).shape
    indices = next(x for x in others if not dtype_of(x).is_float)
    shape = View((tokens, indices.elements // tokens))
    floats = [x for x in others if dtype_of(x).is_float]
    shares = [draft.take(x, shape) for x in floats if x.elements == indices.elements and x.shape[-1] != hidden]
    addends = [draft.take(x, _as_rows(x)) for x in floats if x.shape[-1] == hidden]
    inputs = [draft.take(rows, _as_rows(rows)), draft.take(indices, shape), next(iter(shares), None), *addends]
    share = min(1.0, float(draft.attribute("local_share", default=1)))
    draft.give(draft.apply("MoeUnpermute", *inputs, local_share=share), result)


def _unpermute_gradient(draft: Draft) -> None:
    """CANN's order is the rows, the tokens' gradient, the places and the shares."""
    rows, dy, indices, *shares = draft.inputs
    tokens = _as_rows(dy).shape[0]
    shape = View((tokens, indices.elements // tokens))
    inputs = [draft.take(dy, _as_rows(dy)), draft.take(indices, shape)]
    inputs += [draft.take(rows, _as_rows(rows)), draft.take(shares[0], shape)] if shares else []
    node = draft.node("MoeUnpermuteGrad", inputs, rows=_as_rows(rows).shape[0])
    for result, operand in zip(node.outputs, draft.outputs):
        draft.give(result, operand, View(result.shape))


def _grouped_product(draft: Draft, x: Tensor, weights: Tensor, result: TensorType, **attributes: object) -> Node:
    """Quantised weights come with scales for their columns, and quantised rows with their own."""
    experts, (rows, columns) = weights.shape[0], result.shape
    vectors: list[Tensor | None] = []
    if not weights.dtype.is_float or weights.dtype.bits < 16:
        vectors = [_unlisted(draft, (experts, columns), "FLOAT")]
    if x.dtype.bits <= 8 and result.dtype.is_float:
        vectors += [None, _unlisted(draft, (rows,), "FLOAT")]
    return draft.declare("GroupedMatMul", [x, weights, _unlisted(draft, (experts,)), *vectors], [result], **attributes)


def _loads(draft: Draft, experts: int) -> dict[str, object]:
    if ends := draft.integers("group_list"):
        sizes = tuple(end - start for start, end in pairwise((0, *ends)))
        loads = ends if int(draft.attribute("group_list_type", default=0)) or min(sizes) < 0 else sizes
        if len(loads) != experts:
            raise ShapeError(f"its group_list has {len(loads)} entries for {experts} experts")
        return {"loads": loads}
    draft.note("rows taken as routed to the experts at random")
    return {}


def _stack(weights: Operand) -> int:
    if len(shape := padded_view(weights).shape) != 3:
        raise ShapeError("only one input with one stack of expert weights is modelled")
    return shape[0]


def _grouped(draft: Draft) -> None:
    loads = _loads(draft, _stack(draft.inputs[1]))
    a, b, attributes, result, _ = matrices(draft)
    node = _grouped_product(draft, a, b, TensorType(draft.dtype(draft.outputs[0]), result.shape), **attributes, **loads)
    finish(draft, node.outputs[0], (), result)


def _gate(draft: Draft, both: Tensor, quantised: bool) -> Tensor:
    gated = draft.apply("SwiGlu", both, axis=1)
    return draft.apply("DynamicQuantize", gated, axes=(1,), to=DType.INT8) if quantised else gated


def _grouped_swiglu(draft: Draft) -> None:
    """On chips whose kernel takes only blocked weights, a call with plain ones converts them first."""
    x, stack = draft.take(draft.inputs[0]), draft.inputs[1]
    loads, weights = _loads(draft, _stack(stack)), draft.take(stack, weight=True)
    if format_of(stack) is Format.ND and not draft.chip.features.register_vector:
        weights = draft.apply("TransData", weights)
        weights.layout = native_layout(Format.FRACTAL_NZ, weights.dtype)
        draft.next_kernel()
    result = TensorType(DType.FP16, (x.shape[0], 2 * draft.outputs[0].shape[-1]))
    node = _grouped_product(draft, x, weights, result, transpose_b=weights.shape[1] != x.shape[1], **loads)
    gated = _gate(draft, node.outputs[0], True)
    gated.dtype = draft.dtype(draft.outputs[0])
    draft.give(gated, draft.outputs[0])


def _layer(draft: Draft) -> None:
    """Not a kernel, but a benchmark's experts: sorted rows go through both products, and back to their tokens."""
    (tokens, hidden), dtype = draft.inputs[0].shape, draft.dtype(draft.outputs[0])
    up, down = (draft.take(x, weight=True) for x in draft.inputs[1:3])
    local, active = up.shape[0], int(draft.attribute("topk"))
    experts, quantised = int(draft.attribute("experts", default=local)), not up.dtype.is_float
    routing = {"tokens": tokens, "active": active, "experts": experts}
    count = math.ceil(tokens * active * local / experts)
    rows = draft.take(draft.inputs[0], View((count, hidden)))
    if quantised:
        rows = draft.apply("TensorMove", rows)
        draft.next_kernel()
        rows = draft.apply("DynamicQuantize", rows, axes=(1,), to=DType.INT8)
        draft.next_kernel()
    rows = _grouped_product(draft, rows, up, TensorType(dtype, (count, up.shape[2])), **routing).outputs[0]
    draft.next_kernel()
    rows = _gate(draft, rows, quantised)
    draft.next_kernel()
    rows = _grouped_product(draft, rows, down, TensorType(dtype, (count, hidden)), **routing).outputs[0]
    draft.next_kernel()
    if local < experts:  # zeros stand for the rows of other chips' experts
        draft.apply("TensorMove", rows)
        draft.next_kernel()
        rows = draft.apply("Fill", _unlisted(draft, (), draft.outputs[0].dtype), shape=(tokens * active, hidden))
        draft.next_kernel()
    places, shares = (_unlisted(draft, (tokens, active), kind) for kind in ("INT32", draft.outputs[0].dtype))
    draft.give(draft.apply("MoeUnpermute", rows, places, shares), draft.outputs[0], View((tokens, hidden), ND))


BY_FAMILY: dict[object, Rebuilder] = {}
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("MoeGatingTopK", "MoeGatingTopKSoftmax"), _gating),
    **dict.fromkeys(("MoeInitRouting", "MoeInitRoutingQuant", "MoeInitRoutingCustom", "MoeTokenPermute"), _route),
    **dict.fromkeys(("MoeTokenUnpermute", "MoeFinalizeRouting"), _unpermute),
    "MoeTokenUnpermuteGrad": _unpermute_gradient,
    "GroupedMatmul": _grouped,
    **dict.fromkeys(("GroupedMatmulSwigluQuant", "GroupedMatmulSwigluQuantWeightNzTensorList"), _grouped_swiglu),
    "MoeLayer": _layer,
}
