"""A profile's row of communication as a collective, where its size can be found."""

import re
from typing import Any

from compiler.errors import UnsupportedError
from compiler.ir.ranks import MAX_CHIPS, Group
from compiler.ops.registry import MAX_ELEMENTS
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import Collective, lower
from compiler.timing.collectives.program import Kind
from npusim.silicon.profiles.communication import FILE, MATRIX_FILE, PEERS, TRANSIT_BYTES, WORLD_SIZE
from npusim.silicon.profiles.rows import Operand, Row
from npusim.silicon.replay.operands import dtype_of

_KINDS: dict[str, Kind] = {
    r"hcom_?allreduce": "all_reduce",
    r"hcom_?allgather": "all_gather",
    r"hcom_?reducescatter": "reduce_scatter",
    r"hcom_?alltoall": "all_to_all",
    r"hcom_?broadcast": "broadcast",
    r"hcom_?(send|receive|recv|batchsendrecv)": "send",
    r"moedistributedispatch": "dispatch",
    r"moedistributecombine": "combine",
}


def kind_of(row: Row) -> Kind | None:
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, row.type.lower())), None)


def collective_of(row: Row, kind: Kind, system: System, chip: Chip, ranks: int | None) -> tuple[Collective, str]:
    """With what had to be assumed. Raises `UnsupportedError` if the row does not tell enough."""
    if row.problem:
        raise UnsupportedError(row.problem)
    attributes, x, y = row.attributes, *(next(filter(None, side), None) for side in (row.inputs, row.outputs))
    if not (x or y or "bytes" in attributes or attributes.get(TRANSIT_BYTES)):
        raise UnsupportedError(f"what it moves between chips is neither in the profile nor in a {FILE} beside it")
    group, assumed = _group(row, kind, ranks)
    if "bytes" in attributes:
        nbytes = _whole(attributes["bytes"], "bytes", 0, MAX_ELEMENTS)
    elif x and kind in ("dispatch", "combine"):
        choices = row.inputs[1] if row.inputs[1:] else None
        if not choices or not x.shape:
            raise UnsupportedError("the profile does not list the experts of this communication")
        nbytes = dtype_of(y if kind == "dispatch" and y else x).nbytes(choices.elements * x.shape[-1])
    elif operand := x or y:
        nbytes = _nbytes(operand) * (len(group) if kind == ("all_gather" if x else "reduce_scatter") else 1)
    else:
        transit = _whole(attributes[TRANSIT_BYTES], TRANSIT_BYTES, 1, MAX_ELEMENTS)
        nbytes = _buffer_bytes(Collective(kind, group, transit), system, chip)
        assumed = "; ".join(filter(None, (assumed, f"{nbytes:,} bytes, from {FILE}")))
    if nbytes > MAX_ELEMENTS:
        raise UnsupportedError("a tensor of it is too large for any chip")
    return Collective(kind, group, nbytes), assumed


def _group(row: Row, kind: Kind, ranks: int | None) -> tuple[Group, str]:
    attributes, x, y = row.attributes, *(next(filter(None, side), None) for side in (row.inputs, row.outputs))
    for key, note in (("group", ""), (PEERS, f"its group from {MATRIX_FILE}")):
        if isinstance(listed := attributes.get(key), list):
            group = tuple(dict.fromkeys(_whole(rank, key, 0, MAX_CHIPS - 1) for rank in listed))
            if len(group) == 2 if kind == "send" else group:
                return tuple(sorted(group)), note
    if kind == "send":
        return (0, 1), "its peer taken to be a neighbour"
    if "ranks" in attributes:
        return tuple(range(_whole(attributes["ranks"], "ranks", 1, MAX_CHIPS))), ""
    if x and y and kind in ("all_gather", "reduce_scatter"):
        share, whole = sorted((x.elements, y.elements))
        if share and 1 < whole // share <= MAX_CHIPS:
            return tuple(range(whole // share)), ""
    if ranks:
        return tuple(range(ranks)), ""
    if WORLD_SIZE in attributes:
        size = _whole(attributes[WORLD_SIZE], WORLD_SIZE, 1, MAX_CHIPS)
        return tuple(range(size)), f"its group taken as all {size} ranks of the job; --ranks gives another"
    raise UnsupportedError(
        f"it is communication among an unknown number of chips; give that with --ranks, or keep {MATRIX_FILE} beside it"
    )


def _whole(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise UnsupportedError(f"its attribute '{name}' must be a number from {least} to {most:,}")
    return round(value)


def _nbytes(operand: Operand) -> int:
    return dtype_of(operand).nbytes(operand.elements)


def _buffer_bytes(transit: Collective, system: System, chip: Chip) -> int:
    """The buffer for which the algorithm puts this many bytes on the links. Small ones go whole to every peer.

    The file's figure is rounded, so each rank's share is taken to be aligned, as a model's tensors are.
    """
    size = len(transit.group)
    grain = system.hccl.alignment_bytes * (1 if transit.kind in ("send", "broadcast") else size)

    def moved(nbytes: int) -> float:
        return lower(transit._replace(nbytes=nbytes), system, chip).link_bytes

    guesses = [round(transit.nbytes * guess / (moved(guess) or guess)) for guess in (1024 * size, 2**20 * 1024 * size)]
    guesses = [round(guess / grain) * grain or guess for guess in guesses]
    return min(guesses[::-1], key=lambda nbytes: round(abs(moved(nbytes) / transit.nbytes - 1), 2))
