"""What a training step needs beyond the ops of inference."""

import math

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.reduction import reduction
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import like_first
from compiler.ops.windows import WINDOW_DEFAULTS, Window


def _infer_columns(attributes: Attributes, x: TensorType) -> TensorType:
    window = Window.of(attributes, attributes["kernel"])
    positions = math.prod(window.output_sizes(x.shape[2:]))
    return TensorType(x.dtype, (x.shape[0], x.shape[1] * math.prod(window.kernel), positions))


def _columns(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    taps = np.stack(list(window.taps(x, window.output_sizes(x.shape[2:]))), 2)
    return taps.reshape(len(x), x.shape[1] * taps.shape[2], math.prod(taps.shape[3:]))


def _max_pool_gradient(attributes: Attributes, x: Array, gradient: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    best = np.stack(list(window.taps(x, gradient.shape[2:], -np.inf)), 2).argmax(2, keepdims=True)
    taps = np.arange(math.prod(window.kernel)).reshape(-1, *(1,) * (x.ndim - 2))
    return window.overlap_add(np.where(best == taps, gradient[:, :, None], 0), x.shape[2:])


def _average_pool_gradient(attributes: Attributes, gradient: Array) -> Array:
    window, sizes = Window.of(attributes, attributes["kernel"]), attributes["sizes"]
    pads = [(0, 0), (0, 0), *zip(window.leading, window.trailing)]
    counted = np.pad(np.ones((1, 1, *sizes), gradient.dtype), pads, constant_values=attributes["count_include_pad"])
    counts = attributes["divisor"] or sum(window._replace(leading=(0,) * len(sizes)).taps(counted, gradient.shape[2:]))
    return window.overlap_add(np.stack([gradient / counts] * math.prod(window.kernel), 2), sizes)


def _adam(attributes: Attributes, weight: Array, mean: Array, square: Array, gradient: Array) -> list[Array]:
    (first, second), step = attributes["betas"], attributes["step"]
    mean = first * mean + (1 - first) * gradient
    square = second * square + (1 - second) * gradient * gradient
    move = mean / (1 - first**step) / (np.sqrt(square / (1 - second**step)) + attributes["epsilon"])
    return [weight - attributes["rate"] * (move + attributes["decay"] * weight), mean, square]


def _windows_a_pixel(attributes: Attributes) -> float:
    return float(math.prod(attributes["kernel"]) / math.prod(attributes["strides"]))


# The inverse of Col2Im: [batch, channels x window positions, windows].
register(Op("Im2Col", Family.ELEMENTWISE, _infer_columns, _columns, "Im2col", Mix(unary=1), defaults=WINDOW_DEFAULTS))
# From the pool's input and the gradient of its result. It finds each window's maximum again, then adds there.
register(
    Op(
        "MaxPoolGrad",
        Family.ELEMENTWISE,
        like_first,
        _max_pool_gradient,
        mix=lambda attributes: Mix(unary=1, binary=4 * _windows_a_pixel(attributes)),
        defaults={**WINDOW_DEFAULTS, "kernel": ()},
    )
)
register(
    Op(
        "AveragePoolGrad",
        Family.ELEMENTWISE,
        lambda attributes, gradient: TensorType(gradient.dtype, (*gradient.shape[:2], *attributes["sizes"])),
        _average_pool_gradient,
        "AvgPoolV2Grad",
        lambda attributes: Mix(unary=1, binary=_windows_a_pixel(attributes)),
        defaults={**WINDOW_DEFAULTS, "kernel": (), "count_include_pad": False, "divisor": None},
    )
)
# True with the chance `keep`. Ten rounds of a counter-based generator give four numbers.
register(
    Op(
        "DropoutMask",
        Family.ELEMENTWISE,
        lambda attributes: TensorType(DType.BOOL, attributes["shape"]),
        lambda attributes: np.random.default_rng(attributes["seed"]).random(attributes["shape"]) < attributes["keep"],
        "DropOutGenMask",
        Mix(binary=20),
        Trait.STATEFUL,
        {"seed": 0, "keep": 0.5},
    )
)
# A sum in fp32, and a gradient of any float dtype that is added to it.
register(Op("Accumulate", Family.ELEMENTWISE, like_first, lambda _, total, x: total + x, "Add", Mix(binary=1)))
reduction("Length", lambda x, **axes: np.sqrt(np.sum(x * x, **axes)), Mix(binary=1, reduce=1, fp32=True), "LpNormV2")
# From a weight, the running means of its gradient and of that squared, and the gradient; to the first three.
register(
    Op(
        "AdamW",
        Family.ELEMENTWISE,
        lambda _, *operands: operands[:3],
        _adam,
        "ApplyAdamWV2",
        Mix(unary=7, binary=4, exp=1, div=1),
        defaults={"rate": 1e-3, "betas": (0.9, 0.999), "epsilon": 1e-8, "decay": 0.01, "step": 1},
    )
)
