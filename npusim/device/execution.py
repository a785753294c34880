"""Running a kernel's phases on cores, and accounting for where the time went."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import simpy

from compiler.ir.program import STORE_PIPES, Engine, Phase, Pipe, TileProgram, Transfer
from compiler.target import Chip
from compiler.timing.bandwidth import L2, capacities
from compiler.timing.formula import PRECEDENCE
from compiler.timing.l2 import Residency
from compiler.timing.prices import PIPES, lead_us
from compiler.timing.steps import Repeat, StepPricer
from compiler.timing.traffic import Traffic
from npusim.device.core import Core
from npusim.device.fabric import Fabric
from npusim.device.skipping import SkippingCore
from npusim.device.timeline import CoreActivity, InstructionSpan, KernelStats

Fidelity = Literal["fast", "exact"]
SMALL_PHASE_INSTRUCTIONS = 400
"""Up to this many instructions, `fast` runs one core of every class in full, which is exact."""
MOST_CROWD_STEPS = 4
_SLOWED = 1.1

_CAUSES = {
    Pipe.CUBE: "cube",
    Pipe.MTE1: "l1_feed",
    Pipe.VECTOR: "vector",
    Pipe.SCALAR: "scalar",
    Pipe.VECTOR_SCALAR: "scalar",
}
_PRECEDENCE = dict.fromkeys((Pipe.CUBE, Pipe.VECTOR), PRECEDENCE)
_MEMORY_PIPES = [PIPES.index(pipe) for pipe in (Pipe.MTE2, Pipe.VECTOR_MTE2, *sorted(STORE_PIPES))]


@dataclass(slots=True)
class _Share:
    """What some equal cores did in one phase."""

    cores: int
    body: Repeat
    duration_us: float
    busy_us: list[float]


@dataclass(slots=True)
class KernelRun:
    """One kernel from its start to its end, as a SimPy process."""

    program: TileProgram
    residency: Residency
    chip: Chip
    fidelity: Fidelity | Literal["classes"]
    """With "classes", one core of each class runs every instruction."""
    detail: bool = False
    duration_us: float = 0.0
    traffic: Traffic = field(init=False)
    _phases: list[tuple[Phase, float, list[_Share]]] = field(default_factory=list)
    _spans: list[InstructionSpan] = field(default_factory=list)

    def run(self, fabric: Fabric) -> Generator[simpy.Event, Any, KernelStats]:
        env = fabric.env
        traffic = self.traffic = Traffic.of(self.program, self.residency, self.chip)
        for index, phase in enumerate(self.program.phases):
            delay_us = lead_us(self.program, index, self.chip)
            self.duration_us += delay_us
            start_us = env.now + delay_us
            pricer = StepPricer(phase, traffic, self.chip)
            classes = [(blocks.count, pricer.price(blocks.body)) for blocks in phase.blocks]
            cores = self._cores(phase, classes, fabric)
            finished = [env.event() for _ in cores]
            for core, event in zip(cores, finished):
                core.log = [] if self.detail else None
                core.start(start_us, event.succeed)
            yield env.all_of(finished)
            yield env.timeout(max(0.0, max(core.end_us for core in cores) - env.now))
            shares = _shares(classes, cores, start_us)
            self._phases.append((phase, self.duration_us, shares))
            self._record(phase, cores, self.duration_us - start_us)
            self.duration_us += max(share.duration_us for share in shares)
        return self._stats(traffic)

    def _cores(self, phase: Phase, classes: list[tuple[int, Repeat]], fabric: Fabric) -> list[Core]:
        if self.fidelity == "exact":
            return [Core(body, phase.buffers, fabric) for count, body in classes for _ in range(count)]
        small = sum(body.instructions for _, body in classes) <= SMALL_PHASE_INSTRUCTIONS and len(classes) > 1
        if small or self.fidelity == "classes":
            return [Core(body, phase.buffers, fabric, count) for count, body in classes]
        busiest = max((body for _, body in classes), key=_least_us)
        return [SkippingCore(busiest, phase.buffers, fabric, _crowd(classes, busiest))]

    def _record(self, phase: Phase, cores: list[Core], shift_us: float) -> None:
        for number, core in enumerate(cores):
            for issued in core.log or ():
                instruction = issued.step.instruction
                label = instruction.work[0][0].value if instruction.work else "wait"
                if isinstance(instruction, Transfer):
                    label = f"{'store' if instruction.pipe in STORE_PIPES else 'load'} {issued.step.nbytes} B"
                start_us, end_us = issued.start_us + shift_us, issued.end_us - issued.step.latency_us + shift_us
                on_vector = phase.engine is Engine.AI_VECTOR_CORE
                self._spans.append(InstructionSpan(number, on_vector, instruction.pipe, label, start_us, end_us))

    def _stats(self, traffic: Traffic) -> KernelStats:
        total_us, causes, activity = self.duration_us, {"launch": self.duration_us}, []
        pipe_us = [0.0] * len(PIPES)
        dram_us, l2_us = traffic.dram_us(self.chip), traffic.l2_bytes / capacities(self.chip)[L2]
        all_bytes = sum(share.body.nbytes * share.cores for _, _, shares in self._phases for share in shares) or 1
        for phase, start_us, shares in self._phases:
            phase_bytes = sum(share.body.nbytes * share.cores for share in shares)
            for cause, time_us in _causes(shares, dram_us * phase_bytes / all_bytes, l2_us > dram_us).items():
                causes[cause] = causes.get(cause, 0.0) + time_us
                causes["launch"] -= time_us
            first = 0
            for share in shares:
                busy = {pipe: time_us / total_us for pipe, time_us in zip(PIPES, share.busy_us) if time_us}
                span = start_us / total_us, (start_us + share.duration_us) / total_us
                activity.append(CoreActivity(first, share.cores, phase.engine is Engine.AI_VECTOR_CORE, *span, busy))
                first += share.cores
                pipe_us = [a + b * share.cores / phase.cores for a, b in zip(pipe_us, share.busy_us)]
        return KernelStats(
            {"aicpu": total_us} if self.program.engine is Engine.AI_CPU else {c: t for c, t in causes.items() if t > 0},
            {pipe: time_us for pipe, time_us in zip(PIPES, pipe_us) if time_us},
            traffic.dram_bytes,
            traffic.l2_bytes,
            self.residency.hit_shares,
            tuple(activity),
            tuple(span._replace(start=span.start / total_us, end=span.end / total_us) for span in self._spans),
        )


def slowed(stats: KernelStats, extra_us: float, chip: Chip) -> KernelStats:
    """The same kernel, held back by other traffic on whichever of L2 and DRAM it leans on more."""
    l2, dram, *_ = capacities(chip)
    cause = "dram" if stats.dram_bytes / dram > stats.l2_bytes / l2 else "l2"
    return replace(stats, causes_us={**stats.causes_us, cause: stats.causes_us.get(cause, 0.0) + extra_us})


def _least_us(body: Repeat) -> float:
    return max(body.pipe_us) + 1e-3 * sum(body.pipe_us)


def _crowd(classes: list[tuple[int, Repeat]], busiest: Repeat) -> list[tuple[float, float]]:
    """Cores with less to do drop out as the busiest one works. Each counts by the bytes that it moves meanwhile."""
    ends: dict[int, list[tuple[float, float]]] = {}
    for count, body in classes:
        end = min(1.0, max(body.nbytes / (busiest.nbytes or 1), _least_us(body) / _least_us(busiest)))
        ends.setdefault(round(end * 2 * MOST_CROWD_STEPS), []).append((end, count * body.nbytes))
    steps = []
    for group in ends.values():
        end = (
            1.0 if max(group)[0] == 1 else sum(end * nbytes for end, nbytes in group) / (sum(n for _, n in group) or 1)
        )
        steps.append((end * busiest.nbytes, sum(nbytes for _, nbytes in group) / (end * busiest.nbytes or 1)))
    steps.sort()
    return [(nbytes, sum(cores for _, cores in steps[index:])) for index, (nbytes, _) in enumerate(steps)]


def _shares(classes: list[tuple[int, Repeat]], cores: list[Core], start_us: float) -> list[_Share]:
    """Classes that did not run are scaled from the one that stood for them."""
    ran = {core.body: core for core in cores}
    shares = []
    for count, body in classes:
        core = ran.get(body, cores[0])
        duration_us = core.end_us - start_us + (core.skipped_us if isinstance(core, SkippingCore) else 0.0)
        duration_us *= _least_us(body) / _least_us(core.body) if core.body is not body else 1
        slowdowns = [taken / priced if priced else 1.0 for taken, priced in zip(core.busy_us(), core.body.pipe_us)]
        busy_us = [min(duration_us, priced * slowdown) for priced, slowdown in zip(body.pipe_us, slowdowns)]
        shares.append(_Share(count, body, duration_us, busy_us))
    return shares


def _causes(shares: list[_Share], dram_us: float, leans_on_l2: bool) -> dict[str, float]:
    """The slowest core's busiest pipe is charged in full, and its other pipes share the time that it stood idle.

    The time by which the mean core finishes before the slowest is imbalance. Transfers that DRAM does not serve are
    L2's if sharing it has slowed them, and otherwise the port's.
    """
    slowest = max(shares, key=lambda share: share.duration_us)
    mean_us = sum(share.duration_us * share.cores for share in shares) / sum(share.cores for share in shares)
    busy_us = slowest.busy_us
    top = max(range(len(PIPES)), key=lambda pipe: busy_us[pipe] * _PRECEDENCE.get(PIPES[pipe], 1))
    others_us, idle_us = sum(busy_us) - busy_us[top], slowest.duration_us - busy_us[top]
    charged = [time_us * idle_us / others_us if others_us > 1e-12 else 0.0 for time_us in busy_us]
    charged[top] = busy_us[top] if others_us > 1e-12 else slowest.duration_us
    memory_us = min(slowest.duration_us, sum(busy_us[pipe] for pipe in _MEMORY_PIPES))
    dram_share = min(1.0, max(dram_us, slowest.body.miss_us) / memory_us) if memory_us else 0.0
    alone_us = sum(slowest.body.pipe_us[pipe] for pipe in _MEMORY_PIPES)
    is_slowed = sum(busy_us[pipe] for pipe in _MEMORY_PIPES) > _SLOWED * alone_us
    near = "l2" if leans_on_l2 and is_slowed else "port"
    scale = mean_us / slowest.duration_us if slowest.duration_us else 0.0
    causes = dict.fromkeys(("dram", near, *_CAUSES.values()), 0.0) | {"imbalance": slowest.duration_us - mean_us}
    for pipe, time_us in zip(PIPES, charged):
        if pipe in _CAUSES:
            causes[_CAUSES[pipe]] += time_us * scale
        else:
            causes["dram"] += time_us * scale * dram_share
            causes[near] += time_us * scale * (1 - dram_share)
    return causes
