"""Ops that read an image between its pixels."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import require
from compiler.ops.windows import WINDOW_DEFAULTS, Window

RESIZE_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
    "by_scale": np.floor,  # but ceil along an axis that shrinks
}
_PADDINGS = ("zeros", "border", "reflection")
_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


def _weight(distance: Array, mode: str, a: float = -0.75) -> Array:
    """The triangle, or Keys' cubic."""
    d = np.abs(distance)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def _sources(kind: str, size: int, count: int, scale: float, start: float, end: float) -> Array:
    """The input coordinate of each of `count` outputs."""
    x, exact = np.arange(count, dtype=np.float64), size * scale
    if kind in ("align_corners", "tf_crop_and_resize"):
        if count == 1:
            return x + (0 if kind == "align_corners" else (start + end) / 2 * (size - 1))
        return start * (size - 1) + x * (end - start) * (size - 1) / (count - 1)
    if kind in ("asymmetric", "tf_half_pixel_for_nn"):
        return (x + 0.5 * (kind != "asymmetric")) / scale
    if kind == "pytorch_half_pixel" and count == 1:
        return x
    return (x + 0.5) / scale - 0.5 + (size / 2 * (1 - count / exact) if kind == "half_pixel_symmetric" else 0)


def _infer_resize(attributes: Attributes, x: TensorType) -> TensorType:
    require(len(attributes["sizes"]) == len(x.shape), "it needs a size for every axis.")
    for name, choices in (("mode", RESIZE_TAPS), ("coordinates", _COORDINATES), ("rounding", _ROUNDING)):
        require(attributes[name] in choices, f"its {name} must be one of {', '.join(choices)}.")
    return TensorType(x.dtype, attributes["sizes"])


def _resize(attributes: Attributes, x: Array) -> Array:
    mode, kind, rank, integers = attributes["mode"], attributes["coordinates"], x.ndim, x.dtype.kind != "f"
    region = attributes["region"] or (0.0,) * rank + (1.0,) * rank
    outside = np.zeros((), bool)
    for axis, (size, count) in enumerate(zip(x.shape, attributes["sizes"])):
        scale = attributes["scales"][axis] if attributes["scales"] else count / max(size, 1)
        if (count, scale, region[axis], region[rank + axis]) == (size, 1, 0, 1):
            continue
        at = _sources(kind, size, count, scale, region[axis], region[rank + axis])
        column = (-1, *(1,) * (rank - 1 - axis))
        if kind == "tf_crop_and_resize":
            outside = outside | ((at < 0) | (at > size - 1)).reshape(column)
        if mode == "nearest":
            rounding = "ceil" if attributes["rounding"] == "by_scale" and scale < 1 else attributes["rounding"]
            x = np.take(x, _ROUNDING[rounding](at.round(9)).astype(int), axis, mode="clip")
            continue
        squeeze = min(scale, 1) if attributes["antialias"] else 1
        reach = math.ceil(RESIZE_TAPS[mode] / 2 / squeeze)
        taps = np.floor(at).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
        weights = _weight((taps - at) * squeeze, mode, attributes["cubic_a"])
        if attributes["exclude_outside"]:
            weights = weights * ((taps >= 0) & (taps < size))
        weights = (weights / weights.sum(0)).astype(np.result_type(x, np.float32))
        x = np.sum([np.take(x, tap, axis, mode="clip") * w.reshape(column) for tap, w in zip(taps, weights)], 0)
    x = np.where(outside, attributes["extrapolation"], x) if outside.any() else x
    return np.rint(x) if integers and x.dtype.kind == "f" else x


def _resize_mix(attributes: Attributes) -> Mix:
    """Rows are blended, then columns. Channels lie side by side, so each tap is a plain vector instruction."""
    taps = RESIZE_TAPS[attributes["mode"]]
    return Mix(unary=1) if taps == 1 else Mix(unary=2 * taps, binary=2 * taps - 2, fp32=True)


