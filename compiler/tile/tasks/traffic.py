"""The program's operands, and how the tasks touch them: from this the device works out what hits in L2."""

import math
from collections import Counter
from collections.abc import Sequence

from compiler.ir import ceil_div
from compiler.ir.program import Access
from compiler.tile.analysis import dataflow
from compiler.tile.analysis.checks import Roles
from compiler.tile.analysis.ordering import Order
from compiler.tile.statements import CONVOLUTIONS
from compiler.tile.tasks.cutting import Group

BODIES_IN_FLIGHT = 128
"""Loop bodies that are submitted at a time, each with a workspace of its own."""


class Operands:
    """`places` has the program's operand for each input and then each output."""

    def __init__(self, roles: Roles, places: Sequence[int], workspace: int) -> None:
        self.parameters, self.places, self.workspace = (*roles.inputs, *roles.outputs), places, workspace
        self._inputs = set(places[: len(roles.inputs)])
        self._written = {x.number: place for x, place in zip(roles.outputs, places[len(roles.inputs) :])}
        self._read = self._written | {x.number: place for x, place in zip(roles.inputs, places)}

    def operand(self, access: dataflow.Access) -> int:
        """Whatever is not a parameter lies in the workspace."""
        x = access.storage.parameter
        return (self._written if access.writes else self._read)[x.number] if x else self.workspace

    def workspace_bytes(self, groups: Sequence[Group]) -> int:
        copies: Counter[tuple[object, int]] = Counter()
        stores = (x for group in groups for x in group.stores if self.operand(x) == self.workspace)
        for storage in dict.fromkeys(x.storage for x in stores):
            trips = math.prod(counter.count for counter in storage.counters)
            copies[storage.place, storage.dtype.nbytes(storage.elements)] += trips
        return sum(nbytes * min(count, BODIES_IN_FLIGHT) for (_, nbytes), count in copies.items())

    def accesses(self, groups: Sequence[Group], order: Order, workspace_bytes: int, cubes: int) -> tuple[Access, ...]:
        """Between two reads of the same bytes, the other operands pass through L2 at their mean rate."""
        by_place = {place: x.dtype.nbytes(math.prod(x.shape)) for x, place in zip(self.parameters, self.places)}
        sizes = [*(by_place[place] for place in range(self.workspace)), workspace_bytes]
        read, written = [0] * len(sizes), [0] * len(sizes)
        again: list[Counter[int]] = [Counter() for _ in sizes]
        for group in groups:
            members = set(group.nodes)
            for x in group.stores:
                written[self.operand(x)] += _bytes(x) * math.prod(c.count for c in x.counters)
            loads = {x.window: x for node in group.nodes for x in order.reads[node] if x.maker not in members}
            for x in loads.values():
                operand, (distinct, total, window) = self.operand(x), _reuse(x, cubes)
                fresh = min(distinct, sizes[operand] - read[operand]) if operand in self._inputs else 0
                read[operand] += fresh
                again[operand][2 * sizes[operand]] += distinct - fresh
                again[operand][window + (sum(sizes) - sizes[operand]) * window // total] += total - distinct
        return tuple(
            Access(
                read[operand],
                min(size, written[operand]),
                tuple((nbytes, distance) for distance, nbytes in again[operand].items() if nbytes),
            )
            for operand, size in enumerate(sizes)
        )


def _bytes(access: dataflow.Access) -> int:
    x, node = access.variable, access.node
    elements = math.prod(x.valid)
    is_table = node and node.operation.op == "Gather" and None in access.axes and not access.writes
    return x.dtype.nbytes(min(elements, math.prod(node.space)) if node and is_table else elements)


def _reuse(access: dataflow.Access, cubes: int) -> tuple[int, int, int]:
    """Bytes read for the first time, bytes read in all, and the bytes of it read between two reads of the same.

    Cores that read the same tile side by side share one miss, so those reads do not count.
    """
    distinct = total = window = _bytes(access)
    node = access.node
    if node and node.is_product:  # each band of rows sweeps the right operand
        columns = 1 if node.operation.op in CONVOLUTIONS else len(node.space) - 1
        rows = math.prod(node.space) // node.space[1] if node.operation.op in CONVOLUTIONS else node.space[-2]
        across = ceil_div(node.space[columns], node.tile[5])
        if columns in access.axes:
            total *= ceil_div(ceil_div(rows, node.tile[1]) * across, max(across, cubes))
    for counter in reversed(access.counters):
        total *= counter.count
        if access.step(counter) or not access.is_known or counter not in access.scope:
            distinct *= counter.count
        elif counter.count > 1:
            window = distinct
    return distinct, total, window
