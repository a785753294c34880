"""From one 8-bit scale to another with no floats stored between, as CANN's AscendRequant and AscendRequantS16 do."""

import math
from typing import NamedTuple

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import broadcast, require


class Grid(NamedTuple):
    """The integers from `low` to `high`, each of which stands for (integer - zero) * scale."""

    scale: float
    zero: int
    low: int
    high: int

    def real(self, stored: float) -> float:
        return (stored - self.zero) * self.scale

    def nearest(self, real: Array) -> Array:
        return np.clip(np.rint(real / self.scale) + self.zero, self.low, self.high)

    def clamped(self, lowest: float = -math.inf, highest: float = math.inf) -> "Grid":
        """The grid that also clips real values to this range, which is how a ReLU comes for free."""
        low, high = self.nearest(np.array([lowest, highest]))
        return self._replace(low=int(low), high=int(high))


def _infer(attributes: Attributes, *inputs: TensorType) -> TensorType:
    require(
        len(inputs) == len(attributes["scales"]) == len(attributes["zeros"]), "each input needs a scale and a zero."
    )
    return TensorType(attributes["to"], broadcast(*(x.shape for x in inputs)))


def _requantize(attributes: Attributes, *inputs: Array) -> Array:
    terms = zip(np.broadcast_arrays(*inputs), attributes["scales"], attributes["zeros"])
    return Grid(*attributes["grid"]).nearest(np.sum([(x.astype(np.float32) - z) * scale for x, scale, z in terms], 0))


# The sum of one or two inputs, each with its own scale and zero point, on `grid`. One instruction scales or adds; the
# conversion that narrows its result also shifts and clips it.
register(
    Op(
        "Requantize",
        Family.ELEMENTWISE,
        _infer,
        _requantize,
        "AscendRequant",
        lambda attributes: Mix(unary=1) if len(attributes["scales"]) == 1 else Mix(binary=1),
        Trait.POINTWISE,
    )
)
