"""What instructions cost on a chip: the only place where amounts of work become time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from compiler.ir.program import (
    STORE_PIPES,
    VECTOR_PIPES,
    Body,
    Engine,
    Instruction,
    Loop,
    Memory,
    Phase,
    Pipe,
    TileProgram,
    Transfer,
    Unit,
    instructions,
)
from compiler.target import Chip
from compiler.timing.bandwidth import DRAM, L2, Usage
from compiler.timing.l2 import Residency
from compiler.timing.totals import totals

PIPES = tuple(Pipe)


@lru_cache(maxsize=64)
def unit_cycles(chip: Chip) -> dict[Unit, float]:
    timing, core = chip.timing, chip.core
    return {
        Unit.CUBE_STEP: timing.cube_cycles_per_step,
        Unit.CUBE_ISSUE: timing.cube_issue_cycles,
        Unit.L0A_BYTE: 1 / (core.l0a_bytes_per_cycle * timing.mte1_efficiency),
        Unit.L0B_BYTE: 1 / (core.l0b_bytes_per_cycle * timing.mte1_efficiency),
        Unit.IM2COL_BYTE: 1 / (core.l0a_bytes_per_cycle * timing.im2col_efficiency),
        Unit.MTE1_ISSUE: timing.mte1_issue_cycles,
        Unit.PIXEL: timing.pixel_cycles,
        Unit.L0C_ELEMENT: 1 / core.l0c_elements_per_cycle,
        Unit.VECTOR_ISSUE: timing.vector_issue_cycles,
        Unit.UNARY_REPEAT: timing.unary_cycles,
        Unit.BINARY_REPEAT: timing.binary_cycles,
        Unit.EXP_REPEAT: timing.exp_cycles,
        Unit.DIV_REPEAT: timing.exp_cycles,
        Unit.REDUCE_REPEAT: timing.reduce_cycles,
        Unit.SHUFFLE_REPEAT: timing.shuffle_cycles,
        Unit.WINDOW_REPEAT: timing.window_cycles,
        Unit.GATHER_REPEAT: timing.gather_cycles,
        Unit.SORT_REPEAT: timing.sort_cycles,
        Unit.SCALAR_OPERATION: timing.scalar_cycles,
        Unit.CROSS_CORE_FLAG: timing.flag_cycles,
        Unit.SCHEDULER_CYCLE: timing.scheduler_cycles,
        Unit.AICPU_OPERATION: timing.aicpu_operation_ns * chip.clock_mhz / 1000,
    }


def launch_us(program: TileProgram, chip: Chip) -> float:
    """From a kernel's start until its cores run their first instruction."""
    timing = chip.timing
    if program.engine is Engine.AI_CPU:
        return timing.aicpu_start_us
    uses_cube = totals(program, chip.vectors_per_cube).work[Unit.CUBE_STEP] > 0
    start_us = timing.kernel_start_us + timing.cube_start_us * uses_cube + timing.core_start_us * program.cores
    return start_us + setup_us(program.phases[0], chip)


def setup_us(phase: Phase, chip: Chip) -> float:
    """Cores fetch the same lines of code and tiling data, so they queue for them."""
    return phase.setup * (chip.timing.setup_us + chip.timing.setup_core_us * phase.cores)


def port_cycles_per_byte(pipe: Pipe, into_l1: bool, chip: Chip) -> float:
    core, timing = chip.core, chip.timing
    if pipe in STORE_PIPES:
        return 1 / (core.store_port_bytes_per_cycle * timing.store_port_efficiency)
    if into_l1:
        return 1 / (core.cube_port_bytes_per_cycle * timing.cube_port_efficiency)
    return 1 / (core.vector_port_bytes_per_cycle * timing.vector_port_efficiency)


def miss_cycles_per_byte(into_l1: bool, chip: Chip) -> float:
    """What a missed byte costs a core beyond a hit. It can have only so many misses in flight."""
    cycles = chip.timing.cores_to_fill_dram * chip.clock_mhz / (1000 * chip.dram.bandwidth_gb_s)
    return max(0.0, cycles - port_cycles_per_byte(Pipe.MTE2, into_l1, chip))


def loads_l1(transfer: Transfer, phase: Phase) -> bool:
    targets = transfer.fills + transfer.updates
    return any(buffer.memory is Memory.L1 and buffer.name in targets for buffer in phase.buffers)


@lru_cache(maxsize=4096)
def bursts_per_byte(program: TileProgram) -> float:
    """Over its operands; the workspace stays in L2."""
    bursts = nbytes = 0.0
    for blocks in (blocks for phase in program.phases for blocks in phase.blocks):
        for instruction, times in instructions(blocks.body, blocks.count):
            for part in instruction.parts if isinstance(instruction, Transfer) else ():
                if part.nbytes and part.operand < len(program.accesses) - 1:
                    nbytes += times * part.nbytes
                    bursts += times * part.dram_bursts
    return bursts / nbytes if nbytes else 0.0


