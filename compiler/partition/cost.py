"""The cost partitioner. It chooses in turn what shares tiles, a stage and a launch, and then the streams."""

from collections.abc import Iterator, Sequence
from enum import Flag, auto

from compiler.kernels import Subgraph
from compiler.kernels.folding import LAYOUT_FAMILIES
from compiler.ops import OPS
from compiler.options import Decision, Log, Options
from compiler.partition.cuts import Cuts
from compiler.partition.flow import Flow, Lane, Launch
from compiler.partition.grouping import Grouping
from compiler.partition.launches import MOST_STAGES, Launches
from compiler.partition.pricing import DOUBT, Menu, Pricer
from compiler.partition.siblings import Siblings
from compiler.partition.streams import on_streams
from compiler.passes.context import layers_of
from compiler.passes.selection import enabled_passes
from compiler.plan.estimates import add_estimates
from compiler.plan.plan import RankPlan
from compiler.timing.estimate import CostModel
from compiler.timing.overheads import barriers_us

STREAMS = 4
"""The most that it uses, unless the options ask for several."""


class Moves(Flag):
    """What it may do that the rules do not. With none, it only applies pinned and forbidden cuts."""

    NONE = 0
    SHARE_TILES = auto()
    FEWER_CORES = auto()
    SIDE_BY_SIDE = auto()
    SHARE_LAUNCHES = auto()
    STREAMS = auto()
    ALL = SHARE_TILES | FEWER_CORES | SIDE_BY_SIDE | SHARE_LAUNCHES | STREAMS


def partition(flow: Flow, model: CostModel, options: Options, log: Log, moves: Moves = Moves.ALL) -> list[Subgraph]:
    """Subgraphs in topological order that cover the graph."""
    moves &= Moves.ALL if "ub_fusion" in enabled_passes(options) else ~Moves.SHARE_TILES
    pricer, cuts = Pricer(flow, model), Cuts(flow, options)
    checked, narrows = not (cuts.pinned or cuts.forbidden), Moves.FEWER_CORES in moves
    most_stages = MOST_STAGES if Moves.SHARE_LAUNCHES in moves else 1
    launches_a_stage = 0 if len(flow.groups_by_rules) <= most_stages and most_stages > 1 else 1 / most_stages

    def overhead_us(menu: Menu) -> float:
        launch_us = pricer.gap_us + menu.start_us(menu.full.program.cores)
        return min(launch_us, launches_a_stage * launch_us + (1 - launches_a_stage) * barriers_us(2, model.chip))

    grouping = Grouping(pricer, cuts, overhead_us if Moves.SHARE_TILES in moves else None)
    groups, siblings = grouping.groups(), Siblings(pricer, overhead_us)
    reasons = {each.nodes[-1]: each.reason for each in flow.by_rules} if Moves.SHARE_TILES not in moves else {}
    reasons |= grouping.reasons
    in_turn = [(Lane(nodes),) for nodes in groups]
    stages = siblings.stages(groups) if Moves.SIDE_BY_SIDE in moves else in_turn
    priced = Launches(siblings, cuts, stages, most_stages, narrows).launches(reasons)
    latency_us, launches = on_streams(flow, priced, 1)

    if Moves.STREAMS in moves and _has_branches(flow) and not any(node.stream_label for node in flow.nodes):
        separate = Launches(siblings, cuts, in_turn, 1, narrows).launches(reasons)
        apart = "as a kernel of its own, it can overlap others on another stream"
        separate = [(launch._replace(reason=launch.reason or apart), demand) for launch, demand in separate]
        streams = options.streams if options.streams > 1 else STREAMS
        offers = (on_streams(flow, candidate, streams) for candidate in (priced, separate))
        overlapped_us, overlapped = min(offers, key=lambda offer: offer[0])
        launches = overlapped if overlapped_us * (1 + DOUBT) < latency_us else launches
    subgraphs = flow.subgraphs(launches)
    if checked and moves:  # only a whole plan shows what L2 holds, and how the rules' kernels would overlap
        plan_us = _estimated_us(flow.plan(subgraphs), model)
        if plan_us > latency_us * (1 + DOUBT) and any(launch.stages[1:] for launch in launches):
            unshared = on_streams(flow, Launches(siblings, cuts, stages, 1, narrows).launches(reasons), 1)[1]
            if (unshared_us := _estimated_us(flow.plan(others := flow.subgraphs(unshared)), model)) < plan_us:
                log.decisions.append(Decision("partition", "one launch", False, (), "it would push tensors out of L2"))
                plan_us, launches, subgraphs = unshared_us, unshared, others
        if plan_us > _estimated_us(flow.plan_by_rules, model):
            why = "they would push tensors out of L2, or keep kernels from overlapping"
            log.decisions.append(Decision("partition", "other cuts", False, (), why))
            return partition(flow, model, options, log, Moves.NONE)
    log.decisions += _decisions(launches, pricer) if moves else ()
    return subgraphs


def _estimated_us(plan: RankPlan, model: CostModel) -> float:
    add_estimates(plan, model)
    return plan.estimated_us or 0.0


def _has_branches(flow: Flow) -> bool:
    return any(earlier not in flow.needs[later] for earlier, later in zip(flow.nodes, flow.nodes[1:]))


def _decisions(launches: Sequence[Launch], pricer: Pricer) -> Iterator[Decision]:
    by_rules = set(pricer.flow.groups_by_rules)
    for launch in launches:
        if launch.stream:
            yield Decision("partition", "another stream", True, layers_of(launch.nodes))
        if len(launch.stages) > 1:
            yield Decision("partition", "one launch", True, layers_of(launch.nodes), f"{len(launch.stages)} stages")
        for stage in launch.stages:
            if len(stage) > 1:
                yield Decision("partition", "side by side", True, layers_of(stage[0].nodes), f"{len(stage)} groups")
            elif stage[0].cores:
                yield Decision("partition", "fewer cores", True, layers_of(stage[0].nodes), f"{stage[0].cores}")
            for nodes in (lane.nodes for lane in stage if lane.nodes not in by_rules and len(lane.nodes) > 1):
                folds = any(OPS[node.op].family in LAYOUT_FAMILIES for node in nodes)
                rule = "kept in L1" if pricer.menu(nodes).chained else "layout folded" if folds else "kept in UB"
                yield Decision("partition", rule, True, layers_of(nodes), "+".join(node.op for node in nodes))
