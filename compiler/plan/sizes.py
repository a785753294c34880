"""Finding the sizes of symbols from real shapes, and putting them into a graph."""

import bisect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from compiler.errors import ShapeError
from compiler.ir import Constant, Graph, Shape, Symbolic, symbol
from compiler.ir.constant import Derived, Dims
from compiler.ir.dims import Atom, Polynomial, bind, dim_max, dim_min, symbols_in
from compiler.ir.info import Part
from compiler.ops import infer
from compiler.ops.constants import sources

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: operator.floordiv(a, b) if b != 0 else 0,
    "min": dim_min,
    "max": dim_max,
}


def learn_sizes(shape: Shape, actual: Shape, sizes: dict[str, int]) -> None:
    """Add to `sizes` each symbol that is the only unknown of a dimension, at the least size that gives `actual`."""
    for dim, size in zip(shape, actual):
        unknown = {name: limits for name, limits in symbols_in(dim).items() if name not in sizes}
        if len(unknown) == 1:
            ((name, (lower, upper)),) = unknown.items()
            steps = bisect.bisect_left(range(lower, upper), size, key=lambda x: bind(dim, {**sizes, name: x}))
            sizes[name] = lower + steps


def depends_on_sizes(constant: Constant) -> bool:
    """Whether its shape or its values change with a symbol."""
    return any(
        symbols_in((x.shape, getattr(x.recipe, "values", ()), getattr(x.recipe, "attributes", ())))
        for x in sources(constant)
    )


def bind_graph(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """A copy with these symbols replaced. Others, whose sizes depend on data, stay."""

    @cache
    def polynomial(terms: Polynomial) -> int:
        return sum(coefficient * math.prod(map(atom, factors)) for factors, coefficient in terms)

    def atom(parts: Atom) -> int:
        if parts[0] == "symbol":
            return sizes[parts[1]] if parts[1] in sizes else symbol(*parts[1:])
        return _OPERATORS[parts[0]](polynomial(parts[1]), polynomial(parts[2]))

    def bound(value: Any) -> Any:
        if isinstance(value, Symbolic):
            return polynomial(value.terms)
        if isinstance(value, dict):
            return {key: bound(item) for key, item in value.items()}
        return tuple(map(bound, value)) if type(value) is tuple else value

    constants: dict[int, Constant] = {}

    def bound_constant(constant: Constant) -> Constant:
        for source in () if id(constant) in constants else sources(constant):
            recipe = source.recipe
            if isinstance(recipe, Dims):
                recipe = Dims(bound(recipe.values))
            elif isinstance(recipe, Derived):
                inputs = tuple(x and constants[id(x)] for x in recipe.inputs)
                recipe = replace(recipe, inputs=inputs, attributes=bound(dict(recipe.attributes)))
            constants.setdefault(id(source), Constant(source.dtype, bound(source.shape), recipe))
        return constants[id(constant)]

    result = graph.copy()
    info = result.info
    info.batch, info.tokens, info.context_tokens = bound((info.batch, info.tokens, info.context_tokens))
    info.input_ranges = bound(info.input_ranges)
    info.input_parts = {name: Part(part.axis, bound(part.runs)) for name, part in info.input_parts.items()}
    for tensor in result.tensors():
        tensor.shape = bound(tensor.shape)
        tensor.constant = tensor.constant and bound_constant(tensor.constant)
    for node in result.nodes:
        node.attributes = bound(dict(node.attributes))
    _check_shapes(result)
    return result


def _check_shapes(graph: Graph) -> None:
    """Sizes that each lie in their range may still not suit each other, or a window."""
    for node in graph.nodes:
        try:
            types = infer(node.op, node.attributes, [x.type if x else None for x in node.inputs])
            for tensor, (_, shape) in zip(node.outputs, types):
                if shape != tensor.shape and not symbols_in((shape, tensor.shape)):
                    raise ShapeError(f"it gives {list(shape)}, where its ranges promised {list(tensor.shape)}.")
        except ShapeError as error:
            shapes = ", ".join(f"{name}: {list(tensor.shape)}" for name, tensor in graph.inputs.items())
            raise ShapeError(
                f"The input shapes ({shapes}) do not suit node '{node.name}' ({node.op}) with inputs "
                f"{node.operands}: {error} Give sizes that agree with each other."
            ) from None
