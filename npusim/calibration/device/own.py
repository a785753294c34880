"""Fitting a user's own chip to their own files."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from compiler.errors import FileError
from compiler.files import PathLike
from compiler.target import CHIPS, Chip, load_chip
from npusim.batch.progress import progress
from npusim.calibration.device.cases import Case, of_latency, of_profile
from npusim.calibration.device.fit import ROUNDS, Fit, fit
from npusim.calibration.device.parameters import Parameters, section_of
from npusim.calibration.fitting import is_worse
from npusim.silicon.profiles import read_latencies, read_profile
from npusim.silicon.profiles.latencies import is_latency_list
from npusim.silicon.profiles.reader import HOW_TO_RECORD_SHAPES

MAX_CASES = 20_000

Warn = Callable[[str], None]


def cases_in(paths: Sequence[str], chip: Chip, warn: Warn) -> list[Case]:
    cases = [case for path in paths for case in _cases(path, chip, warn)]
    if not cases:
        raise FileError(f"No row has both a duration and shapes that can be modelled. {HOW_TO_RECORD_SHAPES}")
    if len(cases) > MAX_CASES:
        raise FileError(f"The files hold {len(cases):,} distinct kernels; the limit is {MAX_CASES:,}. Give fewer.")
    return cases


def fitted(paths: Sequence[str], cases: Sequence[Case], chip: Chip, folds: int, warn: Warn) -> Fit:
    """A changed chip tiles its kernels differently, so it is fitted once more with those tiles.

    They follow from all the rows, so what is held out is left as the first fit found it.
    """
    start = Parameters.of(chip)
    with progress("Fitting", 0, 2 * (ROUNDS + 2)) as advance:
        found = fit(cases, start, folds, advance)
        if (kept := found.or_start(cases, start)) is not found:
            warn(f"A fit predicts held-out measurements worse than {chip.name}'s own values do, so those are kept.")
            return kept
        again = fit(cases_in(paths, found.parameters.on(chip), lambda _: None), start, 0, advance)
    measured = [case.measured_us for case in cases]
    if len(again.after_us) != len(cases) or is_worse(again.after_us, found.after_us, measured):
        return found
    return replace(
        again, before_us=found.before_us, held_out_us=found.held_out_us, held_out_parameters=found.held_out_parameters
    )


def save_chip(found: Fit, chip: Chip, path: PathLike) -> None:
    comments = {f"{section_of(name)}.{name}": found.remark(name) for name in found.fitted if found.remark(name)}
    CHIPS.save(chip_of(found, chip), path, f"{chip.name}, fitted to {len(found.after_us)} measurements.", comments)


def chip_of(found: Fit, chip: Chip) -> Chip:
    """One that keeps its start is no more calibrated than it was."""
    return chip if found.parameters == Parameters.of(chip) else found.parameters.on(chip)


def _cases(path: str, chip: Chip, warn: Warn) -> list[Case]:
    if is_latency_list(path):
        latencies = read_latencies(path)
        own = [row for row in latencies if not row.soc or load_chip(row.soc).name == chip.name]
        if len(own) < len(latencies):
            warn(f"'{path}': left out {len(latencies) - len(own)} rows measured on other chips than {chip.name}.")
        return [of_latency(row, path, chip) for row in own]
    cases, unused = of_profile(read_profile(path), path, chip)
    if unused:
        warn(f"'{path}': left out {unused} rows with no duration or no model. `npusim replay` gives the reasons.")
    return cases
