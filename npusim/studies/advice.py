"""What to change, ranked by a gain that was measured: each change is compiled and simulated."""

import math
import os
from collections.abc import Mapping
from typing import Any, Final

from compiler.errors import Error, OptionError
from compiler.ir import Graph
from compiler.kernels.streaming import SLOW_PATH
from compiler.plan.plan import Plan
from npusim.results.schema import Row
from npusim.results.tables import KernelRow
from npusim.results.units import duration
from npusim.runs.models import Wanted, load_graph, model_file, workload_name
from npusim.runs.pipeline import run_model, settings_of
from npusim.runs.result import Result
from npusim.studies.trials import Trial, listed, trials_for

LEAST_GAIN_PERCENT = 1.0
_IDENTITY: Final = ("macs", "weights_bytes", "batch")
"""Figures that differ if the model is no longer the one that ran."""
_LOST_GROUND = 0.2
"""A change that takes this much of the time out of measured kernels says so."""
_BARRIER_DOUBT = 4
"""A barrier between a kernel's stages may take this many times its estimate."""
_NOT_TRIED = "No change could be simulated"


class _NothingToChange(Exception):
    pass


def advise(result: Result, model: Any = None) -> dict[str, Any]:
    """Try changes to the options, the model and the chip, and rank them by the time that each saves.

    Returns `suggestions`, the trials with `no_gain`, and `notes`, and keeps them as `result.advice`. `model` is needed
    if it was an object, or its file has moved.
    """
    if not isinstance(result, Result):
        raise OptionError("advise takes a Result, from npusim.simulate or npusim.load_run.")
    notes: list[str] = []
    outcomes: list[Row] = []
    try:
        outcomes = _Bench(result, _model_of(result, model), notes).outcomes()
    except Error as error:
        notes.append(f"{_NOT_TRIED}. {error}")
    outcomes.sort(key=lambda outcome: -outcome["gain_percent"])
    result.advice = {
        "suggestions": [outcome for outcome in outcomes if outcome["gain_percent"] >= LEAST_GAIN_PERCENT],
        "no_gain": [outcome for outcome in outcomes if outcome["gain_percent"] < LEAST_GAIN_PERCENT],
        "notes": notes,
    }
    return result.advice


def _model_of(result: Result, given: Any) -> Any:
    if "precision" not in result.options:
        raise OptionError("This run is a runtime session, which has no model to compile again.")
    model = result.source.get("model") if given is None else given
    if given is None and result.source.get("saved_plan"):
        raise OptionError("This run came from a saved plan, which cannot be compiled again. Run the model itself.")
    if model is None:
        raise OptionError("The model was a Python object. Call npusim.advise(result, model) before saving the run.")
    if given is None and not workload_name(model) and not os.path.exists(model):
        raise OptionError(f"The model is no longer at '{model}'. Put it back, or run it again with --advise.")
    path = model_file(model)
    return str(path) if path else workload_name(model) or model


