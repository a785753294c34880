"""Let an in-place op write straight into the graph input that it updates, as torchair does.

d -> TensorMove -> in-place op = v;  Assign(d, v)      becomes      d -> in-place op = v
"""

from compiler.ir import Node, Tensor
from compiler.ops.sharing import lender_of, mutates
from compiler.passes.context import Context, layers_of, views_of


def remove_input_copies(context: Context) -> None:
    graph = context.graph
    inputs = set(graph.inputs.values())
    for assign in graph.nodes:
        if assign.op != "Assign" or assign.input(0) not in inputs:
            continue
        target, value = assign.input(0), assign.input(1)
        copy, writers = _origin(value)
        if not writers or not copy or copy.op != "TensorMove" or copy.input(0) is not target:
            continue
        if reason := _refusal(context, copy, assign):
            context.declined("input_copy", [copy, *writers, assign], reason)
            continue
        context.applied("input_copy", [copy, *writers, assign], f"'{target.name}' is updated where it lies")
        graph.replace_uses(copy.outputs[0], target)
        graph.remove(copy)
        writers[0].layers = layers_of([writers[0], copy, assign])
        if assign.after or assign.before:  # a view keeps its place in the order
            graph.set_input(assign, 0, value)
            graph.set_input(assign, 1, None)
            assign.op, assign.inputs = "Identity", assign.inputs[:1]
        else:
            graph.replace_uses(assign.outputs[0], value)
            graph.remove(assign)


def _origin(value: Tensor) -> tuple[Node | None, list[Node]]:
    """The node that filled the memory of `value` first, and the in-place ops that have written it since."""
    writers = []
    while node := lender_of(value):
        writers += [node] if mutates(node) else []
        value = node.input(0)
    return value.producer, writers[::-1]


def _refusal(context: Context, copy: Node, assign: Node) -> str | None:
    target, value = assign.input(0), assign.input(1)
    if copy.keep or assign.keep:
        return "a copy is marked to be kept"
    if copy.after or any(later is not assign for later in copy.before):
        return "the copy has dependencies"
    if len(target.uses) != 2 or context.graph.is_output(target):
        return "the input's old value is needed elsewhere"
    if context.sole_reader(copy.outputs[0]) is None:
        return "the copy has other readers"
    if value.type != target.type:
        return "the value written back differs from the input in shape or dtype"
    if context.is_overwritten(value):
        return "the result is overwritten again"
    shared = len(value.uses) > 1 or any(map(context.graph.is_output, views_of(value)))
    if shared and context.is_overwritten(assign.outputs[0]):
        return "the input is overwritten again while the result is still needed"
    return None
