"""From a trace to its tile graph. Views and reshapes only rename memory, so they become part of their readers."""

from collections.abc import Sequence

from compiler.ir import DType, Shape, ceil_div
from compiler.tile.analysis.dataflow import Access, Dataflow, Node, Storage, Variable, row_major
from compiler.tile.analysis.trips import RangeWalker
from compiler.tile.errors import Place
from compiler.tile.footprint import padded_bytes
from compiler.tile.ranges import Interval, Value, outermost
from compiler.tile.statements import Axes, Declare, Fetch, Operation, Reshape, Trace, View, Write, WriteRows
from compiler.tile.walker import assembled_valid, axis_groups, operation_valid, shown

COPY_TILE_BYTES = 32 * 1024
"""For a copy without a tile shape."""


def unfold(trace: Trace) -> Dataflow:
    unfolder = _Unfolder(trace)
    for x in trace.parameters:
        unfolder.variables[x.number] = _whole(Storage(x.name, x.dtype, x.shape, trace.place, parameter=x))
    unfolder.run(trace.body)
    return unfolder.flow


class _Unfolder(RangeWalker):
    def on_declare(self, declare: Declare) -> None:
        storage = Storage(declare.name, declare.dtype, declare.shape, declare.place, self.counters, is_declared=True)
        self.variables[declare.result] = _whole(storage)

    def on_view(self, view: View) -> None:
        x = self.variables[view.source]
        offsets, valid = self.window(view, x.shape, x.valid)
        if view.valid is not None and (axis := self.overhang(offsets, valid, x.shape)) is not None:
            message = (
                f"read out of bounds: a valid shape of {list(valid)} at {list(map(shown, offsets))} leaves "
                f"a tensor of shape {list(x.shape)} on axis {axis}"
            )
            self.flow.overruns.append(self.error(message, view.place, "Limit it: (size - offset).min(tile)."))
        kept = [at == 0 and size == full for at, size, full in zip(offsets, view.shape, x.shape)]
        window = x._replace(
            shape=view.shape,
            valid=valid,
            base=x.base if x.cover else _address(x, offsets),
            axes=tuple(axis if keep else None for axis, keep in zip(x.axes, kept)),
            seen_at=len(self.flow.accesses) if x.seen_at is None else x.seen_at,
            is_exact=not x.cover,
        )
        self._define(view.result, window, view.place)

    def on_reshape(self, reshape: Reshape) -> None:
        x = self.variables[reshape.source]
        valid, strides, axes = self.reshaped_valid(reshape, x.shape, x.valid), None, [None] * len(reshape.shape)
        if reshape.dtype.bits == x.dtype.bits:
            groups = axis_groups(x.shape, reshape.shape)
            strides, leaders = _reshaped_strides(x, reshape.shape, groups), {new[0]: old[0] for old, new in groups}
            axes = [x.axes[leaders[axis]] if axis in leaders and x.axes else None for axis in range(len(axes))]  # type: ignore[misc]
        cover = x.cover or (None if strides else tuple(zip(x.valid, x.strides)))
        result = x._replace(dtype=reshape.dtype, shape=reshape.shape, valid=valid, axes=tuple(axes), cover=cover)
        result = result._replace(strides=strides or row_major(reshape.shape))
        if reshape.shares and reshape.source in self.written:
            self.variables[reshape.result] = result._replace(maker=None)
        else:
            self._define(reshape.result, result, reshape.place)

    def on_fetch(self, fetch: Fetch) -> None:
        x, index = self.variables[fetch.source], [self.value(at) for at in fetch.index]
        self.require_inside(index, x.shape, fetch.place)
        address, parameter = _address(x, index), x.storage.parameter
        element = x._replace(valid=(1,) * len(index), base=x.base if x.cover else address, maker=None)
        self._access(element._replace(is_exact=not x.cover), None, (), fetch.place)
        self.flow.uses_data = True
        if parameter is None or parameter.table is None or x.cover:
            self.integers[fetch.result] = Interval()
        elif isinstance(address, int) and 0 <= address < len(parameter.table):
            self.integers[fetch.result] = parameter.table[address]
        else:
            self.integers[fetch.result] = Interval(awaits=outermost(address))

    def on_operation(self, operation: Operation) -> None:
        operands = [self.variables[x] if isinstance(x, int) else None for x in operation.operands]
        valid, reads = operation_valid(operation, [(x.shape, x.valid) if x else ((), ()) for x in operands])
        inputs = [(x._replace(valid=read), axes) for x, read, axes in zip(operands, reads, operation.axes) if x]
        tile = operation.tile
        if "keepdims" in operation.settings and all(valid):  # each tile is folded alone, and then their results
            (axis,) = operation.settings["axes"]
            tile = (*tile[:axis], 1, *tile[axis + 1 :])
            if (parts := ceil_div(reads[0][axis], operation.tile[axis])) > 1:
                space = (*valid[:axis], parts, *valid[axis + 1 :])
                partial = self._result(
                    self._node(operation, space, tile, inputs), inputs[0][0].dtype, space, space, operation.place
                )
                inputs = [(partial, operation.axes[0])]
        node = self._node(operation, valid, tile, inputs)
        for number, dtype in operation.results:
            self.variables[number] = self._result(node, dtype, operation.shape, valid, operation.place)

    def on_write(self, write: Write) -> None:
        target, x = self.variables[write.target], self.variables[write.source]
        offsets = [self.value(at) for at in write.offsets] if write.offsets else [0] * len(target.shape)
        self.require_fit(offsets, x.valid, target.storage.name, target.shape, write.place)
        node, axes = self._maker(x), x.axes
        self.flow.passed_on.add(x.storage)
        if node is None:
            node, axes = self._copy("TensorMove", [x], write.tile, write.place), tuple(range(len(x.shape)))
        part = target._replace(shape=x.shape, valid=x.valid, base=_address(target, offsets))
        if node:
            access = self._access(part, node, axes, write.place, writes=True)
            access.parallel, access.adds = write.parallel, write.adds
        self._forget_maker(target.storage)
        if write.offsets is None and x.shape == target.shape:
            valid = target.valid if target.storage.parameter else x.valid
            self.variables[write.target] = target._replace(valid=valid, maker=node, axes=axes)
        elif not target.storage.parameter and target.shape == target.storage.shape:
            valid = assembled_valid(target.shape, target.valid, offsets, x.shape, x.valid)
            self.variables[write.target] = target._replace(valid=valid, maker=None)

    def on_writerows(self, write: WriteRows) -> None:
        target, x, index = (self.variables[number] for number in (write.target, write.source, write.index))
        if node := self._copy("WriteRows", [x, index], write.tile, write.place, (write.along or (0,))[0]):
            apart = tuple(
                stride * 2 if axis < len(x.shape) - 1 else 1 for axis, stride in enumerate(row_major(x.shape))
            )
            rows = target._replace(shape=x.shape, valid=x.valid, base=Interval(), strides=apart)
            self._access(rows, node, tuple(range(len(x.shape))), write.place, writes=True)
        self._forget_maker(target.storage)

    def _forget_maker(self, storage: Storage) -> None:
        """After a write, no name for this memory stands for one node's result any more."""
        for number in self.written & self.variables.keys():
            if (x := self.variables[number]).storage is storage:
                self.variables[number] = x._replace(maker=None)

    def _define(self, number: int, x: Variable, place: Place) -> None:
        """A window that the kernel writes to is a copy."""
        if number in self.written:
            x = self._result(self._copy("TensorMove", [x], (), place), x.dtype, x.shape, x.valid, place)
        self.variables[number] = x

    def _maker(self, x: Variable) -> Node | None:
        return x.maker if x.maker and x.maker.segment == self.segment else None

    def _access(self, x: Variable, node: Node | None, axes: Axes, place: Place, writes: bool = False) -> Access:
        order = len(self.flow.accesses) if writes or x.seen_at is None else x.seen_at
        access = Access(x, node, axes, writes, order, self.counters, place, None if writes else self._maker(x))
        if all(x.valid):
            self.flow.accesses.append(access)
        return access

    def _node(
        self, operation: Operation, space: Shape, tile: Shape, inputs: Sequence[tuple[Variable, Axes]]
    ) -> Node | None:
        if not all(space):
            return None
        pack = self.loops[-1].pack if self.loops else 1
        node = Node(len(self.flow.nodes), self.segment, self.counters, pack, operation, space, tile)
        self.flow.nodes.append(node)
        for x, axes in inputs:
            self._access(x, node, axes, operation.place)
        return node

    def _result(self, node: Node | None, dtype: DType, shape: Shape, valid: Shape, place: Place) -> Variable:
        x = _whole(Storage("a local tensor", dtype, shape, place, self.counters))
        x = x._replace(valid=valid, maker=node, axes=tuple(range(len(shape))))
        self._access(x, node, x.axes, place, writes=True)
        return x

    def _copy(self, op: str, sources: Sequence[Variable], tile: Shape, place: Place, indexed: int = 0) -> Node | None:
        x = sources[0]
        tile_bytes = padded_bytes(x.dtype, list(map(min, x.shape, tile))) if tile else 0
        axes = [tuple(range(len(x.shape))), *((indexed, *(None for _ in other.shape[1:])) for other in sources[1:])]
        operation = Operation(place, op, {}, (), (), ((0, x.dtype),), x.shape, tile or _copy_tile(x), tile_bytes)
        return self._node(operation, x.valid, operation.tile, list(zip(sources, axes)))


def _whole(storage: Storage) -> Variable:
    return Variable(storage, storage.dtype, storage.shape, storage.shape, 0, row_major(storage.shape))


def _address(x: Variable, index: Sequence[Value]) -> Value:
    address = x.base
    for at, stride in zip(index, x.strides):
        address = address + at * stride
    return address


def _reshaped_strides(x: Variable, shape: Shape, groups: list[tuple[list[int], list[int]]]) -> Shape | None:
    """None if axes that it merges do not follow each other in memory."""
    strides = [1] * len(shape)
    for old, new in groups:
        if any(x.strides[a] != x.strides[b] * x.shape[b] for a, b in zip(old, old[1:])):  # noqa: RUF007
            return None
        for axis, stride in zip(new, row_major(tuple(shape[axis] for axis in new))):
            strides[axis] = stride * x.strides[old[-1]]
    return tuple(strides)


def _copy_tile(x: Variable) -> Shape:
    tile, room = [], COPY_TILE_BYTES * 8 // x.dtype.bits
    for size in reversed(x.shape):
        tile.append(max(1, min(size, room)))
        room //= tile[-1]
    return tuple(reversed(tile))
