"""The cost model's formula. It is plain arithmetic, so it takes one core's features, or arrays of many for fitting.

    kernel = launch + the sum over its phases of the slowest core + a barrier between phases
    core   = setup + latencies + (scalar | load | feed | cube) | (fixpipe | side load | vector | store)

`a | b` is a pipeline: one trip through both, then the other trips at the pace of the slower.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compiler.timing.model.coefficients import Coefficients
from compiler.timing.model.features import Features

TERMS = ("launch", "cube", "vector", "scalar", "l1", "l2", "dram", "between_cores", "imbalance", "aicpu")

_PRECEDENCE = 1.25
"""Loads run ahead of the arithmetic, so a unit that is nearly as busy as they are counts as the busiest."""

Number = Any
"""A float, or an array of them."""


class Busy(NamedTuple):
    """How long each station of a core works, in microseconds."""

    scalar: Number
    load: Number
    feed: Number
    cube: Number
    fixpipe: Number
    side_load: Number
    vector: Number
    store: Number
    flags: Number
    aicpu: Number


def launch_us(c: Coefficients, cores: Number, uses_cube: Number, on_aicpu: Number) -> Number:
    on_cores = c.launch_us + c.cube_launch_us * uses_cube + c.core_launch_us * cores
    return on_aicpu * c.aicpu_launch_us + (1 - on_aicpu) * on_cores


def busy_us(c: Coefficients, f: Mapping[str, Number]) -> Busy:
    """A port is as slow as its own rate, or as its cores' part of L2 and DRAM, whichever is worse."""
    misses = _dram_factor(c, f) * f["shared_misses"]
    loads, side_loads = _port_us(c, f, "load"), _port_us(c, f, "side_load")
    fixpipe, stores = _port_us(c, f, "fixpipe"), _port_us(c, f, "store")
    reading = _slowdown(c, loads + side_loads, c.l2_loads * f["shared_loads"], misses)
    writing = _slowdown(c, fixpipe + stores, c.l2_stores * f["shared_stores"])
    repeats = c.unary * f["unary"] + c.binary * f["binary"] + c.exp * f["exp"] + c.divide * f["divide"]
    repeats += c.reduce * f["reduce"] + c.shuffle * f["shuffle"] + c.gather * f["gather"]
    repeats += c.window * f["window"] + c.sort * f["sort"]
    return Busy(
        scalar=c.scalar_cycles * f["scalar"] + f["scheduler"],
        load=_longest(c.sharing, loads * reading, f["pixels"]),
        feed=c.feed * f["feed"] + c.im2col * f["im2col"] + c.feed_issue_cycles * f["feed_issues"],
        cube=c.cube * f["cube"] + c.cube_issue_cycles * f["cube_issues"] + c.drain * f["blocking_drain"],
        fixpipe=_longest(c.sharing, fixpipe * writing, c.drain * f["drain"]),
        side_load=side_loads * reading,
        vector=repeats + c.vector_issue_cycles * f["vector_issues"] + c.drain * f["vector_drain"],
        store=stores * writing,
        flags=c.flag_cycles * f["flags"],
        aicpu=c.aicpu_operation_ns * f["aicpu"],
    )


def core_us(c: Coefficients, f: Mapping[str, Number], busy: Busy) -> Number:
    load_latency = f["cycle"] * (c.load_latency_cycles + c.miss_latency_cycles * f["miss_share"])
    store_latency = f["cycle"] * c.store_latency_cycles
    product = _pipeline(c, f["cube_trips"], 0, busy.feed, busy.cube)
    front = _pipeline(c, f["load_trips"], load_latency, busy.scalar, busy.load, product)
    vector = _pipeline(c, f["store_trips"], store_latency, busy.side_load, busy.vector, busy.store)
    back = _pipeline(c, f["tiles"], 0, busy.fixpipe, busy.flags, vector)
    alone = _pipeline(c, f["tiles"], 0, front, back)
    alone += (c.round_trip * f["round_trip"] + c.chain * f["chain"]) * front * back / (front + back + 1e-9)
    l2 = c.l2 * (f["shared_loads"] + f["shared_stores"])
    crossing = (f["flags"] > 0) * (store_latency + f["cycle"] * c.load_latency_cycles)
    fixed = _setup_us(c, f) + load_latency + store_latency + crossing
    return fixed + _longest(c.sharing, alone, l2, _dram_us(c, f)) + busy.aicpu


