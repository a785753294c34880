"""Built-in workloads: networks and operators written with the graph builder, so that they need no download."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from compiler.errors import OptionError, suggestion
from workloads.catalogue import WORKLOADS, Workload
from workloads.parameters import resolve

if TYPE_CHECKING:
    from compiler.ir import Graph

__all__ = ["WORKLOADS", "Workload", "build"]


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
