"""The predicted time of candidate groups of nodes, on any number of cores. Equal groups are priced once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from compiler.ir import Tensor
from compiler.ir.program import Engine, TileProgram
from compiler.kernels import Subgraph
from compiler.kernels.lowering import signature
from compiler.kernels.stages import Refusal
from compiler.ops.sharing import is_view, memory_of
from compiler.partition.flow import Flow, Nodes
from compiler.timing.model.estimate import CostModel
from compiler.timing.model.features import Traffic
from compiler.timing.model.residency import Residency, Step, lost_share, residencies, traffic_of

DOUBT = 0.03
"""A change must be predicted to save this share of the time that it touches, as the model is not exact."""
MOST_TRIALS = 1200
"""Distinct groups to try, and as many narrower versions. Layers repeat, so only huge irregular graphs reach it."""
_MISS_STEPS = 4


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
        self.chained = any(buffer.name.startswith("band") for buffer in kernel.program.phases[0].buffers)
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
        limits, c = core_limits(self._flow), self._model.coefficients
        tried: list[tuple[float, int | None, Price]] = [(self.full.time_us, None, self.full)]
        for limit in limits:
            price = self.on(limit) if limit < tried[-1][2].program.cores else None
            if price:
                ports_us = self._ports_us(price) - self._ports_us(self.full)
                tried.append((max(price.time_us, self.full.time_us + ports_us) * (1 + DOUBT), limit, price))
                if price.time_us - self.full.time_us > c.core_launch_us * (self.full.program.cores - limit / 2):
                    break
        never = (float("inf"), None, self.full)
        return [
            min((each for each in tried if each[2].program.cores <= limit), key=lambda each: each[0], default=never)
            for limit in limits
        ]

    def _ports_us(self, price: Price) -> float:
        """With no limit on L2. That is seldom the bound, so a fit knows it too poorly to give up cores for it."""
        return self._pricer.without_l2.phases_us(price.program, price.traffic)

    def _price(self, program: TileProgram) -> Price:
        chip = self._flow.chip
        traffic = traffic_of(program, self._residency, chip)
        missed = sum(access.read_bytes * miss for access, miss in zip(program.accesses, self._residency.misses))
        dram_us = self._model.coefficients.dram * missed / (1000 * chip.dram.bandwidth_gb_s)
        return Price(self._model.phases_us(program, traffic), dram_us, program, traffic)


def core_limits(flow: Flow) -> list[int]:
    """The widths that a kernel may have, from the widest."""
    cube, vector = flow.chip.cores.cube, flow.chip.vector_cores
    return sorted({vector, 1, *(max(1, cube * eighths // 8) for eighths in (8, 6, 4, 2, 1))}, reverse=True)


class Pricer:
    def __init__(self, flow: Flow, model: CostModel, trials: float = MOST_TRIALS) -> None:
        self.flow, self.model = flow, model
        unlimited = structs.replace(model.coefficients, l2=0.0, l2_loads=0.0, l2_stores=0.0)
        self.without_l2 = CostModel(flow.chip, unlimited)
        self.groups_left = self.narrowings_left = trials
        self._by_nodes: dict[Nodes, Menu] = {}
        self._by_kind: dict[Hashable, Menu] = {}
        steps = self._steps(flow.by_rules)
        self._misses: dict[Tensor, float] = {}
        """Where tensors lie under the rules' partition stands for where they lie under any other."""
        for (tensors, program), residency in zip(steps, residencies(flow.graph, steps, flow.chip)):
            for x, access, miss in zip(map(memory_of, tensors), program.accesses, residency.misses):
                if access.read_bytes:
                    self._misses.setdefault(x, round(miss * _MISS_STEPS) / _MISS_STEPS)

    @cached_property
    def crowded(self) -> bool:
        """The model does not stay in L2 from run to run."""
        return any(miss for x, miss in self._misses.items() if x.producer or x.constant)

    def serial_us(self, subgraphs: Sequence[Subgraph]) -> float:
        """A whole partition on one stream, with what its own order leaves in L2."""
        steps, known = self._steps(subgraphs), {}
        keys = list(zip((program for _, program in steps), residencies(self.flow.graph, steps, self.flow.chip)))
        for program, residency in dict.fromkeys(keys):
            terms = self.model.terms(program, traffic_of(program, residency, self.flow.chip))
            known[program, residency] = sum(terms.values()) + self.model.coefficients.gap_us
        return sum(known[key] for key in keys)

    def menu(self, nodes: Nodes, trial: bool = False) -> Menu:
        """Raises `Refusal` if the nodes cannot share tiles, or if this is one trial too many."""
        if nodes not in self._by_nodes:
            subgraph = self.flow.subgraph(nodes)
            misses = tuple(self._miss(x) for x in (*subgraph.inputs, *subgraph.outputs))
            results = zip(subgraph.outputs, misses[len(subgraph.inputs) :])
            residency = Residency(misses, sum(y.nbytes * miss for y, miss in results if memory_of(y).producer))
            key = signature(subgraph), residency
            if key not in self._by_kind:
                if trial and self.groups_left <= 0:
                    raise Refusal(f"the search ends after {MOST_TRIALS:,} kinds of group")
                self._by_kind[key] = Menu(subgraph, residency, self)
                self.groups_left -= trial
            self._by_nodes[nodes] = self._by_kind[key]
        return self._by_nodes[nodes]

    def _steps(self, subgraphs: Sequence[Subgraph]) -> list[Step]:
        kernels = (each for each in subgraphs if not is_view(each.nodes[0]) and each.nodes[0] not in self.flow.free)
        return [((*each.inputs, *each.outputs), self.flow.lowering.lower(each).program) for each in kernels]

    def _miss(self, tensor: Tensor) -> float:
        miss = self._misses.get(memory_of(tensor))
        return lost_share(2 * tensor.nbytes, self.flow.chip) if miss is None else miss
