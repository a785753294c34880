"""The ops of object detectors' heads."""

import math

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import require


def _infer_suppression(attributes: Attributes, boxes: TensorType, scores: TensorType, *limits: object) -> TensorType:
    require(len(scores.shape) == len(boxes.shape) == 3 and boxes.shape[2] == 4, "it needs boxes [batch, boxes, 4].")
    return TensorType(DType.INT64, (attributes["count"], 3))


def _suppress(
    attributes: Attributes, boxes: Array, scores: Array, overlap: Array | None = None, lowest: Array | None = None
) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if attributes["centred"]:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    chosen = []
    for image, label in np.ndindex(scores.shape[:2]):
        low, high, row = lows[image], highs[image], scores[image, label]
        areas = (high - low).prod(-1)
        left = np.argsort(-row, kind="stable")
        left = left if lowest is None else left[row[left] > lowest.item()]
        for _ in range(attributes["per_class"]):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((image, label, best))
            shared = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0).prod(-1)
            left = left[~(shared / (areas[left] + areas[best] - shared) > (0 if overlap is None else overlap.item()))]
    return np.array(chosen, np.int64).reshape(-1, 3)


def _bin_taps(start: float, length: float, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """The two pixels either side of each sample of each bin, and their weights: both [bins, samples, 2]."""
    samples = samples or max(math.ceil(length / bins), 1)
    at = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * length / bins
    inside, at = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
    low = at.astype(int)
    weights = np.stack([1 - (at - low), at - low], -1) * inside[..., None]
    return np.stack([low, np.minimum(low + 1, size - 1)], -1), weights


def _roi_align(attributes: Attributes, x: Array, regions: Array, images: Array) -> Array:
    y = np.zeros((len(regions), x.shape[1], *attributes["sizes"]), x.dtype)
    corners = regions * attributes["scale"] - 0.5 * attributes["half_pixel"]
    for position, ((left, top, right, bottom), image) in enumerate(zip(corners, images)):
        lengths = np.maximum([bottom - top, right - left], -np.inf if attributes["half_pixel"] else 1)
        (rows, row_weights), (columns, column_weights) = (
            _bin_taps(start, length, bins, attributes["samples"], size)
            for start, length, bins, size in zip((top, left), lengths, attributes["sizes"], x.shape[2:])
        )
        taps = x[image][:, rows][..., columns] * np.multiply.outer(row_weights, column_weights)
        y[position] = taps.max((2, 3, 5, 6)) if attributes["mode"] == "max" else taps.sum((3, 6)).mean((2, 4))
    return y


# Inputs: boxes, scores, the overlap above which a box is dropped, and the lowest score. Each row of the result is an
# image, a class and a box. Per score, it is timed as a sort and one overlap test against each box that may be kept.
register(
    Op(
        "NonMaxSuppression",
        Family.AICPU,
        _infer_suppression,
        _suppress,
        "NonMaxSuppressionV6",
        lambda attributes: Mix(scalar=20 + 6 * int(attributes["per_class"])),
        Trait.DATA_SIZED,
        {"centred": False},
    )
)
# With `samples` 0 the samples per bin follow each region's size; that is timed as 2 by 2.
register(
    Op(
        "RoiAlign",
        Family.ELEMENTWISE,
        lambda attributes, x, regions, _: TensorType(x.dtype, (regions.shape[0], x.shape[1], *attributes["sizes"])),
        _roi_align,
        "ROIAlign",
        lambda attributes: Mix(unary=(taps := 4 * (attributes["samples"] or 2) ** 2), binary=taps, fp32=True),
        defaults={"mode": "avg", "samples": 0, "scale": 1.0, "half_pixel": True},
    )
)
