"""Counter tracks: bandwidth, memory in use and power."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal

from compiler.ir.dims import ceil_div
from npusim.export.chrome.lanes import Lanes, nanoseconds
from npusim.results.record import Record
from npusim.results.tables import MemoryRow

PROCESS = "Memory"
_BANDWIDTHS: dict[Literal["dram_gb_s", "l2_gb_s", "h2d_gb_s", "d2h_gb_s"], str] = {
    "dram_gb_s": "DRAM",
    "l2_gb_s": "L2",
    "h2d_gb_s": "PCIe to device",
    "d2h_gb_s": "PCIe to host",
}


def counter_events(result: Record, lanes: Lanes, most_samples: int) -> Iterator[str]:
    """Where a track has more samples than `most_samples`, neighbours are averaged over time."""
    tracks = [
        (f"{name} bandwidth", "GB/s", [(row["time_us"], row[column]) for row in result.rows("bandwidth")])
        for column, name in _BANDWIDTHS.items()
    ]
    tracks.append(
        ("Memory in use", "MiB", [(row["time_us"], _total_bytes(row) / 2**20) for row in result.rows("memory")])
    )
    if result.summary["energy_j"]:
        tracks.append(("Power (an estimate)", "W", _power_w(result)))
    for name, unit, samples in tracks:
        previous = None
        for time_ns, value in {
            nanoseconds(time): round(value, 3) for time, value in _thinned(samples, most_samples)
        }.items():
            if value != previous:
                yield lanes.counter(PROCESS, name, time_ns, unit, value)
            previous = value


def _power_w(result: Record) -> list[tuple[float, float]]:
    """Each kernel draws its energy evenly."""
    summary, changes = result.summary, defaultdict[float, float](float, {0.0: 0.0})
    for row in result.rows("kernels"):
        watts = 1e6 * (row["energy_j"] or 0) / (row["duration_us"] or 1)
        changes[row["start_us"]] += watts
        changes[row["start_us"] + row["duration_us"]] -= watts
    idle_w = 1e6 * (summary["energy_idle_j"] or 0) / (summary["chips"] * summary["latency_us"])
    times_us = sorted(changes)
    levels = accumulate(changes[time_us] for time_us in times_us)
    return [(time_us, min(result.chip["energy"]["max_w"], idle_w + watts)) for time_us, watts in zip(times_us, levels)]


def _total_bytes(row: MemoryRow) -> int:
    return (
        row["weights_bytes"]
        + row["kv_cache_bytes"]
        + row["activations_bytes"]
        + row["workspace_bytes"]
        + row["hccl_bytes"]
    )


def _thinned(samples: Sequence[tuple[float, float]], most: int) -> Sequence[tuple[float, float]]:
    if len(samples) <= most:
        return samples
    step = ceil_div(len(samples), max(1, most - 1))
    thinned = []
    for first in range(0, len(samples) - 1, step):
        group = samples[first : first + step + 1]
        area = sum(value * (end - start) for (start, value), (end, _) in pairwise(group))
        length = group[-1][0] - group[0][0]
        thinned.append((group[0][0], area / length if length else group[-1][1]))
    return [*thinned, samples[-1]]
