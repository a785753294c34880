"""Built-in workloads: networks and operators written with the graph builder, so that they need no download."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.errors import Error, OptionError, suggestion
from compiler.files import MAX_SETTINGS_BYTES, read_json
from workloads.catalogue import WORKLOADS, Workload
from workloads.diffusion import DIFFUSION_PARAMETERS, PUBLISHED
from workloads.llm.published import CONFIGS, STAGE_PARAMETERS, default_parameters
from workloads.parameters import resolve

if TYPE_CHECKING:
    from compiler.files import PathLike
    from compiler.ir import Graph
    from compiler.ir.ranks import Parallelism, Shard
    from compiler.target.system import System
    from workloads.staged import Staged

__all__ = [
    "WORKLOADS",
    "Workload",
    "build",
    "config_in",
    "from_config",
    "is_language_model",
    "parameters_of",
    "pipeline_file",
    "stages_of",
]


def build(
    name: str,
    params: Mapping[str, Any] | None = None,
    shard: Shard | None = None,
    system: System | None = None,
    folded: bool = False,
) -> Graph:
    """The graph of a built-in workload. Parameter values may be text, as they come from a command line.

    Of a language model or a collective, it is the graph of the rank that `shard` names. A language model's may be
    `folded`, for the compiler to unroll.
    """
    from compiler.frontends.builder import Builder

    if name not in WORKLOADS:
        raise OptionError(f"There is no workload '{name}'.{suggestion(name, WORKLOADS)}")
    if name in CONFIGS:
        from workloads.llm.decoder import build_model

        return build_model(name, params or {}, shard, system, folded)
    if pipeline_file(name):
        raise OptionError(f"{name} runs in stages, so it is not one graph. Give its name to `run` or `compile`.")
    workload = WORKLOADS[name]
    module, function = workload.function.rsplit(".", 1)
    place = {"rank": shard.rank} if shard and name == "collective" else {}
    with Builder(name) as builder:
        write = getattr(import_module(f"workloads.{module}"), function)
        write(builder, *workload.arguments, **resolve(name, workload.defaults, params or {}), **place)
    return builder.graph


def from_config(
    path: PathLike,
    params: Mapping[str, Any] | None = None,
    shard: Shard | None = None,
    system: System | None = None,
    folded: bool = False,
) -> Graph:
    """One rank's graph of the language model that a Hugging Face `config.json`, or a folder with one, describes."""
    from workloads.llm.decoder import build_model
    from workloads.llm.reading import UnknownFamily

    try:
        return build_model(Path(path), params or {}, shard, system, folded)
    except UnknownFamily:
        from workloads.llm.fallback import build_traced

    return build_traced(Path(path) / "config.json" if os.path.isdir(path) else Path(path), params or {}, shard)


def config_in(folder: Path) -> Path:
    """A diffusers pipeline has an index in place of a config."""
    return folder / "model_index.json" if (folder / "model_index.json").is_file() else folder / "config.json"


def pipeline_file(name: str | None) -> Path | None:
    """The index of a built-in pipeline. None for any other name."""
    return config_in(PUBLISHED / name) if name in WORKLOADS and WORKLOADS[name].family == "diffusion" else None


def stages_of(path: Path, params: Mapping[str, Any], layout: Parallelism, system: System) -> Staged | None:
    """Those of a model that runs in stages, from its config. None for any other."""
    if _is_diffusion(path):
        from workloads.diffusion.pipeline import diffusion_stages

        return diffusion_stages(path, params, layout)
    from workloads.llm.stages import language_stages

    return language_stages(path, params, layout, system)


def _is_diffusion(path: Path) -> bool:
    config = read_json(path, MAX_SETTINGS_BYTES)
    return isinstance(config, dict) and "_class_name" in config and "model_type" not in config


def is_language_model(model: str) -> bool:
    """Whether this name or path is of a model that is built for each rank."""
    return model in CONFIGS if model in WORKLOADS else model.lower().endswith(".json") or os.path.isdir(model)


def parameters_of(model: str) -> list[str]:
    """The keys that `params` takes: a built-in workload's own, or for a config.json those of a language model."""
    if model in WORKLOADS:
        return list(WORKLOADS[model].defaults)
    if not is_language_model(model):
        return []
    with suppress(Error):  # its run will say what is wrong with the file
        if _is_diffusion(config_in(Path(model)) if os.path.isdir(model) else Path(model)):
            return list(DIFFUSION_PARAMETERS)
    return list(default_parameters(1, "fp16") | STAGE_PARAMETERS)
