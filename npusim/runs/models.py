"""From each kind of MODEL that a user can name or hold, to a graph."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import workloads
from compiler.errors import FileError, ModelError, OptionError, suggestion
from compiler.files import note_input
from compiler.ir import Graph
from compiler.ir.dims import Shape
from compiler.ir.ranks import Shard
from compiler.shapes import items
from compiler.target.system import System

KINDS = "a built-in workload, an .onnx, .onnx.gz or .pt2 file, a Hugging Face or diffusers folder, or a saved plan"
_FOREIGN_SUFFIXES = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".safetensors", ".ckpt"), "Export it to ONNX or with torch.export"),
    **dict.fromkeys((".pb", ".tflite", ".h5", ".keras"), "Convert it to ONNX with tf2onnx"),
    **dict.fromkeys((".om", ".air", ".mindir"), "Use an ONNX export of the same model"),
}


def model_file(model: Any) -> Path | None:
    """The file that `model` names; None for a built-in workload or an object. A folder stands for its config."""
    if not isinstance(model, str | os.PathLike) or workload_name(model):
        return None
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path) and not os.path.isfile(path := workloads.config_in(path)):
        raise FileError(f"'{model}' is a folder with no config.json or model_index.json. MODEL is {KINDS}.")
    if os.path.exists(path):
        note_input(path)
        return path
    if path.suffix or len(path.parts) > 1:
        raise FileError(f"There is no file '{model}'. Check the path.")
    near = suggestion(str(model), workloads.WORKLOADS)
    raise ModelError(f"There is no workload or file '{model}'.{near} `npusim list workloads` shows the built-in ones.")


def workload_name(model: Any) -> str | None:
    """A built-in name wins over a file of that name, which `./name` reaches."""
    name = model.lower().replace("-", "_") if isinstance(model, str) else None
    return name if name in workloads.WORKLOADS else None


def parameters_of(model: Any) -> list[str]:
    """The keys that `params` takes for this MODEL; none for a model held as an object."""
    if not isinstance(model, str | os.PathLike):
        return []
    return workloads.parameters_of(workload_name(model) or os.path.expanduser(model))


def model_name(model: Any, graph: Graph) -> str:
    """A file's name says more than the name that exporters give its graph."""
    path = model_file(model)
    if path is None or path.name.lower() == "config.json":
        return graph.name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


class Wanted(NamedTuple):
    """Which graph of a model is wanted. Only a language model or a collective takes `shard` and `system`."""

    params: Mapping[str, Any] = {}
    input_shapes: Mapping[str, Shape] | None = None
    example_inputs: Any = None
    out_nodes: str = ""
    shard: Shard | None = None
    system: System | None = None
    folded: bool = False


Loader = Callable[[Any, Wanted], Graph]
"""`load_graph`, or a function like it that remembers or edits graphs."""


def load_graph(model: Any, wanted: Wanted) -> Graph:
    params, input_shapes, example_inputs, out_nodes, shard, system, folded = wanted
    name, path = workload_name(model), model_file(model)
    suffix = path.suffix.lower() if path else ""
    if example_inputs is not None and not _is_torch(model):
        raise OptionError("example_inputs goes with a torch module only. Pass real inputs to simulate(plan, inputs=).")
    if out_nodes and (name or suffix in (".json", ".pt2") or not (path or _is_instance(model, "onnx", "ModelProto"))):
        raise OptionError("--out_nodes goes with an ONNX model only.")
    if name or suffix == ".json":
        if input_shapes:
            raise OptionError(f"'{model}' takes its sizes from --param, such as --param batch=8, not --input-shape.")
        return (
            workloads.from_config(path, params, shard, system, folded)
            if path
            else workloads.build(str(name), params, shard, system, folded)
        )
    if params:
        raise OptionError(
            f"--param {next(iter(params))} goes with a built-in workload or a config.json. "
            "Give this model's sizes with --input-shape."
        )
    if suffix in _FOREIGN_SUFFIXES:
        raise ModelError(f"npusim does not read {suffix} files. {_FOREIGN_SUFFIXES[suffix]}. MODEL is {KINDS}.")
    if suffix == ".pt2" or _is_torch(model):
        from compiler.frontends import torch

        return torch.load(path or model, example_inputs, input_shapes)
    if path or _is_instance(model, "onnx", "ModelProto"):
        from compiler.frontends import onnx

        return onnx.load(path or model, input_shapes, out_nodes=items(out_nodes, ";"))
    graph = getattr(model, "graph", model)
    if not isinstance(graph, Graph):
        raise ModelError(
            f"npusim cannot compile a {type(model).__name__}. Pass {KINDS}; or an onnx.ModelProto, a torch module or "
            "ExportedProgram, or an npusim.ge.Graph."
        )
    if input_shapes:
        raise OptionError("A built graph has its shapes already. Leave input_shapes out.")
    return graph


def _is_torch(model: Any) -> bool:
    return _is_instance(model, "torch.nn", "Module") or _is_instance(model, "torch.export", "ExportedProgram")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its library, so this need not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
