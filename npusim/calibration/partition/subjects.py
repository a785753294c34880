"""A workload's optimised graph, which can be partitioned and simulated many times."""

from collections.abc import Sequence

from compiler.ir import Graph
from compiler.kernels import Lowering, Subgraph
from compiler.options import Log, Options
from compiler.partition import cost
from compiler.partition.flow import Flow
from compiler.plan.binding import bind_plan
from compiler.plan.build import build_plan
from compiler.plan.plan import Plan, RankPlan
from compiler.shapes import parse_shapes
from compiler.timing.estimate import CostModel
from npusim.batch.points import Point, unpack_point
from npusim.batch.shipping import Parcel
from npusim.device.timeline import TaskRecord
from npusim.host import run_plan
from npusim.options.settings import RUN_KEYWORDS, Settings
from npusim.runs.api import compile_with
from npusim.runs.plugins import forgetting

_DECIDED_HERE = ("partition", "cost_model", "pin_cuts", "forbid_cuts", "streams", *RUN_KEYWORDS)
_OPTIONS = Options(allow_oversize=True)


class Subject:
    def __init__(self, graph: Graph, lowering: Lowering) -> None:
        self.graph, self.lowering, self.chip = graph, lowering, lowering.chip
        self.flow = Flow(graph, lowering, _OPTIONS, Log())

    @staticmethod
    def of(point: Point, parcel: Parcel) -> "Subject":
        """Its way of partitioning is set aside."""
        model, keywords = unpack_point(point, parcel)
        settings = Settings.of(**keywords)
        compiling = settings.changed(**dict.fromkeys(_DECIDED_HERE), allow_oversize=True)
        with forgetting(settings.plugins):
            plan = bind_plan(compile_with(model, compiling), parse_shapes(settings.run_shapes)[0] or None)
        return Subject(plan.graph, Lowering(plan.chip))

    def plan(self, subgraphs: Sequence[Subgraph], streams: int = 1) -> RankPlan:
        return build_plan(self.graph, subgraphs, self.lowering, Options(allow_oversize=True, streams=streams), Log())

    def by_cost(self, model: CostModel, moves: cost.Moves = cost.Moves.ALL) -> RankPlan:
        return self.plan(cost.partition(self.flow, model, _OPTIONS, Log(), moves))


def simulated(plan: RankPlan) -> list[TaskRecord]:
    return run_plan(Plan([plan])).timeline.tasks


def kernels_of(records: Sequence[TaskRecord]) -> list[TaskRecord]:
    return [record for record in records if record.kind == "kernel"]


def latency_us(records: Sequence[TaskRecord]) -> float:
    kernels = kernels_of(records)
    return max((each.end_us or 0 for each in kernels), default=0) - min((k.start_us or 0 for k in kernels), default=0)
