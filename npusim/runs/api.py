"""`compile` and `simulate`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, Never

from compiler.declared import checked
from compiler.driver import compile_graph
from compiler.errors import LimitError, OptionError
from compiler.files import PathLike
from compiler.ir import Graph
from compiler.ir.program import instructions
from compiler.options import Options, Precision
from compiler.plan.binding import bind_plan
from compiler.plan.file import is_plan_file, load_plan
from compiler.plan.memory import TooLarge
from compiler.plan.plan import Origin, Plan, Source
from compiler.shapes import parse_shapes
from compiler.target import Chip
from compiler.target.systems import PREFIX, load_system, split_overrides
from npusim.host import run_plan
from npusim.host.jobs import is_chosen
from npusim.options.settings import GEAR_FLAGS, RUN_KEYWORDS, Gears, Settings, Shapes, Simulation
from npusim.results.encoding import plain
from npusim.runs.layouts import layouts_that_fit, load_ranks, stages_of
from npusim.runs.models import Loader, load_graph, model_file, model_name, workload_name
from npusim.runs.numerics.findings import findings_of
from npusim.runs.plugins import load_plugins
from npusim.runs.result import Result, result_of
from npusim.runs.stages import compile_stages, whole_result

MAX_DETAIL_INSTRUCTIONS = 300_000
"""As many as fit in a trace of the default size."""


def compile(
    model: Any,
    soc: PathLike | Chip | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    input_shapes: Shapes | None = None,
    plugins: PathLike | Sequence[PathLike] | None = None,
    example_inputs: Any = None,
    dynamic_batch_size: Gears | None = None,
    dynamic_image_size: Gears | None = None,
    dynamic_dims: Gears | None = None,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    ep: bool | None = None,
    ulysses_degree: int | None = None,
    ring_degree: int | None = None,
    cfg_parallel: bool | None = None,
    system: PathLike | None = None,
    precision: Precision | None = None,
    keep_dtype: PathLike | Sequence[PathLike] | None = None,
    customize_dtypes: PathLike | None = None,
    modify_mixlist: PathLike | None = None,
    op_select_implmode: str | None = None,
    optypelist_for_implmode: str | Sequence[str] | None = None,
    check_precision: bool | None = None,
    opt_level: Literal[1, 3] | None = None,
    disable_passes: Sequence[str] | None = None,
    enable_passes: Sequence[str] | None = None,
    custom_passes: Sequence[Any] | None = None,
    fusion_switch_file: PathLike | None = None,
    aipp: bool | None = None,
    insert_op_conf: PathLike | None = None,
    input_fp16_nodes: str | None = None,
    out_nodes: str | None = None,
    output_type: str | None = None,
    aicore_num: str | None = None,
    small_channel: bool | None = None,
    streams: int | None = None,
    partition: Literal["rules", "cost"] | Callable[..., Any] | None = None,
    cost_model: PathLike | None = None,
    pin_cuts: Sequence[str] | None = None,
    forbid_cuts: Sequence[str] | None = None,
    gears: Sequence[Mapping[str, int]] | None = None,
    reusable_inputs: Sequence[str] | None = None,
    allow_oversize: bool | None = None,
    dump_passes: PathLike | None = None,
    **unknown: Never,
) -> Plan:
    """Compile a model for a chip, Ascend910B2 unless `soc` names another preset or a chip file.

    `model` is a built-in workload's name; the path of an ONNX or .pt2 file, a Hugging Face config.json or a saved
    plan; an `onnx.ModelProto`; an `ExportedProgram`, or a torch module with `example_inputs`; or an `npusim.ge.Graph`.
    A list of models gives each rank its own.
    `overrides` replaces chip values by dotted key. `params` sizes a workload, and `input_shapes` any other model.
    The others are the command line's options. None leaves one at its default, or at a saved plan's own value.
    """
    keywords = {name: value for name, value in (locals() | unknown).items() if name not in ("model", "unknown")}
    if misplaced := [name for name in RUN_KEYWORDS if keywords.get(name) is not None]:
        raise OptionError(f"'{misplaced[0]}' goes to simulate, not to compile.")
    return compile_with(model, Settings.of(**keywords))


def simulate(
    plan: Plan | PathLike,
    inputs: Mapping[str, Any] | PathLike | None = None,
    *,
    values: bool = False,
    input_shapes: Shapes | None = None,
    fidelity: Literal["fast", "exact"] = "fast",
    launch: Literal["graph", "eager"] = "graph",
    cache: Literal["warm", "cold"] = "warm",
    detail: str | Sequence[str] = (),
    typical_counts: int | str | Sequence[str] | Mapping[str, int] = (),
    micro_batches: int = 1,
    **unknown: Never,
) -> Result:
    """Run a plan, or a plan file, on a simulated device.

    `inputs`, arrays by name or an .npz file, gives values as well as times; `values=True` makes up seeded inputs.
    `input_shapes` picks the sizes of a plan with ranges or gears, in a run without inputs. `detail` holds globs of the
    kernels whose every instruction is recorded. `typical_counts` times sizes that depend on the data, such as the boxes
    that NMS keeps, at this number or at one for each layer, not at their bounds. `micro_batches` sends so many batches
    through a pipeline, one after another.
    """
    if isinstance(typical_counts, Mapping):
        typical_counts = [f"{layer}={count}" for layer, count in typical_counts.items()]
    modes: dict[str, Any] = {"fidelity": fidelity, "launch": launch, "cache": cache, **unknown}
    settings = checked(
        Simulation, {**modes, "detail": detail, "typical_counts": typical_counts, "micro_batches": micro_batches}
    )
    if not isinstance(plan, Plan):
        if not _is_saved_plan(plan):
            raise OptionError("simulate takes a plan, or a plan file. Make one first: plan = npusim.compile(model).")
        plan = compile(plan)
    origin = plan.origin
    source = {"model": plan.source.model, **plan.source.keywords}
    if plan.staging:
        if len(plan.stages) > 1 and (values or inputs is not None):
            names = ", ".join(stage.name for stage in plan.stages)
            raise OptionError(f"Values are those of one pass of one stage, and this has: {names}. Choose with stages=.")
        results = [
            simulate(own.plan, inputs, values=values, input_shapes=input_shapes, **_of_stage(settings, own.plan, plan))
            for own in plan.stages
        ]
        return whole_result(plan, plan.staging, results, source)
    if shapes := parse_shapes(input_shapes)[0]:
        plan = bind_plan(plan, shapes)
    _limit_detail(plan, settings)
    values = values or bool(plan.options.get("check_precision"))
    if settings.micro_batches > 1 and plan.parallelism.pp == 1:
        raise OptionError("--micro-batches needs a pipeline. Give --pp too.")
    of_one_batch = {name: value for name, value in asdict(settings).items() if name != "micro_batches"}
    execution = run_plan(plan, inputs=inputs, values=values, **of_one_batch)
    run_shapes = {name: tensor.shape for name, tensor in execution.plan.inputs.items()}
    if execution.plan.ranks[0].host_tiling or plan.gears or shapes:
        source["run_shapes"] = run_shapes
    settings = replace(settings, typical_counts=execution.typical_counts)

    def latency_with(model: Graph, options: Options) -> float:
        other = bind_plan(compile_graph(model, plan.chip, options), run_shapes)
        return simulate(other, typical_counts=settings.typical_counts, **modes).latency_us

    result = result_of(
        execution.runs,
        plan.chip,
        execution.plan,
        name=plan.source.name,
        simulation_events=execution.simulation_events,
        outputs=execution.outputs,
        options=asdict(settings),
        source=source,
        findings=findings_of(execution, origin, latency_with),
    )
    result.live_options = origin and origin.options
    return result


def _of_stage(settings: Simulation, stage: Plan, whole: Plan) -> dict[str, Any]:
    """A stage takes the globs that match its kernels. One that matches no stage's is left for the first to refuse."""

    def matches(plan: Plan, glob: str) -> bool:
        return any(is_chosen(task, [glob]) for task in plan.kernel_tasks)

    detail = [
        glob
        for glob in settings.detail
        if matches(stage, glob) or not any(matches(own.plan, glob) for own in whole.stages)
    ]
    return asdict(settings) | {"detail": detail}


