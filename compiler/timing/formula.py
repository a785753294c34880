"""The closed-form time of one core in one phase: its amounts at the price list's prices, put together as pipelines.

    core = setup + latencies + (scalar | load | feed | cube) | (fixpipe | flags | side load | vector | store)

`a | b` is a pipeline: one trip through both, then the other trips at the pace of the slower. It is plain arithmetic,
so it takes one core's amounts, or arrays of many for fitting.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from compiler.ir.program import Pipe, Unit
from compiler.target import Chip
from compiler.timing.amounts import NAMES, NAMES_BESIDE, Amounts
from compiler.timing.bandwidth import capacities
from compiler.timing.prices import (
    MISS_CHARGES,
    PIPES,
    Charge,
    Number,
    dram_cost,
    load_latency_us,
    price_list,
    setup_us,
    store_latency_us,
)

TERMS = ("launch", "cube", "vector", "scalar", "l1", "l2", "dram", "between_cores", "imbalance", "aicpu")
PRECEDENCE = 1.25
"""Loads run ahead of the arithmetic, so a unit that is nearly as busy as they are counts as the busiest."""

MOST_SHARPNESS = 64

Factor = Annotated[float, Meta(ge=0, le=1e9)]
Sharpness = Annotated[float, Meta(ge=1, le=MOST_SHARPNESS)]


class Coefficients(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """What the price list cannot know: how well priced work overlaps. The defaults are the unfitted start."""

    overlap: Sharpness = 32.0
    """How fully the stages of a pipeline overlap: 1 adds their times, and 32 takes little more than the longest."""
    sharing: Sharpness = 32.0
    """The same, between a core's own port and the bandwidth that all cores share."""
    l2_loads: Factor = 1.0
    """How far loads wait for L2, as a multiple of the time in which it could carry them."""
    l2_stores: Factor = 1.0
    round_trip: Factor = 1.0
    """How much overlap is lost where the Cube waits for results to come back from the Vector unit."""
    chain: Factor = 1.0
    """The same, where it waits for an earlier product's results in L1."""


class Busy(NamedTuple):
    """How long each pipe of a core works, in the order of `PIPES`; and L2 and DRAM, for all the cores."""

    scalar: Number
    load: Number
    feed: Number
    cube: Number
    fixpipe: Number
    side_scalar: Number
    side_load: Number
    vector: Number
    store: Number
    l2: Number
    dram: Number


_PORT, _BESIDE = len(PIPES), 2 * len(PIPES)
_LOAD, _SIDE_LOAD, _FIXPIPE, _STORE = map(PIPES.index, (Pipe.MTE2, Pipe.VECTOR_MTE2, Pipe.FIXPIPE, Pipe.MTE3))
_ROWS = {
    name: (row + (_BESIDE if table is NAMES_BESIDE else _PORT if isinstance(what, Charge) else 0), what)
    for table in (NAMES, NAMES_BESIDE)
    for row, pipe in enumerate(PIPES)
    for what, name in table[pipe].items()
}


def busy_us(amounts: Amounts, chip: Chip, c: Coefficients) -> Busy:
    """A port is as slow as its own rate, or as its core's part of L2 and DRAM, whichever is worse."""
    prices, rows = price_list(chip), [0.0] * (3 * len(PIPES))
    for name, amount in amounts.items():
        if entry := _ROWS.get(name):
            rows[entry[0]] = rows[entry[0]] + amount * (prices[entry[1]] / chip.clock_mhz)
    l2, dram, *_ = capacities(chip)
    dram = dram / dram_cost(amounts["bursts_per_byte"], amounts["turning_share"], chip)
    loads, stores = amounts["l2_loaded_bytes"] / l2, amounts["l2_stored_bytes"] / l2
    misses, write_backs = amounts["dram_load_bytes"] / dram, amounts["dram_store_bytes"] / dram
    for pipes, shared in (
        ((_LOAD, _SIDE_LOAD), (c.l2_loads * loads, misses)),
        ((_FIXPIPE, _STORE), (c.l2_stores * stores, write_backs)),
    ):
        own = rows[_PORT + pipes[0]] + rows[_PORT + pipes[1]]
        slowdown = _longest(c.sharing, own, *shared) / (own + 1e-9)
        for pipe in pipes:
            rows[pipe] = rows[pipe] + _longest(c.sharing, rows[_PORT + pipe] * slowdown, rows[_BESIDE + pipe])
    return Busy._make([*rows[:_PORT], loads + stores, misses + write_backs])


