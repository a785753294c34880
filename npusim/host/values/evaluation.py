"""What a plan's tasks do to memory. A task reads at its simulated start, and writes at its end."""

from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np

from compiler.ir import Tensor
from compiler.ir.casting import convert
from compiler.ir.dims import bind
from compiler.kernels.kernel import Subgraph
from compiler.ops import Array
from compiler.ops.constants import materialise
from compiler.plan.actions import state_tensors
from compiler.plan.aliases import is_view, mutates, needs_stride, whole_and_pieces
from compiler.plan.plan import CopyTask, KernelTask, RankPlan
from compiler.plan.sizes import depends_on_sizes
from compiler.timing.l2 import Span
from npusim.host.values.memory import Memory
from npusim.host.values.nodes import NodeValues
from npusim.host.values.storage import pack, stored_bytes, unpack

Callback = Callable[[], None]


class PlanValues:
    """One run's values. `inputs` are the host's arrays."""

    def __init__(self, plan: RankPlan, memory: Memory, spans: Mapping[str, Span], inputs: Mapping[str, Array]) -> None:
        self._graph = plan.graph
        self._subgraphs = plan.subgraphs()
        self._memory = memory
        self._spans = spans
        self._inputs = inputs
        self._copied: dict[str, Array] = {}
        self.nodes = NodeValues()
        self._sizes, self._shapes = self.nodes.sizes, self.nodes.shapes
        """A tensor with a data-dependent size is stored densely at its real shape."""
        self._late: set[str] = set()
        joins = {entry.node for entry in plan.elided if entry.op in ("Concat", "Split")}
        self._pieces = dict(whole_and_pieces(n) for n in plan.graph.nodes if n.name in joins and needs_stride(n))
        """Tensors that are held as their runs of channels, one after another."""

    def load_weights(self, names: Container[str] | None = None) -> None:
        for tensor in self._graph.tensors():
            if tensor.constant and tensor.name in self._spans and (names is None or tensor.name in names):
                self.write(tensor, materialise(tensor.constant))

    def reload_when_started(self, names: Iterable[str]) -> None:
        """Have the run's first kernel find these weights written anew: another run may be using them until then."""
        self._late = set(names)

    def load_state(self) -> None:
        state = state_tensors(self._graph)
        for name, tensor in self._graph.inputs.items():
            if tensor in state and name in self._inputs:
                self.write(tensor, self._inputs[name])

    def callbacks(self, task: KernelTask | CopyTask) -> tuple[Callback | None, Callback | None]:
        """What to call when the task starts, and when it ends."""
        if isinstance(task, CopyTask):
            if task.to_device:
                return None, lambda: self.write(self._graph.inputs[task.name], self._inputs[task.name])
            return lambda: self._copied.update({task.name: self.read(self._graph.outputs[task.name]).copy()}), None
        pending: dict[str, Array] = {}

        def start() -> None:
            if self._late:
                self.load_weights(self._late)
                self._late = set()
            pending.update(self._evaluate(self._subgraphs[task.name]))

        def end() -> None:
            for name in task.outputs:
                self._memory.write(self._spans[name].address, pending.pop(name))

        return start, end

    def outputs(self) -> dict[str, Array]:
        """What the copies brought back, and the present values of outputs that stay on the device."""
        return {
            name: self._copied[name] if name in self._copied else self.read(tensor).copy()
            for name, tensor in self._graph.outputs.items()
        }

    def read(self, tensor: Tensor) -> Array:
        if self._sizes and tensor.constant and depends_on_sizes(tensor.constant):
            return materialise(tensor.constant, self._sizes)
        if tensor in self._pieces and tensor.elements:
            return np.concatenate([self.read(piece) for piece in self._pieces[tensor]], 1)
        shape = self._shapes[tensor] if tensor in self._shapes else bind(tensor.shape, self._sizes)
        data = self._memory.view(self._spans[tensor.name].address, stored_bytes(tensor.dtype, shape, tensor.layout))
        return unpack(data, tensor.dtype, shape, tensor.layout)

    def write(self, tensor: Tensor, array: Array) -> None:
        self._memory.write(self._spans[tensor.name].address, pack(convert(array, tensor.dtype.numpy), tensor.layout))

    def _evaluate(self, subgraph: Subgraph) -> dict[str, Array]:
        """The bytes of each output, in memory of their own."""
        arrays = {tensor: self.read(tensor) for tensor in subgraph.inputs}
        homes: dict[Tensor, object] = {tensor: self._spans[tensor.name] for tensor in subgraph.inputs}
        for node in subgraph.nodes:
            arrays.update(zip(node.outputs, self.nodes.results(node, [arrays[x] if x else None for x in node.inputs])))
            if is_view(node) or mutates(node):
                homes[node.outputs[0]] = home = homes.setdefault(node.input(0), node.input(0))
            if mutates(node) and len(subgraph.nodes) > 1:  # later nodes see the write through every name for its bytes
                data = pack(arrays[node.outputs[0]], node.outputs[0].layout)
                for x in (tensor for tensor, place in homes.items() if place == home):
                    arrays[x] = unpack(data, x.dtype, arrays[x].shape, x.layout)
        return {tensor.name: self._bytes(tensor, arrays[tensor]) for tensor in subgraph.outputs}

    def _bytes(self, tensor: Tensor, array: Array) -> Array:
        ends = np.cumsum([piece.shape[1] for piece in self._pieces.get(tensor, ())])
        return np.concatenate(
            [pack(part, tensor.layout) for part in (np.split(array, ends[:-1], 1) if ends.size else [array])]
        )
