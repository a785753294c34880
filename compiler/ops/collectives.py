"""Ops that move data between ranks. A graph is one rank's, and `group` lists the ranks that take part.

A value function is given every member's operands, in the group's order, and its own place among them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.errors import ModelError
from compiler.ir import Attributes, DType, Graph, Node, Tensor, TensorType
from compiler.ops.backward import Call, Rule, Value, each_input
from compiler.ops.registry import OPS, Array, Family, Op, Trait, evaluate, infer, register
from compiler.ops.rules import check_axes, require, with_dim

Offers = Sequence[Sequence[Array]]
_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod}


def is_collective(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].family is Family.COLLECTIVE


def exchange(nodes: Sequence[Node], offers: Offers, place: int) -> list[Array]:
    """One member's results, from every member's node and operands. Of a Send and its Receive, the Send comes first."""
    node = nodes[place]
    return evaluate(node.op, {**node.attributes, "nodes": nodes, "offers": offers, "place": place}, offers[place])


def make_room_for_any_routing(graph: Graph) -> None:
    """Experts are timed with an even share of the tokens. Real values may bring all of them to one rank."""
    changed: set[Tensor] = set()
    for node in graph.nodes:
        if node.op in ("MoeDispatch", "MoeAllToAll"):
            sent = node.input(1 if node.op == "MoeDispatch" else 0)
            most = len(node.attributes["group"]) * (sent.elements if node.op == "MoeDispatch" else sent.shape[0])
            node.attributes = {**node.attributes, "rows": most}
        elif changed.isdisjoint(node.operands):
            continue
        types = infer(node.op, node.attributes, [x.type if x else None for x in node.inputs])
        for y, (_, shape) in zip(node.outputs, types):
            if shape != y.shape:
                y.shape = shape
                changed.add(y)


def _register(
    name: str,
    cann_type: str,
    rule: Callable[..., Any],
    value: Callable[..., Any],
    gradient: Rule | None = None,
    **defaults: Any,
) -> None:
    def across_ranks(attributes: Attributes, *own: Array) -> Any:
        if "offers" not in attributes:
            raise ModelError(f"{name} needs the values of other ranks. Compile its graph with npusim.compile.")
        offers = [[_wide(x) for x in offer] for offer in attributes["offers"]]
        return value(attributes, offers, attributes["place"])

    register(
        Op(
            name,
            Family.COLLECTIVE,
            rule,
            across_ranks,
            cann_type,
            traits=Trait.STATEFUL,
            defaults=defaults,
            gradient=gradient,
        )
    )


def _wide(x: Array) -> Array:
    return x.astype(np.float32) if DType.of(x.dtype).is_float and x.itemsize < 4 else x


def _is_rank(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _size(attributes: Attributes) -> int:
    group = attributes["group"]
    require(isinstance(group, tuple) and group and all(map(_is_rank, group)), "its group must list ranks, from 0.")
    require(list(group) == sorted(set(group)), "its group must list each rank once, in rising order.")
    return len(group)


def _firsts(offers: Offers) -> list[Array]:
    return [offer[0] for offer in offers]


def _infer_all_reduce(attributes: Attributes, x: TensorType) -> TensorType:
    _size(attributes)
    require(attributes["reduction"] in _REDUCTIONS, f"its reduction must be one of {', '.join(_REDUCTIONS)}.")
    return x


def _reduced(attributes: Attributes, offers: Offers, place: int) -> Array:
    return np.asarray(_REDUCTIONS[attributes["reduction"]](_firsts(offers), axis=0))


def _infer_all_gather(attributes: Attributes, x: TensorType) -> TensorType:
    (axis,) = check_axes((attributes["axis"],), len(x.shape))
    return TensorType(x.dtype, with_dim(x.shape, axis, x.shape[axis] * _size(attributes)))


def _share(attributes: Attributes, x: TensorType, axis: int) -> int:
    check_axes((axis,), len(x.shape))
    size = _size(attributes)
    require(not int(x.shape[axis]) % size, f"the {x.shape[axis]} of its axis {axis} do not divide among {size} ranks.")
    return x.shape[axis] // size


def _infer_reduce_scatter(attributes: Attributes, x: TensorType) -> TensorType:
    _infer_all_reduce(attributes, x)
    return TensorType(x.dtype, with_dim(x.shape, attributes["axis"], _share(attributes, x, attributes["axis"])))


def _infer_all_to_all(attributes: Attributes, x: TensorType) -> TensorType:
    sent, received = attributes["sent"], attributes["received"]
    if not sent and not received:
        _share(attributes, x, 0)
        return x
    require(len(sent) == len(received) == _size(attributes), "`sent` and `received` need a count for each rank.")
    require(all(map(_is_rank, (*sent, *received))), "its counts must be whole numbers of 0 or more.")
    require(x.shape and sum(sent) == x.shape[0], "the counts in `sent` must add up to its first axis.")
    return TensorType(x.dtype, with_dim(x.shape, 0, sum(received)))


def _all_to_all(attributes: Attributes, offers: Offers, place: int) -> Array:
    if not attributes["sent"]:
        return np.concatenate([np.split(x, len(offers))[place] for x in _firsts(offers)])
    starts = [sum(node.attributes["sent"][:place]) for node in attributes["nodes"]]
    runs = zip(_firsts(offers), starts, attributes["received"])
    return np.concatenate([x[start : start + count] for x, start, count in runs])


def _infer_broadcast(attributes: Attributes, x: TensorType) -> TensorType:
    _size(attributes)
    require(attributes["root"] in attributes["group"], "its root must be in its group.")
    return x


def _infer_send(attributes: Attributes, x: TensorType) -> TensorType:
    require(_is_rank(attributes["peer"]), "its peer must be a rank, from 0.")
    return TensorType(DType.UINT8, (0,))


def _infer_receive(attributes: Attributes) -> TensorType:
    require(_is_rank(attributes["peer"]), "its peer must be a rank, from 0.")
    return TensorType(attributes["dtype"], tuple(attributes["shape"]))


def _infer_dispatch(attributes: Attributes, x: TensorType, experts: TensorType) -> list[TensorType]:
    require(len(x.shape) == len(experts.shape) == 2, "it needs rows [tokens, hidden] and experts [tokens, k].")
    require(_size(attributes) and attributes["count"] > 0, "each rank must hold an expert or more.")
    rows = attributes["rows"] or x.shape[0] * experts.shape[1]
    sent_as, sizes = attributes["sent_as"], TensorType(DType.INT32, (attributes["count"],))
    scales = [TensorType(DType.FP32, (rows, 1))] if sent_as else []
    return [TensorType(sent_as or x.dtype, (rows, x.shape[1])), sizes, *scales]


def _arrivals(experts: Array, count: int, place: int) -> Array:
    """Which of all ranks' choices, laid end to end, come to one rank. They are in the order of its experts."""
    own = np.flatnonzero(experts // count == place)
    return own[np.argsort(experts[own], stable=True)]


def _padded(x: Array, rows: int, fill: int = 0) -> Array:
    return np.pad(x, [(0, rows - len(x)), (0, 0)], constant_values=fill)


def _dispatch(attributes: Attributes, offers: Offers, place: int) -> tuple[Array, ...]:
    x, experts = (np.concatenate(side) for side in zip(*offers))
    count = attributes["count"]
    arrivals = _arrivals(experts.ravel(), count, place)
    rows = _padded(x[arrivals // experts.shape[1]], attributes["rows"] or offers[place][1].size)
    scales: list[Array] = []
    if attributes["sent_as"]:
        rows, *scales = evaluate("DynamicQuantize", {"axes": (1,), "to": attributes["sent_as"]}, [rows])
    return rows, np.bincount(experts.ravel()[arrivals] % count, minlength=count), *scales


def _infer_combine(attributes: Attributes, rows: TensorType, experts: TensorType, *shares: TensorType) -> TensorType:
    require(len(rows.shape) == len(experts.shape) == 2, "it needs rows [slots, hidden] and experts [tokens, k].")
    require(_size(attributes) and attributes["count"] > 0, "each rank must hold an expert or more.")
    return TensorType(rows.dtype, (experts.shape[0], rows.shape[1]))


def _combine(attributes: Attributes, offers: Offers, place: int) -> Array:
    experts = np.concatenate([offer[1] for offer in offers])
    results = np.zeros((experts.size, offers[0][0].shape[1]), offers[0][0].dtype)
    for other, rows in enumerate(_firsts(offers)):
        arrivals = _arrivals(experts.ravel(), attributes["count"], other)
        results[arrivals] = rows[: len(arrivals)]
    _, own, *shares = offers[place]
    start = sum(len(offer[1]) for offer in offers[:place])
    returned = results.reshape(*experts.shape, -1)[start : start + len(own)]
    return np.asarray((returned * shares[0][..., None] if shares else returned).sum(1))


def _infer_sorted_rows(attributes: Attributes, rows: TensorType, sizes: TensorType) -> list[TensorType]:
    require(len(rows.shape) == 2 and len(sizes.shape) == 1, "it needs rows [slots, hidden] and a size for each expert.")
    _share(attributes, sizes, 0)
    count = attributes["rows"] or rows.shape[0]
    return [TensorType(rows.dtype, (count, rows.shape[1])), TensorType(DType.INT32, (count, 1))]


def _sorted_rows(attributes: Attributes, offers: Offers, place: int) -> tuple[Array, Array]:
    experts = np.concatenate([np.repeat(np.arange(len(sizes)), sizes) for _, sizes in offers])
    count, room = len(offers[0][1]) // len(offers), attributes["rows"] or len(offers[place][0])
    own = experts // count == place
    return _padded(np.concatenate(_firsts(offers))[own], room), _padded(experts[own, None] % count, room, -1)


def _rows_back(attributes: Attributes, offers: Offers, place: int) -> Array:
    sent = np.array([sizes.reshape(len(offers), -1).sum(1) for _, sizes in offers])
    runs = zip(_firsts(offers), sent[:place].sum(0), sent[place])
    return np.concatenate([rows[start : start + count] for rows, start, count in runs])


def _answered_by(op: str, *keys: str) -> Rule:
    """A rank's gradient is its term of a sum over all ranks, so a collective's gradient is its mirror image."""

    def rule(call: Call, dy: Value) -> Value:
        require(call.attributes.get("reduction", "sum") == "sum", "only a sum has a gradient rule.")
        return call.op(op, dy, **{key: call.attributes[key] for key in ("group", *keys)})

    return each_input(rule)


def _all_to_all_gradient(call: Call, dy: Value) -> list[Value]:
    group, sent, received = (call.attributes[key] for key in ("group", "sent", "received"))
    return [call.op("AllToAll", dy, group=group, sent=received, received=sent)]


def _sorted_rows_gradient(call: Call, dy: Value, _: None) -> list[Value]:
    return [call.op("MoeAllToAllBack", dy, call.input(1), group=call.attributes["group"], rows=call.type(0).shape[0])]


def _rows_back_gradient(call: Call, dy: Value) -> list[Value]:
    return [call.op("MoeAllToAll", dy, call.input(1), group=call.attributes["group"], rows=call.type(0).shape[0])[0]]


_register("AllReduce", "hcom_allReduce_", _infer_all_reduce, _reduced, _answered_by("AllReduce"), reduction="sum")
_register(
    "AllGather",
    "hcom_allGather_",
    _infer_all_gather,
    lambda attributes, offers, place: np.concatenate(_firsts(offers), attributes["axis"]),
    _answered_by("ReduceScatter", "axis"),
    axis=0,
)
_register(
    "ReduceScatter",
    "hcom_reduceScatter_",
    _infer_reduce_scatter,
    lambda a, offers, place: np.split(_reduced(a, offers, place), len(offers), a["axis"])[place],
    _answered_by("AllGather", "axis"),
    axis=0,
    reduction="sum",
)
# Along the first axis: equal shares, or `sent` rows to each member and `received` from each.
_register("AllToAll", "hcom_alltoall_", _infer_all_to_all, _all_to_all, _all_to_all_gradient, sent=(), received=())
_register("Broadcast", "hcom_broadcast_", _infer_broadcast, lambda a, offers, _: offers[a["group"].index(a["root"])][0])
# The result of a Send is empty. It is there for other nodes to wait for.
_register("Send", "hcom_send_", _infer_send, lambda *_: np.zeros(0, np.uint8))
_register("Receive", "hcom_receive_", _infer_receive, lambda _, offers, place: offers[0][0], dtype=DType.FP16)

# Each member holds `count` experts. A dispatch takes tokens and their experts, and gives the rows that come to this
# rank, sorted by expert, with the size of each group. It has room for `rows`, by default as many as it sends.
# With `sent_as`, rows cross the links quantised to that dtype, and it gives the scale of each as well.
_register("MoeDispatch", "MoeDistributeDispatch", _infer_dispatch, _dispatch, rows=0, sent_as=None)
# The way back: it takes the experts' results, the experts as dispatched and optionally their shares.
_register("MoeCombine", "MoeDistributeCombine", _infer_combine, _combine)
# For rows that are sorted by expert already, with the sizes of all experts' groups. It gives the rows that come to this
# rank, sender by sender, and each one's expert here, or -1. Its `sent_as` changes timing only.
_register(
    "MoeAllToAll", "hcom_alltoallv_", _infer_sorted_rows, _sorted_rows, _sorted_rows_gradient, rows=0, sent_as=None
)
# Returns their results. It takes the same sizes, and `rows` is how many were sent.
_register(
    "MoeAllToAllBack",
    "hcom_alltoallv_",
    lambda a, rows, sizes: _infer_sorted_rows({"group": a["group"], "rows": a["rows"]}, rows, sizes)[0],
    _rows_back,
    _rows_back_gradient,
)
