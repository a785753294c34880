"""The ONNX frontend. `converters/` has a module for each family of ops."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from compiler.frontends.onnx import converters  # noqa: F401
from compiler.frontends.onnx.call import CONVERTERS
from compiler.frontends.onnx.files import ModelFile, read_model
from compiler.frontends.onnx.importer import Importer
from compiler.ir import Graph, Shape
from compiler.ops import Array

__all__ = ["coverage", "load", "supported_ops"]


def load(
    source: str | os.PathLike[str] | onnx.ModelProto,
    input_shapes: Mapping[str, Shape] | None = None,
    *,
    shape_operands: Mapping[str, Array] | None = None,
    out_nodes: Sequence[str] = (),
) -> Graph:
    """Import a model. `shape_operands` holds values of inputs, each used only where it decides a shape or an axis."""
    file = ModelFile(source) if isinstance(source, onnx.ModelProto) else read_model(Path(source))
    return Importer(file, shape_operands or {}).run(input_shapes or {}, out_nodes)


def supported_ops() -> list[str]:
    """The ONNX ops that can be imported. One outside the standard domain is written `domain.Name`."""
    return sorted(CONVERTERS, key=lambda name: ("." in name, name))


def coverage() -> tuple[list[str], list[str]]:
    """The standard ops that the installed onnx package defines: those that can be imported, and those that cannot."""
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    return [name for name in names if name in CONVERTERS], [name for name in names if name not in CONVERTERS]