def compile_with(model: Any, settings: Settings, load: Loader = load_graph) -> Plan:
    """`compile`, with a loader that may remember graphs."""
    if isinstance(model, Plan) or _is_saved_plan(model):
        return _saved_plan(model, settings)
    chip, options = settings.chip(), settings.options
    options = replace(options, custom_passes=(*options.custom_passes, *load_plugins(settings.plugins)))
    system = settings.system(chip)
    shapes, gears = parse_shapes(settings.input_shapes, **{flag: getattr(settings, flag) for flag in GEAR_FLAGS})
    options = replace(options, gears=options.gears or gears)
    if staged := stages_of(model, settings, system):
        graphs, plan = None, compile_stages(staged, chip, options, system)
    else:
        graphs = load_ranks(model, settings, shapes or None, system, load)
        try:
            plan = compile_graph(graphs, chip, options, system)
        except TooLarge as error:
            others = layouts_that_fit(model, graphs, error.plan, options, settings.params, system) if error.plan else ""
            raise LimitError(f"{error}{others}") from None
    sizes = {name: value for name in ("params", "input_shapes", *GEAR_FLAGS) if (value := getattr(settings, name))}
    if overrides := {PREFIX + key: value for key, value in split_overrides(settings.overrides)[1].items()}:
        sizes["overrides"] = overrides
    if (overrides or options.system) and not plan.system:
        plan.warnings.append("One chip uses no links, so the system changes nothing. Add --tp, --pp or --dp.")
    plan.source = Source(*plain((staged.name if staged else model_name(model, plan.graph), _locator(model), sizes)))
    if options.check_precision and (plan.system or not isinstance(graphs, Graph)):
        raise OptionError("--check-precision runs on one chip, and this model has several ranks.")
    plan.origin = Origin(options, graphs.copy() if options.check_precision and isinstance(graphs, Graph) else None)
    return plan


