"""What a tile program asks of each pipe: its static totals, as microseconds at the chip's nominal rates.

Counts of issues, bursts and flags are taken at one cycle each, so their coefficients are in cycles.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from compiler.ir.program import (
    STORE_PIPES,
    VECTOR_PIPES,
    Body,
    Buffer,
    Engine,
    Memory,
    Phase,
    Pipe,
    TileProgram,
    Transfer,
    Unit,
    instructions,
)
from compiler.target import Chip

Features = dict[str, float]

PORTS = {Pipe.MTE2: "load", Pipe.VECTOR_MTE2: "side_load", Pipe.FIXPIPE: "fixpipe", Pipe.MTE3: "store"}
UNITS = {
    Unit.CUBE_STEP: "cube",
    Unit.CUBE_ISSUE: "cube_issues",
    Unit.L0A_BYTE: "feed",
    Unit.L0B_BYTE: "feed",
    Unit.IM2COL_BYTE: "im2col",
    Unit.MTE1_ISSUE: "feed_issues",
    Unit.PIXEL: "pixels",
    Unit.L0C_ELEMENT: "drain",
    Unit.VECTOR_ISSUE: "vector_issues",
    Unit.UNARY_REPEAT: "unary",
    Unit.BINARY_REPEAT: "binary",
    Unit.EXP_REPEAT: "exp",
    Unit.DIV_REPEAT: "divide",
    Unit.REDUCE_REPEAT: "reduce",
    Unit.SHUFFLE_REPEAT: "shuffle",
    Unit.GATHER_REPEAT: "gather",
    Unit.WINDOW_REPEAT: "window",
    Unit.SORT_REPEAT: "sort",
    Unit.SCALAR_OPERATION: "scalar",
    Unit.SCHEDULER_CYCLE: "scheduler",
    Unit.CROSS_CORE_FLAG: "flags",
    Unit.AICPU_OPERATION: "aicpu",
}
_OF_A_PORT = ("l1", "ub", "out", "bursts", "unaligned", "issues", "missed", "miss_share", "trips")
NAMES = (
    *dict.fromkeys(UNITS.values()),
    *(f"{port}_{quantity}" for port in PORTS.values() for quantity in _OF_A_PORT),
    *("vector_drain", "blocking_drain", "cube_trips", "tiles", "cycle", "miss_share", "crossing_share"),
    *("shared_loads", "shared_stores", "shared_misses", "shared_write_backs", "cores"),
    *("dram_bursts_per_byte", "turnaround_share", "setup", "core_setup", "round_trip", "chain"),
)


class Traffic(NamedTuple):
    """A kernel's dealings with DRAM."""

    miss_shares: Sequence[float]
    """For each operand, the share of all its loaded bytes that come from DRAM."""
    write_back_share: float = 0.0
    """Bytes written back for each byte that is missed or stored."""
    bursts_per_byte: float = 0.0
    turnaround_share: float = 0.0
    """The lesser of its reads and writes, as a share of both."""


class _Static(NamedTuple):
    features: Features
    loaded: Counter[tuple[str, int]]
    """Bytes by port and operand."""
    port_bytes: Counter[str]


def phase_features(phase: Phase, traffic: Traffic, chip: Chip) -> list[Features]:
    """One set for each class of equal cores. The `shared_` ones are of all the cores together."""
    statics, loaded, stored_bytes = _phase_statics(phase, chip)
    missed_bytes = sum(nbytes * traffic.miss_shares[operand] for operand, nbytes in loaded.items())
    dram_bytes_per_us = 1000 * chip.dram.bandwidth_gb_s
    shared = {
        "shared_misses": missed_bytes / dram_bytes_per_us,
        "shared_write_backs": traffic.write_back_share * (missed_bytes + stored_bytes) / dram_bytes_per_us,
        "dram_bursts_per_byte": traffic.bursts_per_byte,
        "turnaround_share": traffic.turnaround_share,
    }
    classes = []
    for static in statics:
        features = static.features | shared
        for (port, operand), nbytes in static.loaded.items() if missed_bytes else ():
            missed = nbytes * traffic.miss_shares[operand]
            features[f"{port}_missed"] += missed / dram_bytes_per_us
            features[f"{port}_miss_share"] += missed / static.port_bytes[port]
            features["miss_share"] += missed / static.loaded.total()
        classes.append(features)
    return classes


def side_by_side(lanes: Sequence[list[Features]]) -> list[Features]:
    """The classes of phases that run at once, and so share L2, DRAM and one setup."""
    shared = {name: sum(classes[0][name] for classes in lanes) for name in NAMES if name.startswith("shared_")}
    setup = max(classes[0]["setup"] for classes in lanes)
    shared |= {"setup": setup, "core_setup": setup * sum(f["cores"] for classes in lanes for f in classes)}
    return [features | shared for classes in lanes for features in classes]


