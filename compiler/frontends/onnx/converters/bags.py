"""PyTorch's EmbeddingBag, which both of its exporters write as a Loop with one turn for each bag."""

from collections.abc import Iterator
from typing import Any

from onnx import GraphProto, NodeProto

from compiler.frontends.onnx.call import Call
from compiler.ir import DType, Tensor

_REDUCTIONS = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceSum": "sum"}
_GLUE = ("Constant", "Cast", "CastLike", "Identity", "Reshape", "Unsqueeze")


def embedding_bag(call: Call) -> tuple[Any, ...] | None:
    """The Loop's outputs, if it is one."""
    body = call.get("body")
    steps = [node for node in body.node if node.op_type not in _GLUE]
    return _gathering_in_each_turn(call, body, steps) or _over_gathered_rows(call, body, steps)


def _gathering_in_each_turn(call: Call, body: GraphProto, steps: list[NodeProto]) -> tuple[Any, ...] | None:
    """The TorchScript exporter's: look up a bag's start and end, slice the indices, gather, weigh and reduce."""
    *ops, last = [node.op_type for node in steps] or [""]
    lookups = ["Gather", "Gather", "Slice", "Gather"]
    if ops not in (lookups, [*lookups, "Slice", "Mul"]) or last not in _REDUCTIONS or len(call.inputs) != 2:
        return None
    starts, ends, indices, table, *weights = (call.frame.scope.get(node.input[0]) for node in steps[:5][: len(ops)])
    by_turn = all(node.input[1] == body.input[0].name for node in steps[:2])
    chained = steps[3].input[1] == steps[2].output[0] and steps[-1].input[0] == steps[-2].output[0]
    if not (by_turn and chained and starts and ends and indices and table and all(weights)):
        return None
    if (len(indices.shape), len(table.shape)) != (1, 2) or not _folds_rows(call, body, steps[-1]):
        return None
    rows, bags = call.emit("Gather", table, indices, axis=0), call.numbers(0)[0]
    rows = call.emit("Mul", rows, call.reshape(call.frame.scope[steps[4].input[0]], (-1, 1))) if weights else rows
    bounds = call.narrow(starts, 0, 0, bags), call.narrow(ends, 0, 0, bags)
    return (call.emit("SegmentReduce", rows, *bounds, reduction=_REDUCTIONS[last]),)


def _folds_rows(call: Call, body: GraphProto, node: NodeProto) -> bool:
    """Whether the reduction drops axis 0 and gives the turn's result."""
    given = {attribute.name: list(attribute.ints) or attribute.i for attribute in node.attribute}
    if len(node.input) > 1:
        makers = [other for other in body.node if other.op_type == "Constant" and node.input[1] in other.output]
        axes = call.importer.inline_graph(call, GraphProto(node=makers, output=[{"name": node.input[1]}]))[0]
        given["axes"] = None if (known := call.known(axes)) is None else known.tolist()
    return given.get("axes") == [0] and given.get("keepdims") == 0 and body.output[-1].name == node.output[0]


def _over_gathered_rows(call: Call, body: GraphProto, steps: list[NodeProto]) -> tuple[Any, ...] | None:
    """The dynamo exporter's: slice a bag's start and end, reduce its rows unless it is empty, and append that."""
    ops = ["Add", "Slice", "Add", "Add", "Slice", "Equal", "If", "SequenceInsert", "Add", "Less"]
    if [node.op_type for node in steps] != ops or len(call.inputs) != 4 or [] not in call.inputs[2:]:
        return None
    inner, scope = list(_nested(steps[6])), call.frame.scope
    bag = [steps[1].output[0], steps[4].output[0]]
    rows = next((scope.get(node.input[0]) for node in inner if node.op_type == "Slice" and node.input[1:] == bag), None)
    reduction = next((name for op, name in _REDUCTIONS.items() if any(node.op_type == op for node in inner)), None)
    offsets, count = scope.get(steps[1].input[0]), call.known(scope.get(steps[-1].input[1]))
    if not (reduction and isinstance(rows, Tensor) and offsets and count is not None):
        return None
    bounds = (call.narrow(offsets, 0, first, count.item()) for first in (0, 1))
    bags = call.emit("SegmentReduce", rows, *bounds, reduction=reduction)
    return tuple([bags] if x == [] else call.constant(count, DType.INT64) for x in call.inputs[2:])  # in either order


def _nested(node: NodeProto) -> Iterator[NodeProto]:
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield inner
        yield from _nested(inner)
