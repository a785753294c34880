"""The ops of object detectors' heads."""

import math

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import like_first, require


def _infer_suppression(attributes: Attributes, boxes: TensorType, scores: TensorType, *limits: object) -> TensorType:
    require(len(scores.shape) == len(boxes.shape) == 3 and boxes.shape[2] == 4, "it needs boxes [batch, boxes, 4].")
    return TensorType(DType.INT64, (attributes["count"], 3))


def _survivors(corners: Array, scores: Array, most: int, overlap: float, lowest: float) -> list[int]:
    """Best first, the boxes that score over `lowest` and overlap no better survivor by more than `overlap`."""
    low, high = np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])
    areas, chosen = (high - low).prod(-1), list[int]()
    left = np.argsort(-scores, kind="stable")
    left = left[~(scores[left] <= lowest)]
    while len(left) and len(chosen) < most:
        best, left = left[0], left[1:]
        chosen.append(best)
        shared = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0).prod(-1)
        left = left[~(shared / (areas[left] + areas[best] - shared) > overlap)]
    return chosen


def _suppress(
    attributes: Attributes, boxes: Array, scores: Array, overlap: Array | None = None, lowest: Array | None = None
) -> Array:
    if attributes["centred"]:
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    limits = (
        attributes["per_class"],
        0 if overlap is None else overlap.item(),
        np.nan if lowest is None else lowest.item(),
    )
    rows = np.ndindex(scores.shape[:2])
    chosen = [(*row, box) for row in rows for box in _survivors(boxes[row[0]], scores[row], *limits)]
    return np.array(chosen, np.int64).reshape(-1, 3)


def _suppression_mix(attributes: Attributes) -> Mix:
    """For each element of its largest operand: the scores, or with under four rows of them, the boxes' corners."""
    rows = int(attributes.get("rows", 0))  # saved plans may lack it
    return Mix(scalar=2 + 6 * (int(attributes["count"]) / max(rows, 4) if rows else int(attributes["per_class"])))


def _suppress_scores(attributes: Attributes, scores: Array, boxes: Array) -> Array:
    y, boxes = np.full_like(scores, -np.inf), np.broadcast_to(boxes, (*scores.shape, 4))
    for row in np.ndindex(scores.shape[:2]):
        kept = _survivors(boxes[row], scores[row], attributes["per_class"], attributes["overlap"], attributes["lowest"])
        y[row][kept] = scores[row][kept]
    return y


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
# image, a class and a box. It looks at every score, and for each box that it keeps, passes over the boxes once more
# to test their overlap and find the next best. `rows` is images x classes.
register(
    Op(
        "NonMaxSuppression",
        Family.AICPU,
        _infer_suppression,
        _suppress,
        "NonMaxSuppressionV6",
        _suppression_mix,
        Trait.DATA_SIZED,
        {"centred": False, "per_class": 0, "rows": 0},
    )
)
# The same on the Vector unit, with a result of fixed size: the scores [images, classes, boxes], with minus infinity for
# the boxes that are dropped. Each box that may be kept takes a search for the best score and a row of overlap tests.
register(
    Op(
        "SuppressScores",
        Family.NORM,
        like_first,
        _suppress_scores,
        "BatchMultiClassNonMaxSuppression",
        lambda attributes: Mix(binary=8 * attributes["per_class"], reduce=attributes["per_class"]),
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
