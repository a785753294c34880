"""Building a graph op by op."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from compiler.errors import LimitError, ModelError, ShapeError
from compiler.frontends.builder.handle import Handle
from compiler.frontends.builder.literals import operand_constant, to_constant
from compiler.frontends.builder.spelling import find_op, positional_attribute, resolve_attributes, to_dtype
from compiler.ir import Attributes, Constant, Graph, Node, NodeRole, Shape, Tensor, TensorRole
from compiler.ir.constant import Seeded
from compiler.ir.graph import check_node_count
from compiler.ops import OPS, Family, Trait, add_node
from compiler.ops.collectives import is_collective
from compiler.ops.registry import MAX_ELEMENTS

_OPEN: ContextVar[tuple[Builder, ...]] = ContextVar("open_builders", default=())


@dataclass(frozen=True, slots=True)
class _Placement:
    """What the enclosing `with` blocks put on new nodes."""

    layer: str = ""
    stream_label: str | None = None
    core_limit: tuple[int, int] | None = None
    role: NodeRole | None = None
    copy: int | None = None


class Builder:
    """A graph under construction. Inside `with graph:`, ops that have no tensor among their inputs go to it too."""

    def __init__(self, name: str = "graph") -> None:
        self._graph = Graph(name)
        self.info = self._graph.info
        self.info.auto_precision = "keep"
        self._placement = _Placement()
        self._names: dict[str, int] = {}
        self._weights = 0
        self._last_collectives: dict[object, Node] = {}
        self._input_of: dict[Handle, Tensor] = {}
        self._written: dict[Tensor, tuple[Tensor, _Placement]] = {}

    def __enter__(self) -> Builder:
        _OPEN.set((*_OPEN.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _OPEN.set(_OPEN.get()[:-1])

    def has_input(self, name: str) -> bool:
        return name in self._graph.inputs

    @property
    def node_count(self) -> int:
        return len(self._graph)

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any = "fp16",
        *,
        state: bool = False,
        values: tuple[float, float] | None = None,
        role: TensorRole | None = None,
    ) -> Handle:
        """A `state` input stays on the device between runs. Random inputs are drawn from the range `values`."""
        dtype, shape = to_dtype(dtype), _checked_shape(name, shape)
        role = TensorRole.STATE if state else role
        tensor = self._graph.add_input(self._take_name(name, ""), dtype, shape, role=role)
        if self.info.batch is None:
            self.info.batch = shape[0] if shape else 1
        if values is not None:
            low, high = values
            self.info.input_ranges[name] = low, high
        handle = Handle(self, tensor)
        self._input_of[handle] = tensor
        return handle

    def const(self, value: Any, dtype: Any = None, name: str | None = None) -> Handle:
        if isinstance(value, Handle):
            raise ModelError(f"A constant needs numbers, but {value} is a graph tensor; use it as it is.")
        constant = to_constant(value, None if dtype is None else to_dtype(dtype))
        return Handle(self, self._graph.add_constant(self._take_name(name, "Const"), constant))

    def parameter(self, constant: Constant, name: str) -> Handle:
        """A constant that counts among the model's weights."""
        handle = self.const(constant, name=name)
        handle.tensor.role = TensorRole.PARAMETER
        return handle

    def weight(
        self,
        shape: Sequence[int],
        dtype: Any = "fp16",
        *,
        values: tuple[float, float] = (-0.1, 0.1),
        name: str | None = None,
    ) -> Handle:
        """A seeded random constant, uniform in the range `values`, that takes no memory until values are asked for."""
        self._weights += 1
        constant = Constant(to_dtype(dtype), _checked_shape(name or "weight", shape), Seeded(self._weights, *values))
        return Handle(self, self._graph.add_constant(self._take_name(name, "weight"), constant))

    def op(
        self, op: str, /, *inputs: Any, dependencies: Iterable[Handle] = (), node_name: str | None = None, **given: Any
    ) -> Any:
        """Add any op by its IR or CANN name. Returns a handle, or a tuple of them if it has several outputs."""
        definition = find_op(op)
        operands = [item for group in inputs for item in (group if _holds_handles(group) else [group])]
        if len(operands) == 2 and not isinstance(operands[1], Handle) and (key := positional_attribute(definition)):
            given[key] = operands.pop()
        waits = [dependencies] if isinstance(dependencies, Handle) else dependencies
        earlier = [self._tensor(dependency, "A dependency").producer for dependency in waits]
        partners = [item.dtype for item in operands if isinstance(item, Handle)]
        handles = [
            item
            if item is None or isinstance(item, Handle)
            else self.const(operand_constant(item, definition, partners))
            for item in operands
        ]
        tensors = [None if item is None else self._tensor(item, "An input") for item in handles]
        attributes = resolve_attributes(definition, given, [tensor.type if tensor else None for tensor in tensors])
        name = self._take_name(node_name, op)
        mutates = Trait.MUTATES in definition.traits
        if mutates:
            tensors[0] = self._add("TensorMove", tensors[:1], {}, self._take_name(None, "TensorMove")).outputs[0]
        node = self._add(definition.name, tensors, attributes, name)
        for other in filter(None, earlier + self._earlier_collectives(node)):
            self._graph.order(other, node)
        if mutates and handles[0] is not None:
            self.write(handles[0], Handle(self, node.outputs[0]))
        results = tuple(Handle(self, tensor) for tensor in node.outputs)
        return results[0] if len(results) == 1 and definition.name != "Split" else results

    def write(self, target: Handle, value: Handle) -> None:
        """Make `target` stand for `value` from here on. If it is a graph input, its buffer ends up holding that."""
        target.tensor = value.tensor
        if target in self._input_of:
            self._written[self._input_of[target]] = value.tensor, self._placement

    def output(self, /, *unnamed: Handle, **named: Handle) -> None:
        """Declare results. Those without a name are called `output`, `output_1`, ..."""
        outputs = self._graph.outputs
        for name, handle in [*(("", handle) for handle in unnamed), *named.items()]:
            name = name or (f"output_{len(outputs)}" if outputs else "output")
            if name in outputs:
                raise ModelError(f"The graph has two outputs named '{name}'.")
            outputs[name] = self._tensor(handle, "An output")

    @property
    def layer(self) -> str:
        """The name that the enclosing scopes add up to."""
        return self._placement.layer

    def scope(self, name: str, role: NodeRole | None = None) -> AbstractContextManager[None]:
        """Nodes made inside belong to the layer `name`, and have its `role`. Nested scopes are joined by dots."""
        layer = ".".join(filter(None, (self._placement.layer, name)))
        return self._within(layer=layer, role=role or self._placement.role)

    def copy_of_block(self, copy: int | None) -> AbstractContextManager[None]:
        """Nodes made inside belong to this copy of the graph's repeated block. See `GraphInfo.copies`."""
        return self._within(copy=copy)

    def stream(self, label: str) -> AbstractContextManager[None]:
        """Nodes made inside run on the stream with this label."""
        if not str(label).strip():
            raise ModelError("A stream label cannot be blank.")
        return self._within(stream_label=str(label))

    def limit_cores(self, cube: int, vector: int) -> AbstractContextManager[None]:
        """Nodes made inside use at most this many cube and vector cores."""
        if not all(isinstance(count, int) and count > 0 for count in (cube, vector)):
            raise ModelError(f"Core limits must be positive whole numbers, not {cube!r} and {vector!r}.")
        return self._within(core_limit=(cube, vector))

    def wait(self, x: Handle, *dependencies: Handle) -> Handle:
        """`x`, but only once the nodes that make `dependencies` have finished."""
        return self.op("Identity", x, dependencies=dependencies)

    def warn(self, message: str) -> None:
        """Have every run of the graph say this, once."""
        self.info.warn(message)

    def drop_unused(self) -> None:
        """Remove the nodes that no output and no written input depends on."""
        wanted = {*self._graph.outputs.values(), *(value for value, _ in self._written.values())}
        for node in reversed(self._graph.nodes):
            if not node.before and not node.keep and not any(y.uses or y in wanted for y in node.outputs):
                self._graph.remove(node)

    @property
    def graph(self) -> Graph:
        """The IR graph as built so far, with every input that was written in place assigned its last value."""
        return self.finish(copy=True)

    def finish(self, copy: bool = False) -> Graph:
        """As `graph`. Without a `copy`, which a long graph is slow to make, nothing more may be built."""
        if not self._graph.outputs and not self._written and not self._last_collectives:
            raise ModelError(f"The graph '{self._graph.name}' has no output; declare one with graph.output(tensor).")
        if not self._written:
            return self._graph
        graph = self._graph.copy() if copy else self._graph
        twins = {tensor.name: tensor for tensor in graph.tensors()}
        writes = []
        for target, (value, placement) in self._written.items():
            source = twins.get(value.name) or graph.add_constant(value.name, value.constant)  # type: ignore[arg-type]
            writes.append(_place(add_node(graph, "Assign", [twins[target.name], source]), placement))
        for write in writes:
            _finish_reading_first(graph, write)
        graph.sort()
        return graph

    @contextmanager
    def _within(self, **changes: Any) -> Iterator[None]:
        outer, self._placement = self._placement, replace(self._placement, **changes)
        try:
            yield
        finally:
            self._placement = outer

    def _earlier_collectives(self, node: Node) -> list[Node | None]:
        """Ranks pair their collectives by launch order, so those of a stream or a group keep the order as written."""
        if not is_collective(node):
            return []
        node.keep, lines = True, (node.stream_label, node.attributes.get("group", node.attributes.get("peer")))
        earlier = [self._last_collectives.get(line) for line in lines]
        self._last_collectives |= dict.fromkeys(lines, node)
        return earlier

    def _add(self, op: str, inputs: Sequence[Tensor | None], attributes: Attributes, name: str) -> Node:
        check_node_count(len(self._graph) + 1)
        return _place(add_node(self._graph, op, inputs, attributes, name=name), self._placement)

    def _tensor(self, handle: Any, role: str) -> Tensor:
        if not isinstance(handle, Handle):
            raise ModelError(f"{role} must be a graph tensor, not {handle!r:.80}.")
        if handle.builder is not self:
            raise ModelError(f"{role}, {handle}, belongs to another graph.")
        return handle.tensor

    def _take_name(self, explicit: str | None, kind: str) -> str:
        """An explicit name is never adjusted. Others go `Add`, `Add_1`, ... within their scope, skipping taken ones."""
        if explicit is not None and (not isinstance(explicit, str) or not explicit.strip()):
            raise ModelError(f"A name must be text and not blank, but got {explicit!r}.")
        if explicit in self._names:
            raise ModelError(f"The name '{explicit}' is already taken in this graph; choose another.")
        name = stem = explicit or (f"{self._placement.layer}/{kind}" if self._placement.layer else kind)
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 0
        return name


