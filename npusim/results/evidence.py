"""How far to trust a predicted time: the share of it that silicon vouches for, and a range for the real one.

Every stretch of time carries its own evidence. Evidence adds up and scales as time does, so that a run, a step of a
server and a whole benchmark are all judged alike. The errors of the stretches are taken to move together.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from compiler.files import PathLike
from compiler.target import Chip
from compiler.target.names import exact_preset, preset
from compiler.timing.overheads import gap_us
from npusim.results.tables import (
    KernelRow,
)
from npusim.results.validated import RECORD, Measured, Range, Work, read_record

UNMEASURED = (0.6, 3.0)
"""The range for time like which nothing was measured. New kinds of kernel more often prove slower than faster."""
_NOT_TIMED = ("dram.size_bytes", "dram.usable_bytes", "measurement.", "energy.")


class Trust(NamedTuple):
    validated_share: float
    """The share of the time in work whose type, dtypes and size were measured on this architecture."""
    expected_error_percent: float | None
    """The median error of like work, averaged over the time that has such."""
    low: float | None
    high: float | None
    """Four in five measurements should lie between `low` and `high` times the prediction."""
    reason: str | None
    """Why there is no range."""

    def around(self, predicted: float) -> tuple[float | None, float | None]:
        """The range of a time. For a rate, divide by `high` and `low` instead."""
        return (None, None) if self.low is None or self.high is None else (predicted * self.low, predicted * self.high)


@dataclass(frozen=True, slots=True)
class Evidence:
    total_us: float = 0.0
    validated_us: float = 0.0
    supported_us: float = 0.0
    """In work like some that was measured, whose errors are therefore known."""
    error_us: float = 0.0
    low_us: float = 0.0
    high_us: float = 0.0

    @staticmethod
    def measured(time_us: float, errors: Range, validated: bool = True) -> Evidence:
        """Time whose held-out errors are known: in kernels, links or the host."""
        error_us = time_us * errors.median_percent / 100
        return Evidence(time_us, time_us * validated, time_us, error_us, time_us * errors.low, time_us * errors.high)

    @staticmethod
    def unmeasured(time_us: float) -> Evidence:
        return Evidence(time_us, low_us=time_us * UNMEASURED[0], high_us=time_us * UNMEASURED[1])

    def __add__(self, other: Evidence) -> Evidence:
        return Evidence(*(own + theirs for own, theirs in zip(astuple(self), astuple(other))))

    def __mul__(self, times: float) -> Evidence:
        return Evidence(*(own * times for own in astuple(self)))

    def trust(self, chip: Chip) -> Trust:
        if reason := unlike_silicon(chip):
            return Trust(0.0, None, None, None, reason)
        if not self.supported_us:
            return Trust(0.0, None, None, None, "too little like this work was measured on this architecture")
        shares = (time_us / self.total_us for time_us in (self.validated_us, self.low_us, self.high_us))
        validated, low, high = shares
        return Trust(min(1.0, validated), 100 * self.error_us / self.supported_us, low, high, None)


def of_kernels(
    chip: Chip, kernels: Iterable[tuple[Work, float]], in_network: bool = True, record: PathLike = RECORD
) -> Evidence:
    """Each kernel comes with its time. Enough kernels of one inference count as a network, where errors cancel."""
    known = read_record(Path(record)).get(chip.architecture, Measured())
    times_us: dict[Work, float] = {}
    count = 0
    for work, time_us in kernels:
        times_us[work], count = times_us.get(work, 0.0) + time_us, count + 1
    as_network = known.networks[1] if in_network and known.networks and count >= known.networks[0] else None
    return sum((_of_kernel(work, time_us, known, as_network) for work, time_us in times_us.items()), Evidence())


def of_run(chip: Chip, latency_us: float, kernels: Sequence[KernelRow], others: Evidence | None = None) -> Evidence:
    """Of a latency. What neither `others` nor a kernel with the gap before it covers, the host's time, has none."""
    kernels, others = sorted(kernels, key=lambda row: row["start_us"]), others or Evidence()
    gaps_us = [gap_us(earlier, chip) for earlier in range(len(kernels))]
    own = of_kernels(chip, ((Work.of_row(row), row["duration_us"] + gap) for row, gap in zip(kernels, gaps_us)))
    busy_us, reached_us = 0.0, kernels[0]["start_us"] if kernels else 0.0
    for row, gap in zip(kernels, gaps_us):
        end_us = max(reached_us, row["start_us"] + row["duration_us"])
        busy_us, reached_us = busy_us + end_us - max(reached_us, row["start_us"] - gap), end_us
    busy_us = max(0.0, min(busy_us, latency_us - others.total_us))
    idle = Evidence.unmeasured(max(0.0, latency_us - busy_us - others.total_us))
    return own * (busy_us / (own.total_us or 1)) + others + idle


def _of_kernel(work: Work, time_us: float, known: Measured, as_network: Range | None) -> Evidence:
    if as_network and (sizes := known.in_networks.get(work.kind)) and sizes.holds(work):
        return Evidence.measured(time_us, as_network)
    if (like := known.likes.get(work.like)) and like[0].holds(work):
        return Evidence.measured(time_us, like[1], work.kind in known.kinds and known.kinds[work.kind].holds(work))
    return Evidence.unmeasured(time_us)


def chip_warnings(chip: Chip) -> list[str]:
    """What every result on this chip must say."""
    if not chip.stale_fit:
        return []
    return [
        f"The timing of this {chip.name} was fitted to an earlier simulator, so it is not calibrated for this one. Fit "
        "it again with `npusim calibrate device PROFILE.csv --soc OLD.toml -o NEW.toml`, or compile for a preset."
    ]


def unlike_silicon(chip: Chip) -> str | None:
    if chip.stale_fit:
        return "its timing was fitted to an earlier simulator, and needs `npusim calibrate device` again"
    if keys := [key for key in dict.fromkeys(chip.overridden) if not key.startswith(_NOT_TIMED)]:
        return f"no chip with this {', '.join(keys[:3])}{', ...' * (len(keys) > 3)} was measured"
    if (name := exact_preset(chip.name)) and preset(name).timing != chip.timing:
        return "its timing parameters are not those that were checked; compile it again"
    return None
