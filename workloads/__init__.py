"""Built-in workloads: networks and operators written with the graph builder, so that they need no download."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.errors import OptionError, suggestion
from workloads.catalogue import WORKLOADS, Workload
from workloads.parameters import resolve

if TYPE_CHECKING:
    from compiler.files import PathLike
    from compiler.ir import Graph

__all__ = ["WORKLOADS", "Workload", "build", "from_config", "parameters_of"]


def build(name: str, params: Mapping[str, Any] | None = None) -> Graph:
    """The graph of a built-in workload. Parameter values may be text, as they come from a command line."""
    from compiler.frontends.builder import Builder

    if name not in WORKLOADS:
        raise OptionError(f"There is no workload '{name}'.{suggestion(name, WORKLOADS)}")
    workload = WORKLOADS[name]
    module, function = workload.function.rsplit(".", 1)
    with Builder(name) as builder:
        write = getattr(import_module(f"workloads.{module}"), function)
        write(builder, *workload.arguments, **resolve(name, workload.defaults, params or {}))
    return builder.graph


def from_config(path: PathLike, params: Mapping[str, Any] | None = None) -> Graph:
    """The graph of the language model that a Hugging Face `config.json`, or a folder that holds one, describes."""
    from compiler.files import MAX_SETTINGS_BYTES, read_json
    from compiler.frontends.builder import Builder
    from workloads.llm.architecture import read_architecture
    from workloads.llm.decoder import write_step
    from workloads.llm.published import default_parameters

    file = Path(path) / "config.json" if os.path.isdir(path) else Path(path)
    model = read_architecture(read_json(file, MAX_SETTINGS_BYTES), f"'{file}'")
    defaults = default_parameters(model.layers, model.dtype, model.positions, model.quant)
    with Builder(file.absolute().parent.name or "llm" if file.stem.lower() == "config" else file.stem) as builder:
        write_step(builder, model, **resolve(f"'{file}'", defaults, params or {}))
    return builder.graph


def parameters_of(model: str) -> list[str]:
    """The keys that `params` takes: a built-in workload's own, or for a config.json those of a language model."""
    if model in WORKLOADS:
        return list(WORKLOADS[model].defaults)
    if not (model.lower().endswith(".json") or os.path.isdir(model)):
        return []
    from workloads.llm.published import default_parameters

    return list(default_parameters(1, "fp16"))
