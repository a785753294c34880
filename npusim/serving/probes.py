"""Compiling and simulating one part of a step on one rank: a layer, its attention alone, or the model's two ends."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from compiler.driver import Compiler
from compiler.ir import Graph, NodeRole, TensorRole, round_up
from compiler.ir.ranks import Parallelism, Shard
from compiler.options import Options
from compiler.plan.plan import KernelTask, RankPlan
from compiler.target import Chip
from compiler.target.system import Exchange, System
from compiler.timing.energy import Joules
from npusim.device.timeline import TaskRecord
from npusim.host.alone import run_alone, shared_lowering, timed
from npusim.results.energy import of_tasks
from npusim.results.evidence import Evidence, of_kernels
from npusim.results.link_evidence import of_links
from npusim.results.validated import Work
from workloads.llm import Decoder, Step, build_step
from workloads.llm.step import MAX_TOKENS


class Sample(NamedTuple):
    """The work that depends on the count of tokens alone."""

    time_us: float
    link_us: float = 0.0
    """This and the next four are parts of `time_us`."""
    experts_us: float = 0.0
    expert_link_us: float = 0.0
    shared_us: float = 0.0
    """In the shared expert's kernels."""
    embedding_us: float = 0.0
    kernels: float = 0.0
    collectives: float = 0.0
    expert_kernels: float = 0.0
    expert_collectives: float = 0.0
    working_bytes: float = 0.0
    """Activations and workspace."""


class Probe(NamedTuple):
    sample: Sample
    algorithms: tuple[Hashable, ...]
    """How HCCL runs each of its collectives. Their time jumps where that changes."""


class Outcome(NamedTuple):
    """Of a part of a step, beside its time."""

    evidence: Evidence
    joules: Joules


class Way(NamedTuple):
    """The switches that depend on the size of a step."""

    exchange: Exchange | None = None
    split_rows: bool = False


USUAL_WAY = Way()


