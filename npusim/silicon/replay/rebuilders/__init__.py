"""A rebuilder for each of CANN's kernel types: those named in a family's module, then every op of the IR."""

import re
from functools import cache, partial

from compiler.errors import UnsupportedError
from compiler.ops import OPS
from npusim.silicon.profiles import Row
from npusim.silicon.replay.draft import Rebuilder
from npusim.silicon.replay.rebuilders import (
    attention,
    decoder,
    elementwise,
    experts,
    images,
    indexing,
    listed,
    matmul,
    movement,
    recurrent,
    rows,
    topk,
    windows,
)

_MODULES = (
    *(attention, decoder, elementwise, experts, images, indexing, listed),
    *(matmul, movement, recurrent, rows, topk, windows),
)
_BY_FAMILY = {family: rebuilder for module in _MODULES for family, rebuilder in module.BY_FAMILY.items()}
_VERSION = re.compile(r"(v\d+)?d?$")
_SUFFIX = re.compile(r"(_?aicore|withimplmode)+$")
"""These name the engine, or the trade of precision for speed, and not another op."""
_OUT_OF_SCOPE = {
    r"hcom|hccl|.*(allreduce|allgather|reducescatter|alltoall)|moedistribute|dispatchffn": (
        "this kind of communication between chips is not modelled"
    ),
    r"dsa": "the random-number accelerator is not modelled",
    r"memset|atomicaddrclean|dynamicatomicaddrclean": "the profile does not say how much memory it clears",
    r"pagedattention": "its keys lie in a paged cache, and the profile does not hold their number",
    r"_z\d": "it is a custom kernel, whose work the profile does not describe",
}


def rebuilder_for(row: Row) -> Rebuilder:
    """A type that is not listed is tried without its version, so `ConcatV2D` finds `Concat`."""
    key = _SUFFIX.sub("", row.type.lower())
    for pattern, reason in _OUT_OF_SCOPE.items():
        if re.match(pattern, key):
            raise UnsupportedError(reason)
    if not row.inputs and not row.outputs:
        raise UnsupportedError("the profile gives no shapes for it")
    if rebuilder := _table().get(key) or _table().get(_VERSION.sub("", key)):
        return rebuilder
    raise UnsupportedError(f"there is no model of the type '{row.type[:60]}'")


@cache
def _table() -> dict[str, Rebuilder]:
    table: dict[str, Rebuilder] = {}
    for op in OPS.values():
        if op.family in _BY_FAMILY:
            for name in (op.name, op.cann_type or op.name):
                table.setdefault(name.lower(), partial(_BY_FAMILY[op.family], op=op.name))
    table |= {name.lower(): rebuilder for module in _MODULES for name, rebuilder in module.BY_TYPE.items()}
    return {_VERSION.sub("", name): rebuilder for name, rebuilder in table.items() if name[-1] != "d"} | table