class Traffic(NamedTuple):
    """A kernel's dealings with DRAM, spread evenly over its transfers."""

    miss_shares: tuple[float, ...]
    """For each operand, the share of all its loaded bytes that come from DRAM."""
    write_back_share: float
    """Bytes written back for each byte that is missed or stored."""
    dram_bytes: float
    l2_bytes: float
    dram_cost: float
    """How much of DRAM's time a byte takes: some is lost at each burst, and in turning between reads and writes."""

    @staticmethod
    def of(program: TileProgram, residency: Residency, chip: Chip) -> Traffic:
        loaded, stored, *_ = totals(program, chip.vectors_per_cube)
        shares, missed = [], 0.0
        for operand, (access, hits) in enumerate(zip(program.accesses, residency.hit_shares)):
            misses = access.read_bytes * (1 - hits)
            misses += sum(nbytes * (1 - chip.l2_surviving_share(distance)) for nbytes, distance in access.rereads)
            shares.append(min(1.0, misses / loaded[operand]) if loaded[operand] else 0.0)
            missed += shares[-1] * loaded[operand]
        allocated = missed + stored.total()
        share = residency.write_back_bytes / allocated if allocated else 0.0
        dram_bytes = missed + share * allocated
        wasted = chip.timing.dram_turnaround_share * min(missed, share * allocated)
        wasted += chip.timing.dram_burst_bytes * dram_bytes * bursts_per_byte(program)
        return Traffic(
            tuple(shares), share, dram_bytes, loaded.total() + stored.total(), 1 + wasted / (dram_bytes or 1)
        )


@dataclass(slots=True, eq=False)
class Step:
    """An instruction with its price, and its buffers by number."""

    instruction: Instruction
    pipe: int
    fills: tuple[int, ...]
    uses: tuple[int, ...]
    updates: tuple[int, ...]
    duration_us: float
    """For a transfer, the time that it takes when nothing else wants the bandwidth."""
    nbytes: int = 0
    lanes: int = 1
    usage: Usage = ()
    latency_us: float = 0.0
    miss_us: float = 0.0


@dataclass(slots=True, eq=False)
class Repeat:
    """Priced statements, with what one trip through them adds up to."""

    count: int
    body: list[Step | Repeat]
    pipe_us: list[float]
    nbytes: float = 0.0
    miss_us: float = 0.0
    transfers: int = 0
    instructions: int = 0
    first_transfer: Step | None = None


class Pricer:
    def __init__(self, phase: Phase, traffic: Traffic, chip: Chip) -> None:
        self.phase, self.traffic, self.chip, self.cycles = phase, traffic, chip, unit_cycles(chip)
        self.numbers = {buffer.name: number for number, buffer in enumerate(phase.buffers)}
        self._steps: dict[Instruction, Step] = {}

    def price(self, body: Body, count: int = 1) -> Repeat:
        total = Repeat(count, [], [0.0] * len(PIPES))
        for statement in body:
            if isinstance(statement, Loop):
                inner = self.price(statement.body, statement.count)
                total.body.append(inner)
                total.pipe_us = [a + b * inner.count for a, b in zip(total.pipe_us, inner.pipe_us)]
                total.nbytes += inner.nbytes * inner.count
                total.miss_us += inner.miss_us * inner.count
                total.transfers += inner.transfers * inner.count
                total.instructions += inner.instructions * inner.count
                total.first_transfer = total.first_transfer or inner.first_transfer
                continue
            step = self._steps.get(statement) or self._steps.setdefault(statement, self._step(statement))
            total.body.append(step)
            total.pipe_us[step.pipe] += step.duration_us
            total.instructions += 1
            if step.nbytes:
                total.nbytes += step.nbytes * step.lanes
                total.miss_us += step.miss_us
                total.transfers += 1
                total.first_transfer = total.first_transfer or step
        return total

    def _step(self, instruction: Instruction) -> Step:
        number, clock = self.numbers.__getitem__, self.chip.clock_mhz
        step = Step(
            instruction,
            PIPES.index(instruction.pipe),
            tuple(map(number, instruction.fills)),
            tuple(map(number, instruction.uses)),
            tuple(map(number, instruction.updates)),
            sum([self.cycles[unit] * amount for unit, amount in instruction.work]) / clock,
        )
        if isinstance(instruction, Transfer) and any(part.nbytes for part in instruction.parts):
            self._price_transfer(instruction, step)
        return step

    def _price_transfer(self, transfer: Transfer, step: Step) -> None:
        timing, clock, stores = self.chip.timing, self.chip.clock_mhz, transfer.pipe in STORE_PIPES
        into_l1 = loads_l1(transfer, self.phase)
        moved = missed = cycles = 0.0
        for part in transfer.parts:
            step.nbytes += part.nbytes
            moved += part.moved_bytes
            missed += 0 if stores else part.nbytes * self.traffic.miss_shares[part.operand]
            burst_cycles = timing.burst_cycles + (0 if part.aligned else timing.unaligned_burst_cycles)
            cycles += timing.transfer_issue_cycles + part.nbytes / part.burst_bytes * burst_cycles
        miss_cycles = missed * miss_cycles_per_byte(into_l1, self.chip)
        cycles += moved * port_cycles_per_byte(transfer.pipe, into_l1, self.chip) + miss_cycles
        step.duration_us, step.miss_us = max(step.duration_us, cycles / clock), miss_cycles / clock
        dram = missed + self.traffic.write_back_share * (step.nbytes if stores else missed)
        step.usage = ((L2, moved / step.nbytes), (DRAM, dram * self.traffic.dram_cost / step.nbytes))[
            : 2 if dram else 1
        ]
        latency = timing.load_latency_cycles + timing.miss_latency_cycles * missed / step.nbytes
        step.latency_us = (timing.store_latency_cycles if stores else latency) / clock
        if self.phase.engine is Engine.MIX and transfer.pipe in VECTOR_PIPES:
            step.lanes = self.chip.vectors_per_cube
