"""The activations of atc's `high_performance` mode: short polynomials in the input's own width."""

import numpy as np

from compiler.ops.elementwise import pointwise
from compiler.ops.registry import Array, Mix

QUICK_FORMS = {"Sigmoid": "QuickSigmoid", "Silu": "QuickSilu", "Gelu": "QuickGelu"}


def _sigmoid(x: Array) -> Array:
    """Within 0.03 of the true one. It has reached 0 or 1 well before the clip of `x`."""
    x = np.clip(x, -8, 8)
    return np.clip(0.5 + x * (0.229270815 + x * x * (-0.0102459298 + x * x * 0.00020769753)), 0, 1)


def _gelu(x: Array) -> Array:
    """With a parabola for the error function, as in CANN's FasterGeluV2 and in I-BERT. It is within 0.02."""
    tail = 0.1444 * (np.minimum(np.abs(0.7071 * x), 1.769) - 1.769) ** 2
    return x * (0.5 + np.sign(x) * (0.5 - tail))


pointwise("QuickSigmoid", _sigmoid, Mix(unary=6, binary=3), "Sigmoid")
pointwise("QuickSilu", lambda x: x * _sigmoid(x), Mix(unary=6, binary=4), "Swish")
pointwise("QuickGelu", _gelu, Mix(unary=9, binary=3, div=1), "Gelu")