def current_builder(*operands: Any) -> Builder:
    """The graph that the first tensor among `operands` belongs to, else that of the innermost `with graph:`."""
    for group in operands:
        for item in group if isinstance(group, list | tuple) else [group]:
            if isinstance(item, Handle):
                return item.builder
    if not _OPEN.get():
        raise ModelError("There is no graph to add this to; call it inside `with ge.Graph() as graph:`.")
    return _OPEN.get()[-1]


def apply(op: str, /, *inputs: Any, **keywords: Any) -> Any:
    """Add an op to the graph that its inputs belong to."""
    return current_builder(*inputs).op(op, *inputs, **keywords)


def _holds_handles(group: Any) -> bool:
    return isinstance(group, list | tuple) and any(isinstance(item, Handle) for item in group)


def _checked_shape(name: str, shape: Any) -> Shape:
    if not isinstance(shape, Sequence) or not all(isinstance(dim, int | np.integer) and dim >= 0 for dim in shape):
        message = "give sizes of 0 or more, and ge.symbol(name, lower, upper) for one that varies"
        raise ShapeError(f"'{name}' cannot have the shape {shape!r}: {message}.")
    if math.prod(map(int, shape)) > MAX_ELEMENTS:
        raise LimitError(f"The size of '{name}', {list(shape)}, overflows 64 bits.")
    return tuple(dim if isinstance(dim, int) else int(dim) for dim in shape)


