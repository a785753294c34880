"""The changes that are worth simulating for a run. Whether one helps is for the simulation to say."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from compiler.ir import DType, Graph, Node, Shape
from compiler.ir.dims import symbols_in
from compiler.ops.collectives import is_collective
from compiler.passes.aipp import MOST_IMAGE_CHANNELS
from compiler.shapes import shapes_text
from compiler.target import Chip
from compiler.target.system import System
from compiler.target.systems import PREFIX
from compiler.target.values import values_of
from npusim.options.settings import Settings
from npusim.results.resources import RESOURCES
from npusim.results.units import labelled
from npusim.runs.layouts import other_layouts
from npusim.runs.models import parameters_of
from npusim.runs.result import Result
from npusim.studies.rewrites import aicpu, channels, int8

BATCH_FACTOR = 4
STREAMS = 4
_MOST_NAMES = 3
_ACCURACY = "Check the model's accuracy."
_WORTH_DOUBLING = 0.01
_BUFFERS = tuple(f"core.{name}_bytes" for name in ("l1", "l0a", "l0b", "l0c", "ub"))
_DOUBLINGS = {
    "dram_bandwidth": ("Double the DRAM bandwidth", ("dram.bandwidth_gb_s",), ("dram",)),
    "l2_size": ("Double the L2", ("l2.size_bytes",), ("dram",)),
    "l2_bandwidth": ("Double the L2's bandwidth", RESOURCES["l2"], ("l2",)),
    "ports": ("Double the cores' ports to memory", RESOURCES["port"], ("port",)),
    "buffers": ("Double the cores' buffers", _BUFFERS, ("port", "l2", "l1_feed")),
}
"""Each with the chip's keys, and the causes that it could relieve."""


