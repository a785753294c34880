"""A user's tile kernel as an op. Its attributes hold the traced kernel as data; the tile frontend reads them."""

from importlib import import_module
from typing import Any

from compiler.ops.registry import Family, Op, Trait, register

TILE_KERNEL = "TileKernel"


def _frontend() -> Any:
    """Imported late: it builds on the other ops, and most graphs have no use for it."""
    return import_module("compiler.tile.custom")


register(
    Op(
        TILE_KERNEL,
        Family.CUSTOM,
        lambda attributes, *inputs: _frontend().result_types(attributes, inputs),
        lambda attributes, *inputs: _frontend().values(attributes, inputs),
        traits=Trait.STATEFUL,
        lower=lambda subgraph, chip: _frontend().lower(subgraph, chip),
    )
)
