"""Every op, one module per family. Importing a module registers its ops."""

from compiler.ops import (  # noqa: F401
    elementwise,
    indexing,
    linear,
    mathematical,
    movement,
    normalisation,
    pooling,
    quantised,
    reduction,
    scans,
    topk,
    transformer,
)
from compiler.ops.registry import OPS, Array, Family, Mix, Op, Trait, add_node, evaluate, infer, lookup, register

__all__ = ["OPS", "Array", "Family", "Mix", "Op", "Trait", "add_node", "evaluate", "infer", "lookup", "register"]
