"""Where one kernel ends and the next begins in a row of stages, and how many cores each kernel starts."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from compiler.errors import OptionError
from compiler.ir import Node
from compiler.kernels.stages import Refusal
from compiler.kernels.staging import require_memory
from compiler.partition.cuts import Cuts
from compiler.partition.flow import Lane, Launch, Stage
from compiler.partition.pricing import Menu, core_limits
from compiler.partition.siblings import Siblings
from compiler.timing.bandwidth import DRAM, capacities
from compiler.timing.overheads import barriers_us
from compiler.timing.prices import Start, start_us
from compiler.timing.schedule import Demand, cores_held

MOST_STAGES = 4
"""The simulator does not model instruction fetch, so a kernel is kept to what an instruction cache plausibly holds."""
_NEVER = float("inf")


class _Priced(NamedTuple):
    lanes: Stage
    menus: tuple[Menu, ...]
    times_us: Sequence[float]
    """Within each core limit."""
    cores: Sequence[int]


class _Choice(NamedTuple):
    cost_us: float
    time_us: float
    limit: int
    """A position among the core limits."""


class Launches:
    """A stage costs a barrier if it joins the kernel before it, and a launch if not; the cheapest row of cuts wins."""

    def __init__(
        self, siblings: Siblings, cuts: Cuts, stages: Sequence[Stage], most_stages: int, narrows: bool
    ) -> None:
        self.pricer, self.flow, self.cuts = siblings.pricer, siblings.flow, cuts
        self.most_stages, self.chip = most_stages, self.pricer.model.chip
        self.limits = core_limits(self.flow)[: None if narrows else 1]
        self.stages = [self._priced(stage, siblings) for stage in stages]
        self._stage_of = {node: index for index, stage in enumerate(stages) for lane in stage for node in lane.nodes}
        self._choices: dict[tuple[object, ...], _Choice] = {}
        self._earliest, self._walls = self._find_walls()
        self._may_end = self._find_ends()

    def launches(self, reasons: Mapping[Node, str]) -> list[tuple[Launch, Demand]]:
        best, start_of = [0.0], [0]
        for end in range(1, len(self.stages) + 1):
            offers: list[tuple[float, int]] = []
            for start in range(end - 1, self._earliest[end - 1] - 1, -1) if self._may_end[end] else ():
                if offers and end - start > self.most_stages:
                    break
                if self._may_end[start]:
                    offers.append((best[start] + self._choice(start, end).cost_us, start))
            if self._may_end[end] and not offers:
                raise self._cannot_keep(end, self._walls[self._earliest[end - 1]])
            cost_us, start = min(offers, default=(_NEVER, 0))
            best.append(cost_us)
            start_of.append(start)
        ends = [len(self.stages)]
        while ends[-1]:
            ends.append(start_of[ends[-1]])
        ends.reverse()
        spans = [span for start, end in pairwise(ends) for span in self._sound(start, end)]
        return [self._launch(start, end, reasons) for start, end in spans]

    def _priced(self, stage: Stage, siblings: Siblings) -> _Priced:
        if stage[0].nodes[0] in self.flow.free:
            return _Priced(stage, (), [0.0] * len(self.limits), [0] * len(self.limits))
        menus = tuple(self.pricer.menu(lane.nodes) for lane in stage)
        if len(menus) > 1 and (division := siblings.division(menus)):
            time_us, cores = division.time_us, division.blocks
        elif len(self.limits) > 1:
            options = menus[0].by_limit
            return _Priced(stage, menus, [each[0] for each in options], [each[2].program.cores for each in options])
        else:
            time_us, cores = menus[0].full.time_us, menus[0].full.program.cores
        times_us = [time_us if cores <= limit else _NEVER for limit in self.limits]
        return _Priced(stage, menus, times_us, [cores] * len(self.limits))

    def _find_walls(self) -> tuple[list[int], dict[int, str]]:
        """For each stage, the first that may share its kernel; and why no earlier one may."""
        earliest: list[int] = []
        walls: dict[int, str] = {}
        for index, stage in enumerate(self.stages):
            first = earliest[-1] if index else 0
            if index and (why := self.flow.apart(self.stages[index - 1].lanes[0].nodes[0], stage.lanes[0].nodes[0])):
                first, walls[index] = index, why
            for need in (need for lane in stage.lanes for node in lane.nodes for need in self.flow.needs[node]):
                if need in self.cuts.pinned and first <= self._stage_of[need] < index:
                    first = self._stage_of[need] + 1
                    walls[first] = f"the cut after '{need.name}' is pinned"
            earliest.append(first)
        return earliest, walls

    def _find_ends(self) -> list[bool]:
        """Whether a kernel may end before each stage: not between a forbidden cut's node and its last reader."""
        spanning = [0] * (len(self.stages) + 2)
        for node in self.cuts.forbidden:
            spanning[self._stage_of[node] + 1] += 1
            spanning[max(self._stage_of[other] for other in (node, *self.flow.readers[node])) + 1] -= 1
        return [not count for count in accumulate(spanning)]

    def _choice(self, start: int, end: int) -> _Choice:
        stages = self.stages[start:end]
        key = tuple(stage.menus for stage in stages)
        if key not in self._choices:
            menus = [menu for stage in stages for menu in stage.menus]
            uses_cube, on_aicpu = any(m.uses_cube for m in menus), any(m.on_aicpu for m in menus)
            time_us, limit = min(
                (
                    start_us(Start(max(stage.cores[limit] for stage in stages), uses_cube, on_aicpu), self.chip)
                    + sum(stage.times_us[limit] for stage in stages),
                    limit,
                )
                for limit in range(len(self.limits))
            )
            time_us += barriers_us(len(stages), self.chip)
            cost_us = time_us + self.pricer.gap_us + (self._spill_us(menus) if len(stages) > 1 else 0.0)
            self._choices[key] = _Choice(cost_us, time_us, limit) if menus else _Choice(0.0, 0.0, 0)
        return self._choices[key]

    def _spill_us(self, menus: Sequence[Menu]) -> float:
        """A kernel holds all its stages' tensors until it ends, so one that crowds L2 may send them to DRAM."""
        chip = self.flow.chip
        crowding = min(1.0, max(0.0, sum(menu.footprint_bytes for menu in menus) / (chip.l2_capacity_bytes or 1) - 0.5))
        return crowding * sum(menu.activation_bytes for menu in menus) / capacities(chip)[DRAM]

    def _sound(self, start: int, end: int) -> list[tuple[int, int]]:
        """The span, or if its operands would overlap in memory, its longest sound parts."""
        spans, stop = [], end
        while start < end:
            nodes = [node for stage in self.stages[start:stop] for lane in stage.lanes for node in lane.nodes]
            try:
                if stop - start > 1:
                    require_memory(self.flow.subgraph(nodes))
                spans.append((start, stop))
                start, stop = stop, end
            except Refusal as refusal:
                shorter = [at for at in range(start + 1, stop) if self._may_end[at]]
                if not shorter:
                    raise self._cannot_keep(stop, str(refusal)) from None
                stop = shorter[-1]
                self._walls[stop] = str(refusal)
        return spans

    def _launch(self, start: int, end: int, reasons: Mapping[Node, str]) -> tuple[Launch, Demand]:
        choice, stages = self._choice(start, end), []
        for stage in self.stages[start:end]:
            narrowed = len(stage.menus) == 1 and len(self.limits) > 1
            stages.append(
                (Lane(stage.lanes[0].nodes, stage.menus[0].by_limit[choice.limit][1]),) if narrowed else stage.lanes
            )
        menus = [stage.menus for stage in self.stages[start:end]]
        prices = [[menu.on(lane.cores) or menu.full for lane, menu in zip(*each)] for each in zip(stages, menus)]
        held = cores_held((price.program for stage in prices for price in stage), self.flow.chip)
        if any(len(stage) > 1 for stage in stages):
            held = (self.flow.chip.cores.cube * self.flow.chip.cores.split, self.flow.chip.vector_cores, 0)
        demand = Demand(choice.time_us, sum(price.dram_us for stage in prices for price in stage), held)
        why = (self._why_end(start, end), reasons.get(stages[-1][0].nodes[-1]))
        return Launch(tuple(stages), reason="; ".join(dict.fromkeys(filter(None, why)))), demand

    def _why_end(self, start: int, end: int) -> str | None:
        if end == len(self.stages):
            return "the graph ends"
        if end in self._walls or self._earliest[end] > start:
            return self._walls.get(end) or self._walls[self._earliest[end]]
        if self.most_stages == 1:
            return None
        if end - start >= self.most_stages:
            return f"a kernel has at most {self.most_stages} stages"
        extra_us = self._choice(start, end + 1).cost_us - self._choice(start, end).cost_us
        extra_us -= self._choice(end, end + 1).cost_us
        name = self.stages[end].lanes[0].nodes[0].name
        if extra_us > 0:
            return f"a barrier before '{name}' would cost {extra_us:.2f} us more than a launch"
        return f"'{name}' saves more in the next kernel"

    def _cannot_keep(self, end: int, why: str) -> OptionError:
        node = max((n for n in self.cuts.forbidden if self._stage_of[n] < end - 1), key=self._stage_of.__getitem__)
        return OptionError(f"'{node.name}' cannot share a kernel with its readers: {why}. Do not forbid this cut.")
