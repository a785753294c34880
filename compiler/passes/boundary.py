"""atc's options for what a model takes and gives, and for the cores that it may use."""

import re

from compiler.errors import OptionError, suggestion
from compiler.frontends.builder.spelling import to_dtype
from compiler.ir import DType, Graph
from compiler.passes.context import Context
from compiler.passes.frames import take_frames
from compiler.shapes import items

_FP8 = {"fp8e4m3fn": DType.FP8_E4M3, "fp8e5m2": DType.FP8_E5M2}


def set_boundary(context: Context) -> None:
    graph, options = context.graph, context.options
    if options.insert_op_conf:
        take_frames(context, options.insert_op_conf)
    for name in items(options.input_fp16_nodes or "", ";"):
        if (x := graph.inputs.get(name)) is None:
            raise OptionError(f"--input_fp16_nodes: the model has no input '{name}'.{suggestion(name, graph.inputs)}")
        if not x.dtype.is_float or context.is_overwritten(x):
            raise OptionError(f"--input_fp16_nodes: '{name}' is {x.dtype} or is written, so it cannot arrive as fp16.")
        stated, x.dtype = x.dtype, DType.FP16
        graph.replace_uses(x, context.convert("Cast", x, None, to=stated))
    for entry in items(options.output_type or "", ";"):
        place, _, spelling = entry.rpartition(":")
        dtype = _FP8.get(spelling.lower()) or to_dtype(spelling.strip())
        for name in _outputs_at(graph, place) if place else list(graph.outputs):
            graph.outputs[name] = context.convert("Cast", graph.outputs[name], None, to=dtype)


def _outputs_at(graph: Graph, place: str) -> list[str]:
    """By an output's name, or as `layer:index`."""
    layer, _, index = place.rpartition(":")
    names = [
        name
        for name, y in graph.outputs.items()
        if name in (place, layer)
        or (y.producer and layer in y.producer.layers and str(y.producer.outputs.index(y)) == index)
    ]
    if not names:
        remedy = suggestion(layer or place, graph.outputs)
        raise OptionError(f"--output_type: '{place}' is no output of the model. Add it to --out_nodes.{remedy}")
    return names


def limit_cores(context: Context) -> None:
    """0, or no number, leaves a kind of core unlimited."""
    if not (text := context.options.aicore_num):
        return
    chip, counts = context.chip, re.fullmatch(r"\s*(\d{0,9})\s*(?:\|\s*(\d{0,9})\s*)?", text.strip("\"'"))
    if not counts:
        raise OptionError(f"--aicore_num is '{text:.40}'. Write the cube cores and the vector cores, as in \"12|24\".")
    cube = int(counts[1] or 0) or chip.cores.cube
    vector = (int(counts[2] or 0) or chip.vector_cores) if chip.cores.split else cube
    if cube > chip.cores.cube or vector > chip.vector_cores:
        raise OptionError(f"--aicore_num is '{text}', but {chip.name} has {chip.cores.cube}|{chip.vector_cores} cores.")
    for node in context.graph.nodes:
        own = node.core_limit or (cube, vector)
        node.core_limit = min(own[0], cube), min(own[1], vector)