@dataclass(frozen=True, slots=True)
class Trial:
    kind: str
    changes: Literal["option", "model", "chip"]
    title: str
    how: str
    """The flags that apply it, or else the edit to make."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    rewrite: Callable[[Graph], Graph | None] | None = None
    caveat: str = ""


def trials_for(result: Result, graph: Graph, model: Any, settings: Settings) -> Iterator[Trial]:
    """`graph` is the model as loaded, and `settings` give `result` again."""
    chip, params = settings.chip(), settings.params
    yield from _launching(result, settings)
    yield from _compiling(result, graph, settings)
    yield from _off_the_aicpu(result)
    yield from _batching(result, graph, model, settings)
    if result.summary["macs"]:
        yield from _quantising(graph, model, params, chip)
        yield from _aligning(chip) if not any(map(is_collective, graph.nodes)) else ()
    yield from _on_a_larger_chip(result, chip, settings)
    yield from _laying_out(model, settings)
    if result.summary["cause_link_us"]:
        yield from _linking(settings.system(chip), settings)


def listed(names: list[str]) -> str:
    others = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + others


def _launching(result: Result, settings: Settings) -> Iterator[Trial]:
    tiles_on_host = any(call["name"].startswith("tile ") for call in result.rows("host"))
    if tiles_on_host and (shapes := settings.run_shapes) and isinstance(shapes, Mapping) and not settings.params:
        static = {"launch": "graph", "input_shapes": shapes, "run_shapes": None}
        how = _input_shape(shapes) + " --launch graph" * (settings.simulation.launch == "eager")
        yield Trial("graph_mode", "option", "Compile for fixed shapes, so that one launch runs the graph", how, static)
    elif settings.simulation.launch == "eager":
        yield Trial("graph_mode", "option", "Launch the graph as a whole", "--launch graph", {"launch": "graph"})


def _compiling(result: Result, graph: Graph, settings: Settings) -> Iterator[Trial]:
    kernels, options = result.rows("kernels"), settings.options
    if len(kernels) > 1 and options.partition == "rules":
        caveat = "On a chip this needs custom kernels."
        title = "Cut kernels by predicted cost"
        yield Trial("cost_partition", "option", title, "--partition cost", {"partition": "cost"}, caveat=caveat)
    if len(kernels) > 2 and options.streams == 1:
        yield Trial("streams", "option", "Run branches side by side", f"--streams {STREAMS}", {"streams": STREAMS})
    if options.streams > 1:
        yield Trial("one_stream", "option", "Run all kernels on one stream", "--streams 1", {"streams": 1})
    if options.opt_level == 1 or options.disable_passes or options.fusion_switch_file:
        defaults = {"opt_level": 3, "disable_passes": (), "fusion_switch_file": None}
        how = "Leave out --opt-level, --disable-pass and --fusion-switch-file."
        yield Trial("passes", "option", "Run all of the default passes", how, defaults)
    if result.summary["unsliced_us"]:
        whole = {"disable_passes": (*options.disable_passes, "l2_fusion")}
        yield Trial("unsliced", "option", "Do not slice the batch for L2", "--buffer_optimize=off_optimize", whole)
    if options.precision != "fp16" and any(_is_wide(row) for row in kernels):
        fp16 = {"precision": "fp16"}
        yield Trial("precision", "option", "Compute in fp16", "--precision fp16", fp16, caveat=_ACCURACY)
    if any(_is_image_convolution(*use) for x in graph.inputs.values() for use in x.uses):
        if not options.small_channel:
            title = "Pad the image's channels to 4, not 16"
            yield Trial("small_channel", "option", title, "--small-channel", {"small_channel": True})
        if not options.aipp:
            caveat = "The input becomes 8-bit pixels."
            yield Trial("aipp", "option", "Convert pixels on their way in", "--aipp", {"aipp": True}, caveat=caveat)


def _is_wide(kernel: Mapping[str, Any]) -> bool:
    return kernel["dtype"] == "fp32" and kernel["type"] != "Cast" and kernel["family"] != "layout"


def _is_image_convolution(node: Node, position: int) -> bool:
    return node.op == "Conv" and position == 0 and node.input(0).shape[1] <= MOST_IMAGE_CHANNELS


def _off_the_aicpu(result: Result) -> Iterator[Trial]:
    rows = [row for row in result.rows("kernels") if row["engine"] == "AI_CPU"]
    layers = dict.fromkeys(layer for row in rows for layer in row["layers"])
    if not layers:
        return
    if sorting := [layer for row in rows if row["main_op"] == "TopK" for layer in row["layers"]]:
        how = f"In {listed(sorting)}, ask for a sorted result and a k of {aicpu.LEAST_K} or more, then slice it."
        rewrite = partial(aicpu.with_sortable_k, layers=set(sorting))
        yield Trial("aicpu_k", "model", "Choose a k that the AI Core takes", how, rewrite=rewrite)
    how = "Convert the whole model, with its inputs and outputs."
    title = "Use fp32 for fp64, which only the AICPU has"
    yield Trial("aicpu_dtype", "model", title, how, rewrite=aicpu.without_fp64, caveat=_ACCURACY)
    for dtype, exact in ((DType.FP32, "16,777,216"), (DType.FP16, "2,048")):
        yield Trial(
            "aicpu_dtype",
            "model",
            f"Keep layers off the AICPU by computing in {dtype}",
            f"Cast the inputs of {listed(list(layers))} to {dtype}, and the results back.",
            rewrite=partial(aicpu.in_dtype, layers=layers, dtype=dtype),
            caveat=f"{dtype} holds integers exactly up to {exact}. {_ACCURACY}",
        )


def _batching(result: Result, graph: Graph, model: Any, settings: Settings) -> Iterator[Trial]:
    batch = result.summary["batch"] or 1
    larger = batch * BATCH_FACTOR
    if symbols_in([x.shape for x in graph.inputs.values()]):
        return
    title = f"Run {larger} samples at once"
    if "batch" in parameters_of(model):
        params = {**settings.params, "batch": larger}
        yield Trial("batch", "option", title, f"--param batch={larger}", {"params": params})
    elif not parameters_of(model) and not hasattr(model, "graph_signature") and not _is_built(model):
        inputs = {name: x.shape for name, x in graph.inputs.items()}
        shapes = {name: (larger, *shape[1:]) if shape[:1] == (batch,) else shape for name, shape in inputs.items()}
        if shapes != inputs:
            yield Trial("batch", "option", title, _input_shape(shapes), {"input_shapes": shapes})


def _quantising(graph: Graph, model: Any, params: Mapping[str, Any], chip: Chip) -> Iterator[Trial]:
    if not chip.depth(DType.INT8):
        return
    title = "Quantise weights and activations to int8"
    if "quant" not in parameters_of(model):
        how = "Quantise the convolutions and matmuls statically, such as into a QDQ ONNX model."
        yield Trial("int8", "model", title, how, rewrite=partial(int8.quantised, chip=chip), caveat=_ACCURACY)
    elif not any("Quant" in node.op for node in graph.nodes):
        for kind, name, scheme in (("int8", title, "w8a8"), ("int4", "Quantise weights to int4", "w4a16")):
            changed = {"params": {**params, "quant": scheme}}
            yield Trial(kind, "model", name, f"--param quant={scheme}", changed, caveat=_ACCURACY)


def _aligning(chip: Chip) -> Iterator[Trial]:
    yield Trial(
        "aligned_channels",
        "model",
        "Pad channels up to multiples of 16",
        "Give the layers of other widths further channels, with weights of zero.",
        rewrite=partial(channels.padded, chip=chip),
        caveat="Inputs and outputs may widen too, and a norm or softmax must leave the new channels out.",
    )
    yield Trial(
        "trimmed_channels",
        "model",
        "Trim channels down to multiples of 16",
        f"Narrow the hidden layers that are up to {channels.MOST_TRIMMED_SHARE:.1%} over a multiple.",
        rewrite=partial(channels.trimmed, chip=chip),
        caveat="It needs pruning or training.",
    )


def _on_a_larger_chip(result: Result, chip: Chip, settings: Settings) -> Iterator[Trial]:
    """Of DRAM if it is used, and of the other resources that the critical path leans on."""
    values, causes = values_of(chip), result.attribution
    for kind, (title, keys, relieved) in _DOUBLINGS.items():
        leans = sum(causes.get(cause, 0.0) for cause in relieved) > _WORTH_DOUBLING * result.latency_us
        if values[keys[0]] and (leans or ("dram" in relieved and result.summary["dram_bytes"])):
            doubled = {key: 2 * values[key] for key in keys}
            title += f", to {labelled(keys[0], doubled[keys[0]])}{' GB/s' * keys[0].endswith('gb_s')}" * (
                len(keys) == 1
            )
            how = " ".join(f"--set {key}={value:.15g}" for key, value in doubled.items())
            yield Trial(kind, "chip", title, how, {"overrides": {**settings.overrides, **doubled}})


def _overriding(settings: Settings, key: str, value: object) -> dict[str, Any]:
    return {"overrides": {**settings.overrides, key: value}}


def _laying_out(model: Any, settings: Settings) -> Iterator[Trial]:
    for other, params in other_layouts(model, settings):
        more = other.chips > settings.options.parallelism.chips
        title = f"Use {other.chips} chips, as {other}" if more else f"Lay the same chips out as {other}"
        how = str(other) + f" --param batch={params.get('batch')}" * (params != settings.params)
        yield Trial(f"layout {other}", "chip" if more else "option", title, how, {**other.options, "params": params})


def _linking(system: System, settings: Settings) -> Iterator[Trial]:
    if not system.hccl.vector:
        title, key = "Run collectives on vector cores, as HCCL_OP_EXPANSION_MODE=AIV does", f"{PREFIX}hccl.vector"
        yield Trial("vector_collectives", "option", title, f"--set {key}=true", _overriding(settings, key, True))
    key, gb_s = f"{PREFIX}server.gb_s", 2 * system.server.gb_s
    title = f"Double the links inside a server, to {gb_s:,.0f} GB/s"
    yield Trial("link_bandwidth", "chip", title, f"--set {key}={gb_s:.15g}", _overriding(settings, key, gb_s))


def _is_built(model: Any) -> bool:
    return isinstance(getattr(model, "graph", model), Graph)


def _input_shape(shapes: Mapping[str, Shape]) -> str:
    """The option as atc's users write it, unless a shell would read something in the inputs' names."""
    text = shapes_text(shapes)
    return f"--input-shape {shlex.quote(text)}" if set(text) & set('"$`\\!') else f'--input-shape "{text}"'
