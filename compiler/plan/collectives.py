"""What a collective node asks of the links, and the memory that the collective library sets aside for it."""

from collections.abc import Iterable

from compiler.errors import ModelError
from compiler.ir import Node
from compiler.ir.ranks import Group
from compiler.target.system import System
from compiler.timing.collectives import Collective
from compiler.timing.collectives.program import Kind

_KINDS: dict[str, Kind] = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllToAll": "all_to_all",
    "Broadcast": "broadcast",
    "MoeDispatch": "dispatch",
    "MoeCombine": "combine",
    "MoeAllToAll": "all_to_all",
    "MoeAllToAllBack": "all_to_all",
}


def collective_of(node: Node, rank: int) -> Collective:
    """As the rank whose graph holds the node sees it."""
    attributes, y = node.attributes, node.outputs[0]
    if node.op in ("Send", "Receive"):
        if attributes["peer"] == rank:
            raise ModelError(f"Node '{node.name}' ({node.op}) has its own rank, {rank}, as its peer.")
        if node.op == "Send":
            return Collective("send", (rank, attributes["peer"]), node.input(0).nbytes)
        return Collective("receive", (attributes["peer"], rank), y.nbytes)
    kind, group, x = _KINDS[node.op], attributes["group"], node.input(0)
    if rank not in group:
        raise ModelError(f"Node '{node.name}' ({node.op}) runs on rank {rank}, which its group {list(group)} lacks.")
    if attributes.get("sent"):
        row_bytes = y.dtype.nbytes(x.elements // x.shape[0] if x.shape[0] else y.elements // max(1, y.shape[0]))
        shares = (tuple(row_bytes * count for count in attributes[side]) for side in ("sent", "received"))
        return Collective(kind, group, x.nbytes, *shares)
    choices = node.input(1).elements if kind in ("dispatch", "combine") else 0
    elements = max(x.elements, y.elements, choices and choices * int(x.shape[1]))
    return Collective(kind, group, (attributes.get("sent_as") or x.dtype).nbytes(elements))


def is_pair(collective: Collective) -> bool:
    return collective.kind in ("send", "receive")


def buffer_bytes(groups: Iterable[Group], has_pairs: bool, system: System) -> int:
    """Each group has a buffer. All of a rank's sends and receives share one more."""
    return (len({group for group in groups if len(group) > 1}) + int(has_pairs)) * system.buffer_bytes
