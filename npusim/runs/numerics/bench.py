"""A model as the compiler has it just before it chooses dtypes, which can be run with any layers kept wide."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compiler.ir import DType, Graph, Node, Tensor
from compiler.ops import Array
from compiler.ops.sharing import is_view
from compiler.options import Log, Options
from compiler.passes import optimise
from compiler.passes.context import Context
from compiler.passes.dtype_choices import kept_layers
from compiler.passes.precision import lower_precision, widen
from compiler.target import Chip
from npusim.results.closeness import Closeness, closeness
from npusim.runs.numerics.walk import Walk

_SMALL_CONSTANT = 4096
"""Larger ones are weights, which seldom lie out of range and take long to search."""


class Reading(NamedTuple):
    """One result of one node."""

    node: Node
    dtype: DType
    closeness: Closeness


class Comparison(NamedTuple):
    readings: dict[Tensor, Reading]
    """In the order of the graph."""
    error: float
    """That of the worst output."""


class Bench:
    def __init__(self, model: Graph, chip: Chip, options: Options, inputs: Mapping[str, Array]) -> None:
        self.graph, self._inputs = model.copy(), inputs
        self._context = optimise(self.graph, chip, replace(options, dump_passes=None), Log(), until="precision")
        self.graph = self.graph.copy()  # which also makes the names of its nodes unique
        self.kept = kept_layers(self._context)
        """By the user's own choice."""
        self.given: dict[Tensor, Closeness] = {}
        """The inputs and small constants."""
        self.walks = 0
        self._expected: list[Array] = []

    def compare(self, more: Sequence[str] = ()) -> Comparison:
        """Every layer against fp32, with these layers kept too."""
        context = self._copy(())
        widen(context)
        reference, compiled, readings = Walk(context.graph, self._inputs), self._lowered(more), {}
        self.walks += 1
        for node in self.graph.nodes:
            operands, expected = reference.step(reference.nodes[node.name])
            own = compiled.nodes[node.name]
            for x, array in zip(node.inputs, operands):
                if x and array is not None and x not in self.given and _is_given(x):
                    self.given[x] = closeness(array, array)
            for y, stored, found, wanted in zip(node.outputs, own.outputs, compiled.step(own)[1], expected):
                if y.dtype.is_float and not is_view(node):
                    readings[y] = Reading(node, stored.dtype, closeness(found, wanted))
        self._expected = reference.outputs()
        return Comparison(readings, self._error(compiled))

    def error(self, more: Sequence[str]) -> float:
        """That of the worst output, with these layers kept too. It needs an earlier `compare`."""
        compiled = self._lowered(more)
        for node in self.graph.nodes:
            compiled.step(compiled.nodes[node.name])
        return self._error(compiled)

    def _error(self, compiled: Walk) -> float:
        return max(map(_output_error, compiled.outputs(), self._expected), default=0.0)

    def _lowered(self, more: Sequence[str]) -> Walk:
        context = self._copy(more)
        lower_precision(context)
        self.walks += 1
        return Walk(context.graph, self._inputs)

    def _copy(self, more: Sequence[str]) -> Context:
        old = self._context
        context = Context(
            self.graph.copy(), old.chip, replace(old.options, keep_dtype=(*self.kept, *more)), Log(), old.enabled
        )
        context.model_layers = old.model_layers
        return context


def _is_given(x: Tensor) -> bool:
    return not x.producer and x.dtype.is_float and (not x.constant or x.elements <= _SMALL_CONSTANT)


def _output_error(found: Array, expected: Array) -> float:
    """For indices and truth values, the share that differ."""
    if DType.of(expected.dtype).is_float or found.shape != expected.shape or expected.dtype in (np.int8, np.uint8):
        return closeness(found, expected).error
    return float(np.mean(found != expected)) if found.size else 0.0
