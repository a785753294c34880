"""All that `diff` needs of a run, which is little enough to keep in a baseline."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from compiler.errors import OptionError
from compiler.files import PathLike
from compiler.target.systems import PREFIX
from compiler.target.values import flattened
from npusim.results.attribution import causes_of
from npusim.results.folders import kind_of
from npusim.runs.result import Result, load_run
from npusim.serving.result import ServingResult
from npusim.training.result import TrainingResult

TILING = "tiling"
_DIGITS = 3

AnyResult = Result | ServingResult | TrainingResult


class Layer(Struct, frozen=True, array_like=True):
    name: str
    fused: list[str]
    kernel_count: int
    kernel_us: float
    causes_us: dict[str, float]
    """Its part of the critical path."""


class Decision(Struct, frozen=True, array_like=True):
    stage: str
    rule: str
    applied: bool
    layers: tuple[str, ...]
    detail: str


class Outline(Struct, frozen=True):
    version: str
    figures: dict[str, Any]
    settings: dict[str, Any]
    causes_us: dict[str, float]
    is_serving: bool = False
    layers: list[Layer] = []
    fusions: list[list[str]] = []
    """The layers of each kernel that has several."""
    decisions: list[Decision] = []
    """The compiler's, and each kernel's tiling."""
    is_training: bool = False

    @property
    def kind(self) -> str:
        return "serving run" if self.is_serving else "training step" if self.is_training else "run"

    def rounded(self) -> "Outline":
        """To a nanosecond, which makes a baseline a third of the size."""

        def short(times_us: Mapping[str, float]) -> dict[str, float]:
            return {cause: round(us, _DIGITS) for cause, us in times_us.items()}

        layers = [
            replace(own, kernel_us=round(own.kernel_us, 1), causes_us=short(own.causes_us)) for own in self.layers
        ]
        return replace(self, causes_us=short(self.causes_us), layers=layers)


def opened(run: AnyResult | PathLike) -> AnyResult:
    if isinstance(run, AnyResult):
        return run
    if not isinstance(run, str | os.PathLike):
        raise OptionError(f"diff compares two Results or run folders, not a {type(run).__name__}.")
    if (kind := kind_of(os.path.expanduser(run))) == "train":
        return TrainingResult.load(run)
    return ServingResult.load(run) if kind == "serve" else load_run(run)


def outline_of(run: AnyResult) -> Outline:
    """A serving run's latency is a request's mean, and its causes are what that was spent on."""
    if isinstance(run, TrainingResult):
        settings = flattened(run.settings) | {key: run[key] for key in ("model", "soc", "system")}
        return Outline(run.npusim_version, dict(run.summary), settings, run.attribution, is_training=True)
    if isinstance(run, ServingResult):
        given = {key: value for key, value in run.settings.items() if key not in ("layouts", "engine_overrides")}
        settings = {key: run[key] for key in ("model", "soc")} | flattened(given) | flattened(run.engine, "engine.")
        return Outline(run.npusim_version, dict(run.summary), settings, run.attribution, is_serving=True)
    layers = [
        Layer(row["layer"], row["fused_layers"], row["kernel_count"], row["kernel_us"], causes_of(row))
        for row in run.rows("layers")
    ]
    kernels = run.counted_kernels
    decisions = [
        Decision(row["stage"], row["rule"], row["applied"], tuple(row["layers"]), row["detail"])
        for row in run.decisions
    ]
    decisions += [
        Decision(TILING, row["type"], True, tuple(row["layers"]), f"{row['tiling']} on {row['blocks']} cores")
        for row in kernels
        if row["tiling"]
    ]
    fusions = [row["layers"] for row in kernels if len(row["layers"]) > 1]
    return Outline(
        run.npusim_version, dict(run.summary), _settings(run), run.attribution, False, layers, fusions, decisions
    )


def _settings(run: Result) -> dict[str, Any]:
    """The values of the chip and the system go by the keys that --set takes."""
    source = {key: value for key, value in run.source.items() if key not in ("model", "params", "overrides")}
    chip = {key: value for key, value in run.chip.items() if key not in ("name", "overridden")}
    named = {"model": run.summary["model"], "soc": run.summary["soc"]}
    system = {
        PREFIX + key: own for key, own in flattened(run.system or {}).items() if key not in ("name", "overridden")
    }
    options = run.options | {"system": run.summary["system"]}
    return {**named, **run.source.get("params", {}), **source, **options, **flattened(chip), **system}
