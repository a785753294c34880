"""Activations that exporters write out in pieces.

GELU    = 0.5 x (1 + erf(x / sqrt 2))  or  0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3)))
SiLU    = x sigmoid(x)
SwiGLU  = SiLU(gate) up
"""

import math

from compiler.ir import Tensor
from compiler.passes.patterns import Pattern, constant, either, op, tensor
from compiler.passes.rewriting import Match, Rule, rewriter

_X = tensor("x")


def _times(x: Pattern, factor: float) -> Pattern:
    return either(op("Mul", x, constant(value=factor)), op("Div", x, constant(value=1 / factor)))


def _gelu(curve: Pattern) -> Pattern:
    """The three factors, in any grouping."""
    gate = op("Add", curve, constant(value=1))
    return either(_times(op("Mul", _X, gate), 0.5), op("Mul", _times(_X, 0.5), gate), op("Mul", _X, _times(gate, 0.5)))


_SQUARE = either(op("Square", _X), op("Mul", _X, _X))
_CUBE = either(op("Pow", _X, constant(value=3)), op("Mul", _SQUARE, _X))
_CUBIC = op("Add", _X, either(_times(_CUBE, 0.044715), op("Mul", op("Mul", _times(_X, 0.044715), _X), _X)))

fuse_gelu = rewriter(
    Rule("gelu", _gelu(op("Erf", _times(_X, math.sqrt(0.5)))), lambda match: match.add("Gelu", match["x"])),
    Rule(
        "gelu_tanh",
        _gelu(op("Tanh", _times(_CUBIC, math.sqrt(2 / math.pi)))),
        lambda match: match.add("Gelu", match["x"], approximate="tanh"),
    ),
)
fuse_silu = rewriter(Rule("silu", op("Mul", _X, op("Sigmoid", _X)), lambda match: match.add("Silu", match["x"])))


def _check_swiglu(match: Match) -> str | None:
    return None if match["gate"].shape == match["up"].shape else "its gate and its other factor differ in shape"


def _swiglu(match: Match) -> Tensor:
    gate, up, split = match["gate"], match["up"], match["gate"].producer
    halves = split is not None and split.op == "Split" and split.outputs == [gate, up]
    if split and halves and len(gate.uses) == len(up.uses) == 1 and match.context.is_free(split):
        return match.add("SwiGlu", split.input(0), axis=split.attributes["axis"])
    return match.add("SwiGlu", gate, up)


fuse_swiglu = rewriter(Rule("swiglu", op("Mul", op("Silu", tensor("gate")), tensor("up")), _swiglu, _check_swiglu))