class Prober:
    """Kernels are lowered and rehearsed once, however many steps have them."""

    def __init__(self, decoder: Decoder, chip: Chip, system: System, options: Options, layout: Parallelism) -> None:
        self.decoder, self.chip, self.system, self.layout = decoder, chip, system, layout
        self._compiler = Compiler(chip, options, system, shared_lowering(chip))
        self._unbounded = replace(decoder, max_positions=MAX_TOKENS) if decoder.learned_positions else decoder
        """The simulated sizes lie on both sides of the real ones."""
        self._fits_in_l2 = decoder.weight_bytes(Shard(layout)) <= chip.l2_capacity_bytes
        self.layer, self.ends, self.core_us = cache(self._layer), cache(self._ends), cache(self._core_us)
        self.outcome, self.core_kernels = cache(self._outcome), cache(self._core_kernels)
        self.warnings: dict[str, None] = {}
        """The compiler's, as an ordered set."""

    def _outcome(self, layer: int | None, step: Step) -> Outcome:
        """For a layer, or with None for the ends."""
        plan = self._plan(layer, step)
        tensors = {tensor.name: tensor for tensor in plan.graph.tensors()}
        kernels, links_us, records = [], 0.0, self._run(plan)
        for record, time_us in timed(records, self.chip):
            if isinstance(task := record.tag, KernelTask):
                kernels.append((Work.of(task.kernel, [str(tensors[name].dtype) for name in task.inputs]), time_us))
            else:
                links_us += time_us
        evidence = of_kernels(self.chip, kernels, in_network=False) + of_links(self.system, links_us, records)
        return Outcome(evidence, of_tasks(records, self.chip, self.system))

    def _layer(self, layer: int, tokens: int, way: Way) -> Probe:
        tokens = round_up(tokens, self.layout.tp) if way.split_rows else tokens
        return self._probe(self._plan(layer, Step((tokens,), (tokens,)), way))

    def _ends(self, sequences: int, tokens: int) -> Sample:
        """The embedding and the head, for sequences of so many tokens each."""
        return self._probe(self._plan(None, Step((tokens,), (tokens,), 0, sequences))).sample

    def _core_us(self, layer: int, sequences: int, new: int, cached: int) -> float:
        return self.core_of(layer, Step((new,), (new + cached,), 0, sequences))

    def _core_kernels(self, layer: int, prefills: bool, decodes: bool) -> int:
        """How many a step with prompts, decodes or both launches beyond those of the layer's `Sample`."""
        news, totals = zip(*[(1, 130), (1, 131)] * decodes, *[(64, 64)] * prefills)
        plan, sampled = self._plan(layer, Step(news, totals)), self._plan(layer, Step((sum(news),), (sum(news),)))
        core = {node.name for node in sampled.graph.nodes if node.role is NodeRole.MIXING}
        return len(plan.kernel_tasks) - sum(task.name not in core for task in sampled.kernel_tasks)

    def core_of(self, layer: int, step: Step) -> float:
        """The time of the work that depends on the sequences' lengths."""
        graph = self._graph(layer, step)
        _keep_only_the_core(graph, caches_are_old=step.reads_history)
        return sum(time_us for _, time_us in timed(self._run(self._compiled(graph)), self.chip))

    def _graph(self, layer: int | None, step: Step, way: Way = USUAL_WAY) -> Graph:
        ends, layers = layer is None, [] if layer is None else [layer]
        decoder = self._unbounded.switched(replace(self.decoder.switches, **way._asdict()))
        return build_step(decoder, step, Shard(self.layout), self.system, layers, embedding=ends, head=ends)

    def _plan(self, layer: int | None, step: Step, way: Way = USUAL_WAY) -> RankPlan:
        return self._compiled(self._graph(layer, step, way))

    def _compiled(self, graph: Graph) -> RankPlan:
        graph.info.warnings = ()  # they are about the probe's sizes, and not the user's
        plan = self._compiler.rank(graph, estimates=False)
        self.warnings |= dict.fromkeys(plan.warnings)
        return plan

    def _probe(self, plan: RankPlan) -> Probe:
        records = self._run(plan)
        roles = {node.name: node.role for node in plan.graph.nodes}
        working = timed(records, self.chip)

        def times_us(kind: str | None = None, role: NodeRole | None = None) -> list[float]:
            of_kind = ((record, time_us) for record, time_us in working if kind in (None, record.kind))
            return [time_us for record, time_us in of_kind if role in (None, roles[record.name])]

        sample = Sample(
            time_us=max(record.end_us or 0.0 for record in records) - sum(times_us(role=NodeRole.MIXING)),
            link_us=sum(times_us("collective")),
            experts_us=sum(times_us(role=NodeRole.EXPERTS)),
            expert_link_us=sum(times_us("collective", NodeRole.EXPERTS)),
            shared_us=sum(times_us("kernel", NodeRole.SHARED_EXPERT)),
            embedding_us=sum(times_us(role=NodeRole.EMBEDDING)),
            kernels=len(times_us("kernel")) - len(times_us("kernel", NodeRole.MIXING)),
            collectives=len(times_us("collective")),
            expert_kernels=len(times_us("kernel", NodeRole.EXPERTS)),
            expert_collectives=len(times_us("collective", NodeRole.EXPERTS)),
            working_bytes=plan.memory.working_bytes,
        )
        collectives = (record.collective for record in records if record.collective)
        return Probe(sample, tuple((own.algorithm, own.engine) for own in collectives))

    def _run(self, plan: RankPlan) -> list[TaskRecord]:
        return run_alone(plan, self.system, self.layout.chips, self._fits_in_l2)


def _keep_only_the_core(graph: Graph, caches_are_old: bool) -> None:
    """What the core reads becomes inputs, and what it makes outputs. An old cache is not in L2."""
    core = [node for node in graph.nodes if node.role is NodeRole.MIXING]
    core += [node for node in graph.nodes if node.op == "Assign" and node.input(1).producer in core]
    others = [node for node in graph.nodes if node not in core]
    made = [y for node in core for y in node.outputs if any(reader in others for reader in y.consumers)]
    for x in dict.fromkeys(x for node in core for x in node.operands if x.producer in others):
        graph.replace_uses(x, twin := graph.add_input(f"{x.name}.given", x.dtype, x.shape))
        if caches_are_old and x.producer and x.producer.op == "ScatterUpdate":
            twin.role = TensorRole.KV_CACHE
    for node in others:
        graph.remove(node)
    graph.inputs = {name: x for name, x in graph.inputs.items() if x.uses}
    graph.outputs = {y.name: y for y in made}
