"""The compiler from end to end: optimise, partition, build each rank's plan, check it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from compiler.errors import LimitError, OptionError, suggestion
from compiler.ir import Graph
from compiler.ir.dims import symbols_in
from compiler.ir.ranks import Parallelism, RankGraphs
from compiler.kernels import Lowering, Subgraph
from compiler.ops.collectives import is_collective, make_room_for_any_routing
from compiler.options import Log, Options
from compiler.partition.choice import cost_model, partition
from compiler.partition.pipeline import MAX_STAGES, Pipeline
from compiler.passes import optimise
from compiler.plan.binding import input_elements
from compiler.plan.build import build_plan
from compiler.plan.checker import check_rank
from compiler.plan.estimates import add_estimates
from compiler.plan.memory import require_fit
from compiler.plan.plan import Plan, RankPlan, Source
from compiler.plan.ranks import joined
from compiler.plan.sizes import bind_graph
from compiler.plan.unrolling import NotAlike, unroll
from compiler.target import Chip
from compiler.target.system import System
from compiler.target.systems import load_system
from compiler.timing.collectives.estimate import hop_us
from compiler.timing.overheads import queued_us


def compile_graph(
    model: Graph | RankGraphs, chip: Chip, options: Options | None = None, system: System | None = None
) -> Plan:
    """A checked plan; the graph is left as it was. With gears, it is the largest gear's plan and lists them all."""
    options = options or Options()
    compiler = Compiler(chip, options, system)
    plan = _with_gears(model, compiler) if options.gears else compiler.whole(model)
    for name in options.reusable_inputs:
        if name not in plan.inputs:
            raise OptionError(f"The model has no input '{name}' to reuse.{suggestion(name, plan.inputs)}")
    return plan


