"""Compiling and simulating in one step: what `run`, suites, sweeps and advice share."""

from dataclasses import asdict
from typing import Any

from compiler.declared import options_of
from compiler.errors import OptionError, ShapeError
from compiler.options import PARTITIONERS, Options
from compiler.plan.plan import Plan
from compiler.target.migration import saved_chip
from npusim.host.values.arrays import outlines_in
from npusim.options.settings import Settings, Simulation
from npusim.runs.api import compile_with, simulate
from npusim.runs.models import Loader, load_graph, workload_name
from npusim.runs.result import Result


def run_model(model: Any, settings: Settings, load: Loader = load_graph) -> tuple[Plan, Result]:
    try:
        plan = compile_with(model, settings, load)
    except ShapeError:
        if not settings.inputs or settings.input_shapes or workload_name(model):
            raise
        # The model has dynamic axes, and the inputs say how long they are.
        sizes = {name: outline.shape for name, outline in outlines_in(settings.inputs).items()}
        plan = compile_with(model, settings.changed(input_shapes=sizes), load)
    return plan, simulate(
        plan, settings.inputs, values=settings.values, input_shapes=settings.run_shapes, **asdict(settings.simulation)
    )


def settings_of(result: Result) -> Settings:
    """The settings with which `run_model` gives this result's times again."""
    source = {name: value for name, value in result.source.items() if name not in ("model", "saved_plan")}
    repeatable = {*options_of(Options), *options_of(Simulation)} - {"gears", "dump_passes", "detail", "check_precision"}
    options = {name: value for name, value in result.options.items() if name in repeatable}
    if live := result.live_options:
        options |= {"custom_passes": live.custom_passes, "partition": live.partition}
    elif options.get("custom_passes") or options.get("partition", "rules") not in PARTITIONERS:
        raise OptionError("A saved run holds no pass or partitioner of yours. Ask for advice when you run the model.")
    return Settings.of(soc=saved_chip(result.chip), **source, **options)
