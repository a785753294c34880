"""Pattern passes of your own: a pattern, an optional check, and a rewrite.

from npusim.passes import PatternPass, constant, op, tensor

relu = PatternPass("max_as_relu", op("Max", tensor("x"), constant(value=0)), lambda m: m.add("Relu", m["x"]))
plan = npusim.compile(model, custom_passes=[relu])
"""

from compiler.passes.patterns import constant, either, op, scalar, tensor
from compiler.passes.rewriting import Match
from compiler.passes.rewriting import Rule as PatternPass

__all__ = ["Match", "PatternPass", "constant", "either", "op", "scalar", "tensor"]
