"""Delete a TensorMove wherever its readers can safely use its source's memory instead, as GE does."""

from compiler.ir import Node, Tensor
from compiler.ops.sharing import is_view, lender_of, source_of
from compiler.passes.context import Context, views_of, writers_of


def remove_tensor_moves(context: Context) -> None:
    if not any(node.op == "TensorMove" for node in context.graph.nodes):
        return
    order, owners = _Order(context), dict[Tensor, Tensor]()
    returned = {_owner(tensor, {}) for tensor in context.graph.outputs.values()}
    for copy in [node for node in order.position if node.op == "TensorMove"]:
        source, result = copy.input(0), copy.outputs[0]
        owner = _owner(source, owners)
        if reason := _refusal(context, copy, owner, returned) or _conflict(order, copy):
            protects_input = not source.producer and context.is_overwritten(source)
            if not (protects_input and "input_copy_removal" in context.enabled):  # that pass says what becomes of it
                context.declined("tensor_move", [copy], reason)
            continue
        context.applied("tensor_move", [copy], "its readers use its source")
        if copy.after or copy.before:  # a view keeps its place in the order
            copy.op = "Identity"
            context.edited(copy)
        else:
            context.bypass(copy, source)
        if context.is_overwritten(source) or context.is_overwritten(result):
            context.note_overwritten(source)
        if result in returned:
            returned.add(owner)


def _owner(tensor: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    """The tensor for which this one's memory was first allocated."""
    owner = tensor
    while owner not in known and (node := lender_of(owner)):
        owner = node.input(0)
    return known.setdefault(tensor, known.get(owner, owner))


def _refusal(context: Context, copy: Node, owner: Tensor, returned_owners: set[Tensor]) -> str | None:
    graph, source, result = context.graph, copy.input(0), copy.outputs[0]
    written, returned = context.is_overwritten(result), result in returned_owners
    if copy.keep:
        return "it is marked to be kept"
    if owner.constant and (written or returned):
        return "its source is a constant, and its result is overwritten or returned"
    if owner.is_state:
        if written or returned:
            return "its source is a variable, and its result is overwritten or returned"
    elif not owner.constant and not owner.producer:
        if not any(graph.inputs.get(name) is owner for name in context.options.reusable_inputs):
            return "its source is a graph input that is not declared reusable"
        if written and context.is_overwritten(owner):
            return "its source is a graph input that the model updates"
    if (written or returned) and owner in returned_owners:
        return "its source is a graph output"
    if context.is_overwritten(source) and (written or returned):
        return "another node overwrites its source"
    return None


def _conflict(order: "_Order", copy: Node) -> str | None:
    """Why source and result cannot be the same memory."""
    source, result = source_of(copy.input(0)), copy.outputs[0]
    for writer in writers_of(source):
        if not all(order.precedes(reader, writer) for reader in _readers(result)):
            return "another node overwrites its source before its readers are known to have finished"
    if any(writers_of(result)) and any(reader is not copy for reader in _readers(source)):
        return "its result is overwritten, and its source is still needed by another reader"
    return None


def _readers(tensor: Tensor) -> list[Node]:
    return [node for view in views_of(tensor) for node in view.consumers if not is_view(node)]


class _Order:
    """Reachability, searching only between two nodes' places in a topological order."""

    def __init__(self, context: Context) -> None:
        self.position = {node: index for index, node in enumerate(context.sorted_nodes())}

    def precedes(self, first: Node, then: Node) -> bool:
        seen, pending = {first}, [first]
        while pending:
            for node in pending.pop().successors:
                if node is then:
                    return True
                if node not in seen and self.position[node] < self.position[then]:
                    seen.add(node)
                    pending.append(node)
        return False
