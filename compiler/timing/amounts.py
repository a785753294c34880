"""What a phase asks of each pipe of a core, added up. Amounts hold no price, so they outlast a change of `Timing`.

They are a flat table. `mte1.l0a_byte` is a pipe's amount of a `Unit` or a `Charge`, `fixpipe.beside.l0c_element` is
work that it does while bytes move, and the tuples below list the rest.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from compiler.ir.program import (
    STORE_PIPES,
    VECTOR_PIPES,
    Blocks,
    Engine,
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


class _Class(NamedTuple):
    amounts: Amounts
    """If every load hits."""
    loaded: dict[tuple[Pipe, Charge, int], float]
    """Bytes by pipe, route and operand."""
    fullest: dict[int, float]
    """Of those, the bytes that the fullest loads bring into L1."""


class Summed(NamedTuple):
    classes: list[_Class]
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
        each = _class_of(blocks, phase, lanes, whole)
        whole.classes.append(each)
        for name in SHARED[:2]:
            shared[name] += blocks.count * each.amounts[name]
    for each in whole.classes:
        each.amounts.update(shared)
    return whole


def _class_of(blocks: Blocks, phase: Phase, lanes: int, whole: Summed) -> _Class:
    """One core's amounts. What all of these cores move is added to `whole`."""
    buffers = {buffer.name: buffer for buffer in phase.buffers}
    only_accumulator = next((b.name for b in phase.buffers if b.memory is Memory.L0C and b.slots == 1), None)
    loaded: dict[tuple[Pipe, Charge, int], float]
    amounts, loaded = defaultdict(float, _NOTHING), defaultdict(float)
    amounts["cores"] = blocks.count
    by_parts: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    steps, parts = defaultdict[int, float](float), 0  # by the number of parts of the latest load into L1
    for instruction, times in instructions(blocks.body):
        pipe, moves = instruction.pipe, isinstance(instruction, Transfer)
        names = NAMES[pipe]
        holds_cube = only_accumulator in instruction.uses  # it waits for the drain, and for what works on the tile
        for unit, amount in instruction.work:
            amounts[NAMES_BESIDE[pipe][unit] if moves else names[unit]] += times * amount
            if holds_cube:
                amounts[NAMES[Pipe.CUBE][unit]] += times * amount
            elif unit == "cross_core_flag":
                amounts["flagged"] = 1
        if isinstance(instruction, Transfer):
            route, copies, moved = route_of(instruction, phase), times * (lanes if pipe in VECTOR_PIPES else 1), 0.0
            for charge, amount in charges(instruction, route):
                amounts[names[charge]] += times * amount
                moved += copies * amount if charge is route else 0
            if route is Charge.L1_BYTE:
                parts = len(instruction.parts)
                for part in instruction.parts:
                    by_parts[parts][part.operand] += times * part.nbytes
            for part in instruction.parts:
                whole.bursts[part.operand] += blocks.count * copies * part.dram_bursts
                if pipe in STORE_PIPES:
                    whole.stored[part.operand] += blocks.count * copies * part.nbytes
                else:
                    whole.loaded[part.operand] += blocks.count * copies * part.nbytes
                    loaded[pipe, route, part.operand] += times * part.nbytes
            amounts["l2_stored_bytes" if pipe in STORE_PIPES else "l2_loaded_bytes"] += moved
            if pipe == "mte2" or pipe == "mte3":
                amounts["load_trips" if pipe == "mte2" else "store_trips"] += times
            memories = {buffers[name].memory for name in instruction.fills + instruction.uses + instruction.updates}
            if Memory.GM in memories:
                amounts["crossing_share"] += moved
                amounts["round_trip"] = max(amounts["round_trip"], Memory.L1 in memories)
        elif pipe == "mte1":
            amounts["feed_trips"] += times
        elif pipe == "cube":
            amounts["results"] += times * bool(instruction.fills)
            steps[parts] += times * sum([amount for unit, amount in instruction.work if unit == "cube_step"])
        elif pipe in STORE_PIPES and any(buffers[name].memory is Memory.L1 for name in instruction.updates):
            amounts["chain"] = 1
    amounts["results"] = amounts["results"] or min(amounts["load_trips"], amounts["store_trips"])
    amounts["crossing_share"] /= amounts["l2_loaded_bytes"] + amounts["l2_stored_bytes"] or 1
    for name in TRIPS:
        amounts[name] = amounts[name] or 1
    fullest = by_parts[max(by_parts)] if len(by_parts) > 1 else {}
    if fullest:
        amounts["fullest_byte_share"] = sum(fullest.values()) / (sum(loaded.values()) or 1)
        amounts["fullest_step_share"] = steps[max(by_parts)] / (sum(steps.values()) or 1)
    return _Class(dict(amounts), loaded, fullest)