def _reflect(x: Array, low: float, high: float) -> Array:
    span = high - low
    return high - np.abs((x - low) % (2 * span) - span) if span else np.full_like(x, low)


def _grid_sample(attributes: Attributes, x: Array, grid: Array) -> Array:
    mode, padding, margin = attributes["mode"], attributes["padding"], 0 if attributes["align_corners"] else 0.5
    axes = []
    for size, unit in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1]):
        at = (unit + 1) / 2 * (size - 1 + 2 * margin) - margin
        if mode != "cubic" and padding != "zeros":
            at = np.clip(_reflect(at, -margin, size - 1 + margin) if padding == "reflection" else at, 0, size - 1)
        reach = RESIZE_TAPS[mode] // 2
        taps = [np.floor(at) + offset for offset in range(1 - reach, reach + 1)] or [np.rint(at)]
        entries = []
        for tap in taps:
            weight = _weight(tap - at, mode) if reach else np.ones_like(at)
            weight = weight * ((tap >= 0) & (tap < size)) if padding == "zeros" else weight
            tap = _reflect(tap, -margin, size - 1 + margin) if padding == "reflection" else tap
            entries.append((np.clip(tap, 0, size - 1).astype(int), weight))
        axes.append(entries)
    pixels, batch = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *(1,) * (grid.ndim - 2))
    y = np.zeros((*grid.shape[:-1], x.shape[1]))
    for corner in itertools.product(*axes):
        places, weights = zip(*corner)
        y += pixels[(batch, *places)] * np.prod(weights, 0)[..., None]
    return np.moveaxis(y, -1, 1)


def _infer_grid(attributes: Attributes, x: TensorType, grid: TensorType) -> TensorType:
    require(len(grid.shape) == len(x.shape) == grid.shape[-1] + 2, "its grid needs one coordinate per spatial axis.")
    require(attributes["mode"] in RESIZE_TAPS, f"its mode must be one of {', '.join(RESIZE_TAPS)}.")
    require(attributes["padding"] in _PADDINGS, f"its padding must be one of {', '.join(_PADDINGS)}.")
    return TensorType(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))


def _col2im(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    columns = x.reshape(len(x), -1, math.prod(window.kernel), *window.output_sizes(attributes["sizes"]))
    return window.overlap_add(columns, attributes["sizes"])


def _infer_col2im(attributes: Attributes, x: TensorType) -> TensorType:
    window, sizes = Window.of(attributes, attributes["kernel"]), attributes["sizes"]
    require(x.shape[2:] == (math.prod(window.output_sizes(sizes)),), "it needs one column for each window.")
    return TensorType(x.dtype, (x.shape[0], x.shape[1] // math.prod(window.kernel), *sizes))


# `sizes` is the whole output shape. `scales`, if given, holds every axis's ratio in place of output size / input size.
# `region` lists every axis's start, then every end, as fractions. The other attributes are as in ONNX.
_RESIZE_DEFAULTS = {
    "mode": "nearest",
    "coordinates": "half_pixel",
    "rounding": "round_prefer_floor",
    "scales": (),
    "region": (),
    "cubic_a": -0.75,
    "antialias": False,
    "exclude_outside": False,
    "extrapolation": 0.0,
}
register(Op("Resize", Family.ELEMENTWISE, _infer_resize, _resize, "ResizeD", _resize_mix, defaults=_RESIZE_DEFAULTS))
register(
    Op(
        "GridSample",
        Family.ELEMENTWISE,
        _infer_grid,
        _grid_sample,
        mix=lambda attributes: Mix(binary=2 * (taps := RESIZE_TAPS[attributes["mode"]] ** 2), gather=taps, fp32=True),
        defaults={"mode": "linear", "padding": "zeros", "align_corners": False},
    )
)
register(
    Op(
        "Col2Im",
        Family.ELEMENTWISE,
        _infer_col2im,
        _col2im,
        "Col2im",
        lambda attributes: Mix(binary=math.prod(attributes["kernel"]) / math.prod(attributes["strides"])),
        defaults=WINDOW_DEFAULTS,
    )
)
