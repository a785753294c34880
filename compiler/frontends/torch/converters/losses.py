"""Loss functions."""

from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import arange, supported
from compiler.frontends.torch.registry import aten

NONE, MEAN, SUM = range(3)
"""torch's numbers for `reduction`."""


def _reduced(losses: Handle, reduction: int) -> Handle:
    if reduction == NONE or not losses.rank:
        return losses
    return apply("ReduceMean" if reduction == MEAN else "ReduceSum", losses, keepdims=False)


def _huber(error: Handle, delta: float) -> Handle:
    near: Handle = apply("Clip", abs(error), max=delta)
    return near * (abs(error) - near * 0.5)


aten("mse_loss")(lambda x, target, reduction=MEAN: _reduced(apply("Square", x - target), reduction))
aten("l1_loss")(lambda x, target, reduction=MEAN: _reduced(abs(x - target), reduction))
aten("huber_loss")(lambda x, target, reduction=MEAN, delta=1.0: _reduced(_huber(x - target, delta), reduction))


@aten("smooth_l1_loss")
def smooth_l1(x: Handle, target: Handle, reduction: int = MEAN, beta: float = 1.0) -> Handle:
    return _reduced(_huber(x - target, beta) / beta if beta else abs(x - target), reduction)


@aten("binary_cross_entropy_with_logits")
def binary_cross_entropy(
    x: Handle, target: Handle, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> Handle:
    missed = apply("Softplus", -x)
    losses = (1 - target) * x + (missed if pos_weight is None else missed * (1 + (pos_weight - 1) * target))
    return _reduced(losses if weight is None else losses * weight, reduction)


def is_target(x: Handle, target: Handle) -> Handle:
    """For each score, whether its class is the right one."""
    classes = arange(x.shape[min(1, x.rank - 1)], dtype=target.dtype).reshape(-1, *(1,) * (x.rank - 2))
    return apply("Equal", classes, target[:, None] if x.rank > 1 else target)


def _classes(target: Handle, ignore_index: int) -> tuple[Handle, Handle]:
    """Which samples count, and their classes, with 0 for the others."""
    counted: Handle = ~apply("Equal", target, ignore_index)
    return counted, apply("Where", counted, target, 0)


def class_weights(x: Handle, target: Handle, weight: Handle | None, ignore_index: int) -> Handle:
    """What each sample counts for."""
    counted, classes = _classes(target, ignore_index)
    return counted.to(x.dtype) if weight is None else apply("Gather", weight.to(x.dtype), classes) * counted.to(x.dtype)


@aten("nll_loss_forward nll_loss2d_forward")
def negative_log_likelihood(
    x: Handle, target: Handle, weight: Any = None, reduction: int = MEAN, ignore_index: int = -100
) -> list[Handle]:
    """The loss, and the sum of the samples' weights."""
    weights, axis = class_weights(x, target, weight, ignore_index), min(1, x.rank - 1)
    classes = _classes(target, ignore_index)[1].reshape(*target.shape[:axis], 1, *target.shape[axis:])
    losses = -apply("GatherElements", x, classes, axis=axis).reshape(target.shape) * weights
    total = _reduced(weights, SUM)
    return [_reduced(losses, SUM) / total if reduction == MEAN else _reduced(losses, reduction), total]


aten("nll_loss nll_loss_nd nll_loss2d")(
    lambda *arguments, **keywords: negative_log_likelihood(*arguments, **keywords)[0]
)


@aten("cross_entropy_loss")
def cross_entropy(
    x: Handle, target: Handle, weight: Any = None, reduction: int = MEAN, ignore_index: int = -100, smoothing: float = 0
) -> Handle:
    supported(not smoothing and not target.dtype.is_float, "label smoothing, or probabilities as the target,")
    scores = apply("LogSoftmax", x, axes=min(1, x.rank - 1))
    return negative_log_likelihood(scores, target, weight, reduction, ignore_index)[0]
