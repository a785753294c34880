"""The kernels and copies of a plan, and which must wait for which, before they have streams or addresses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from compiler.ir import Graph, Node, Tensor
from compiler.kernels import Lowering
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.ops.collectives import is_collective
from compiler.plan.aliases import Aliases


@dataclass(slots=True, eq=False)
class Action:
    """A kernel; a collective, which has a subgraph but no kernel; or the copy of the input or output of this name."""

    name: str
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    subgraph: Subgraph | None = None
    kernel: Kernel | None = None
    needs: dict[Action, None] = field(default_factory=dict)
    stream: int = 0
    position: int = 0
    """Its place in its stream, from 1."""
    seen: tuple[int, ...] = ()
    """For each stream, how many of its actions are certain to have ended when this one starts."""
    waits: list[Action] = field(default_factory=list)
    """Actions on other streams whose events it waits for."""


def state_tensors(graph: Graph) -> set[Tensor]:
    """The inputs that stay on the device between runs."""
    return {tensor for tensor in graph.inputs.values() if tensor.is_state}


def make_actions(graph: Graph, subgraphs: Sequence[Subgraph], aliases: Aliases, lowering: Lowering) -> list[Action]:
    """Input copies, kernels, then output copies. No kernel starts before every input has arrived."""
    state = state_tensors(graph)
    actions = [Action(name, (), (x,)) for name, x in graph.inputs.items() if x not in state and x.nbytes]
    arrival = dict.fromkeys(actions[-1:])
    done: dict[Node | None, dict[Action, None]] = {None: {}}  # the actions that stand for a node
    for subgraph in subgraphs:
        members = set(subgraph.nodes)
        earlier = (other for node in subgraph.nodes for other in node.predecessors if other not in members)
        needs = {action: None for other in earlier for action in done[other]}
        if subgraph.nodes[0] not in aliases.elided:
            first = subgraph.nodes[0]
            kernel = None if is_collective(first) else lowering.lower(subgraph)
            writes = subgraph.outputs if kernel else tuple(first.outputs)
            actions.append(Action(first.name, subgraph.inputs, writes, subgraph, kernel, needs or dict(arrival)))
            needs = {actions[-1]: None}
        done |= dict.fromkeys(members, needs)
    for name, y in graph.outputs.items():
        if aliases.root(y) not in state and y.nbytes:
            actions.append(Action(name, (y,), (), needs=dict(done[y.producer] or arrival)))
    _order_around_mutations(actions, aliases)
    return actions


def _order_around_mutations(actions: Sequence[Action], aliases: Aliases) -> None:
    """Whatever the streams, each reader of memory written in place sees what it would on a single stream."""
    if not aliases.mutated:
        return
    writer: dict[Tensor, Action] = {}
    readers: dict[Tensor, list[Action]] = {}
    for action in actions:
        for root in filter(aliases.mutated.__contains__, map(aliases.root, action.reads)):
            if root in writer:
                action.needs[writer[root]] = None
            readers.setdefault(root, []).append(action)
        for root in filter(aliases.mutated.__contains__, map(aliases.root, action.writes)):
            action.needs |= {reader: None for reader in readers.pop(root, ()) if reader is not action}
            writer[root] = action
