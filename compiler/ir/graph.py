"""The graph: tensors, nodes, data edges and control edges. Every edit keeps producers and uses in step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compiler.errors import LimitError, ModelError
from compiler.ir.constant import Constant
from compiler.ir.dims import Shape
from compiler.ir.dtype import DType
from compiler.ir.info import GraphInfo
from compiler.ir.layout import ND, Layout, storage_shape
from compiler.ir.outputs import Outputs
from compiler.ir.roles import NodeRole, TensorRole

MAX_NODES = 200_000

Attributes = Mapping[str, Any]
"""Values are hashable plain data: None, bool, int (maybe symbolic), float, str, DType, Layout, tuples of those."""


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A value with an origin view (`shape`) and a storage view (`layout`). It is an input, a constant or a result."""

    name: str
    dtype: DType
    shape: Shape
    layout: Layout = ND
    constant: Constant | None = None
    producer: Node | None = None
    uses: dict[tuple[Node, int], None] = field(default_factory=dict)
    """An ordered set of (consumer, input position)."""
    role: TensorRole | None = None

    @property
    def is_state(self) -> bool:
        """Whether it is an input that stays on the device between runs."""
        return self.role is TensorRole.STATE or self.role is TensorRole.KV_CACHE

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def storage_shape(self) -> Shape:
        return storage_shape(self.shape, self.layout)

    @property
    def elements(self) -> int:
        """Elements of the origin view; symbols count at their bound."""
        return int(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        """Bytes in memory, padding included; symbols count at their bound."""
        return self.dtype.nbytes(math.prod(self.shape if self.layout is ND else self.storage_shape))

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    name: str
    op: str
    inputs: list[Tensor | None]
    """None stands for an optional input that is absent. Change it through `Graph.set_input`."""
    outputs: list[Tensor]
    attributes: Attributes = field(default_factory=dict)
    layers: tuple[str, ...] = ()
    """The user's own names for the layers that this node came from."""
    after: dict[Node, None] = field(default_factory=dict)
    """Control edges: nodes that must finish first. Change it through `Graph.order`."""
    before: dict[Node, None] = field(default_factory=dict)
    stream_label: str | None = None
    core_limit: tuple[int, int] | None = None
    """The most cube and vector cores that it may use."""
    keep: bool = False
    """Passes may neither fold nor remove it."""
    role: NodeRole | None = None
    copy: int | None = None
    """In a folded graph, the copy of the repeated block that it belongs to."""

    def twin(self, inputs: list[Tensor | None], outputs: list[Tensor]) -> Node:
        """A node like this one on other tensors, with no control edges."""
        return Node(
            self.name,
            self.op,
            inputs,
            outputs,
            self.attributes,
            self.layers,
            stream_label=self.stream_label,
            core_limit=self.core_limit,
            keep=self.keep,
            role=self.role,
            copy=self.copy,
        )

    def input(self, position: int) -> Tensor:
        """An input that the op requires."""
        tensor = self.optional_input(position)
        if tensor is None:
            raise ModelError(f"Node '{self.name}' ({self.op}) lacks its input {position}.")
        return tensor

    def optional_input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def predecessors(self) -> list[Node]:
        producers = [tensor.producer for tensor in self.inputs if tensor is not None and tensor.producer]
        return list(dict.fromkeys([*producers, *self.after]))

    @property
    def successors(self) -> list[Node]:
        return list(dict.fromkeys([*(node for tensor in self.outputs for node, _ in tensor.uses), *self.before]))

    def __repr__(self) -> str:
        return f"{self.name} ({self.op})"


class Graph:
    """New nodes go to the end; `sort` restores topological order after a rewrite."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: dict[str, Tensor] = {}
        self._outputs = Outputs({})
        self.info = GraphInfo()
        self._nodes: dict[Node, None] = {}
        self._touched: dict[Node, None] = {}
        self._node_names = _Names()
        self._tensor_names = _Names()

    @property
    def outputs(self) -> Outputs:
        """By the names that the model promised, which outlive the tensors that passes replace."""
        return self._outputs

    @outputs.setter
    def outputs(self, tensors: Mapping[str, Tensor]) -> None:
        self._outputs = Outputs(tensors)

    @property
    def nodes(self) -> list[Node]:
        """A snapshot, so the graph may be edited while iterating."""
        return list(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def tensors(self) -> Iterator[Tensor]:
        """Every tensor in use, once."""
        of_nodes = [tensor for node in self._nodes for tensor in node.inputs + node.outputs if tensor is not None]
        return iter(dict.fromkeys([*self.inputs.values(), *of_nodes, *self.outputs.values()]))

    def is_output(self, tensor: Tensor) -> bool:
        return self._outputs.holds(tensor)

    def new_tensor(self, name: str, dtype: DType, shape: Shape, layout: Layout = ND) -> Tensor:
        return Tensor(self._tensor_names.take(name), dtype, tuple(shape), layout)

    def twin(self, tensor: Tensor) -> Tensor:
        """A tensor of this graph that is like one of another, but has no producer and no uses yet."""
        twin = self.new_tensor(tensor.name, tensor.dtype, tensor.shape, tensor.layout)
        twin.constant, twin.role = tensor.constant, tensor.role
        return twin

    def add_input(
        self, name: str, dtype: DType, shape: Shape, layout: Layout = ND, role: TensorRole | None = None
    ) -> Tensor:
        if name in self.inputs:
            raise ModelError(f"The graph has two inputs named '{name}'.")
        self.inputs[name] = self.new_tensor(name, dtype, shape, layout)
        self.inputs[name].role = role
        return self.inputs[name]

    def add_constant(self, name: str, constant: Constant, layout: Layout = ND) -> Tensor:
        tensor = self.new_tensor(name, constant.dtype, constant.shape, layout)
        tensor.constant = constant
        return tensor

    def append(self, node: Node) -> Node:
        """Adopt a node whose outputs exist, making its name unique. `compiler.ops.add_node` also infers them."""
        node.name = self._node_names.take(node.name)
        self._nodes[node] = self._touched[node] = None
        for position, tensor in enumerate(node.inputs):
            if tensor is not None:
                tensor.uses[node, position] = None
        for tensor in node.outputs:
            tensor.producer = node
        return node

    def remove(self, node: Node) -> None:
        """Drop a node and its edges. Call `move_control_edges` first if its ordering must survive."""
        del self._nodes[node]
        self._touched[node] = None
        for position in range(len(node.inputs)):
            self.set_input(node, position, None)
        for other in node.after:
            del other.before[node]
        for other in node.before:
            del other.after[node]
        node.after, node.before = {}, {}

    def set_input(self, node: Node, position: int, tensor: Tensor | None) -> None:
        node.inputs += [None] * (position + 1 - len(node.inputs))
        if (old := node.inputs[position]) is not None:
            del old.uses[node, position]
        node.inputs[position] = tensor
        self._touched[node] = None
        if tensor is not None:
            tensor.uses[node, position] = None

    def replace_uses(self, old: Tensor, new: Tensor) -> None:
        """Make every reader of `old`, graph outputs too, read `new`; the producer of `new` keeps reading `old`."""
        for node, position in list(old.uses):
            if node is not new.producer:
                self.set_input(node, position, new)
        self._outputs.redirect(old, new)

    def order(self, first: Node, then: Node) -> None:
        """Add a control edge."""
        if first is not then:
            then.after[first] = None
            first.before[then] = self._touched[then] = None

    def move_control_edges(self, old_nodes: Sequence[Node], new: Node) -> None:
        """Give `new` the control edges between `old_nodes` and the rest of the graph."""
        for old in old_nodes:
            for other in [node for node in old.after if node not in old_nodes]:
                self.order(other, new)
            for other in [node for node in old.before if node not in old_nodes]:
                self.order(new, other)

    def take_touched(self) -> list[Node]:
        """The nodes added, rewired or removed since the last call."""
        touched, self._touched = self._touched, {}
        return list(touched)

    def sort(self) -> None:
        """Order the nodes depth-first from the outputs, so that a value is made shortly before it is needed."""
        producers = [tensor.producer for tensor in self.outputs.values() if tensor.producer]
        self._nodes = dict.fromkeys(_depth_first([*producers, *self._nodes]))

    def reorder(self, nodes: Iterable[Node]) -> None:
        """List the nodes in this order, which must be topological and have them all."""
        self._nodes = dict.fromkeys(nodes)

    def copy(self) -> Graph:
        """A graph that can be edited without touching this one. Names are kept and constants shared."""
        graph = Graph(self.name)
        twins = {tensor: graph.twin(tensor) for tensor in self.tensors()}
        nodes = {}
        for old in self._nodes:
            inputs = [tensor and twins[tensor] for tensor in old.inputs]
            nodes[old] = graph.append(old.twin(inputs, [twins[tensor] for tensor in old.outputs]))
        for old, new in nodes.items():
            for other in old.after:
                graph.order(nodes[other], new)
        graph.inputs = {name: twins[tensor] for name, tensor in self.inputs.items()}
        graph.outputs = {name: twins[tensor] for name, tensor in self.outputs.items()}
        graph.info = self.info.copy()
        return graph


def check_node_count(count: int) -> None:
    """Frontends call this as soon as they know that a model will have so many nodes."""
    if count > MAX_NODES:
        raise LimitError(
            f"With functions and loops expanded, the model is over the limit of {MAX_NODES:,} nodes. "
            "Time one of its repeated blocks, or shorten its loops."
        )


class _Names:
    """Hands out `name`, `name_1`, `name_2`, ... skipping those taken."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


def _depth_first(roots: Iterable[Node]) -> Iterator[Node]:
    finished: dict[Node, bool] = {}
    for root in roots:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, iter(root.predecessors))]
        while stack:
            node, pending = stack[-1]
            for other in pending:
                if other not in finished:
                    finished[other] = False
                    stack.append((other, iter(other.predecessors)))
                    break
                if not finished[other]:
                    raise ModelError(f"The graph has a cycle through nodes '{other.name}' and '{node.name}'.")
            else:
                finished[node] = True
                stack.pop()
                yield node
