"""The price list: the only place where amounts of work become time. The device and the estimate both read it.

What is annotated `Number` is plain arithmetic, so that a fit can pass arrays of many kernels at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from compiler.ir.program import STORE_PIPES, Engine, Memory, Phase, Pipe, TileProgram, Transfer, Unit, instructions
from compiler.target import Chip

PIPES = tuple(Pipe)

Number = Any
"""A float, or an array of them."""


class Charge(StrEnum):
    """What a core's port is charged for, as a `Unit` is what its other pipes are."""

    L1_BYTE = "l1_byte"
    UB_BYTE = "ub_byte"
    STORE_BYTE = "store_byte"
    L1_MISSED_BYTE = "l1_missed_byte"
    UB_MISSED_BYTE = "ub_missed_byte"
    TRANSFER_ISSUE = "transfer_issue"
    BURST = "burst"
    UNALIGNED_BURST = "unaligned_burst"


MISS_CHARGES = {Charge.L1_BYTE: Charge.L1_MISSED_BYTE, Charge.UB_BYTE: Charge.UB_MISSED_BYTE}
"""What each route adds for a byte that comes from DRAM."""


@lru_cache(maxsize=64)
def price_list(chip: Chip) -> dict[Unit | Charge, float]:
    """The cycles that one of each takes."""
    timing, core = chip.timing, chip.core
    l1_byte = 1 / (core.cube_port_bytes_per_cycle * timing.cube_port_efficiency)
    ub_byte = 1 / (core.vector_port_bytes_per_cycle * timing.vector_port_efficiency)
    dram_byte = chip.clock_mhz / (1000 * timing.core_dram_gb_s)
    return {
        Unit.CUBE_STEP: timing.cube_cycles_per_step,
        Unit.CUBE_ISSUE: timing.cube_issue_cycles,
        Unit.CUBE_WAIT: 1.0,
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
        Unit.BLOCKING_REPEAT: timing.shuffle_cycles * timing.blocking_share,
        Unit.WINDOW_REPEAT: timing.window_cycles,
        Unit.GATHER_REPEAT: timing.gather_cycles,
        Unit.SORT_REPEAT: timing.sort_cycles,
        Unit.SCALAR_OPERATION: timing.scalar_cycles,
        Unit.MASKED_BLOCK: timing.mask_cycles,
        Unit.PAGE_COPY: timing.page_cycles,
        Unit.CROSS_CORE_FLAG: timing.flag_cycles,
        Unit.SCHEDULER_CYCLE: timing.scheduler_cycles,
        Unit.AICPU_OPERATION: timing.aicpu_operation_ns * chip.clock_mhz / 1000,
        Charge.L1_BYTE: l1_byte,
        Charge.UB_BYTE: ub_byte,
        Charge.STORE_BYTE: 1 / (core.store_port_bytes_per_cycle * timing.store_port_efficiency),
        Charge.L1_MISSED_BYTE: max(0.0, dram_byte - l1_byte),
        Charge.UB_MISSED_BYTE: max(0.0, dram_byte - ub_byte),
        Charge.TRANSFER_ISSUE: timing.transfer_issue_cycles,
        Charge.BURST: timing.burst_cycles,
        Charge.UNALIGNED_BURST: timing.unaligned_burst_cycles,
    }


def route_of(transfer: Transfer, phase: Phase) -> Charge:
    """The charge for each byte that it moves."""
    if transfer.pipe in STORE_PIPES:
        return Charge.STORE_BYTE
    targets = transfer.fills + transfer.updates
    into_l1 = any(buffer.memory is Memory.L1 and buffer.name in targets for buffer in phase.buffers)
    return Charge.L1_BYTE if into_l1 else Charge.UB_BYTE


def charges(transfer: Transfer, route: Charge) -> Iterator[tuple[Charge, float]]:
    """What a transfer asks of its port if all of it hits L2."""
    for part in transfer.parts:
        bursts = part.nbytes / part.burst_bytes
        yield from ((route, part.moved_bytes), (Charge.TRANSFER_ISSUE, 1), (Charge.BURST, bursts))
        if not part.aligned:
            yield Charge.UNALIGNED_BURST, bursts


def load_latency_us(miss_share: Number, chip: Chip) -> Number:
    """From a load's last byte until it can be used."""
    return (chip.timing.load_latency_cycles + chip.timing.miss_latency_cycles * miss_share) / chip.clock_mhz


def store_latency_us(chip: Chip) -> float:
    return chip.timing.store_latency_cycles / chip.clock_mhz


def dram_cost(bursts_per_byte: Number, turning_share: Number, chip: Chip) -> Number:
    """How much of DRAM's time a byte takes: some is lost at each burst, and in turning between reads and writes."""
    return 1 + chip.timing.dram_burst_bytes * bursts_per_byte + chip.timing.dram_turnaround_share * turning_share


class Start(NamedTuple):
    """What a kernel's start depends on."""

    cores: int
    uses_cube: bool
    on_aicpu: bool = False

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(program: TileProgram) -> Start:
        bodies = (blocks.body for phase in program.phases for blocks in phase.blocks)
        uses_cube = any(instruction.pipe == "cube" for body in bodies for instruction, _ in instructions(body))
        return Start(program.cores, uses_cube, program.engine is Engine.AI_CPU)


def start_us(start: Start, chip: Chip) -> float:
    """From a kernel's start until its cores set up its first phase."""
    timing = chip.timing
    if start.on_aicpu:
        return timing.aicpu_start_us
    return timing.kernel_start_us + timing.cube_start_us * start.uses_cube + timing.core_start_us * start.cores


def setup_us(setup: Number, cores: Number, mixed: Number, chip: Chip) -> Number:
    """Of a phase. Its cores queue for the same lines of code and tiling data, and mixed ones set each other up.

    The first step's lines are fetched while the kernel starts.
    """
    timing, later = chip.timing, setup - (setup > 0)
    return later * timing.setup_us + setup * (timing.setup_core_us * cores + timing.mixed_setup_us * mixed)


def lead_us(program: TileProgram, index: int, chip: Chip) -> float:
    """From a kernel's start, or the end of the phase before, until the cores run this phase's first instruction."""
    phase = program.phases[index]
    before_us = chip.timing.barrier_us if index else start_us(Start.of(program), chip)
    return before_us + float(setup_us(phase.setup, phase.cores, phase.engine is Engine.MIX, chip))