@lru_cache(maxsize=8192)
def moved_bytes(program: TileProgram, chip: Chip) -> tuple[Counter[int], float, float]:
    """What all its cores load of each operand, what they store, and the bursts for each byte outside the workspace."""
    loaded: Counter[int] = Counter()
    stored = bursts = nbytes = 0.0
    for phase in program.phases:
        _, phase_loaded, phase_stored = _phase_statics(phase, chip)
        loaded.update(phase_loaded)
        stored += phase_stored
        for instruction, times in (each for b in phase.blocks for each in instructions(b.body, b.count)):
            for part in instruction.parts if isinstance(instruction, Transfer) else ():
                if part.operand < len(program.accesses) - 1:
                    nbytes += times * part.nbytes
                    bursts += times * part.dram_bursts
    return loaded, stored, bursts / (nbytes or 1)


@lru_cache(maxsize=8192)
def _phase_statics(phase: Phase, chip: Chip) -> tuple[list[_Static], Counter[int], float]:
    lanes = chip.vectors_per_cube if phase.engine is Engine.MIX else 1
    buffers = {buffer.name: buffer for buffer in phase.buffers}
    statics = [_static(blocks.body, buffers, lanes, chip) for blocks in phase.blocks]
    loaded: Counter[int] = Counter()
    shared = {"shared_loads": 0.0, "shared_stores": 0.0}
    for blocks, static in zip(phase.blocks, statics):
        for name in shared:
            shared[name] += blocks.count * static.features[name]
        for (port, operand), nbytes in static.loaded.items():
            loaded[operand] += nbytes * blocks.count * (lanes if port == "side_load" else 1)
    for blocks, static in zip(phase.blocks, statics):
        static.features.update(shared, cores=blocks.count, setup=phase.setup, core_setup=phase.setup * phase.cores)
    return statics, loaded, shared["shared_stores"] * 1000 * chip.l2.bandwidth_gb_s


def _static(body: Body, buffers: dict[str, Buffer], lanes: int, chip: Chip) -> _Static:
    core, cycle = chip.core, 1 / chip.clock_mhz
    per_cycle = {
        Unit.L0A_BYTE: core.l0a_bytes_per_cycle,
        Unit.L0B_BYTE: core.l0b_bytes_per_cycle,
        Unit.IM2COL_BYTE: core.l0a_bytes_per_cycle,
        Unit.L0C_ELEMENT: core.l0c_elements_per_cycle,
        Unit.AICPU_OPERATION: 1000 * cycle,
    }
    static = _Static(dict.fromkeys(NAMES, 0.0), Counter(), Counter())
    features, results = static.features, 0
    for instruction, times in instructions(body):
        pipe = instruction.pipe
        for unit, amount in instruction.work:
            name, time_us = UNITS.get(unit, "unary"), times * amount * cycle / per_cycle.get(unit, 1)
            if unit is Unit.L0C_ELEMENT:
                name = "vector_drain" if pipe is Pipe.VECTOR else name
                features["blocking_drain"] += time_us * any(buffers[used].slots == 1 for used in instruction.uses)
            features[name] += time_us
        if isinstance(instruction, Transfer):
            _add_transfer(static, instruction, times, buffers, lanes if pipe in VECTOR_PIPES else 1, chip)
        elif pipe in STORE_PIPES and any(buffers[name].memory is Memory.L1 for name in instruction.updates):
            features["chain"] = 1
        elif pipe is Pipe.MTE1:
            features["cube_trips"] += times
        elif pipe is Pipe.CUBE and instruction.fills:
            results += times
    tiles = results or min(features["load_trips"], features["store_trips"])
    features["crossing_share"] /= features["shared_loads"] + features["shared_stores"] or 1
    features.update({name: max(1, features[name]) for name in NAMES if name.endswith("_trips")})
    features.update(tiles=max(1, tiles), cycle=cycle)
    return static


def _add_transfer(
    static: _Static, transfer: Transfer, times: int, buffers: dict[str, Buffer], lanes: int, chip: Chip
) -> None:
    features, port, cycles = static.features, PORTS.get(transfer.pipe, "load"), times / chip.clock_mhz
    stores = transfer.pipe in STORE_PIPES
    memories = {buffers[name].memory for name in (*transfer.fills, *transfer.uses, *transfer.updates)}
    if stores:
        route, bytes_per_cycle = "out", chip.core.store_port_bytes_per_cycle
    elif Memory.L1 in memories:
        route, bytes_per_cycle = "l1", chip.core.cube_port_bytes_per_cycle
    else:
        route, bytes_per_cycle = "ub", chip.core.vector_port_bytes_per_cycle
    moved = bursts = unaligned = 0.0
    for part in transfer.parts:
        count = part.nbytes / max(1, part.burst_bytes)
        moved += part.moved_bytes
        bursts, unaligned = bursts + count, unaligned + count * (not part.aligned)
        if not stores and part.nbytes:
            static.loaded[port, part.operand] += part.nbytes * times
            static.port_bytes[port] += part.nbytes * times
    features[f"{port}_{route}"] += cycles * moved / bytes_per_cycle
    features[f"{port}_bursts"] += cycles * bursts
    features[f"{port}_unaligned"] += cycles * unaligned
    features[f"{port}_issues"] += cycles * len(transfer.parts)
    features[f"{port}_trips"] += times
    shared_us = times * lanes * moved / (1000 * chip.l2.bandwidth_gb_s)
    features["shared_stores" if stores else "shared_loads"] += shared_us
    features["round_trip"] = max(features["round_trip"], memories >= {Memory.GM, Memory.L1})
    features["crossing_share"] += shared_us * (Memory.GM in memories)
