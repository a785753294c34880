"""Which collectives of different ranks belong together, and whether they match and can all take place.

As in HCCL, the members of a group pair their collectives by the order in which they launch them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import NamedTuple

from compiler.errors import PlanError
from compiler.ir import Node
from compiler.ir.ranks import AXES, Axis, Group, Shard
from compiler.plan.collectives import is_pair
from compiler.plan.plan import CollectiveTask, Plan, RankPlan, RecordTask, WaitTask
from compiler.timing.collectives import Collective

_WHOLE_GROUPS: tuple[Axis, ...] = (*AXES, "ep", "cp")

Meeting = dict[int, CollectiveTask]
"""The tasks of one collective, by the rank of the plan that holds each."""

_AGREED = ("reduction", "axis", "root", "count")
_MOST_NAMED = 4


class Turn(NamedTuple):
    group: Group
    pair: bool
    number: int


class Turns:
    """Numbers one rank's collectives so that each member of a group gives the same collective the same turn."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Group, bool]] = Counter()

    def take(self, collective: Collective) -> Turn:
        channel = collective.group, is_pair(collective)
        self._counts[channel] += 1
        return Turn(*channel, self._counts[channel])


def meetings(whole: Plan) -> list[Meeting]:
    """In an order in which they can take place. Raises `PlanError` if there is none, or if some do not match."""
    found: dict[Turn, Meeting] = defaultdict(dict)
    order: TopologicalSorter[Turn] = TopologicalSorter()
    for plan in whole.ranks:
        for turn, task, earlier in _in_turn(plan):
            found[turn][plan.rank] = task
            order.add(turn, *earlier)
    nodes = {(plan.rank, node.name): node for plan in whole.ranks for node in plan.graph.nodes}
    expected: dict[tuple[Group, bool], set[int]] = {}
    for turn, meeting in found.items():
        if turn[:2] not in expected:
            expected[turn[:2]] = _stand_ins(whole, *next(iter(meeting.items())))
        if absent := expected[turn[:2]] - meeting.keys():
            raise PlanError(
                f"{_named(meeting)} would wait for ever: rank {min(absent)} has no collective to match it. "
                f"Each of the ranks {list(turn.group)} must launch as many with the others."
            )
        _require_match(meeting, {rank: nodes[rank, task.name] for rank, task in meeting.items()}, whole.one_model)
    try:
        return [found[turn] for turn in order.static_order()]
    except CycleError as error:
        cycle = [_named(found[turn]) for turn in error.args[1]]
        raise PlanError(
            f"The ranks would deadlock: {' must end before '.join(cycle[: _MOST_NAMED + 1])}"
            f"{', and so on in a circle' * (len(cycle) > _MOST_NAMED + 1)}. A Send waits for its Receive, so "
            "launch collectives in the same order on every rank, or put some on another stream."
        ) from None


def _in_turn(plan: RankPlan) -> Iterator[tuple[Turn, CollectiveTask, frozenset[Turn]]]:
    """Each collective, with the latest of those that streams and events put before it."""
    turns = Turns()
    latest: dict[int, frozenset[Turn]] = defaultdict(frozenset)
    events: dict[int, frozenset[Turn]] = defaultdict(frozenset)
    for task in plan.tasks:
        if isinstance(task, RecordTask):
            events[task.event] = latest[task.stream]
        elif isinstance(task, WaitTask):
            latest[task.stream] |= events[task.event]
        elif isinstance(task, CollectiveTask):
            turn = turns.take(task.collective)
            yield turn, task, latest[task.stream]
            latest[task.stream] = frozenset([turn])


def _stand_ins(whole: Plan, rank: int, task: CollectiveTask) -> set[int]:
    """The plans that must take part. Where one plan serves several ranks, its groups must look alike from each."""
    group, parallelism = task.collective.group, whole.parallelism
    if max(group) >= parallelism.chips:
        raise PlanError(
            f"'{task.name}' of rank {rank} needs rank {max(group)}, but {parallelism} ends at rank "
            f"{parallelism.chips - 1}."
        )
    stand_ins = {whole.plan_of(member).rank for member in group}
    if len(whole.ranks) < parallelism.chips:
        shard = Shard(parallelism, rank)
        if is_pair(task.collective):
            alike = len(stand_ins) == 2 and set(group) <= set(shard.group("pp"))
        else:
            alike = group == (rank,) or any(group == shard.group(axis) for axis in _WHOLE_GROUPS)
        if not alike:
            raise PlanError(
                f"One graph runs on every rank, so '{task.name}' must be a collective over a whole tensor-parallel or "
                f"data-parallel group, or over all ranks. With {parallelism}, the ranks {list(group)} are not that. "
                "Give tp and dp to suit it, or compile a list with a graph for each rank."
            )
    return stand_ins


def _require_match(meeting: Meeting, nodes: dict[int, Node], one_model: bool) -> None:
    terms = {rank: _terms(node, meeting[rank].collective) for rank, node in nodes.items()}
    (first, own), *others = terms.items()
    for rank, theirs in others:
        if theirs != own:
            raise PlanError(
                f"Two ranks' collectives do not match: '{nodes[first].name}' of rank {first} is {own}, but "
                f"'{nodes[rank].name}' of rank {rank} is {theirs}. The members of a group must launch the same "
                "collectives in the same order."
            )
    group = meeting[first].collective.group
    if "uneven" not in own:
        return
    for source, target in product(range(len(group)), repeat=2):
        sent = _share(nodes, group, source, "sent", target, one_model)
        received = _share(nodes, group, target, "received", source, one_model)
        if sent != received:
            raise PlanError(
                f"In {_named(meeting)}, rank {group[source]} sends {sent} rows to rank {group[target]}, which expects "
                f"{received}."
            )


def _share(nodes: dict[int, Node], group: Sequence[int], place: int, side: str, peer: int, one_model: bool) -> int:
    """A rank without a plan of its own does as the first: in a sharded model, with the peers as far round from it."""
    if group[place] in nodes:
        return int(nodes[group[place]].attributes[side][peer])
    first, node = next(iter(nodes.items()))
    turn = place - group.index(first) if one_model else 0
    return int(node.attributes[side][(peer - turn) % len(group)])


def _terms(node: Node, collective: Collective) -> str:
    """All that the members must agree on."""
    x = (node.operands or node.outputs)[0]
    if is_pair(collective):
        return f"a transfer of {x.dtype}{list(x.shape)} in {x.layout.format}"
    uneven = bool(collective.sent_bytes)
    shape = ["any", *x.shape[1:]] if uneven or node.op.startswith("Moe") else x.shape
    agreed = "".join(f", {key} {node.attributes[key]}" for key in _AGREED if key in node.attributes)
    return f"{'an uneven ' * uneven}{node.op} of {x.dtype}[{', '.join(map(str, shape))}]{agreed}"


def _named(meeting: Meeting) -> str:
    rank, task = next(iter(meeting.items()))
    return f"'{task.name}' of rank {rank}"


def estimate_ranks(whole: Plan) -> float:
    """The latency, from each plan's own estimate. Whoever comes early to a collective is late by as much thereafter."""
    delays_us = {plan.rank: 0.0 for plan in whole.ranks}
    for meeting in meetings(whole):
        met_us = max(task.estimated_start_us + delays_us[rank] for rank, task in meeting.items())
        delays_us |= {rank: met_us - task.estimated_start_us for rank, task in meeting.items()}
    return round(max((plan.estimated_us or 0.0) + delays_us[plan.rank] for plan in whole.ranks), 4)