def core_us(amounts: Amounts, busy: Busy, chip: Chip, c: Coefficients) -> Number:
    load_latency, store_latency = load_latency_us(amounts["miss_share"], chip), store_latency_us(chip)
    # The share of the loads' time that falls to the fullest goes by their misses as far as DRAM sets the pace.
    missing = busy.dram / _longest(c.sharing, busy.dram, busy.load + 1e-9) * (amounts["miss_share"] > 0)
    fullest = missing * amounts["fullest_miss_share"] + abs(1 - missing) * amounts["fullest_byte_share"]
    product = _pipeline(c, amounts["feed_trips"], 0, busy.feed, busy.cube)
    with_fullest, with_others = product * amounts["fullest_step_share"], product * (1 - amounts["fullest_step_share"])
    pace = _longest(c.overlap, busy.load * fullest, with_fullest)
    pace = pace + _longest(c.overlap, busy.load * abs(1 - fullest), with_others)
    front = _pipeline(c, amounts["load_trips"], load_latency, busy.scalar, pace, hidden=busy.load + product - pace)
    vector = _pipeline(c, amounts["store_trips"], store_latency, busy.side_load, busy.vector, busy.store)
    back = _pipeline(c, amounts["results"], 0, busy.fixpipe, busy.side_scalar, vector)
    waiting = c.round_trip * amounts["round_trip"] + c.chain * amounts["chain"]
    alone = _pipeline(c, amounts["results"], 0, front, back) + waiting * front * back / (front + back + 1e-9)
    latencies = load_latency + store_latency + amounts["flagged"] * (store_latency + load_latency_us(0, chip))
    fixed = setup_us(amounts["setup"], amounts["phase_cores"], amounts["mixed"], chip) + latencies
    return fixed + _longest(c.sharing, alone, busy.l2, busy.dram)


def phase_us(classes: Sequence[Amounts], chip: Chip, c: Coefficients) -> float:
    return float(max([core_us(amounts, busy_us(amounts, chip, c), chip, c) for amounts in classes]))


def phase_terms(classes: Sequence[Amounts], chip: Chip, c: Coefficients) -> dict[str, float]:
    """The slowest core's busiest pipe counts in full, and the others share the rest of its time.

    The time by which the mean core finishes before the slowest is imbalance.
    """
    pipes = [busy_us(amounts, chip, c) for amounts in classes]
    setup = setup_us(classes[0]["setup"], classes[0]["phase_cores"], classes[0]["mixed"], chip)
    times = [core_us(amounts, busy, chip, c) - setup for amounts, busy in zip(classes, pipes)]
    slowest = max(times)
    amounts, busy = classes[times.index(slowest)], pipes[times.index(slowest)]
    mean = sum(time * each["cores"] for time, each in zip(times, classes)) / amounts["phase_cores"]

    def spent_us(what: Unit | Charge) -> float:
        return float(sum(amounts.get(NAMES[pipe][what], 0) for pipe in PIPES) * price_list(chip)[what] / chip.clock_mhz)

    memory = max(busy.load + busy.side_load, busy.fixpipe + busy.store, busy.dram)
    dram = busy.dram and min(memory, max(busy.dram, sum(map(spent_us, MISS_CHARGES.values()))))
    crossing, flags = (memory - dram) * amounts["crossing_share"], amounts["flagged"] and spent_us(Unit.CROSS_CORE_FLAG)
    terms = {"cube": busy.cube, "vector": busy.vector, "scalar": max(0.0, busy.scalar + busy.side_scalar - flags)}
    terms |= {"l1": busy.feed, "dram": dram, "l2": memory - dram - crossing, "between_cores": crossing + flags}
    top = max(terms, key=lambda term: terms[term] * (PRECEDENCE if term in ("cube", "vector") else 1))
    others = sum(terms.values()) - terms[top]
    charged = min(slowest, terms[top]) if others > 1e-12 else slowest
    terms = {term: time * (slowest - charged) / max(others, 1e-12) for term, time in terms.items()} | {top: charged}
    terms = {term: time * mean / (slowest or 1) for term, time in terms.items()}
    return terms | {"imbalance": slowest - mean, "launch": setup}


def _pipeline(c: Coefficients, trips: Number, latency: Number, *stations: Number, hidden: Number = 0) -> Number:
    """With two buffers, a trip cannot start until the one before the last has come out at the far end.

    `hidden` is time that overlaps inside a station, but that one trip still takes in turn.
    """
    serial = sum(stations) + hidden
    steady = _longest(c.overlap, *stations, (serial + trips * latency) / 2)
    return steady + (serial - steady) / trips


def _longest(sharpness: float, *times: Number) -> Number:
    """A smooth maximum."""
    total, powers = sum(times) + 1e-12, 0.0
    for time in times:
        powers = powers + (time / total) ** sharpness
    return total * powers ** (1 / sharpness)
