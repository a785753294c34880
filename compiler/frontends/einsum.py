"""Einstein summation as transposes, reductions and matrix products, taking the operands from left to right."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.errors import ShapeError
from compiler.ir import Shape, Tensor
from compiler.ops.rules import broadcast

Emit = Callable[..., Tensor]
"""`emit(op, *inputs, **attributes)` adds a node and returns its result."""


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def sizes(self, labels: str) -> Shape:
        return tuple(self.tensor.shape[self.labels.index(label)] for label in labels)


def einsum(emit: Emit, equation: str, operands: Sequence[Tensor]) -> Tensor:
    inputs, output = _parse(equation, [len(x.shape) for x in operands])
    terms = [_without_repeats(emit, _Term(*pair)) for pair in zip(operands, inputs)]
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        result = _contract(emit, result, term, output + "".join(inputs[position:]))
    return _arranged(emit, _summed(emit, result, output), output)


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's labels and the result's. The axes of an ellipsis get labels of their own, which sort first."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, right))
    fits = len(terms) == len(ranks) and all(n == 0 or (n > 0 and "..." in term) for term, n in zip(terms, spans))
    if not (well_formed and fits and set(right) <= set(left + ".")):
        raise ShapeError(f"The equation '{equation}' does not suit operands of ranks {ranks}.")
    dots = "".join(map(chr, range(max(spans))))
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spans)], right.replace("...", dots)


def _reshaped(emit: Emit, x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else emit("Reshape", x, shape=shape)


def _arranged(emit: Emit, term: _Term, labels: str) -> Tensor:
    if labels == term.labels:
        return term.tensor
    return emit("Transpose", term.tensor, perm=tuple(map(term.labels.index, labels)))


def _without_repeats(emit: Emit, term: _Term) -> _Term:
    """Take the diagonal of each repeated label: every (n + 1)th element of its two axes, flattened."""
    while repeated := next((label for label in term.labels if term.labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(term.labels) if label == repeated][:2]
        others = [axis for axis in range(len(term.labels)) if axis not in pair]
        x = emit("Transpose", term.tensor, perm=(*others, *pair))
        *outer, n, _ = x.shape
        x = emit("Reshape", x, shape=(*outer, n * n))
        x = emit("Slice", x, starts=(0,) * len(x.shape), sizes=(*outer, n), steps=(*(1,) * len(outer), n + 1))
        term = _Term(x, "".join(term.labels[axis] for axis in others) + repeated)
    return term


def _summed(emit: Emit, term: _Term, kept: str) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    labels = "".join(label for label in term.labels if label in kept)
    return _Term(emit("ReduceSum", term.tensor, axes=axes), labels) if axes else term


def _contract(emit: Emit, a: _Term, b: _Term, needed: str) -> _Term:
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    depth = "".join(label for label in inner if (a.sizes(label) == (1,)) == (b.sizes(label) == (1,)))
    a, b = _summed(emit, a, needed + depth), _summed(emit, b, needed + depth)
    batch = "".join(label for label in a.labels if label in b.labels and label not in depth)
    rows, columns = ("".join(label for label in term.labels if label not in batch + depth) for term in (a, b))

    def matrix(term: _Term, first: str, second: str) -> tuple[Tensor, bool]:
        """The term as a batch of matrices, and whether they are transposed, which the Cube does for nothing."""
        flipped = bool(depth) and term.labels == batch + second + first != batch + first + second
        first, second = (second, first) if flipped else (first, second)
        shape = (*term.sizes(batch), math.prod(term.sizes(first)), math.prod(term.sizes(second)))
        return _reshaped(emit, _arranged(emit, term, batch + first + second), shape), flipped

    (left, transpose_a), (right, transpose_b) = matrix(a, rows, depth), matrix(b, depth, columns)
    y = (
        emit("MatMul", left, right, transpose_a=transpose_a, transpose_b=transpose_b)
        if depth
        else emit("Mul", left, right)
    )
    shape = (*broadcast(a.sizes(batch), b.sizes(batch)), *a.sizes(rows), *b.sizes(columns))
    return _Term(_reshaped(emit, y, shape), batch + rows + columns)
