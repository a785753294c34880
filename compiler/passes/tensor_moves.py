"""Delete a TensorMove wherever its readers can safely use its source's memory instead, as GE does."""

from compiler.ir import Node, Tensor
from compiler.passes.context import Context, is_view, mutates, view_source, views_of, writers_of


def remove_tensor_moves(context: Context) -> None:
    copies = [node for node in context.graph.nodes if node.op == "TensorMove"]
    if not copies:
        return
    order = _Order(context)
    for copy in copies:
        if reason := _refusal(context, copy) or _order_readers(context, order, copy):
            context.declined("tensor_move", [copy], reason)
            continue
        context.applied("tensor_move", [copy], "its readers use its source")
        if copy.after or copy.before:  # a view keeps its place in the order
            copy.op = "Identity"
            context.edited(copy)
        else:
            context.bypass(copy, copy.input(0))


def _owner(tensor: Tensor) -> Tensor:
    while (node := tensor.producer) and (is_view(node) or mutates(node)):
        tensor = node.input(0)
    return tensor


def _versions(tensor: Tensor) -> list[Tensor]:
    """The tensor, and whatever views and in-place ops make of its memory."""
    found = [tensor]
    for version in found:
        found += [
            node.outputs[0] for node, position in version.uses if not position and (is_view(node) or mutates(node))
        ]
    return found


def _refusal(context: Context, copy: Node) -> str | None:
    graph, source, result = context.graph, copy.input(0), copy.outputs[0]
    owner, written = _owner(source), context.is_overwritten(result)
    returned = any(map(graph.is_output, _versions(result)))
    if copy.keep:
        return "it is marked to be kept"
    if owner.constant and (written or returned):
        return "its source is a constant, and its result is overwritten or returned"
    if not owner.constant and not owner.producer:
        if not any(graph.inputs.get(name) is owner for name in context.options.reusable_inputs):
            return "its source is a graph input that is not declared reusable"
        if written and any(mutates(x.producer) for x in _versions(owner) if x.producer):
            return "its source is a graph input that the model updates"
    if (written or returned) and any(map(graph.is_output, _versions(owner))):
        return "its source is a graph output"
    if context.is_overwritten(source) and (written or returned):
        return "another node overwrites its source"
    return None


def _order_readers(context: Context, order: "_Order", copy: Node) -> str | None:
    """Make sure that, once source and result are the same memory, all reads come before the write."""
    source, result = view_source(copy.input(0)), copy.outputs[0]
    for writer in writers_of(source):
        if not all(order.precedes(reader, writer) for reader in _readers(result)):
            return "another node overwrites its source before its readers are known to have finished"
    for writer in writers_of(result):
        readers = [reader for reader in _readers(source) if reader is not copy]
        if any(reader is writer or order.precedes(writer, reader) for reader in readers):
            return "its source is still needed after its result is overwritten"
    for writer in list(writers_of(result)):
        for reader in _readers(source):
            if reader is not copy:
                order.add(reader, writer)
    return None


def _readers(tensor: Tensor) -> list[Node]:
    return [node for view in views_of(tensor) for node in view.consumers if not is_view(node)]


class _Order:
    """Reachability, searching only between two nodes' places in a topological order."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._number()

    def _number(self) -> None:
        self.position = {node: index for index, node in enumerate(self.context.sorted_nodes())}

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

    def add(self, first: Node, then: Node) -> None:
        self.context.graph.order(first, then)
        if self.position[first] > self.position[then]:
            self._number()
