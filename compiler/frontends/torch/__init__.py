"""The PyTorch frontend: exported programs, `.pt2` files and modules. Only a live object needs torch itself."""

import os
from collections.abc import Mapping
from typing import Any

from compiler.frontends.torch import converters  # noqa: F401
from compiler.frontends.torch.importer import import_program
from compiler.frontends.torch.registry import COMPLEX, CONVERTERS
from compiler.ir import Graph, Shape


def load(source: Any, example_inputs: Any = None, input_shapes: Mapping[str, Shape] | None = None) -> Graph:
    """`example_inputs`, for a module, is a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(source, str | os.PathLike):
        from compiler.frontends.torch.archive import read_archive

        program = read_archive(source)
    else:
        from compiler.frontends.torch.exported import read_object

        program = read_object(source, example_inputs, input_shapes or {})
    return import_program(program, input_shapes or {})


def supported_ops() -> list[str]:
    """The ops that have a converter. Their in-place forms, such as `aten.add_`, work too."""
    return sorted({*CONVERTERS, *COMPLEX})
