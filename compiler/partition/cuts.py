"""The cuts that a user has pinned or forbidden."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from compiler.errors import OptionError, suggestion
from compiler.ir import Node
from compiler.ops.sharing import is_view
from compiler.options import Options
from compiler.partition.flow import Flow, Nodes


class Cuts:
    def __init__(self, flow: Flow, options: Options) -> None:
        self.flow = flow
        self.pinned = set(_nodes_named(flow, options.pin_cuts))
        """No reader shares a kernel with these."""
        self.forbidden = dict.fromkeys(_nodes_named(flow, options.forbid_cuts))
        """Every reader shares a kernel with these."""
        for node in self.forbidden:
            if node in self.pinned:
                raise OptionError(f"The cut after '{node.name}' is both pinned and forbidden. Drop one of the two.")

    def pin_within(self, nodes: Sequence[Node]) -> Node | None:
        """A pinned node that has a reader among these."""
        pinned = (node for node in nodes if node in self.pinned)
        return next((node for node in pinned if any(reader in nodes for reader in self.flow.readers[node])), None)

    def cut_at_pins(self, groups: Iterable[Nodes]) -> list[Nodes]:
        result = []
        for nodes in groups:
            while node := self.pin_within(nodes):
                end = nodes.index(node) + 1
                result.append(nodes[:end])
                nodes = nodes[end:]
            result.append(nodes)
        return result


def _nodes_named(flow: Flow, names: Iterable[str]) -> list[Node]:
    """By a node's name; or a layer's, for the last node that came from it; or a glob of either."""
    if not names:
        return []
    known = {layer: node for node in flow.position for layer in node.layers}
    known |= {node.name: node for node in flow.position}
    found = []
    for name in names:
        matches = [known[name]] if name in known else [node for key, node in known.items() if fnmatchcase(key, name)]
        if not matches:
            remedy = suggestion(name, known) or " `npusim compile --explain` lists them."
            raise OptionError(f"The optimised graph has no layer or node '{name}'.{remedy}")
        found += [each for node in matches for each in (flow.needs[node] if is_view(node) else (node,))]
    return found
