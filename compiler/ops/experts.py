"""A mixture of experts: choose each token's experts, sort its rows by expert, multiply in groups, and add them up."""

from itertools import pairwise

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.elementwise import sigmoid
from compiler.ops.linear import MATMUL_DEFAULTS, accumulable, infer_matmul
from compiler.ops.normalisation import softmax
from compiler.ops.quantised import dequantised_weight
from compiler.ops.registry import Array, Family, Op, register
from compiler.ops.rules import require


def _infer_gating(attributes: Attributes, logits: TensorType, bias: TensorType | None = None) -> list[TensorType]:
    require(len(logits.shape) == 2, "it needs logits of the shape [tokens, experts].")
    (tokens, experts), groups, kept = logits.shape, attributes["groups"], attributes["kept_groups"]
    require(attributes["score"] in ("softmax", "sigmoid"), "its score must be softmax or sigmoid.")
    require(0 < kept <= groups and experts % groups == 0, f"it cannot keep {kept} of {groups} groups of its experts.")
    require(0 < attributes["k"] <= experts // groups * kept, f"it cannot choose {attributes['k']} of its experts.")
    require(bias is None or bias.shape == (experts,), "it needs one bias for each expert.")
    return [TensorType(dtype, (tokens, attributes["k"])) for dtype in (logits.dtype, DType.INT32)]


def _best(x: Array, count: int) -> Array:
    return np.argsort(-x, -1, stable=True)[..., :count]


def _gating(attributes: Attributes, logits: Array, bias: Array | None = None) -> tuple[Array, Array]:
    scores = softmax(logits, (1,)) if attributes["score"] == "softmax" else sigmoid(logits)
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
    rows = TensorType(x.dtype, (x.shape[0] * experts.shape[1], x.shape[1]))
    return [rows, TensorType(DType.INT32, experts.shape), TensorType(DType.INT32, (attributes["count"],))]


def _route(attributes: Attributes, x: Array, experts: Array) -> tuple[Array, Array, Array]:
    count, keys = attributes["count"], experts.ravel() - attributes["first"]
    local = (keys >= 0) & (keys < count)
    order = np.argsort(np.where(local, keys, count), stable=True)
    rows = np.where(local[order, None], x[order // experts.shape[1]], 0)
    places = np.where(local, np.argsort(order), -1).reshape(experts.shape)
    return rows, places, np.bincount(keys[local], minlength=count)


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


# It gives each token's `k` shares and experts. A bias steers the choice, but not the shares. Experts lie in `groups`,
# of which each token keeps those whose `group_best` highest scores add up to most.
_GATING = {"score": "softmax", "groups": 1, "kept_groups": 1, "group_best": 2, "renormalise": False, "scale": 1.0}
register(Op("MoeGating", Family.ROUTING, _infer_gating, _gating, "MoeGatingTopK", defaults=_GATING))
# This chip holds `count` experts from the `first`, out of all `experts` (0 if there are no others). It gives the rows
# sorted by expert and then zeros, the place of each token's k rows (-1 for other chips' experts), and the group sizes.
register(Op("MoeRoute", Family.ROUTING, _infer_route, _route, "MoeInitRoutingV3", defaults={"first": 0, "experts": 0}))
# Each token's rows, times their shares, added up with any further inputs that have the result's shape.
# `local_share` changes timing only: it is the share of places that are not -1.
register(
    Op("MoeUnpermute", Family.ROUTING, _infer_unpermute, _unpermute, "MoeTokenUnpermute", defaults={"local_share": 1.0})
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
    )
)
