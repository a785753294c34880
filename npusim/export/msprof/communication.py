"""Collectives as the profiler names them, and its communication.json."""

from collections import Counter
from typing import Any

from npusim.export.msprof.clock import STEP, nanoseconds, timestamp
from npusim.results.record import Record
from npusim.results.schema import COLLECTIVE_ENGINE
from npusim.results.tables import KernelRow
from npusim.silicon.profiles.communication import BANDWIDTHS, MEGABYTE, SIZE


def profiler_names(result: Record) -> dict[int, str]:
    """By task: `hcom_allReduce__2_17_1` is the collective number 17 of group 2, on each of its ranks."""
    groups: dict[tuple[int, ...], int] = {}
    turns: Counter[tuple[int, int]] = Counter()
    names = {}
    for row in _collectives(result):
        group = groups.setdefault(tuple(row["group"] or ()), len(groups))
        names[row["task"]] = f"{row['type']}_{group}_{turns[row['rank'], group]}_{STEP}"
        turns[row["rank"], group] += 1
    return names


def communication(result: Record) -> dict[str, Any]:
    """Of the first rank, as the file is one rank's. Bytes within a server count as SDMA's, and others as RDMA's."""
    assert result.system is not None
    names = profiler_names(result)
    kinds: dict[str, dict[str, Any]] = {"p2p": {}, "collective": {}}
    near = result.system["chips_per_server"] * result.system["servers_per_supernode"]
    for row in _collectives(result.of_rank(result.ranks[0][0])):
        name, waited_ms, transit_ms = names[row["task"]], (row["waited_us"] or 0) / 1000, row["duration_us"] / 1000
        times = {"Elapse Time(ms)": waited_ms + transit_ms, "Transit Time(ms)": transit_ms, "Idle Time(ms)": 0}
        times |= dict.fromkeys(("Wait Time(ms)", "Synchronization Time(ms)"), waited_ms)
        moved = {SIZE: (row["link_bytes"] or 0) / MEGABYTE, "Transit Time(ms)": transit_ms}
        moved["Bandwidth(GB/s)"] = moved[SIZE] / transit_ms if transit_ms else 0
        link = "SDMA" if len({rank // near for rank in row["group"] or ()}) == 1 else "RDMA"
        start = timestamp(nanoseconds(row["start_us"] - (row["waited_us"] or 0)))
        kinds["p2p" if row["main_op"] in ("Send", "Receive") else "collective"][f"{name}@{name.split('_')[-3]}"] = {
            "Communication Time Info": {"Start Timestamp(us)": float(start), **times},
            BANDWIDTHS: {link: moved},
        }
    return {f"step{STEP}": kinds}


def _collectives(result: Record) -> list[KernelRow]:
    return [row for row in result.rows("kernels") if row["engine"] == COLLECTIVE_ENGINE]