def _place(node: Node, placement: _Placement) -> Node:
    node.layers = (placement.layer or node.name,)
    node.stream_label, node.core_limit = placement.stream_label, placement.core_limit
    node.role, node.copy = placement.role, placement.copy
    return node


def _finish_reading_first(graph: Graph, write: Node) -> None:
    """Order whatever reads an input's old value, also through views, before the Assign that overwrites it."""
    aliases = [write.input(0)]
    for alias in aliases:
        late = [(node, position) for node, position in alias.uses if node.op == "Assign" and position == 1]
        if late or graph.is_output(alias):
            # These read it last of all, and two inputs may even swap values, so they get a copy.
            saved = add_node(graph, "TensorMove", [alias], name="TensorMove", like=write).outputs[0]
            graph.outputs.redirect(alias, saved)
            for node, position in late:
                graph.set_input(node, position, saved)
        for node in alias.consumers:
            if OPS[node.op].family is Family.VIEW:
                aliases.append(node.outputs[0])
            elif node is not write and not _feeds(node, write):
                graph.order(node, write)


def _feeds(copy: Node, write: Node) -> bool:
    """Whether the value being written back comes straight from an op on this copy, which orders the two already."""
    maker = write.input(1).producer
    return maker is not None and (maker is copy or copy in maker.predecessors)
