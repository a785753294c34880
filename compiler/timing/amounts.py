"""What a phase asks of each pipe of a core, added up. Amounts hold no price, so they outlast a change of `Timing`.

They are a flat table. `mte1.l0a_byte` is a pipe's amount of a `Unit` or a `Charge`, `fixpipe.beside.l0c_element` is
work that it does while bytes move, and the tuples below list the rest.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from compiler.ir.program import (
    STORE_PIPES,
    VECTOR_PIPES,
    Blocks,
    Compute,
    Engine,
    Instruction,
    Memory,
    Phase,
    Pipe,
    Transfer,
    Unit,
    instructions,
)
from compiler.timing.prices import MISS_CHARGES, PIPES, Charge, Number, charges, route_of

Amounts = dict[str, Number]

TRIPS = ("load_trips", "feed_trips", "store_trips", "results")
SHAPE = (*TRIPS, "cores", "phase_cores", "setup", "mixed", "round_trip", "chain", "flagged", "crossing_share")
SHARED = ("l2_loaded_bytes", "l2_stored_bytes", "dram_load_bytes", "dram_store_bytes")
"""Of all the phase's cores together. DRAM's bytes include what the loads, or the stores, push out of L2."""
FULLEST = ("fullest_byte_share", "fullest_step_share")
"""While an operand stays in L1, only some loads bring them all: their share of the bytes and of the Cube steps."""
OF_DRAM = ("miss_share", "fullest_miss_share", "bursts_per_byte", "turning_share")

NAMES = {pipe: {what: f"{pipe}.{what}" for what in (*Unit, *Charge)} for pipe in PIPES}
NAMES_BESIDE = {pipe: {unit: f"{pipe}.beside.{unit}" for unit in Unit} for pipe in PIPES}
OF_TRAFFIC = {*SHARED[2:], *OF_DRAM, *(names[charge] for names in NAMES.values() for charge in MISS_CHARGES.values())}
"""Those that depend on what L2 holds."""
_NOTHING = dict.fromkeys((*SHAPE, *SHARED, *FULLEST, *OF_DRAM), 0.0)


class CoreSums:
    """What one core of a class does. What all of the class's cores move is added to `whole`."""

    def __init__(self, blocks: Blocks, phase: Phase, lanes: int, whole: Summed) -> None:
        self.amounts: Amounts = defaultdict(float, _NOTHING, cores=blocks.count)
        """If every load hits."""
        self.loaded: dict[tuple[Pipe, Charge, int], float] = defaultdict(float)
        """Bytes by pipe, route and operand."""
        self._memories = {buffer.name: buffer.memory for buffer in phase.buffers}
        self._only_accumulator = next((b.name for b in phase.buffers if b.memory is Memory.L0C and b.slots == 1), None)
        # Loads into L1, and the Cube steps that follow them, are kept apart by their number of parts.
        self._parts, self._steps, self._l1_bytes = 0, Counter[int](), defaultdict[int, Counter[int]](Counter)
        for instruction, times in instructions(blocks.body):
            if isinstance(instruction, Transfer):
                copies = lanes if instruction.pipe in VECTOR_PIPES else 1
                self._add_transfer(instruction, route_of(instruction, phase), times, copies, whole)
            else:
                self._add_compute(instruction, times)
        self.fullest = self._l1_bytes[max(self._l1_bytes)] if len(self._l1_bytes) > 1 else Counter[int]()
        """The bytes of each operand that the fullest loads bring."""
        self._finish()

    def _add_work(self, instruction: Instruction, times: int, names: Mapping[Any, str]) -> None:
        holds_cube = self._only_accumulator in instruction.uses  # it waits for the drain, and for what follows it
        for unit, amount in instruction.work:
            self.amounts[names[unit]] += times * amount
            if holds_cube:
                self.amounts[NAMES[Pipe.CUBE][unit]] += times * amount
            elif unit == "cube_step":
                self._steps[self._parts] += int(times * amount)
            elif unit == "cross_core_flag":
                self.amounts["flagged"] = 1

    def _add_compute(self, compute: Compute, times: int) -> None:
        self._add_work(compute, times, NAMES[compute.pipe])
        if compute.pipe == "mte1":
            self.amounts["feed_trips"] += times
        elif compute.pipe == "cube":
            self.amounts["results"] += times * bool(compute.fills)
        elif compute.pipe in STORE_PIPES and any(self._memories[name] is Memory.L1 for name in compute.updates):
            self.amounts["chain"] = 1

    def _add_transfer(self, transfer: Transfer, route: Charge, times: int, lanes: int, whole: Summed) -> None:
        amounts, pipe, moved = self.amounts, transfer.pipe, 0.0
        stores, in_all = pipe in STORE_PIPES, times * lanes * amounts["cores"]
        self._add_work(transfer, times, NAMES_BESIDE[pipe])
        for charge, amount in charges(transfer, route):
            amounts[NAMES[pipe][charge]] += times * amount
            moved += times * lanes * amount if charge is route else 0
        for part in transfer.parts:
            whole.bursts[part.operand] += in_all * part.dram_bursts
            (whole.stored if stores else whole.loaded)[part.operand] += in_all * part.nbytes
            if not stores:
                self.loaded[pipe, route, part.operand] += times * part.nbytes
            if route is Charge.L1_BYTE:
                self._parts = len(transfer.parts)
                self._l1_bytes[self._parts][part.operand] += times * part.nbytes
        amounts["l2_stored_bytes" if stores else "l2_loaded_bytes"] += moved
        if pipe == "mte2" or pipe == "mte3":
            amounts["store_trips" if stores else "load_trips"] += times
        memories = {self._memories[name] for name in transfer.fills + transfer.uses + transfer.updates}
        if Memory.GM in memories:
            amounts["crossing_share"] += moved
            amounts["round_trip"] = max(amounts["round_trip"], Memory.L1 in memories)

    def _finish(self) -> None:
        amounts = self.amounts = dict(self.amounts)
        amounts["results"] = amounts["results"] or min(amounts["load_trips"], amounts["store_trips"])
        amounts["crossing_share"] /= amounts["l2_loaded_bytes"] + amounts["l2_stored_bytes"] or 1
        amounts.update({name: amounts[name] or 1 for name in TRIPS})
        if self.fullest:
            amounts["fullest_byte_share"] = self.fullest.total() / (sum(self.loaded.values()) or 1)
            amounts["fullest_step_share"] = self._steps[max(self._l1_bytes)] / (self._steps.total() or 1)


