"""Converters from ONNX ops to IR nodes, a module for each family. Importing a module registers its converters."""

from compiler.frontends.onnx.converters import (  # noqa: F401
    elementwise,
    indexing,
    linear,
    normalisation,
    pooling,
    reduction,
    shapes,
)
