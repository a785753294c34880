"""A mixture of experts: choose each token's experts, sort its rows by expert, multiply in groups, and add them up."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from compiler.ir import Attributes, Constant, DType, TensorType
from compiler.ops.backward import Call, Value
from compiler.ops.elementwise import sigmoid
from compiler.ops.linear import MATMUL_DEFAULTS, accumulable, infer_matmul
from compiler.ops.normalisation import softmax
from compiler.ops.quantised import dequantised_weight
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import require

_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": lambda logits: softmax(logits, (1,)),
    "sigmoid": sigmoid,
    "sqrtsoftplus": lambda logits: np.sqrt(np.logaddexp(logits, 0)),
}


def _infer_gating(attributes: Attributes, logits: TensorType, bias: TensorType | None = None) -> list[TensorType]:
    require(len(logits.shape) == 2, "it needs logits of the shape [tokens, experts].")
    (tokens, experts), groups, kept = logits.shape, attributes["groups"], attributes["kept_groups"]
    require(attributes["score"] in _SCORES, f"its score must be one of {', '.join(_SCORES)}.")
    require(0 < kept <= groups and experts % groups == 0, f"it cannot keep {kept} of {groups} groups of its experts.")
    require(0 < attributes["k"] <= experts // groups * kept, f"it cannot choose {attributes['k']} of its experts.")
    require(bias is None or bias.shape == (experts,), "it needs one bias for each expert.")
    return [TensorType(dtype, (tokens, attributes["k"])) for dtype in (logits.dtype, DType.INT32)]


def _best(x: Array, count: int) -> Array:
    return np.argsort(-x, -1, stable=True)[..., :count]


def _gating(attributes: Attributes, logits: Array, bias: Array | None = None) -> tuple[Array, Array]:
    scores = _SCORES[attributes["score"]](logits)
    grouped = (scores if bias is None else scores + bias).reshape(len(scores), attributes["groups"], -1)
    merits = np.sort(grouped)[..., -attributes["group_best"] :].sum(2)
    kept = np.zeros(merits.shape, bool)
    np.put_along_axis(kept, _best(merits, attributes["kept_groups"]), True, 1)
    experts = _best(np.where(kept[..., None], grouped, -np.inf).reshape(scores.shape), attributes["k"])
    shares = np.take_along_axis(scores, experts, 1)
    if attributes["renormalise"]:
        shares = shares / (shares.sum(1, keepdims=True) + 1e-20)
    return shares * attributes["scale"], experts


def _infer_route(attributes: Attributes, x: TensorType, experts: TensorType) -> list[TensorType]:
    require(len(x.shape) == len(experts.shape) == 2, "it needs rows [tokens, hidden] and experts [tokens, k].")
    require(int(x.shape[0]) == int(experts.shape[0]), "its rows and its experts differ in tokens.")
    rows = TensorType(x.dtype, (attributes.get("rows") or x.shape[0] * experts.shape[1], x.shape[1]))
    return [rows, TensorType(DType.INT32, experts.shape), TensorType(DType.INT32, (attributes["count"],))]


def _route(attributes: Attributes, x: Array, experts: Array) -> tuple[Array, Array, Array]:
    count, keys = attributes["count"], experts.ravel() - attributes["first"]
    local = (keys >= 0) & (keys < count)
    order = np.argsort(np.where(local, keys, count), stable=True)
    rows = np.where(local[order, None], x[order // experts.shape[1]], 0)
    places = np.where(local, np.argsort(order), -1).reshape(experts.shape)
    return rows[: attributes.get("rows") or None], places, np.bincount(keys[local], minlength=count)


def _infer_unpermute(attributes: Attributes, rows: TensorType, places: TensorType, *shares: object) -> TensorType:
    require(len(rows.shape) == len(places.shape) == 2, "it needs rows [slots, hidden] and places [tokens, k].")
    return TensorType(rows.dtype, (places.shape[0], rows.shape[1]))


def _unpermute(
    attributes: Attributes, rows: Array, places: Array, shares: Array | None = None, *residuals: Array
) -> Array:
    fetched = np.where(places[..., None] >= 0, rows[places], 0)
    return (fetched if shares is None else fetched * shares[..., None]).sum(1) + sum(residuals)


def _infer_grouped(
    attributes: Attributes, x: TensorType, w: TensorType, sizes: TensorType, *vectors: object
) -> TensorType:
    require(len(x.shape) == 2 and len(w.shape) == 3, "it needs rows [rows, K] and weights [groups, K, N].")
    require(sizes.shape == w.shape[:1], f"it needs {w.shape[0]} group sizes.")
    require(len(attributes["loads"]) in (0, w.shape[0]), f"its loads must list {w.shape[0]} groups.")
    require(attributes["skew"] >= 0, "its skew cannot be negative.")
    return infer_matmul(attributes, x, TensorType(w.dtype, w.shape[1:]))


def _grouped_matmul(attributes: Attributes, x: Array, w: Array, sizes: Array, *vectors: Array | None) -> Array:
    scale, bias, row_scale = (*vectors, None, None, None)[:3]
    x, transposed = accumulable(x.mT if attributes["transpose_a"] else x), attributes["transpose_b"]
    y = np.zeros((len(x), w.shape[1 if transposed else 2]), x.dtype)
    for group, (start, end) in enumerate(pairwise([0, *np.cumsum(sizes)])):
        if start < end:
            weight = accumulable(w[group]) if scale is None else dequantised_weight(attributes, w[group], scale[group])
            y[start:end] = x[start:end] @ (weight.mT if transposed else weight)
            y[start:end] *= 1 if row_scale is None else row_scale[start:end].reshape(-1, 1)
            y[start:end] += 0 if bias is None else bias[group]
    return y


def _gating_gradient(attributes: Attributes, dy: Array, logits: Array, experts: Array) -> Array:
    is_softmax = attributes["score"] == "softmax"
    scores = softmax(logits, (1,)) if is_softmax else sigmoid(logits)
    chosen, dy = np.take_along_axis(scores, experts, 1), dy * attributes["scale"]
    if attributes["renormalise"]:
        total = chosen.sum(1, keepdims=True) + 1e-20
        dy = (dy - (dy * chosen / total).sum(1, keepdims=True)) / total
    spread = np.zeros_like(scores)
    np.put_along_axis(spread, experts, dy, 1)
    return scores * (spread - ((spread * scores).sum(1, keepdims=True) if is_softmax else spread * scores))


def _gating_rule(call: Call, dy: Value, _: None) -> list[Value]:
    attributes = {key: call.attributes[key] for key in ("score", "renormalise", "scale")}
    return [call.op("MoeGatingGrad", dy, call.input(0), call.output(1), **attributes)]


def _route_rule(call: Call, dy: Value, *_: None) -> list[Value]:
    share = call.attributes["count"] / (call.attributes["experts"] or call.attributes["count"])
    return [call.op("MoeUnpermute", dy, call.output(1), local_share=share)]


def _infer_unpermute_gradients(
    attributes: Attributes, dy: TensorType, places: TensorType, *weighed: TensorType
) -> list[TensorType]:
    return [TensorType(dy.dtype, (attributes["rows"], dy.shape[1])), *weighed[1:]]


def _unpermute_gradients(attributes: Attributes, dy: Array, places: Array, *weighed: Array) -> list[Array]:
    (tokens, slots), result = np.nonzero(places >= 0), np.zeros((attributes["rows"], dy.shape[1]), dy.dtype)
    result[places[tokens, slots]] = dy[tokens] * (weighed[1][tokens, slots, None] if weighed else 1)
    if not weighed:
        return [result]
    return [result, np.where(places >= 0, (weighed[0][places] * dy[:, None]).sum(2), 0)]


def _unpermute_rule(call: Call, dy: Value) -> list[Value]:
    weighed = [call.input(0), call.input(2)] if call.given > 2 else []
    made = call.op("MoeUnpermuteGrad", dy, call.input(1), *weighed, rows=call.type(0).shape[0])
    return [made[0], None, made[1], *[dy] * (call.given - 3)] if weighed else [made]


def _infer_group_products(attributes: Attributes, a: TensorType, b: TensorType, sizes: TensorType) -> TensorType:
    require(len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[0], "it needs as many rows in both operands.")
    return TensorType(attributes["out_dtype"] or a.dtype, (sizes.shape[0], a.shape[1], b.shape[1]))


def _group_products(attributes: Attributes, a: Array, b: Array, sizes: Array) -> Array:
    return np.stack([a[start:end].T @ b[start:end] for start, end in pairwise([0, *np.cumsum(sizes)])])


def _grouped_rule(call: Call, dy: Value) -> list[Value]:
    attributes, sizes = call.attributes, call.input(2)
    gradients = [None] * 5
    if call.wants(0):
        turned = {**attributes, "transpose_b": not attributes["transpose_b"]}
        gradients[0] = call.op("GroupedMatMul", dy, call.input(1), sizes, **turned)
    if call.wants(1):
        operands = (dy, call.input(0)) if attributes["transpose_b"] else (call.input(0), dy)
        gradients[1] = call.op("GroupedMatMulGrad", *operands, sizes)
    if call.wants(4):
        ones = call.op("Fill", Constant.of(1, dy.dtype), shape=(dy.shape[0], 1))
        gradients[4] = call.op("GroupedMatMulGrad", ones, dy, sizes).reshape(call.type(4).shape)
    return gradients


# It gives each token's `k` shares and experts. A bias steers the choice, but not the shares. Experts lie in `groups`,
# of which each token keeps those whose `group_best` highest scores add up to most.
_GATING = {"score": "softmax", "groups": 1, "kept_groups": 1, "group_best": 2, "renormalise": False, "scale": 1.0}
register(
    Op("MoeGating", Family.ROUTING, _infer_gating, _gating, "MoeGatingTopK", defaults=_GATING, gradient=_gating_rule)
)
# From the gradient of the shares, the logits and the chosen experts.
register(
    Op(
        "MoeGatingGrad",
        Family.ELEMENTWISE,
        lambda _, dy, logits, experts: logits,
        _gating_gradient,
        mix=Mix(unary=2, binary=5, exp=1, div=1, fp32=True),
        defaults={key: _GATING[key] for key in ("score", "renormalise", "scale")},
    )
)
# This chip holds `count` experts from the `first`, out of all `experts` (0 if there are no others). It gives the rows
# sorted by expert and then zeros, the place of each token's k rows (-1 for other chips' experts), and the group sizes.
# With `rows`, the result has room for only so many.
_HELD = {"first": 0, "experts": 0}
register(Op("MoeRoute", Family.ROUTING, _infer_route, _route, "MoeInitRoutingV3", defaults=_HELD, gradient=_route_rule))
# Each token's rows, times their shares, added up with any further inputs that have the result's shape.
# `local_share` changes timing only: it is the share of places that are not -1.
register(
    Op(
        "MoeUnpermute",
        Family.ROUTING,
        _infer_unpermute,
        _unpermute,
        "MoeTokenUnpermute",
        defaults={"local_share": 1.0},
        gradient=_unpermute_rule,
    )
)
# From the gradient of its result and the places, to that of its `rows`. Given the rows and the shares, also theirs.
register(
    Op("MoeUnpermuteGrad", Family.ROUTING, _infer_unpermute_gradients, _unpermute_gradients, "MoeTokenUnpermuteGrad")
)
# Consecutive runs of rows, one for each group, meet that group's weights. Rows past the last run give zeros. The
# optional inputs are each group's weight scales (laid out as for WeightQuantMatMul) and biases, and each row's scale.
# Group sizes are data, so timing goes by attributes: `loads`, the rows of each group, or else what is to be expected
# when `tokens` (by default, one a row) each choose `active` of all `experts` (by default, the groups) at random.
# A `skew` of s makes the nth most popular expert n^s times less popular than the first.
_LOADS = {"loads": (), "tokens": 0, "active": 1, "experts": 0, "skew": 0.0}
register(
    Op(
        "GroupedMatMul",
        Family.MATMUL,
        _infer_grouped,
        _grouped_matmul,
        "GroupedMatmul",
        defaults={**MATMUL_DEFAULTS, "group_size": 0, **_LOADS},
        gradient=_grouped_rule,
    )
)
# For each group, its rows of the first operand, transposed, times its rows of the second. Groups are timed as equal.
register(
    Op(
        "GroupedMatMulGrad",
        Family.MATMUL,
        _infer_group_products,
        _group_products,
        "GroupedMatmul",
        defaults={**MATMUL_DEFAULTS, "transpose_a": True},
    )
)
