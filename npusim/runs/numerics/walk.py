"""A graph's values, node by node, with no device. Formats and fusion do not change them, so they are a plan's too."""

from collections import Counter
from collections.abc import Mapping

from compiler.ir import Graph, Node, Tensor
from compiler.ir.casting import convert
from compiler.ops import Array
from compiler.ops.constants import materialise
from compiler.plan.sizes import learn_sizes
from npusim.host.values.nodes import NodeValues


class Walk:
    """Graphs that differ only in their dtypes and casts can be walked in step, by the names of their other nodes."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Array]) -> None:
        self.graph, self._values = graph, NodeValues()
        self.nodes = {node.name: node for node in graph.nodes}
        self._arrays = {x: convert(inputs[name], x.dtype.numpy) for name, x in graph.inputs.items()}
        self._reads_left = Counter(x for node in graph.nodes for x in node.operands) + Counter(graph.outputs.values())
        for name, x in graph.inputs.items():
            learn_sizes(x.shape, inputs[name].shape, self._values.sizes)

    def step(self, node: Node) -> tuple[list[Array | None], list[Array]]:
        """Its operands and its results."""
        operands = [self._read(x) if x else None for x in node.inputs]
        results = self._values.results(node, operands)
        self._arrays.update((y, array) for y, array in zip(node.outputs, results) if self._reads_left[y])
        return operands, results

    def outputs(self) -> list[Array]:
        return [self._read(y) for y in self.graph.outputs.values()]

    def _read(self, x: Tensor) -> Array:
        if x not in self._arrays:
            if x.producer:  # a cast
                self.step(x.producer)
            elif x.constant:
                self._arrays[x] = materialise(x.constant, self._values.sizes)
        self._reads_left[x] -= 1
        return self._arrays[x] if self._reads_left[x] else self._arrays.pop(x)
