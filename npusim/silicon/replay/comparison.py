"""Predictions beside measurements. Error means |predicted / measured - 1|."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from compiler.ir.program import Pipe
from compiler.target import Chip
from npusim.results.errors import Errors
from npusim.results.evidence import Evidence, of_kernels
from npusim.silicon.profiles import Measurement, Profile, Row
from npusim.silicon.replay.prediction import Prediction

SLOW_RATIO = 2.0
SLOW_EXCESS_US = 10.0
"""A kernel is much slower than it should be if it takes that many times its prediction, and this much longer."""
MIN_PIPE_SHARE = 0.05
"""A pipe that was busy for less of its kernel's time than this says little, and is not compared."""


class Accuracy(Struct, frozen=True):
    rows: int
    measured_us: float
    predicted_us: float
    median_error_percent: float
    p90_error_percent: float
    bias_percent: float
    """The median of the signed error: above zero, predictions are too long."""


class Family(Struct, frozen=True):
    rows: int
    predicted_us: float
    accuracy: Accuracy | None


class Skipped(Struct, frozen=True):
    type: str
    reason: str
    rows: int
    measured_us: float | None


class Slow(Struct, frozen=True):
    """All the slow runs of one kernel. Times are the mean of those runs."""

    line: int
    name: str
    type: str
    input_shapes: str
    core: str
    rows: int
    measured_us: float
    predicted_us: float
    excess_us: float
    """Summed over the runs."""


class Comparison(Struct, frozen=True):
    soc: str
    overridden: tuple[str, ...]
    rows: int
    predicted_rows: int
    predicted_us: float
    measured_us: float | None
    """Of every row, predicted or not."""
    covered_time_share: float | None
    validated_share: float
    accuracy: Accuracy | None
    families: dict[str, Family]
    pipes: dict[str, Accuracy]
    skipped: list[Skipped]
    slow: list[Slow]


class Entry(NamedTuple):
    """A row with what was measured and predicted for it. A time that is missing is 0."""

    position: int
    row: Row
    measurement: Measurement
    prediction: Prediction
    measured_us: float
    predicted_us: float

    @property
    def family(self) -> str:
        return self.row.group or (
            self.prediction.work.family if self.prediction.work else "collective" * bool(self.predicted_us)
        )


def entries_of(profile: Profile, predictions: Sequence[Prediction]) -> list[Entry]:
    return [
        Entry(position, row, measured, predicted, measured.duration_us or 0.0, predicted.duration_us or 0.0)
        for position, (row, measured, predicted) in enumerate(zip(profile.rows, profile.measurements, predictions))
    ]


def compare(profile: Profile, predictions: Sequence[Prediction], chip: Chip) -> Comparison:
    entries = entries_of(profile, predictions)
    predicted = [entry for entry in entries if entry.predicted_us]
    measured_us = sum(entry.measured_us for entry in entries)
    kernels = [(work, entry.predicted_us) for entry in predicted if (work := entry.prediction.work)]
    links = Evidence.unmeasured(sum(entry.predicted_us for entry in predicted if not entry.prediction.work))
    return Comparison(
        soc=chip.name,
        overridden=chip.overridden,
        rows=len(entries),
        predicted_rows=len(predicted),
        predicted_us=sum(entry.predicted_us for entry in predicted),
        measured_us=measured_us or None,
        covered_time_share=sum(entry.measured_us for entry in predicted) / measured_us if measured_us else None,
        validated_share=(of_kernels(chip, kernels, in_network=False) + links).trust(chip).validated_share,
        accuracy=accuracy((entry.predicted_us, entry.measured_us) for entry in predicted),
        families=_families(predicted),
        pipes=_pipes(predicted),
        skipped=_skipped(entry for entry in entries if not entry.predicted_us),
        slow=_slow(predicted, profile),
    )


def accuracy(pairs: Iterable[tuple[float, float]]) -> Accuracy | None:
    """Of (predicted, measured) times, leaving out those that were not measured."""
    if not (kept := [pair for pair in pairs if pair[1]]):
        return None
    predicted, measured = np.array(kept).T
    errors = Errors.of(kept)
    return Accuracy(
        errors.rows,
        float(measured.sum()),
        float(predicted.sum()),
        errors.median_percent,
        errors.p90_percent,
        errors.bias_percent,
    )


def _families(entries: list[Entry]) -> dict[str, Family]:
    times = defaultdict(list)
    for entry in entries:
        times[entry.family].append((entry.predicted_us, entry.measured_us))
    families = {name: Family(len(own), sum(pair[0] for pair in own), accuracy(own)) for name, own in times.items()}
    return dict(sorted(families.items(), key=lambda item: -item[1].predicted_us))


def _pipes(entries: list[Entry]) -> dict[str, Accuracy]:
    times = defaultdict(list)
    for entry in entries:
        for pipe, measured_us in entry.measurement.pipe_us.items():
            if measured_us >= MIN_PIPE_SHARE * entry.measured_us:
                times[pipe].append((entry.prediction.pipe_us.get(pipe, 0.0), measured_us))
    return {pipe.value: found for pipe in Pipe if (found := accuracy(times[pipe]))}


def _skipped(entries: Iterable[Entry]) -> list[Skipped]:
    times = defaultdict(list)
    for entry in entries:
        times[entry.row.type, entry.prediction.note].append(entry.measured_us)
    skipped = [Skipped(*key, len(own), sum(own) or None) for key, own in times.items()]
    return sorted(skipped, key=lambda group: (-(group.measured_us or 0), -group.rows))


def _slow(entries: list[Entry], profile: Profile) -> list[Slow]:
    runs = defaultdict(list)
    for entry in entries:
        if not entry.prediction.work:  # a collective's measured time includes waiting for other ranks
            continue
        if entry.measured_us >= max(SLOW_RATIO * entry.predicted_us, entry.predicted_us + SLOW_EXCESS_US):
            runs[entry.row].append(entry)
    slow = []
    for row, own in runs.items():
        first, measured_us = own[0], sum(entry.measured_us for entry in own)
        slow.append(
            Slow(
                line=profile.table.lines[first.position],
                name=profile.names[first.position],
                type=row.type,
                input_shapes=row.input_shapes,
                core=first.measurement.core,
                rows=len(own),
                measured_us=measured_us / len(own),
                predicted_us=first.predicted_us,
                excess_us=measured_us - first.predicted_us * len(own),
            )
        )
    return sorted(slow, key=lambda kernel: -kernel.excess_us)
