"""Every op, one module per family. Importing a module registers its ops."""

from compiler.ops import (  # noqa: F401
    attention,
    collectives,
    detection,
    elementwise,
    experts,
    flash_attention,
    gradients,
    hyper_connections,
    indexing,
    linear,
    linear_attention,
    lowered,
    mathematical,
    movement,
    normalisation,
    numerical,
    pixels,
    polynomials,
    pooling,
    quantised,
    recurrent,
    reduction,
    resampling,
    scans,
    topk,
    transformer,
)
from compiler.ops.registry import OPS, Array, Family, Mix, Op, Trait, add_node, evaluate, infer, lookup, register

__all__ = ["OPS", "Array", "Family", "Mix", "Op", "Trait", "add_node", "evaluate", "infer", "lookup", "register"]
