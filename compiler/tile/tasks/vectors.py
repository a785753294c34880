"""A group of vector ops as tasks.

Axes that run along each other through the group's ops form a class, and a task takes one share of each class: the
largest tile that any op cuts along it, or all of it where some op folds, slices or sorts it. Values stay in UB.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from compiler.ir import Shape, ceil_div
from compiler.ir.layout import BLOCK_BYTES
from compiler.ir.program import Body, Compute, Memory, Part, Pipe, Transfer, Unit, Work
from compiler.kernels.emit import loop, pieces, work
from compiler.kernels.vector_work import SCALAR_OPERATIONS_PER_TILE
from compiler.target import Chip
from compiler.tile.analysis.dataflow import Access, Node
from compiler.tile.analysis.ordering import Order
from compiler.tile.footprint import padded_bytes
from compiler.tile.tasks.instructions import tile_work
from compiler.tile.tasks.task import BUSY, Operand, Tasks, part

Axis = tuple[Node, int]
Shares = dict[Axis, Fraction]
"""For the classes that are cut, by their first axis."""


class Instance(NamedTuple):
    """One instance of the group."""

    loads: tuple[Part, ...]
    stores: tuple[Part, ...]
    vector: Work
    scalar_operations: float
    ub_bytes: int


class VectorGroup:
    def __init__(self, nodes: Sequence[Node], stores: list[Access], order: Order, operand: Operand, chip: Chip) -> None:
        self.nodes, self.stores, self.order, self.operand, self.chip = nodes, stores, order, operand, chip
        self.members = set(nodes)
        self._leaders: dict[Axis, Axis] = {}
        shares = self._shares()
        cuts = [
            [
                (count, (axis, Fraction(size, share.denominator)))
                for count, size in pieces(share.denominator, share.numerator)
            ]
            for axis, share in shares.items()
        ]
        self.tiles = [
            (math.prod(count for count, _ in cut), self._tile(dict(share for _, share in cut)))
            for cut in itertools.product(*cuts)
        ]

    @property
    def fits(self) -> bool:
        """One op alone can stream a long row through UB."""
        return len(self.nodes) == 1 or self.tiles[0][1].ub_bytes <= self.chip.core.ub_bytes

    def tasks(self, batch: int = 1, runs: int = 1) -> list[Tasks]:
        """The tasks of `runs` trips, with up to `batch` tiles in each."""
        return [
            self._task(tile, size, count) for each, tile in self.tiles for count, size in pieces(each * runs, batch)
        ]

    def _leader(self, axis: Axis) -> Axis:
        while (above := self._leaders.get(axis, axis)) != axis:
            axis = above
        return axis

    def _shares(self) -> Shares:
        whole = [(node, axis) for node in self.nodes for axis in node.operation.whole]
        for node in self.nodes:
            for read in self.order.reads[node]:
                if read.maker in self.members:
                    pairs = list(zip(read.variable.axes, read.axes, read.variable.valid))
                    linked = {a: b for a, b, _ in pairs if a is not None and b is not None}
                    whole += [(read.maker, a) for a in range(len(read.maker.space)) if a not in linked]
                    whole += [(node, b) for a, b, size in pairs if a is None and b is not None and size > 1]
                    for a, b in linked.items():
                        self._leaders[self._leader((node, b))] = self._leader((read.maker, a))
        shares: Shares = defaultdict(Fraction)
        for node in self.nodes:
            leaders = [self._leader((node, axis)) for axis in range(len(node.space))]
            for leader, size, tile in zip(leaders, node.space, node.tile):
                shares[leader] = max(
                    shares[leader], Fraction(tile, size) if leaders.count(leader) == 1 else Fraction(1)
                )
        for axis in whole:
            shares[self._leader(axis)] = Fraction(1)
        # Tasks follow the cuts of one op, the one with the most; any other class is left whole.
        options = ({self._leader((node, axis)): None for axis in range(len(node.space))} for node in self.nodes)
        cuts = ({leader: shares[leader] for leader in leaders if shares[leader] < 1} for leaders in options)
        return min(cuts, key=lambda cut: math.prod(cut.values()))

    def _tile(self, shares: Shares) -> Instance:
        loads: dict[object, Part] = {}
        amounts: defaultdict[Unit, float] = defaultdict(float)
        lives: dict[object, list[int]] = {}  # bytes, first step, last step
        scalar, share_of = 0.0, {}
        for step, node in enumerate(self.nodes):
            share = share_of[node] = [shares.get(self._leader((node, axis)), 1) for axis in range(len(node.space))]
            space = tuple(math.ceil(size * portion) for size, portion in zip(node.space, share))
            reads = [(x, _extents(x, share)) for x in self.order.reads[node]]
            for position, (x, extents) in enumerate(reads):
                if x.maker in self.members:
                    lives[x.maker][2] = step
                    continue
                fetches = node.operation.op == "Gather" and position == 0
                key = x.window, extents, fetches and node
                loads[key] = _fetched(x, space, self.operand) if fetches else part(x, extents, self.operand)
                nbytes = 0 if fetches else padded_bytes(x.variable.dtype, extents)
                lives.setdefault(key, [nbytes, step, step])[2] = step
            is_copy = node.operation.op in ("TensorMove", "WriteRows") and len(self.nodes) == 1
            made = sum(padded_bytes(dtype, space) for _, dtype in node.operation.results)
            lives[node] = [0 if is_copy else made, step, step]
            scalar += self._add_work(node, space, reads, amounts)
        stores = []
        for x in self.stores:
            share = share_of[x.node]  # type: ignore[index]
            others = math.prod(portion for axis, portion in enumerate(share) if axis not in x.axes)
            stores.append(part(x, _extents(x, share), self.operand, float(others)))
        changes = sorted(
            change for size, first, last in lives.values() for change in ((first, size), (last + 1, -size))
        )
        peak = max(itertools.accumulate(size for _, size in changes))
        return Instance(tuple(loads.values()), tuple(stores), work(amounts), scalar, peak)

    def _add_work(
        self, node: Node, space: Shape, reads: list[tuple[Access, Shape]], amounts: defaultdict[Unit, float]
    ) -> float:
        """The op runs once for each of its own tiles in the task's share. Returns its scalar operations."""
        operation, counts = node.operation, list(map(ceil_div, space, node.tile))
        operands = [
            (
                x.variable.dtype,
                tuple(size if axis is None else ceil_div(size, counts[axis]) for size, axis in zip(extents, x.axes)),
            )
            for x, extents in reads
        ]
        results = tuple((dtype, tuple(map(ceil_div, space, counts))) for _, dtype in operation.results)
        numbers = [(x.dtype, ()) for x in operation.operands if not isinstance(x, int)]
        if len(operands) + len(numbers) < len(operation.operands):  # an operand is empty, so the result is only filled
            name, operands, numbers = "Fill", [], [(results[0][0], ())]
        else:
            name = operation.op
        each = tile_work(name, tuple(operation.attributes.items()), (*operands, *numbers), results, self.chip)
        for unit, amount in each.vector(1):
            amounts[unit] += amount * math.prod(counts)
        return (each.scalar_operations + 1) * math.prod(counts)

    def _task(self, tile: Instance, tiles: int, count: int) -> Tasks:
        room = self.chip.core.ub_bytes
        chunks = 1 if tile.ub_bytes <= room else ceil_div(2 * tile.ub_bytes, room)
        slots = 2 if tiles * chunks > 1 and 2 * (tile.ub_bytes // chunks) <= room else 1
        inward, outward = (f"in {slots}",), (f"out {slots}",)
        scalar = ((Unit.SCALAR_OPERATION, SCALAR_OPERATIONS_PER_TILE + tile.scalar_operations / chunks),)
        loads, stores = (tuple(_chunk(x, chunks) for x in side) for side in (tile.loads, tile.stores))
        body: Body = (Compute(Pipe.SCALAR, scalar, uses=BUSY),)
        if loads:
            body += (Transfer(Pipe.MTE2, loads, fills=inward, uses=BUSY),)
        if tile.vector:
            share = tuple((unit, amount / chunks) for unit, amount in tile.vector)
            body += (Compute(Pipe.VECTOR, share, fills=outward, uses=(*inward, *BUSY)),)
        if stores:
            held = (*outward, *inward) if slots == 1 else outward if tile.vector else inward
            body += (Transfer(Pipe.MTE3, stores, uses=(*held, *BUSY)),)
        return Tasks(count, loop(tiles * chunks, body), ((Memory.UB, slots * (tile.ub_bytes // chunks)),))


def _extents(access: Access, share: Sequence[Fraction | int]) -> Shape:
    sizes = zip(access.variable.valid, access.axes)
    return tuple(size if axis is None else math.ceil(size * share[axis]) for size, axis in sizes)


def _fetched(table: Access, space: Shape, operand: Operand) -> Part:
    """Only the rows that the indices name are loaded."""
    size = table.variable.dtype.nbytes
    run = math.prod(space[axis] for axis in table.axes[table.axes.index(None) + 1 :] if axis is not None)
    return Part(operand(table), size(math.prod(space)), size(run), size(run) % BLOCK_BYTES == 0)


def _chunk(whole: Part, chunks: int) -> Part:
    nbytes = ceil_div(whole.nbytes, chunks)
    return Part(whole.operand, nbytes, min(nbytes, whole.burst_bytes), whole.aligned)
