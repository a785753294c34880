"""Patterns: trees of ops over named tensors, matched upwards from a result, with backtracking."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from compiler.errors import ModelError, OptionError
from compiler.ir import DType, Node, Symbolic, Tensor
from compiler.ir.constant import Derived, Dims
from compiler.ir.dims import symbols_in
from compiler.ops import Array, Trait, lookup
from compiler.ops.constants import materialise

_MOST_EVALUATED_STEPS = 64

Bindings = dict[Any, Tensor]
"""Tensors by the name that the pattern gave them. Each matched node is a key too, for its first result."""


class Pattern:
    roots: tuple[str, ...] = ()
    """The ops whose result it can match."""
    ops: tuple[str, ...] = ()
    """Every op that it names."""

    def bind(self, candidate: Tensor, bound: Bindings) -> Iterator[Bindings]:
        """Each way in which `candidate` matches, as `bound` extended."""
        raise NotImplementedError


class _Leaf(Pattern):
    def __init__(self, name: str | None, accepts: Callable[[Tensor], bool]) -> None:
        self.name, self.accepts = name, accepts

    def bind(self, candidate: Tensor, bound: Bindings) -> Iterator[Bindings]:
        if bound.get(self.name, candidate) is candidate and self.accepts(candidate):
            yield {**bound, self.name: candidate} if self.name else bound


class _Op(Pattern):
    def __init__(self, types: tuple[str, ...], inputs: tuple[Pattern, ...], name: str | None, wanted: Any) -> None:
        self.roots, self.inputs, self.name, self.wanted = types, inputs, name, wanted
        self.ops = tuple(dict.fromkeys([*types, *(type_ for pattern in inputs for type_ in pattern.ops)]))

    def bind(self, candidate: Tensor, bound: Bindings) -> Iterator[Bindings]:
        node = candidate.producer
        if not node or node.op not in self.roots or node.outputs[0] is not candidate:
            return
        if bound.get(self.name, candidate) is not candidate:
            return
        if any(node.attributes.get(key) != value for key, value in self.wanted.items()):
            return
        bound = {**bound, node: candidate, **({self.name: candidate} if self.name else {})}
        yield from _bind_all(self.inputs, node.inputs, bound)
        if len(node.inputs) == 2 and Trait.COMMUTATIVE in lookup(node.op).traits:
            yield from _bind_all(self.inputs, node.inputs[::-1], bound)


class _Either(Pattern):
    def __init__(self, choices: tuple[Pattern, ...]) -> None:
        self.choices = choices
        self.roots = tuple(dict.fromkeys(root for choice in choices for root in choice.roots))
        self.ops = tuple(dict.fromkeys(type_ for choice in choices for type_ in choice.ops))

    def bind(self, candidate: Tensor, bound: Bindings) -> Iterator[Bindings]:
        for choice in self.choices:
            yield from choice.bind(candidate, bound)


def _bind_all(patterns: tuple[Pattern, ...], tensors: list[Tensor | None], bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
    elif tensors and tensors[0]:
        for extended in patterns[0].bind(tensors[0], bound):
            yield from _bind_all(patterns[1:], tensors[1:], extended)


def tensor(name: str) -> Pattern:
    """Any tensor. A name that occurs twice in a pattern stands for the same tensor."""
    return _Leaf(name, lambda _: True)


def constant(name: str | None = None, value: float | None = None) -> Pattern:
    """Any constant or, given `value`, a single number that equals it as nearly as its dtype allows."""

    def accepts(candidate: Tensor) -> bool:
        if value is None:
            return candidate.constant is not None
        number, tolerance = scalar_value(candidate), 4e-3 if candidate.dtype.bits <= 16 else 1e-4
        return number is not None and math.isclose(number, value, rel_tol=tolerance)

    return _Leaf(name, accepts)


def scalar(name: str) -> Pattern:
    """A constant that is a single known number."""
    return _Leaf(name, lambda candidate: scalar_value(candidate) is not None)


def op(type: str | tuple[str, ...], *inputs: Pattern, name: str | None = None, **attributes: Any) -> Pattern:
    """The first result of a node of this type, with these attributes, whose leading inputs match `inputs`.

    The inputs of a commutative op match in either order.
    """
    if not all(isinstance(pattern, Pattern) for pattern in inputs):
        raise OptionError(f"The inputs of op({type!r}) must be patterns, such as tensor('x') or constant(value=1).")
    return _Op((type,) if isinstance(type, str) else type, inputs, name, attributes)


def either(*choices: Pattern) -> Pattern:
    """The first of these that lets the whole pattern match."""
    return _Either(choices)


def matched_nodes(bound: Bindings) -> list[Node]:
    """Producers before their readers, roughly; the root is last."""
    return [key for key in reversed(bound) if isinstance(key, Node)]


def known_values(candidate: Tensor, most_elements: int) -> Array | None:
    """The values of a constant, if they are present, few, and the same for every size of a dynamic shape."""
    if candidate.constant is None or candidate.elements > most_elements:
        return None
    pending = [candidate.constant]
    for source in pending:
        recipe = source.recipe
        symbolic = isinstance(recipe, Dims) or any(isinstance(dim, Symbolic) for dim in source.shape)
        if symbolic or math.prod(source.shape) > max(most_elements, 1024) or len(pending) > _MOST_EVALUATED_STEPS:
            return None
        if isinstance(recipe, Derived):
            if symbols_in(recipe.attributes):
                return None
            pending += filter(None, recipe.inputs)
    try:
        return materialise(candidate.constant)
    except ModelError:
        return None


def scalar_value(candidate: Tensor) -> float | None:
    recipe = candidate.constant and candidate.constant.recipe
    if candidate.dtype is DType.BF16 and isinstance(recipe, Derived) and recipe.op == "Cast":
        candidate = dataclasses.replace(candidate, constant=recipe.inputs[0])  # spares the slow import of ml_dtypes
    values = known_values(candidate, 1)
    return float(values.reshape(())) if values is not None and values.size else None
