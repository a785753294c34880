"""The whole calibration: sample, fit with each family held out in turn, try those fits, and fit to everything."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict

from compiler.errors import Error, OptionError
from compiler.target import Chip
from compiler.target.chip import Timing
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel
from compiler.timing.formula import Coefficients
from npusim.batch.points import make_point
from npusim.batch.schedule import Pool, run_all
from npusim.batch.shipping import Parcel
from npusim.calibration.fitting import cross_fitted, is_worse
from npusim.calibration.partition.fitting import Sample, fit, stack_of
from npusim.calibration.partition.sampling import sample
from npusim.calibration.partition.trials import trial
from npusim.options.settings import Settings
from npusim.studies.entries import Workload, find_suite, workloads_of
from workloads import WORKLOADS
from workloads.suites import Entry, Suite

FOLDS = 3
PARTITIONS = 6
SMALL_GRAPHS = 12


class Studied(NamedTuple):
    """One workload, and how models that never saw its family did on it."""

    name: str
    family: str
    sample: Sample
    models: dict[str, Coefficients]
    """before (the unfitted start), shipped (the chip's preset) and after."""
    trial: Mapping[str, Any]


class Calibration(NamedTuple):
    coefficients: Coefficients
    """Fitted to every workload."""
    studied: list[Studied]
    held_out: str | None
    """What each fit left out: "families", "workloads", or None where the suite has one workload."""
    failures: dict[str, str]
    kept_start: bool
    """The fit was worse on held-out work than the unfitted values, so those stand in its place."""


def default_suite() -> Suite:
    return find_suite(str(Path(__file__).with_name("suite.toml")))


def subjects_of(suite: Suite, settings: Settings) -> tuple[list[Workload], Chip, list[str]]:
    """The workloads that can be partitioned, the chip that most of them have, and warnings about the others."""
    workloads = workloads_of(suite, settings)
    warnings = [f"{own.entry.name} is no single run, so it is left out." for own in workloads if own.is_job]
    if not (workloads := [own for own in workloads if not own.is_job]):
        raise OptionError(f"'{suite.name}' has only serving or training, so there is nothing to fit. Add a model.")
    chips = [own.settings.chip() for own in workloads]
    ((chip, _),) = Counter(chips).most_common(1)
    if others := [own.entry.name for own, its in zip(workloads, chips) if its != chip]:
        warnings.append(
            f"A cost file is for one chip, so these are compiled for the {chip.name} of the other workloads, and "
            f"not for their own: {', '.join(others)}. Calibrate again with --soc and --set for theirs."
        )
    return workloads, chip, warnings


def calibrate(
    workloads: Sequence[Workload],
    chip: Chip,
    pool: Pool,
    journal: Path | None = None,
    partitions: int = PARTITIONS,
    small_graphs: int = SMALL_GRAPHS,
    earlier_timing: Timing | None = None,
) -> Calibration:
    """`earlier_timing` is the chip's before it was fitted to measurements, if it was."""
    samples, failures = sample_suite(workloads, chip, pool, journal, partitions)
    workloads = [own for own in workloads if own.entry.name in samples]
    families = {own.entry.name: _family(own.entry) for own in workloads}
    held_out = "families" if len(set(families.values())) > 1 else "workloads" if len(workloads) > 1 else None
    units = families if held_out == "families" else {name: name for name in families}
    coefficients = fit(list(samples.values()), chip)
    fits = cross_fitted(
        units.values(), FOLDS, lambda held: fit([samples[name] for name in samples if units[name] not in held], chip)
    )
    unseen = {name: fits.get(units[name], coefficients) for name in samples}
    if kept_start := _is_worse_than_start(samples, unseen, chip):
        coefficients, unseen = Coefficients(), dict.fromkeys(samples, Coefficients())
    fixed = {"before": Coefficients(), "shipped": coefficients_for(chip)[0]}
    models = {name: fixed | {"after": unseen[name]} for name in samples}
    quotas = _quotas([name for name in samples if len(samples[name]["kernels"]) > partitions], families, small_graphs)
    common = {"written": asdict(coefficients), "earlier_timing": asdict(earlier_timing or chip.timing)}
    tasks = {
        name: {
            "models": {key: asdict(value) for key, value in own.items()},
            "small_graphs": quotas.get(name, 0),
            **common,
        }
        for name, own in models.items()
    }
    trials = _run(trial, workloads, tasks, chip, pool, journal, "Trying the fit", failures)
    studied = [Studied(name, families[name], samples[name], models[name], trials[name]) for name in trials]
    return Calibration(coefficients, studied, held_out, failures, kept_start)


def sample_suite(
    workloads: Sequence[Workload], chip: Chip, pool: Pool, journal: Path | None = None, partitions: int = PARTITIONS
) -> tuple[dict[str, Sample], dict[str, str]]:
    """The samples of the workloads that have kernels, and the errors of those that failed, by name."""
    failures: dict[str, str] = {}
    tasks = {own.entry.name: {"partitions": partitions} for own in workloads}
    samples = _run(sample, workloads, tasks, chip, pool, journal, "Sampling", failures)
    if not (samples := {name: each for name, each in samples.items() if each["kernels"]}):
        raise OptionError("No workload of the suite has a kernel, so there is nothing to fit. Add a model.")
    return samples, failures


def _is_worse_than_start(samples: Mapping[str, Sample], unseen: Mapping[str, Coefficients], chip: Chip) -> bool:
    def predicted(models: Mapping[str, Coefficients]) -> list[float]:
        stacks = {name: stack_of(own["kernels"]) for name, own in samples.items()}
        return [us for name, stack in stacks.items() for us in stack.times_us(CostModel(chip, models[name]))[:, 0]]

    simulated = [kernel["simulated_us"] for own in samples.values() for kernel in own["kernels"]]
    return is_worse(predicted(unseen), predicted(dict.fromkeys(samples, Coefficients())), simulated)


def _run(
    function: Callable[..., Any],
    workloads: Sequence[Workload],
    tasks: Mapping[str, Mapping[str, Any]],
    chip: Chip,
    pool: Pool,
    journal: Path | None,
    description: str,
    failures: dict[str, str],
) -> dict[str, Any]:
    """`tasks` has what each workload's point holds beside the workload, by name."""
    points: dict[str, dict[str, Any]] = {}
    for entry, settings, *_ in workloads:
        try:
            point = make_point(entry.model, settings.pinned().changed(soc=chip))
            points[entry.name] = {**point, "name": entry.name, **tasks[entry.name]}
        except Error as error:
            failures[entry.name] = str(error)
    parcel = Parcel(path for point in points.values() for path in point["files"] if pool.scheduler)
    outcomes = run_all(function, list(points.values()), pool, shared=parcel, journal=journal, description=description)
    failures |= {name: outcome.error for name, outcome in zip(points, outcomes) if outcome.error is not None}
    if not (values := {name: outcome.value for name, outcome in zip(points, outcomes) if outcome.error is None}):
        name = workloads[0].entry.name
        raise OptionError(f"No workload of the suite runs on {chip.name}. {name}: {failures[name]}")
    return values


def _family(entry: Entry) -> str:
    return WORKLOADS[entry.model].family if entry.model in WORKLOADS else entry.model


def _quotas(names: Sequence[str], families: Mapping[str, str], total: int) -> dict[str, int]:
    """How many small graphs to cut from each workload: one from every family, before a second from any."""
    turns = {name: [families[other] for other in names[:at]].count(families[name]) for at, name in enumerate(names)}
    ordered = sorted(names, key=turns.__getitem__)
    return {name: total // len(names) + (at < total % len(names)) for at, name in enumerate(ordered)}
