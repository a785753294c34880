"""Converters from ONNX ops to IR nodes, a module for each family. Importing a module registers its converters."""

from compiler.frontends.onnx.converters import (  # noqa: F401
    amct,
    ascend,
    assignments,
    attention,
    contrib,
    contrib_quantised,
    control,
    defined,
    elementwise,
    indexing,
    linear,
    normalisation,
    numerical,
    pooling,
    quantised,
    recurrent,
    reduction,
    shapes,
    vision,
)