class Summed(NamedTuple):
    classes: list[CoreSums]
    loaded: dict[int, float]
    """By all of its cores, of each operand."""
    stored: dict[int, float]
    bursts: dict[int, float]
    """As DRAM counts them."""


def side_by_side(lanes: Sequence[list[Amounts]]) -> list[Amounts]:
    """The classes of phases that run at once, and so share L2, DRAM and one setup."""
    shared = {name: sum(classes[0][name] for classes in lanes) for name in (*SHARED, "phase_cores")}
    shared |= {name: max(classes[0][name] for classes in lanes) for name in ("setup", "mixed")}
    return [amounts | shared for classes in lanes for amounts in classes]


@lru_cache(maxsize=8192)
def summed(phase: Phase, vectors_per_cube: int) -> Summed:
    lanes = vectors_per_cube if phase.engine is Engine.MIX else 1
    whole = Summed([], defaultdict(float), defaultdict(float), defaultdict(float))
    shared = {"l2_loaded_bytes": 0.0, "l2_stored_bytes": 0.0, "setup": phase.setup, "phase_cores": phase.cores}
    shared["mixed"] = phase.engine is Engine.MIX
    for blocks in phase.blocks:
        each = CoreSums(blocks, phase, lanes, whole)
        whole.classes.append(each)
        for name in SHARED[:2]:
            shared[name] += blocks.count * each.amounts[name]
    for each in whole.classes:
        each.amounts.update(shared)
    return whole
