"""A closed form that moves with the chip's parameters as the simulator does, for the fit to take slopes from.

It only has to be roughly right: the fit scales each case by its simulated time over its time here, and then refits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy import sparse

from compiler.ir.program import STORE_PIPES, Body, Engine, Phase, Transfer, Unit, instructions
from compiler.target import Chip
from compiler.target.chip import Timing
from compiler.timing.bandwidth import capacities
from compiler.timing.prices import (
    PIPES,
    Traffic,
    bursts_per_byte,
    loads_l1,
    miss_cycles_per_byte,
    port_cycles_per_byte,
    unit_cycles,
)
from compiler.timing.totals import totals
from npusim.calibration.device.cases import CHECKED_PIPES, Case
from npusim.silicon.replay.bench import Launch

Array = np.ndarray[Any, Any]
_UNITS = {unit: column for column, unit in enumerate(Unit)}
_PORTS = ((PIPES[1], True), (PIPES[1], False), (PIPES[-1], False))  # loads into L1, loads into UB, stores
_PORT, _ISSUES, _BURSTS, _UNALIGNED, _MISSED, _COLUMNS = (len(_UNITS) + offset for offset in (0, 3, 4, 5, 6, 12))
_SHARPNESS = 6
"""The power of the norm that stands in for the maximum over pipes."""
_LEAST_EXPOSED = 0.05


class Surrogate:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._gaps = np.array([(case.timer_gaps, case.kernel_gaps, case.profiled_kernels) for case in cases])
        self._chips = [_OnChip(cases, chip) for chip in dict.fromkeys(case.chip for case in cases)]

    def __call__(self, timing: Timing) -> Array:
        """A row for each case: its time, then the time of each of `CHECKED_PIPES` summed over its cores."""
        times = np.sum([on_chip(timing) for on_chip in self._chips], axis=0)
        times[:, 0] += self._gaps @ (timing.timer_gap_us, timing.kernel_gap_us, timing.profiler_us)
        return times


class _OnChip:
    """The distinct launches on one chip, each at three states of L2 inside a model, which any other is a blend of."""

    def __init__(self, cases: Sequence[Case], chip: Chip) -> None:
        self.chip = chip
        extremes = [
            replace(chip, timing=replace(chip.timing, in_model_hit_share=hit, in_model_partial_share=partial))
            for hit, partial in ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0))
        ]
        columns: dict[tuple[Launch, ...], int] = {}
        entries = [
            (row, columns.setdefault(pair, len(columns)))
            for row, case in enumerate(cases)
            if case.chip == chip
            for pair in zip(*map(case.launches, extremes))
        ]
        self.counts = sparse.csr_array(([1.0] * len(entries), tuple(zip(*entries))), (len(cases), len(columns)))
        pipes, whole = zip(*(_features(pair, chip) for pair in columns))
        self.pipes, self.whole = np.array(pipes), np.array(whole).T

    def __call__(self, timing: Timing) -> Array:
        chip = replace(self.chip, timing=timing)
        hit, partial = timing.in_model_hit_share, timing.in_model_partial_share
        blend = np.array([1 - hit - partial, hit, partial])
        prices = [
            *map(unit_cycles(chip).__getitem__, _UNITS),
            *(port_cycles_per_byte(*port, chip) for port in _PORTS),
            *(timing.transfer_issue_cycles, timing.burst_cycles, timing.unaligned_burst_cycles),
            *miss_cycles_per_byte(True, chip) * blend,
            *miss_cycles_per_byte(False, chip) * blend,
        ]
        cores, cube, setup, aicpu, trips, l2_bytes, bursts = self.whole[:7]
        missed, written_back = blend @ self.whole[7:10], blend @ self.whole[10:]
        dram_bytes = (missed + written_back) * (1 + timing.dram_burst_bytes * bursts)
        dram_bytes += timing.dram_turnaround_share * np.minimum(missed, written_back)
        l2, dram, *_ = capacities(chip)
        busy = self.pipes @ np.array(prices) / chip.clock_mhz
        bounds = np.column_stack([busy, l2_bytes / l2, dram_bytes / dram])
        exposed = (busy.sum(1) - busy.max(1)) * np.maximum(1 / trips, _LEAST_EXPOSED)
        latency = timing.load_latency_cycles + timing.store_latency_cycles + timing.miss_latency_cycles * (missed > 0)
        start = timing.kernel_start_us + timing.core_start_us * cores + timing.cube_start_us * cube
        start = np.where(aicpu, timing.aicpu_start_us, start + setup * (timing.setup_us + timing.setup_core_us * cores))
        total = start + np.linalg.norm(bounds, _SHARPNESS, axis=1) + exposed + latency / chip.clock_mhz
        return self.counts @ np.column_stack([total, *(cores * busy[:, PIPES.index(pipe)] for pipe in CHECKED_PIPES)])


def _features(pair: tuple[Launch, ...], chip: Chip) -> tuple[Array, tuple[float, ...]]:
    """What each pipe of the busiest core does, and what the kernel does as a whole."""
    program = pair[0][0]
    traffics = [Traffic.of(*launch, chip) for launch in pair]
    pipes, trips = np.zeros((len(PIPES), _COLUMNS)), 0.0
    for phase in program.phases:
        pipes += max((_pipe_features(blocks.body, phase, traffics) for blocks in phase.blocks), key=np.sum)
        trips += max(times for _, times in instructions(phase.blocks[0].body))
    written_back = [residency.write_back_bytes for _, residency in pair]
    missed = [traffic.dram_bytes - nbytes for traffic, nbytes in zip(traffics, written_back)]
    cube = totals(program, chip.vectors_per_cube).work[Unit.CUBE_STEP] > 0
    launch = program.cores, cube, program.phases[0].setup, program.engine is Engine.AI_CPU
    return pipes, (*launch, trips, traffics[0].l2_bytes, bursts_per_byte(program), *missed, *written_back)


def _pipe_features(body: Body, phase: Phase, traffics: list[Traffic]) -> Array:
    rows = [[0.0] * _COLUMNS for _ in PIPES]
    for instruction, times in instructions(body):
        row = rows[PIPES.index(instruction.pipe)]
        if not isinstance(instruction, Transfer):
            for unit, amount in instruction.work:
                row[_UNITS[unit]] += amount * times
            continue
        stores = instruction.pipe in STORE_PIPES
        port = _PORT + (2 if stores else 0 if loads_l1(instruction, phase) else 1)
        for part in instruction.parts:
            bursts = times * part.nbytes / part.burst_bytes
            row[port] += times * part.moved_bytes
            row[_ISSUES] += times
            row[_BURSTS] += bursts
            row[_UNALIGNED] += 0 if part.aligned else bursts
            for column, traffic in enumerate(traffics, _MISSED + 3 * (port == _PORT + 1)):
                row[column] += 0 if stores else times * part.nbytes * traffic.miss_shares[part.operand]
    return np.array(rows)
