"""From a partition to a plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from os import PathLike, fspath
from typing import Any

from compiler.errors import PlanError
from compiler.ir import Graph, Node
from compiler.kernels import Lowering
from compiler.kernels.kernel import Subgraph
from compiler.kernels.stages import stages_of
from compiler.options import Log, Options
from compiler.passes.context import layers_of
from compiler.passes.selection import enabled_passes
from compiler.plan.actions import Action, make_actions
from compiler.plan.aliases import Aliases
from compiler.plan.collectives import buffer_bytes, collective_of, is_pair
from compiler.plan.memory import plan_memory, with_workspaces
from compiler.plan.plan import (
    CollectiveTask,
    CopyTask,
    Elided,
    KernelTask,
    RankPlan,
    RecordTask,
    Region,
    Task,
    WaitTask,
)
from compiler.plan.streams import assign_streams, place_events
from compiler.target.system import System
from compiler.timing.collectives import estimate_us


def build_plan(
    graph: Graph,
    subgraphs: Sequence[Subgraph],
    lowering: Lowering,
    options: Options,
    log: Log,
    system: System | None = None,
) -> RankPlan:
    """Lower each subgraph, give it a stream, order the streams with events, and plan the memory."""
    _check_partition(graph, subgraphs)
    rank = graph.info.rank
    aliases = Aliases(graph, subgraphs, "task_free_concat" in enabled_passes(options), log)

    def link_us(node: Node) -> float:
        assert system, "a graph with collectives has one"
        return estimate_us(collective_of(node, rank), system, lowering.chip, rank)

    actions = assign_streams(make_actions(graph, subgraphs, aliases, lowering), options.streams, lowering.chip, link_us)
    place_events(actions)
    addresses, region_bytes = plan_memory(graph, actions, aliases)
    tasks, region_bytes[Region.WORKSPACE] = with_workspaces(_tasks(actions, rank))
    plan = RankPlan(
        lowering.chip,
        {field.name: _plain(getattr(options, field.name)) for field in fields(options)},
        graph,
        tasks,
        addresses,
        region_bytes,
        [Elided(node.name, node.op, reason) for node, reason in aliases.elided.items()],
        list(log.decisions),
        list(dict.fromkeys([*graph.info.warnings, *log.warnings])),
        system=system,
        rank=rank,
    )
    if system:
        collectives = [task.collective for task in plan.collective_tasks]
        groups = [own.group for own in collectives if not is_pair(own)]
        plan.hccl_bytes = buffer_bytes(groups, len(groups) < len(collectives), system)
    return plan


def _check_partition(graph: Graph, subgraphs: Sequence[Subgraph]) -> None:
    """What follows relies on a partition that covers the graph once, in topological order."""
    placed: set[Node] = set()
    for subgraph in subgraphs:
        if not isinstance(subgraph, Subgraph) or not subgraph.nodes:
            raise PlanError(f"A partitioner must return subgraphs of one node or more, not {subgraph!r}.")
        for node in subgraph.nodes:
            if node in placed or node not in graph:
                raise PlanError(f"The partition has the node '{node.name}' twice, or it is not in the graph.")
            for other in node.predecessors:
                if other not in placed:
                    raise PlanError(f"The partition must place '{other.name}' before '{node.name}', which needs it.")
            placed.add(node)
    if len(placed) < len(graph):
        missing = next(node for node in graph.nodes if node not in placed)
        raise PlanError(f"The partition leaves out the node '{missing.name}'. It must cover every node.")


def _tasks(actions: Sequence[Action], rank: int) -> Iterator[Task]:
    awaited = {other for action in actions for other in action.waits}
    events: dict[Action, int] = {}
    for action in actions:
        for other in reversed(action.waits):
            yield WaitTask(action.stream, events[other])
        reads, writes = (tuple(tensor.name for tensor in side) for side in (action.reads, action.writes))
        if action.subgraph and action.kernel:
            yield KernelTask(
                action.name,
                action.stream,
                action.kernel,
                tuple(node.name for node in action.subgraph.nodes),
                layers_of(action.subgraph.nodes),
                reads,
                writes,
                core_limit=action.subgraph.cores,
                reason=action.subgraph.reason,
                stages=stages_of(action.subgraph),
            )
        elif action.subgraph:
            (node,) = action.subgraph.nodes
            yield CollectiveTask(action.name, action.stream, collective_of(node, rank), node.layers, reads, writes)
        else:
            yield CopyTask(action.name, action.stream, (reads or writes)[0], bool(writes))
        if action in awaited:
            events[action] = len(events)
            yield RecordTask(action.stream, events[action])


def _plain(value: Any) -> Any:
    """An option as data that can be saved. A function or an object is known by its name."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return [_plain(item) for item in value]
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))
