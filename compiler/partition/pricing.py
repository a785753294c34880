"""The predicted time of candidate groups of nodes, on any number of cores. Equal groups are priced once."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from compiler.ir import Tensor
from compiler.ir.program import Engine, TileProgram
from compiler.kernels import Subgraph
from compiler.kernels.chaining import is_chained
from compiler.kernels.lowering import signature
from compiler.kernels.stages import Refusal
from compiler.ops.sharing import memory_of
from compiler.partition.flow import Flow, Nodes
from compiler.plan.estimates import plan_residencies
from compiler.timing.estimate import CostModel
from compiler.timing.l2 import Residency
from compiler.timing.overheads import gap_us
from compiler.timing.prices import Start, start_us
from compiler.timing.traffic import Traffic

DOUBT = 0.03
"""A change must be predicted to save this share of the time that it touches, as the model is not exact."""
MOST_TRIALS = 1200
"""Distinct groups to try, and as many narrower versions. Layers repeat, so only huge irregular graphs reach it."""
_HIT_STEPS = 4


class Price(NamedTuple):
    time_us: float
    """Without the launch."""
    dram_us: float
    program: TileProgram
    traffic: Traffic


class Menu:
    """One kind of group."""

    def __init__(self, subgraph: Subgraph, residency: Residency, pricer: "Pricer") -> None:
        self._subgraph, self._residency, self._pricer = subgraph, residency, pricer
        self._flow, self._model = pricer.flow, pricer.model
        self._prices: dict[int | None, Price | None] = {}
        kernel = self._flow.lowering.lower_group(subgraph)
        self.full = self._price(kernel.program)
        self.uses_cube, self.on_aicpu = kernel.macs > 0, kernel.engine is Engine.AI_CPU
        self.chained = is_chained(kernel)
        sizes = [max(access.read_bytes, access.written_bytes) for access in kernel.program.accesses]
        self.footprint_bytes = sum(sizes)
        operands = (*subgraph.inputs, *subgraph.outputs)
        self.activation_bytes = sum(size for size, x in zip(sizes, operands) if memory_of(x).producer)

    def on(self, cores: int | None) -> Price | None:
        """On at most this many cores; None if it then fits no tile, or the trials are used up."""
        if cores is None or cores >= self.full.program.cores:
            return self.full
        if cores not in self._prices:
            if self._pricer.narrowings_left <= 0:
                return None
            self._pricer.narrowings_left -= 1
            try:
                kernel = self._flow.lowering.lower_group(replace(self._subgraph, cores=cores))
                self._prices[cores] = self._price(kernel.program)
            except Refusal:
                self._prices[cores] = None
        return self._prices[cores]

    @cached_property
    def by_limit(self) -> list[tuple[float, int | None, Price]]:
        """For each of `core_limits`, the best time within it, the limit to ask for, and its price.

        Fewer cores are tried only while the time that they add might be won back in the launch.
        """
        limits = core_limits(self._flow)
        tried: list[tuple[float, int | None, Price]] = [(self.full.time_us, None, self.full)]
        for limit in limits:
            price = self.on(limit) if limit < tried[-1][2].program.cores else None
            if price:
                tried.append((max(price.time_us, self.full.time_us) * (1 + DOUBT), limit, price))
                if price.time_us - self.full.time_us > self.start_us(self.full.program.cores) - self.start_us(
                    limit // 2
                ):
                    break
        never = (float("inf"), None, self.full)
        return [
            min((each for each in tried if each[2].program.cores <= limit), key=lambda each: each[0], default=never)
            for limit in limits
        ]

    def start_us(self, cores: int) -> float:
        return start_us(Start(cores, self.uses_cube, self.on_aicpu), self._model.chip)

    def _price(self, program: TileProgram) -> Price:
        traffic = Traffic.of(program, self._residency, self._model.chip)
        return Price(self._model.phases_us(program, traffic), traffic.dram_us(self._model.chip), program, traffic)


def core_limits(flow: Flow) -> list[int]:
    """The widths that a kernel may have, from the widest."""
    cube, vector = flow.chip.cores.cube, flow.chip.vector_cores
    return sorted({vector, 1, *(max(1, cube * eighths // 8) for eighths in (8, 6, 4, 2, 1))}, reverse=True)


class Pricer:
    def __init__(self, flow: Flow, model: CostModel, trials: float = MOST_TRIALS) -> None:
        self.flow, self.model = flow, model
        self.gap_us = gap_us(max(1, len(flow.groups_by_rules) - 1), model.chip)
        """What one kernel more or less changes in the gaps between kernels."""
        self.groups_left = self.narrowings_left = trials
        self._by_nodes: dict[Nodes, Menu] = {}
        self._by_kind: dict[Hashable, Menu] = {}
        self._hits: dict[Tensor, float] = {}
        """Where tensors lie under the rules' partition stands for where they lie under any other."""
        plan, tensors = flow.plan_by_rules, {x.name: x for x in flow.graph.tensors()}
        for task, residency in zip(plan.kernel_tasks, plan_residencies(plan)):
            for name, access, hits in zip(task.inputs, task.kernel.program.accesses, residency.hit_shares):
                if access.read_bytes:
                    self._hits.setdefault(memory_of(tensors[name]), round(hits * _HIT_STEPS) / _HIT_STEPS)

    def menu(self, nodes: Nodes, trial: bool = False) -> Menu:
        """Raises `Refusal` if the nodes cannot share tiles, or if this is one trial too many."""
        if nodes not in self._by_nodes:
            subgraph = self.flow.subgraph(nodes)
            hits = tuple(self._hit_share(x) for x in (*subgraph.inputs, *subgraph.outputs))
            results = zip(subgraph.outputs, hits[len(subgraph.inputs) :])
            residency = Residency(
                (*hits, 1.0), sum(y.nbytes * (1 - hit) for y, hit in results if memory_of(y).producer)
            )
            key = signature(subgraph), residency
            if key not in self._by_kind:
                if trial and self.groups_left <= 0:
                    raise Refusal(f"the search ends after {MOST_TRIALS:,} kinds of group")
                self._by_kind[key] = Menu(subgraph, residency, self)
                self.groups_left -= trial
            self._by_nodes[nodes] = self._by_kind[key]
        return self._by_nodes[nodes]

    def _hit_share(self, tensor: Tensor) -> float:
        hits = self._hits.get(memory_of(tensor))
        return self.flow.chip.l2_surviving_share(2 * tensor.nbytes) if hits is None else hits
