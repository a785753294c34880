"""Softmax and the norms."""

from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import filled, for_inference, supported
from compiler.frontends.torch.registry import aten
from compiler.ir import DType, TensorType


def _softmax(op: str) -> Any:
    return lambda x, dim, *_, meta_outputs, **__: apply(op, x.to(meta_outputs.dtype), axes=dim)


def _vectors(x: Handle, *vectors: Handle | None) -> list[Handle | None]:
    return [None if vector is None else vector.to(x.dtype) for vector in vectors]


def _per_channel(x: Handle, weight: Handle | None, bias: Handle | None) -> list[Handle]:
    pairs = ((weight, 1), (bias, 0))
    return [filled(x.shape[1:2], plain, x.dtype) if given is None else given.to(x.dtype) for given, plain in pairs]


aten("softmax _softmax _safe_softmax")(_softmax("Softmax"))
aten("log_softmax _log_softmax")(_softmax("LogSoftmax"))


@aten("layer_norm")
def layer_norm(
    x: Handle, normalized_shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any, **__: Any
) -> Handle:
    return apply("LayerNorm", x, *_vectors(x, weight, bias), axes=range(-len(normalized_shape), 0), epsilon=eps)


@aten("rms_norm")
def rms_norm(x: Handle, normalized_shape: list[int], weight: Any = None, eps: float | None = None) -> Handle:
    eps = eps if eps is not None else 2.0**-52 if x.dtype is DType.FP64 else 2.0**-23
    return apply("RmsNorm", x, *_vectors(x, weight), axes=range(-len(normalized_shape), 0), epsilon=eps)


@aten("_weight_norm")
def weight_norm(v: Handle, g: Handle, dim: int = 0) -> Handle:
    """A `dim` of -1 takes one norm over all axes. On weights it is folded at compile time."""
    wide = v if v.dtype is DType.FP64 else v.to(DType.FP32)
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank]
    squares = apply("ReduceSum", wide * wide, axes=axes, keepdims=True) if axes else wide * wide
    return wide * (g.to(wide.dtype) / apply("Sqrt", squares))


@aten("group_norm")
def group_norm(x: Handle, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Handle:
    return apply("GroupNorm", x, *_per_channel(x, weight, bias), groups=num_groups, epsilon=eps)


@aten("batch_norm")
def batch_norm(
    x: Handle, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, *_: Any
) -> Handle:
    supported(mean is not None, "BatchNorm without running statistics")
    for_inference(training)
    return apply("BatchNorm", x, *_per_channel(x, weight, bias), *_vectors(x, mean, variance), epsilon=eps)


@aten("instance_norm")
def instance_norm(
    x: Handle, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, momentum: float, eps: float, *_: Any
) -> Handle:
    if own:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


def _statistics(x: Handle, axes: Any, eps: float) -> tuple[Handle, Handle, Handle]:
    """The mean, the inverse of the deviation, and the variance. Their nodes stay only if a backward pass reads them."""
    mean = apply("ReduceMean", x, axes=axes, keepdims=True)
    variance = apply("ReduceMean", apply("Square", x - mean), axes=axes, keepdims=True)
    return mean, apply("Rsqrt", variance + eps), variance


@aten("native_layer_norm")
def layer_norm_with_statistics(x: Handle, shape: list[int], weight: Any, bias: Any, eps: float) -> list[Handle]:
    return [layer_norm(x, shape, weight, bias, eps), *_statistics(x, range(-len(shape), 0), eps)[:2]]


@aten("native_group_norm")
def group_norm_with_statistics(x: Handle, weight: Any, bias: Any, *options: Any) -> list[Handle]:
    *_, groups, eps = options
    mean, inverse, _ = _statistics(x.reshape(x.shape[0], groups, -1), 2, eps)
    return [group_norm(x, groups, weight, bias, eps), mean[..., 0], inverse[..., 0]]


@aten("_native_batch_norm_legit_no_training")
def frozen_batch_norm(x: Handle, *arguments: Any, meta_outputs: list[TensorType]) -> list[Handle]:
    weight, bias, mean, variance, momentum, eps = arguments
    unused = [filled(shape, 0, dtype) for dtype, shape in meta_outputs[1:]]
    return [batch_norm(x, weight, bias, mean, variance, False, momentum, eps), *unused]


@aten("_native_batch_norm_legit_functional")
def batch_norm_in_training(x: Handle, weight: Any, bias: Any, *arguments: Any) -> list[Handle]:
    """It also gives the batch's statistics, and the running ones after it."""
    *running, training, momentum, eps = arguments
    supported(training, "the training form of BatchNorm on running statistics")
    mean, inverse, variance = (y.reshape(-1) for y in _statistics(x, [0, *range(2, x.rank)], eps))
    count = x.tensor.elements // x.shape[1]
    news = mean, variance * (count / max(count - 1, 1))
    updated = [old + (new.to(old.dtype) - old) * momentum for old, new in zip(running, news)]
    return [batch_norm(x, weight, bias, mean, variance, False, momentum, eps), mean, inverse, *updated]
