"""The whole calibration: sample, fit with each family held out in turn, try those fits, and fit to everything."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict

from compiler.errors import OptionError
from compiler.target import Chip
from compiler.timing.cost_file import chip_values, coefficients_for
from compiler.timing.formula import Coefficients
from npusim.batch.schedule import Pool, run_all
from npusim.calibration.fitting import cross_fitted
from npusim.calibration.partition.fitting import Sample, fit
from npusim.calibration.partition.sampling import sample
from npusim.calibration.partition.trials import trial
from npusim.runs.models import model_file
from npusim.studies.suites import keywords_of
from workloads import WORKLOADS
from workloads.suites import Entry, Suite, load_suite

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


def default_suite() -> Suite:
    return load_suite(Path(__file__).with_name("suite.toml"))


def calibrate(
    suite: Suite,
    chip: Chip,
    pool: Pool,
    journal: Path | None = None,
    partitions: int = PARTITIONS,
    small_graphs: int = SMALL_GRAPHS,
) -> Calibration:
    samples, failures = sample_suite(suite, chip, pool, journal, partitions)
    entries = [entry for entry in suite.entries if entry.name in samples]
    families = {entry.name: _family(entry) for entry in entries}
    held_out = "families" if len(set(families.values())) > 1 else "workloads" if len(entries) > 1 else None
    units = families if held_out == "families" else {name: name for name in families}
    coefficients = fit(list(samples.values()), chip)
    fits = cross_fitted(
        units.values(), FOLDS, lambda held: fit([samples[name] for name in samples if units[name] not in held], chip)
    )
    fixed = {"before": Coefficients(), "shipped": coefficients_for(chip)[0]}
    models = {name: fixed | {"after": fits.get(units[name], coefficients)} for name in samples}
    quotas = _quotas([name for name in samples if len(samples[name]["kernels"]) > partitions], families, small_graphs)
    points = [
        _point(entry)
        | {"models": {key: asdict(value) for key, value in models[entry.name].items()}}
        | {"small_graphs": quotas.get(entry.name, 0)}
        for entry in entries
    ]
    trials = _run(trial, points, chip, pool, journal, "Trying the fit", failures)
    studied = [Studied(name, families[name], samples[name], models[name], trials[name]) for name in trials]
    return Calibration(coefficients, studied, held_out, failures)


def sample_suite(
    suite: Suite, chip: Chip, pool: Pool, journal: Path | None = None, partitions: int = PARTITIONS
) -> tuple[dict[str, Sample], dict[str, str]]:
    """The samples of the workloads that have kernels, and the errors of those that failed, by name."""
    failures: dict[str, str] = {}
    points = [_point(entry) | {"partitions": partitions} for entry in suite.entries]
    samples = _run(sample, points, chip, pool, journal, "Sampling", failures)
    if not (samples := {name: each for name, each in samples.items() if each["kernels"]}):
        raise OptionError(f"No workload of '{suite.name}' has a kernel, so there is nothing to fit. Add a model.")
    return samples, failures


def _run(
    function: Callable[..., Any],
    points: Sequence[dict[str, Any]],
    chip: Chip,
    pool: Pool,
    journal: Path | None,
    description: str,
    failures: dict[str, str],
) -> dict[str, Any]:
    settings = {"shared": chip, "journal": journal, "context": chip_values(chip), "description": description}
    outcomes = dict(zip((point["name"] for point in points), run_all(function, points, pool, **settings)))
    failures |= {name: outcome.error for name, outcome in outcomes.items() if outcome.error is not None}
    if all(outcome.error is not None for outcome in outcomes.values()):
        name = next(iter(outcomes))
        raise OptionError(f"No workload of the suite runs on {chip.name}. {name}: {failures[name]}")
    return {name: outcome.value for name, outcome in outcomes.items() if outcome.error is None}


def _point(entry: Entry) -> dict[str, Any]:
    """With its file's size and date, so that an edited model is sampled again."""
    path = Path(entry.model)
    status = (model_file(path) or path).stat() if entry.model not in WORKLOADS and path.exists() else None
    return entry._asdict() | {"options": keywords_of(entry), "file": status and [status.st_size, status.st_mtime_ns]}


def _family(entry: Entry) -> str:
    return WORKLOADS[entry.model].family if entry.model in WORKLOADS else entry.model


def _quotas(names: Sequence[str], families: Mapping[str, str], total: int) -> dict[str, int]:
    """How many small graphs to cut from each workload: one from every family, before a second from any."""
    turns = {name: [families[other] for other in names[:at]].count(families[name]) for at, name in enumerate(names)}
    ordered = sorted(names, key=turns.__getitem__)
    return {name: total // len(names) + (at < total % len(names)) for at, name in enumerate(ordered)}
