"""Pooling over channel-first tensors. A global pool is a reduction."""

from functools import reduce

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.windows import WINDOW_DEFAULTS, Window


def _infer(attributes: Attributes, x: TensorType) -> TensorType:
    sizes = Window.of(attributes, attributes["kernel"]).output_sizes(x.shape[2:], attributes["ceil_mode"])
    return TensorType(x.dtype, (*x.shape[:2], *sizes))


def _max_pool(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return reduce(np.maximum, window.taps(x, window.output_sizes(x.shape[2:], attributes["ceil_mode"]), lowest))


def _average_pool(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    sizes = window.output_sizes(x.shape[2:], attributes["ceil_mode"])
    pads = [(0, 0), (0, 0), *zip(window.leading, window.trailing)]
    counted = np.pad(np.ones((1, 1, *x.shape[2:]), x.dtype), pads, constant_values=attributes["count_include_pad"])
    counts = reduce(np.add, window._replace(leading=(0,) * len(sizes)).taps(counted, sizes))
    return reduce(np.add, window.taps(x, sizes)) / counts


# A pool's mix is per position in its window.
_DEFAULTS = {**WINDOW_DEFAULTS, "ceil_mode": False}
register(Op("MaxPool", Family.POOL, _infer, _max_pool, "MaxPoolV3", Mix(binary=1), defaults=_DEFAULTS))
_DEFAULTS = {**_DEFAULTS, "count_include_pad": False}
register(Op("AveragePool", Family.POOL, _infer, _average_pool, "AvgPoolV2", Mix(binary=1), defaults=_DEFAULTS))