def phase_us(c: Coefficients, classes: Sequence[Features]) -> float:
    return float(max(core_us(c, f, busy_us(c, f)) for f in classes))


def phase_terms(c: Coefficients, classes: Sequence[Features]) -> dict[str, float]:
    """The slowest core's busiest station counts in full, and the others share the rest of its time.

    The time by which the mean core finishes before the slowest is imbalance.
    """
    stations = [busy_us(c, f) for f in classes]
    times = [core_us(c, f, busy) - _setup_us(c, f) for f, busy in zip(classes, stations)]
    slowest = max(times)
    f, busy = classes[times.index(slowest)], stations[times.index(slowest)]
    mean = sum(time * each["cores"] for time, each in zip(times, classes)) / sum(each["cores"] for each in classes)
    memory = max(busy.load + busy.side_load, busy.fixpipe + busy.store, _dram_us(c, f))
    dram = min(memory, max(_dram_us(c, f), c.cores_to_fill_dram * f["load_missed"]))
    crossing = (memory - dram) * f["crossing_share"]
    terms = {"cube": busy.cube, "vector": busy.vector, "scalar": busy.scalar, "l1": busy.feed, "aicpu": busy.aicpu}
    terms |= {"dram": dram, "l2": memory - dram - crossing, "between_cores": crossing + busy.flags}
    top = max(terms, key=lambda term: terms[term] * (_PRECEDENCE if term in ("cube", "vector") else 1))
    others = sum(terms.values()) - terms[top]
    charged = min(slowest, terms[top]) if others > 1e-12 else slowest
    terms = {term: time * (slowest - charged) / max(others, 1e-12) for term, time in terms.items()} | {top: charged}
    terms = {term: time * mean / (slowest or 1) for term, time in terms.items()}
    return terms | {"imbalance": slowest - mean, "launch": _setup_us(c, f)}


def _port_us(c: Coefficients, f: Mapping[str, Number], port: str) -> Number:
    moving = c.l1_port * f[port + "_l1"] + c.ub_port * f[port + "_ub"] + c.store_port * f[port + "_out"]
    bursts = c.burst_cycles * f[port + "_bursts"] + c.unaligned_burst_cycles * f[port + "_unaligned"]
    issues = c.transfer_issue_cycles * f[port + "_issues"]
    missing = moving * f[port + "_miss_share"]
    return moving - missing + _longest(c.sharing, missing, c.cores_to_fill_dram * f[port + "_missed"]) + bursts + issues


def _dram_us(c: Coefficients, f: Mapping[str, Number]) -> Number:
    return _dram_factor(c, f) * (f["shared_misses"] + c.write_back * f["shared_write_backs"])


def _dram_factor(c: Coefficients, f: Mapping[str, Number]) -> Number:
    return c.dram * (1 + c.dram_burst_bytes * f["dram_bursts_per_byte"] + c.turnaround * f["turnaround_share"])


def _setup_us(c: Coefficients, f: Mapping[str, Number]) -> Number:
    return c.setup_us * f["setup"] + c.core_setup_us * f["core_setup"]


def _slowdown(c: Coefficients, own: Number, *shared: Number) -> Number:
    return _longest(c.sharing, own, *shared) / (own + 1e-9)


def _pipeline(c: Coefficients, trips: Number, latency: Number, *stations: Number) -> Number:
    """With two buffers, a trip cannot start until the one before the last has come out at the far end."""
    serial = sum(stations)
    steady = _longest(c.overlap, *stations, (serial + trips * latency) / 2)
    return serial / trips + steady * (1 - 1 / trips)


def _longest(sharpness: float, *times: Number) -> Number:
    """A smooth maximum."""
    total = sum(times) + 1e-12
    return total * sum([(time / total) ** sharpness for time in times]) ** (1 / sharpness)