class _Bench:
    """Trials are compared with the model as it runs now, at fast fidelity."""

    def __init__(self, result: Result, model: Any, notes: list[str]) -> None:
        self.model, self.notes = model, notes
        self.settings = settings_of(result).changed(fidelity="fast")
        self._graphs: dict[str, Graph] = {}
        self.plan, self.baseline = self._played({})
        if any(not math.isclose(self.baseline.summary[key] or 0, result.summary[key] or 0) for key in _IDENTITY):
            raise OptionError("The model has changed since this run. Run it again.")
        if not math.isclose(now_us := self.baseline.latency_us, result.latency_us, rel_tol=1e-3):
            cause = "at fast fidelity" if result.options["fidelity"] == "exact" else "now; npusim or a file has changed"
            notes.append(f"Gains count from {duration(now_us)}, which the unchanged model takes {cause}.")

    def outcomes(self) -> list[Row]:
        outcomes: dict[str, Row] = {}
        graph = next(iter(self._graphs.values()), self.plan.graph)
        for trial in trials_for(self.baseline, graph, self.model, self.settings) if self.baseline.latency_us else ():
            if trial.kind in outcomes:  # an earlier form of it has worked
                continue
            if trial.rewrite and self.plan.staging:  # its graphs are not loaded, so none can be rewritten
                continue
            try:
                outcomes[trial.kind] = self._outcome(trial)
            except _NothingToChange:
                continue
            except Exception as error:  # the run itself is sound, and one trial must not cost its report
                cause = error if isinstance(error, Error) else f"This is a fault in npusim: {error!r}."
                self.notes.append(f"Not simulated: {trial.title[0].lower()}{trial.title[1:]}. {cause}")
        self._note_the_aicpu(list(outcomes.values()))
        self._note_slow_paths()
        if unsliced_us := self.baseline.summary["unsliced_us"]:
            self.notes.append(
                "CANN slices the batch for L2 on some networks, and not on their twins. Unsliced, this takes about "
                f"{duration(unsliced_us)}. On the chip, try both --buffer_optimize=l2_optimize and off_optimize."
            )
        return list(outcomes.values())

    def _run(self, changed: Mapping[str, Any], trial: Trial | None = None) -> Result:
        return self._played(changed, trial)[1]

    def _played(self, changed: Mapping[str, Any], trial: Trial | None = None) -> tuple[Plan, Result]:
        def load(model: Any, wanted: Wanted) -> Graph:
            wanted = wanted._replace(example_inputs=None, folded=wanted.folded and not (trial and trial.rewrite))
            if (key := repr(wanted)) not in self._graphs:
                self._graphs[key] = load_graph(model, wanted)
            graph = trial.rewrite(self._graphs[key]) if trial and trial.rewrite else self._graphs[key]
            if graph is None:
                raise _NothingToChange
            return graph

        return run_model(self.model, self.settings.changed(**changed), load)

    def _outcome(self, trial: Trial) -> Row:
        before, after = self.baseline.summary, self._run(trial.settings, trial).summary
        if trial.kind.startswith("aicpu") and after["aicpu_kernel_count"] >= before["aicpu_kernel_count"]:
            raise _NothingToChange
        samples, caveat = 1.0, trial.caveat
        if (
            trial.kind.startswith("layout")
            and (rate := (after["samples_per_s"] or 0) / (before["samples_per_s"] or 1)) < 1
        ):
            caveat = f"Its steady throughput is {1 - rate:.0%} lower."
        if trial.kind == "batch":
            samples = (after["batch"] or 1) / (before["batch"] or 1)
            if samples == 1 or not math.isclose(after["macs"], samples * before["macs"], rel_tol=0.05):
                raise _NothingToChange  # the first axis is no batch
            caveat = f"The gain is for each sample: a run then takes {duration(after['latency_us'])}."
        if trial.kind == "cost_partition":
            caveat = f"{caveat} {self._with_slow_barriers(trial)}"
        if before["fits"] and not after["fits"]:
            caveat = f"{caveat} It no longer fits in the chip's memory.".strip()
        if before["latency_low_us"] is not None and after["latency_low_us"] is None:
            caveat = f"{caveat} It has no range: {after['no_range_reason']}.".strip()
        elif after["validated_share"] < before["validated_share"] - _LOST_GROUND:
            span = f"{duration(after['latency_low_us'] or 0)} to {duration(after['latency_high_us'] or 0)}"
            caveat = f"{caveat} Only {after['validated_share']:.0%} of it is validated: expect {span}.".strip()
        return {
            **{key: getattr(trial, key) for key in ("kind", "changes", "title", "how")},
            "caveat": caveat,
            **{key: after[key] for key in ("latency_us", "latency_low_us", "latency_high_us", "validated_share")},
            "gain_percent": 100 * (1 - after["latency_us"] / samples / before["latency_us"]),
            "bound": after["bound"],
            "aicpu_kernel_count": after["aicpu_kernel_count"],
        }

    def _with_slow_barriers(self, trial: Trial) -> str:
        barrier_us = _BARRIER_DOUBT * self.settings.chip().timing.barrier_us
        overrides = {key: value for key, value in self.settings.overrides.items() if "barrier" not in key.lower()}
        slow = {"overrides": overrides | {"timing.barrier_us": barrier_us}}
        gain = 1 - self._run({**trial.settings, **slow}).latency_us / self._run(slow).latency_us
        return f"No barrier was ever measured: at {barrier_us:g} us for each, it saves {gain:z.1%}."

    def _note_the_aicpu(self, outcomes: list[Row]) -> None:
        rows = [row for row in self.baseline.rows("kernels") if row["engine"] == "AI_CPU"]
        if rows and all(outcome["aicpu_kernel_count"] >= len(rows) for outcome in outcomes):
            names = listed([f"{row['name']} ({row['type']})" for row in rows])
            self.notes.append(
                f"No dtype or k takes {names} off the AICPU, where {duration(self.baseline.summary['aicpu_us'])} "
                "are spent. Replace such an op, or move it out of the model."
            )

    def _note_slow_paths(self) -> None:
        by_reason: dict[str, list[KernelRow]] = {}
        for row in self.baseline.rows("kernels"):
            by_reason.setdefault((row["tiling"] or "").partition(SLOW_PATH)[2], []).append(row)
        for reason, rows in by_reason.items():
            spent_us = sum(row["duration_us"] for row in rows)
            if reason and 100 * spent_us >= LEAST_GAIN_PERCENT * self.baseline.latency_us:
                names = listed([f"{row['name']} ({row['type']})" for row in rows])
                self.notes.append(f"{duration(spent_us)} are spent on a slow path of CANN, in {names}: {reason}.")