class Compiler:
    """It keeps its kernels, so each further graph costs only what is new in it."""

    def __init__(
        self, chip: Chip, options: Options, system: System | None = None, lowering: Lowering | None = None
    ) -> None:
        self.chip, self.options, self._system = chip, options, system
        self.lowering = lowering or Lowering(chip)
        self._log = Log()
        self._model = cost_model(chip, options, self._log)

    @property
    def system(self) -> System:
        self._system = self._system or load_system(self.options.system, self.chip)
        return self._system

    def whole(self, model: Graph | RankGraphs) -> Plan:
        """The plan of all ranks."""
        if isinstance(model, RankGraphs):
            plan = self._of_graphs(model)
        elif any(map(is_collective, model.nodes)):
            plan = self._of_one_graph(model)
        elif self.options.parallelism == Parallelism():
            plan = joined(Plan([self.rank(model)]))
            plan.unsliced_ratio = self._unsliced_ratio(model, plan)
        else:
            plan = self._in_stages(model)
        plan.source = Source(plan.graph.name)
        require_fit(plan)
        return plan

    def rank(self, graph: Graph, rank: int = 0, estimates: bool = True) -> RankPlan:
        """One rank's plan, whether or not it fits. Run alone, it finds its peers ready at each collective."""
        graph = graph.copy()
        graph.info.rank = rank
        return self._plan(graph, *self._partitioned(graph), estimates)

    def _unsliced_ratio(self, graph: Graph, plan: Plan) -> float | None:
        if not any(own.rule == "batch_slices" and own.applied for own in plan.ranks[0].decisions):
            return None
        options = replace(self.options, disable_passes=(*self.options.disable_passes, "l2_fusion"), dump_passes=None)
        options = replace(options, enable_passes=tuple(set(options.enable_passes) - {"l2_fusion"}))
        unsliced = Compiler(self.chip, options, self._system, self.lowering).rank(graph)
        return (unsliced.estimated_us or 0) / (plan.estimated_us or 1)

    def dumping_to(self, folder: str | None) -> "Compiler":
        """The same compiler, but any dumps go to this folder inside theirs; for None, nowhere."""
        path = folder and self.options.dump_passes and str(Path(self.options.dump_passes, folder))
        return Compiler(self.chip, replace(self.options, dump_passes=path), self._system, self.lowering)

    def _partitioned(self, graph: Graph) -> tuple[list[Subgraph], Log]:
        log = Log()
        optimise(graph, self.chip, self.options, log)
        log.warnings += self._log.warnings
        return partition(graph, self.lowering, self._model, self.options, log), log

    def _plan(self, graph: Graph, subgraphs: Sequence[Subgraph], log: Log, estimates: bool = True) -> RankPlan:
        linked = self.options.parallelism.chips > 1 or any(map(is_collective, graph.nodes))
        plan = build_plan(graph, subgraphs, self.lowering, self.options, log, self.system if linked else None)
        check_rank(plan)
        if estimates:
            add_estimates(plan, self._model)
        return plan

    def _of_graphs(self, model: RankGraphs) -> Plan:
        whole = model.parallelism
        ranks = [shard.rank for shard in whole.first_ranks()] if model.one_model else range(whole.chips)
        compilers = [self.dumping_to(f"rank_{rank}") if len(ranks) > 1 else self for rank in ranks]
        if model.folded_of and self.options.treats_layers_alike:
            with suppress(NotAlike):
                return self._of_folded(model, model.folded_of, ranks)
        plans = [compiler.rank(model.graph_of(rank), rank) for compiler, rank in zip(compilers, ranks)]
        if whole.chips == 1 and not plans[0].system:
            return joined(Plan(plans, whole))
        return joined(Plan(plans, whole, model.one_model, self._value_plans(model.graph_of, range(whole.chips))))

    def _of_folded(self, model: RankGraphs, folded_of: Callable[[int], Graph], ranks: Sequence[int]) -> Plan:
        """A repeated block is built, optimised and partitioned a few times, however many copies it has."""
        plans, whole = [], model.parallelism
        is_folded = False
        for rank in ranks:
            graph = folded_of(rank).copy()
            graph.info.rank = rank
            copy_of_layer = {layer: node.copy for node in graph.nodes if node.copy is not None for layer in node.layers}
            subgraphs, log = self._partitioned(graph)
            if graph.info.copies:
                subgraphs, is_folded = unroll(graph, subgraphs, log, copy_of_layer), True
            plans.append(self._plan(graph, subgraphs, log))
        needs_others = is_folded or whole.chips > 1
        value_plans = self._value_plans(model.graph_of, range(whole.chips)) if needs_others else None
        return joined(Plan(plans, whole, value_plans=value_plans))

    def _of_one_graph(self, graph: Graph) -> Plan:
        """It is rank 0's, and every rank runs it with its own groups. By default there are as many as it names."""
        whole = self.options.parallelism
        if whole.pp > 1 or whole.ep:
            raise OptionError("A graph with collectives of its own takes only --tp and --dp, which give its groups.")
        plan, graph = self.rank(graph), graph.copy()  # the caller may go on building its own
        if whole.chips == 1:
            whole = Parallelism(tp=1 + max(max(task.collective.group) for task in plan.collective_tasks))
        return joined(Plan([plan], whole, False, self._value_plans(lambda _: graph, [0])))

    def _value_plans(self, graph_of: Callable[[int], Graph], ranks: Sequence[int]) -> Callable[[], list[RankPlan]]:
        def plan(rank: int) -> RankPlan:
            graph = graph_of(rank).copy()
            make_room_for_any_routing(graph)
            return self.dumping_to(None).rank(graph, rank)

        return cache(lambda: list(map(plan, ranks)))

    def _in_stages(self, graph: Graph) -> Plan:
        whole = self.options.parallelism
        if whole.tp > 1 or whole.ep:
            flag = f"--tp {whole.tp}" if whole.tp > 1 else "--ep"
            chips = max(2, whole.chips)
            raise OptionError(
                f"{flag} needs a language model, built in or as a config.json, whose layers npusim can shard. "
                f"For this model, --pp {chips} cuts it into stages and --dp {chips} repeats it."
            )
        if whole.pp == 1:
            return joined(Plan([self.rank(graph)], whole))
        if whole.pp > MAX_STAGES:
            raise LimitError(
                f"A graph is cut into at most {MAX_STAGES} stages, not {whole.pp:,}. Use --dp for more chips."
            )
        graph = graph.copy()
        subgraphs, log = self._partitioned(graph)
        plans = [self._plan(graph, subgraphs, Log())]
        pipeline, cuts = Pipeline(graph, subgraphs), list[int]()
        link_us = cache(lambda nbytes: hop_us((0, 1), nbytes, self.system, self.chip))
        for _ in range(2):  # a stage finds more of its weights in L2 than the whole did, so it is priced again
            times_us = {
                t.name: queued_us(sum(t.estimate_us.values()), self.chip) for plan in plans for t in plan.kernel_tasks
            }
            work_us = [times_us.get(subgraph.nodes[0].name, 0.0) for subgraph in subgraphs]
            if cuts != (cuts := pipeline.cuts(whole.pp, work_us, link_us)):
                logs = [Log(list(log.decisions), log.warnings), *(Log() for _ in cuts)]
                plans = [self._plan(*stage, own) for stage, own in zip(pipeline.stages(cuts), logs)]
        return joined(Plan(plans, whole))


def _with_gears(model: Graph | RankGraphs, compiler: Compiler) -> Plan:
    first = model if isinstance(model, Graph) else model.graph_of(0)
    symbols = symbols_in([tensor.shape for tensor in first.inputs.values()])
    if not symbols:
        raise OptionError("Gears need an input with a dynamic axis. Write -1 for it in --input-shape.")
    gears = []
    for number, sizes in enumerate(compiler.options.gears):
        for name, (lower, upper) in symbols.items():
            if not lower <= sizes.get(name, -1) <= upper:
                hint = "" if name in sizes else suggestion(name, sizes)
                raise OptionError(f"The gear {dict(sizes)} needs a size from {lower} to {upper} for '{name}'.{hint}")
        gears.append((dict(sizes), compiler.dumping_to(f"gear_{number}").whole(_bound(model, sizes))))
    return replace(max((plan for _, plan in gears), key=input_elements), gears=gears)


def _bound(model: Graph | RankGraphs, sizes: Mapping[str, int]) -> Graph | RankGraphs:
    if isinstance(model, Graph):
        return bind_graph(model, sizes)
    return replace(model, graph_of=lambda rank: bind_graph(model.graph_of(rank), sizes), folded_of=None)