def _is_saved_plan(model: Any) -> bool:
    path = model_file(model)
    return path is not None and is_plan_file(path)


def _locator(model: Any) -> str | None:
    """What finds the model again, from any folder."""
    path = model_file(model)
    return os.path.abspath(path) if path else workload_name(model)


def _saved_plan(model: Any, settings: Settings) -> Plan:
    plan = model
    if not isinstance(plan, Plan):
        plan = load_plan(model)
        plan.source = Source(plan.source.name, _locator(model), {"saved_plan": True})
    if settings.changed(soc=settings.keywords.get("soc", plan.chip)).chip() != plan.chip:
        raise OptionError(f"This plan is tiled for its own {plan.chip.name}. Compile the model again for another chip.")
    overrides = split_overrides(settings.overrides)[1]
    if overrides and (not plan.system or load_system(plan.system, plan.chip, overrides) != plan.system):
        raise OptionError("A plan is compiled for its own system. Compile the model again for another.")
    compiled, shapes = asdict(Options()) | plan.options, settings.input_shapes
    for name, value in settings.keywords.items():
        if name in ("soc", "overrides", "input_shapes", *RUN_KEYWORDS) or value in ({}, (), []):
            continue
        if name not in compiled or plain(value) != plain(compiled[name]):
            raise OptionError(
                f"A plan is compiled already, so '{name}' cannot change. Compile the model again with it."
            )
    if not shapes:
        return plan
    source = plan.source._replace(keywords={**plan.source.keywords, "input_shapes": plain(shapes)})
    return replace(bind_plan(plan, parse_shapes(shapes)[0]), source=source)


def _limit_detail(plan: Plan, settings: Simulation) -> None:
    """`fast` counts one core of each class, since a trace that runs out of room keeps the first core alone."""
    count = sum(
        times * (blocks.count if settings.fidelity == "exact" else 1)
        for own in (plan.ranks if settings.detail else ())
        for task in own.kernel_tasks
        if is_chosen(task, settings.detail)
        for phase in task.kernel.program.phases
        for blocks in phase.blocks
        for _, times in instructions(blocks.body)
    )
    count *= plan.parallelism.chips // len(plan.ranks) if settings.fidelity == "exact" else 1
    if count > MAX_DETAIL_INSTRUCTIONS:
        raise LimitError(
            f"The kernels chosen for detail run {count:,} instructions, and a trace holds {MAX_DETAIL_INSTRUCTIONS:,}. "
            "Choose fewer or smaller kernels, or --fidelity fast."
        )
