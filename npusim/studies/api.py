"""`sweep` and `suite`: many runs, as one table."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from compiler.errors import OptionError
from compiler.files import PathLike
from compiler.target import Chip
from npusim.batch.schedule import Pool
from npusim.options.settings import Settings
from npusim.serving.launch.resolving import SCRIPTS, program_of, resolved
from npusim.serving.options import is_serving_key
from npusim.studies.entries import EVERYTHING, find_suite
from npusim.studies.folder import RESULTS_FILE, Batch
from npusim.studies.suites import run_suite
from npusim.studies.sweeps.axes import Varied, axes_of, spelled
from npusim.studies.sweeps.pareto import choose_objectives
from npusim.studies.sweeps.running import Study, Sweep, run_sweep

if TYPE_CHECKING:
    import pandas

_LOOP = "Call compile and simulate in a loop."
_INSTEAD = {"custom_passes": "Put the passes in a file, and give plugins=[FILE]."}


def sweep(
    model: PathLike,
    soc: PathLike | Chip | None = None,
    *,
    vary: Mapping[str, Sequence[Any]],
    minimise: str | Sequence[str] = (),
    maximise: str | Sequence[str] = (),
    serve: bool = False,
    train: bool = False,
    out: PathLike | None = None,
    workers: int | None = 0,
    scheduler: str | None = None,
    fresh: bool = False,
    **options: Any,
) -> pandas.DataFrame:
    """Run a built-in workload or a model file at every combination of `vary`, such as `{"batch": [1, 8]}`.

    The table has a row for each point; one that failed has its reason under `error`. With `out`, the table and a plot
    are kept in that folder, and the same call resumes. It works in this process, unless `workers` asks for others,
    None being one a core. With `train`, each point is a training step, and `options` are those of `npusim.train`.
    """
    if not isinstance(vary, Mapping) or not vary:
        raise OptionError(f"vary must be a dict from key to values, such as {{'batch': [1, 8]}}, not {vary!r}.")
    varied = [spelled(key, values) for key, values in vary.items()]
    low, high = ([names] if isinstance(names, str) else names for names in (minimise, maximise))
    planned = plan_sweep(_named(model, "sweep"), varied, _portable(soc, options), low, high, serve, train)
    with _folder(out) as folder:
        return _table(run_sweep(planned, Pool(workers, scheduler, fresh), folder, plot=bool(out)))


def suite(
    name: PathLike = EVERYTHING,
    soc: PathLike | Chip | None = None,
    *,
    out: PathLike | None = None,
    workers: int | None = 0,
    scheduler: str | None = None,
    fresh: bool = False,
    **options: Any,
) -> pandas.DataFrame:
    """Run a built-in suite or a suite file. `options` win over the suite's own; the rest is as for `sweep`.

    With `out`, the column `run` names each workload's run folder inside it.
    """
    found, settings = find_suite(_named(name, "suite")), Settings.of(**_portable(soc, options))
    with _folder(out) as folder:
        table = _table(run_suite(found, settings, Pool(workers, scheduler, fresh), folder))
    return table if out else table.drop(columns="run")


def plan_sweep(
    model: str,
    varied: Sequence[Varied],
    keywords: dict[str, Any],
    minimise: Sequence[str],
    maximise: Sequence[str],
    serve: bool,
    train: bool,
) -> Sweep:
    """Without `train`, any key or keyword of a serving run makes each point one."""
    if train:
        return _training_sweep(model, varied, keywords, minimise, maximise, serve)
    if serve or any(key == SCRIPTS or is_serving_key(key) or program_of(key) for key in keywords):
        (model, keywords), serve = resolved(model, keywords), True
    serving_keys = [key for key in (*keywords, *(key for key, _ in varied)) if is_serving_key(key)]
    if serve or serving_keys:
        from npusim.studies.sweeps.serving import TRADED, serving_study

        settings, study = serving_study(keywords)
        maximise = maximise or (() if minimise else TRADED)
    else:
        settings, study = Settings.of(**keywords), Study()
    axes = axes_of(varied, model, settings, serving_keys)
    return Sweep(model, axes, choose_objectives(axes, minimise, maximise, study.figures), settings, study)


def _training_sweep(
    model: str,
    varied: Sequence[Varied],
    keywords: dict[str, Any],
    minimise: Sequence[str],
    maximise: Sequence[str],
    serve: bool,
) -> Sweep:
    from npusim.studies.sweeps.training import is_training_key, training_study

    if serve:
        raise OptionError("A sweep is of serving runs or of training steps, not both.")
    settings, study = training_study(keywords)
    axes = axes_of(varied, model, settings, [key for key, _ in varied if is_training_key(key)])
    if foreign := [axis.key for axis in axes if axis.kind == "option" and axis.key not in ("soc", "system")]:
        raise OptionError(f"Training has no option '{foreign[0]}' to vary.")
    if not (minimise or maximise):
        minimise, maximise = ["peak_memory_bytes"], ["tokens_per_s_per_chip"]
    return Sweep(model, axes, choose_objectives(axes, minimise, maximise, study.figures), settings, study)


def _named(subject: Any, kind: str) -> str:
    if not isinstance(subject, str | os.PathLike):
        raise OptionError(f"A {kind} takes a built-in name or a file's path, not a {type(subject).__name__}.")
    return os.fspath(subject)


def _portable(soc: PathLike | Chip | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Points are plain data, so that they can be journalled and sent to other processes."""
    keywords = {name: value for name, value in {"soc": soc, **options}.items() if value is not None}
    for name, value in keywords.items():
        if name in ("custom_passes", "example_inputs") or callable(value):
            raise OptionError(f"Sweeps and suites cannot take your own '{name}'. {_INSTEAD.get(name, _LOOP)}")
    if not isinstance(keywords.get("inputs", ""), str | os.PathLike):
        raise OptionError("Sweeps and suites take inputs as the path of an .npz file.")
    return keywords


@contextmanager
def _folder(out: PathLike | None) -> Iterator[Path]:
    if out:
        yield Path(out)
        return
    with TemporaryDirectory() as scratch:
        yield Path(scratch, "results")


def _table(batch: Batch) -> pandas.DataFrame:
    import pandas

    return pandas.read_parquet(batch.folder / RESULTS_FILE)
