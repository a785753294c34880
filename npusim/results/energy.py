"""The energy of a run, a benchmark or a training step, and its words."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict, cast

from compiler.target import Chip
from compiler.target.system import System
from compiler.timing import energy
from compiler.timing.energy import Joules
from npusim.device.timeline import TaskRecord
from npusim.results.schema import blank
from npusim.results.units import joules_text
from npusim.results.wording import Line

CAUSES = ("idle", *energy.CAUSES)


class EnergyFigures(TypedDict):
    """Estimates; None on a chip whose power is not known. Power is that of one chip, and energy that of all."""

    energy_j: float | None
    mean_power_w: float | None
    power_limited: bool | None
    energy_per_sample_j: float | None
    energy_per_token_j: float | None
    energy_idle_j: float | None
    energy_cube_j: float | None
    energy_vector_j: float | None
    energy_buffers_j: float | None
    energy_l2_j: float | None
    energy_dram_j: float | None
    energy_link_j: float | None


def of_task(record: TaskRecord, chip: Chip, system: System | None) -> Joules:
    if record.collective and system:
        return energy.of_collective(record.collective.link_bytes, record.collective.collective.group, chip, system)
    if record.stats and record.program:
        return energy.of_kernel(record.program, record.stats.dram_bytes, record.stats.l2_bytes, chip)
    return {}


def of_tasks(records: Iterable[TaskRecord], chip: Chip, system: System | None) -> Joules:
    return energy.summed((of_task(record, chip, system), 1) for record in records) if chip.energy.max_w else {}


def energy_figures(
    work: Joules, time_us: float, chips: int, chip: Chip, samples: float | None, tokens: float | None
) -> EnergyFigures:
    """`work` is that of all chips. Work that would pass the chip's limit is scaled down to it."""
    if not (chip.energy.max_w and time_us):
        return blank(EnergyFigures)
    chip_s = chips * time_us / 1e6
    idle_j, wanted_j = chip.idle_w * chip_s, sum(work.values())
    working_j = min(wanted_j, chip.energy.max_w * chip_s - idle_j)
    total_j = idle_j + working_j
    figures = {
        "energy_j": total_j,
        "mean_power_w": min(chip.energy.max_w, total_j / chip_s),
        "power_limited": working_j < wanted_j,
        "energy_per_sample_j": total_j / samples if samples else None,
        "energy_per_token_j": total_j / tokens if tokens else None,
        "energy_idle_j": idle_j,
    }
    parts = {f"energy_{cause}_j": work.get(cause, 0.0) * working_j / (wanted_j or 1) for cause in energy.CAUSES}
    return cast(EnergyFigures, figures | parts)


def energy_lines(summary: Mapping[str, Any]) -> Iterator[Line]:
    if not (total_j := summary.get("energy_j")):
        return
    unit = "token" if summary["energy_per_token_j"] else "sample"
    each = f", {joules_text(each_j)} a {unit}" if (each_j := summary[f"energy_per_{unit}_j"]) else ""
    ranked = sorted(((summary[f"energy_{cause}_j"] / total_j, cause) for cause in CAUSES), reverse=True)
    shares = ", ".join(f"{cause} {share:.0%}" for share, cause in ranked[:3] if share >= 0.005)
    power = f"{summary['mean_power_w']:.3g} W a chip"
    yield "Energy estimate", joules_text(total_j), f" at {power}{each * (each_j != total_j)}: {shares}"
    if summary["power_limited"]:
        yield "", "At the power limit", ": a real chip would slow down, which is not simulated"
