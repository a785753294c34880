"""Rotary position embedding: x cos + rotate(x) sin, where rotate negates one half of the last axis and swaps halves.

The halves are the two ends of the axis or, when interleaved, its even and odd elements.
"""

from compiler.ir import Tensor
from compiler.passes.patterns import Pattern, op, tensor
from compiler.passes.rewriting import Match, Rule, rewriter


def _rope(rotated: Pattern) -> Pattern:
    return op("Add", op("Mul", tensor("x"), tensor("cos")), op("Mul", rotated, tensor("sin")))


def _is_part(part: Tensor, x: Tensor, start: int, step: int) -> bool:
    """Whether `part` is half of the last axis of `x`, from `start` in steps of `step`."""
    node, leading = part.producer, len(x.shape) - 1
    if not node or node.inputs[:1] != [x] or part.shape[:-1] != x.shape[:-1] or part.shape[-1] * 2 != x.shape[-1]:
        return False
    if node.op == "Split":
        return step == 1 and len(node.outputs) == 2 and node.outputs.index(part) * part.shape[-1] == start
    if node.op != "Slice":
        return False
    steps = node.attributes["steps"] or (1,) * len(x.shape)
    return node.attributes["starts"] == (*(0,) * leading, start) and steps == (*(1,) * leading, step)


def _check_halves(match: Match) -> str | None:
    x, pair = match["x"], match.node("pair")
    if len(pair.inputs) != 2 or pair.attributes["axis"] != len(x.shape) - 1:
        return "it does not join two halves along the last axis"
    halves = _is_part(match["first"], x, 0, 1) and _is_part(match["second"], x, x.shape[-1] // 2, 1)
    return None if halves else "the parts are not the halves of the rotated tensor"


def _check_pairs(match: Match) -> str | None:
    x, pair = match["x"], match.node("pair")
    if len(pair.inputs) != 2 or pair.attributes["axis"] != len(x.shape) or match["rotated"].shape != x.shape:
        return "it does not interleave two halves along the last axis"
    alternate = _is_part(match["first"], x, 0, 2) and _is_part(match["second"], x, 1, 2)
    stacked = pair.input(0).shape == (*match["first"].shape, 1)
    return None if alternate and stacked else "the parts are not the even and odd elements of the rotated tensor"


def _rotary(match: Match) -> Tensor:
    return match.add("Rotary", match["x"], match["cos"], match["sin"], interleaved="rotated" in match)


_NEGATED, _FIRST = op("Neg", tensor("second")), tensor("first")
_STACKED = op("Concat", op("Reshape", _NEGATED), op("Reshape", _FIRST), name="pair")

fuse_rotary = rewriter(
    Rule("rope", _rope(op("Concat", _NEGATED, _FIRST, name="pair")), _rotary, _check_halves),
    Rule("rope_interleaved", _rope(op("Reshape", _STACKED, name="rotated")), _rotary, _check_pairs),
)
