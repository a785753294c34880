"""Compiling and simulating in one step, from settings as plain data: what `run`, suites, sweeps and advice share."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from compiler.errors import ShapeError
from compiler.ir import Graph
from compiler.options import Options
from compiler.plan.plan import Plan
from compiler.target import Chip
from npusim.api import compile_with, simulate
from npusim.host.values.arrays import read_npz
from npusim.models import load_graph, workload_name
from npusim.result import Result
from npusim.settings import MODEL_SETTINGS, Simulation, checked, names_of

RUN_SETTINGS = (*names_of(Simulation), "values", "inputs", "run_shapes")


def run_model(model: Any, settings: Mapping[str, Any], load: Callable[..., Graph] = load_graph) -> tuple[Plan, Result]:
    """`settings` holds the keywords of `compile` and of `simulate`, whose `input_shapes` is called `run_shapes`."""
    running = {name: settings[name] for name in RUN_SETTINGS if name in settings}
    compiling = {name: value for name, value in settings.items() if name not in running}
    try:
        plan = compile_with(model, compiling, load)
    except ShapeError:
        if not running.get("inputs") or compiling.get("input_shapes") or workload_name(model):
            raise
        # The model has dynamic axes, and the inputs say how long they are.
        sizes = {name: array.shape for name, array in read_npz(running["inputs"]).items()}
        plan = compile_with(model, compiling | {"input_shapes": sizes}, load)
    shapes = running.pop("run_shapes", None)
    return plan, simulate(plan, input_shapes=shapes, **running)


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuses a misspelt option or value at once, before a batch of runs begins."""
    checked(Options, settings, ignored=(*MODEL_SETTINGS, *RUN_SETTINGS))
    checked(Simulation, {name: settings[name] for name in names_of(Simulation) if name in settings})


def settings_of(result: Result) -> dict[str, Any]:
    """The settings with which `run_model` gives this result's times again."""
    source = {name: value for name, value in result.source.items() if name not in ("model", "saved_plan")}
    repeatable = {*names_of(Options), *names_of(Simulation)} - {"gears", "dump_passes", "detail"}
    options = {name: value for name, value in result.options.items() if name in repeatable}
    return {"soc": msgspec.convert(result.chip, Chip), **source, **options}
