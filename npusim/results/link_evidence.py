"""How far to trust time in collectives: which were measured on each system, and the held-out errors there."""

import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec

from compiler.target.system import System
from npusim.device.timeline import TaskRecord
from npusim.results.evidence import Evidence
from npusim.results.validated import Range

RECORD = Path(__file__).with_name("validated_links.toml")


class MeasuredLinks(msgspec.Struct, frozen=True):
    most_ranks: int
    ways: tuple[str, ...]
    """Each is `way_of` a collective that was measured."""
    errors: Range


def way_of(kind: str, on_vector_cores: bool, system: System, group: tuple[int, ...]) -> str:
    far = system.distance(min(group), max(group)) == "network"
    return f"{kind} by {'vector' if on_vector_cores else 'sdma'}" + " over the network" * far


def of_links(system: System | None, time_us: float, tasks: Iterable[TaskRecord]) -> Evidence:
    """`time_us` is shared among the collectives of these tasks by their durations.

    `hccl.vector` only chooses between ways, each of which was measured or not.
    """
    if system is None or set(system.overridden) - {"hccl.vector"} or not (known := _record().get(system.name)):
        return Evidence.unmeasured(time_us)
    total_us = measured_us = 0.0
    for task in tasks:
        if (stats := task.collective) and task.end_us is not None:
            kind, group, *_ = stats.collective
            way, duration_us = way_of(kind, stats.engine == "vector", system, group), task.end_us - stats.met_us
            total_us += duration_us
            measured_us += duration_us * (way in known.ways and len(group) <= known.most_ranks)
    share = measured_us / (total_us or 1)
    return Evidence.measured(time_us * share, known.errors) + Evidence.unmeasured(time_us * (1 - share))


@cache
def _record() -> dict[str, MeasuredLinks]:
    return msgspec.convert(tomllib.loads(RECORD.read_text(encoding="utf-8")), dict[str, MeasuredLinks])
