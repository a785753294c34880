"""Rewrite TopK into the AI Core kernel that the chip has, which sorts along the last axis only."""

import numpy as np

from compiler.ir import Constant, DType, Node, Tensor
from compiler.passes.context import Context
from compiler.passes.topk_table import ALREADY_REWRITTEN, Query, has_long_assist, refusal

_ASSIST_LENGTH, _LONG_ASSIST_LENGTH = 2048, 4096


def rewrite_topk(context: Context) -> None:
    for node in context.graph.nodes:
        if node.op not in ("TopK", "TopKV2"):
            continue
        query = _query(context, node)
        if (reason := refusal(query)) is None:
            _rewrite(context, node, query)
        elif reason == ALREADY_REWRITTEN:
            context.declined("topk", [node], reason)
        else:
            context.declined("topk", [node], f"{reason}, so it runs on the AICPU")
            node.op = "TopK"
            context.edited(node)


def assist_sequence(long: bool) -> Constant:
    """The indices that TopKD sorts along with the values. Past 2048 fp16 rounds them, so the residues follow."""
    exact = np.arange(_LONG_ASSIST_LENGTH if long else _ASSIST_LENGTH)
    rounded = exact.astype(np.float16)
    return Constant.of(np.concatenate([rounded, exact - rounded]) if long else rounded, DType.FP16)


def _query(context: Context, node: Node) -> Query:
    chip, x, k, attributes = context.chip, node.input(0), node.optional_input(1), node.attributes
    is_constant = type(attributes["k"]) is int and (k is None or k.constant is not None)
    return Query(
        chip.family,
        chip.architecture,
        node.op,
        x.dtype,
        x.shape,
        attributes["axis"],
        attributes["k"] if is_constant else None,
        k.dtype if k else DType.INT32,
        attributes["sorted"],
    )


def _rewrite(context: Context, node: Node, query: Query) -> None:
    graph, last, promised = context.graph, len(query.shape) - 1, node.outputs[1].dtype
    perm = tuple(last if axis == query.axis else query.axis if axis == last else axis for axis in range(last + 1))
    added: list[Node] = []

    def add(op: str, *inputs: Tensor | None, **attributes: object) -> list[Tensor]:
        added.append(context.add(op, inputs, node, **attributes))
        return added[-1].outputs

    def swapped(x: Tensor) -> Tensor:
        return x if query.axis == last else add("Transpose" if query.is_regbase else "TransposeD", x, perm=perm)[0]

    second = node.optional_input(1)
    if query.kernel == "TopKD":
        second = graph.add_constant("assist_seq", assist_sequence(has_long_assist(query)))
    elif second is None and query.k is not None:
        second = graph.add_constant(f"{node.name}/k", Constant.of(query.k, DType.INT32))
    indices_dtype = DType.INT64 if query.is_regbase and promised is DType.INT64 else DType.INT32
    attributes = {**node.attributes, "axis": last, "indices_dtype": indices_dtype}
    results = add(query.kernel, swapped(node.input(0)), second, **attributes)
    kernel = added[-1]
    kernel.name, kernel.keep = node.name, node.keep
    for earlier in node.after:
        graph.order(earlier, added[0])
    for later in node.before:
        graph.order(kernel, later)
    for old, new in zip(node.outputs, results):
        if query.is_regbase or context.is_used(old):
            new = swapped(new)
            graph.replace_uses(old, new if new.dtype is old.dtype else add("Cast", new, to=old.dtype)[0])
    context.applied("topk", [node], "+".join(member.op for member in added))
    graph.remove(node)
