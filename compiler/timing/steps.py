"""A phase's instructions with their prices, as the device runs them."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.program import VECTOR_PIPES, Body, Engine, Instruction, Loop, Phase, Transfer
from compiler.target import Chip
from compiler.timing.bandwidth import DRAM, L2, Usage
from compiler.timing.prices import (
    MISS_CHARGES,
    PIPES,
    Charge,
    charges,
    load_latency_us,
    price_list,
    route_of,
    store_latency_us,
)
from compiler.timing.traffic import Traffic


@dataclass(slots=True, eq=False)
class Priced:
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
    body: list[Priced | Repeat]
    pipe_us: list[float]
    nbytes: float = 0.0
    miss_us: float = 0.0
    transfers: int = 0
    instructions: int = 0
    first_transfer: Priced | None = None


class StepPricer:
    def __init__(self, phase: Phase, traffic: Traffic, chip: Chip) -> None:
        self.phase, self.traffic, self.chip, self.cycles = phase, traffic, chip, price_list(chip)
        self.numbers = {buffer.name: number for number, buffer in enumerate(phase.buffers)}
        self._steps: dict[Instruction, Priced] = {}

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

    def _step(self, instruction: Instruction) -> Priced:
        number, clock = self.numbers.__getitem__, self.chip.clock_mhz
        step = Priced(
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

    def _price_transfer(self, transfer: Transfer, step: Priced) -> None:
        chip, traffic, route = self.chip, self.traffic, route_of(transfer, self.phase)
        stores = route is Charge.STORE_BYTE
        step.nbytes = sum(part.nbytes for part in transfer.parts)
        missed = 0.0 if stores else sum(part.nbytes * traffic.miss_shares[part.operand] for part in transfer.parts)
        step.miss_us = missed and missed * self.cycles[MISS_CHARGES[route]] / chip.clock_mhz
        hit_us = sum([self.cycles[charge] * amount for charge, amount in charges(transfer, route)]) / chip.clock_mhz
        step.duration_us = max(step.duration_us, hit_us + step.miss_us)
        step.usage = ((L2, sum(part.moved_bytes for part in transfer.parts) / step.nbytes),)
        if dram := missed + traffic.write_back_share * (step.nbytes if stores else missed):
            step.usage += ((DRAM, dram * traffic.cost(chip) / step.nbytes),)
        step.latency_us = store_latency_us(chip) if stores else load_latency_us(missed / step.nbytes, chip)
        if self.phase.engine is Engine.MIX and transfer.pipe in VECTOR_PIPES:
            step.lanes = chip.vectors_per_cube
