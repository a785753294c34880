"""Softmax and the norms."""

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters.reduction import norm
from compiler.frontends.onnx.tensors import dtype_of
from compiler.ir import Shape, Tensor


def _axes_from(call: Call, axis: int) -> Shape:
    rank = len(call[0].shape)
    return tuple(range(call.axis(axis, rank), rank))


def _softmax_axes(call: Call) -> Shape:
    """Before opset 13 the input was treated as a matrix, split at `axis`."""
    return _axes_from(call, call.get("axis", 1)) if call.opset < 13 else _axes_from(call, call.get("axis", -1))[:1]


@converts("Softmax", "LogSoftmax")
def softmax(call: Call) -> Tensor:
    return call.emit(call.op, call[0], axes=_softmax_axes(call))


@converts("Hardmax")
def hardmax(call: Call) -> Tensor:
    x, axes = call[0], _softmax_axes(call)
    rows = call.reshape(x, (*x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :]))
    positions = call.arange(rows.shape[axes[0]], trailing_axes=len(rows.shape) - 1 - axes[0])
    chosen = call.emit("Equal", call.emit("ArgMax", rows, axes=axes[:1], keepdims=True), positions)
    return call.reshape(call.cast(chosen, x.dtype), x.shape)


def _moments(call: Call, x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    mean = call.emit("ReduceMean", x, axes=axes, keepdims=True)
    return mean, call.emit("ReduceMean", call.emit("Square", call.emit("Sub", x, mean)), axes=axes, keepdims=True)


@converts("LayerNormalization")
def layer_norm(call: Call) -> tuple[Tensor, ...]:
    axes, epsilon = _axes_from(call, call.get("axis", -1)), call.get("epsilon", 1e-5)
    y = call.emit("LayerNorm", call[0], call[1], call.optional(2), axes=axes, epsilon=epsilon)
    if not (call.wants(1) or call.wants(2)):
        return (y,)
    mean, variance = _moments(call, call.cast(call[0], dtype_of(call.get("stash_type", 1))), axes)
    return y, mean, call.emit("Rsqrt", call.emit("Add", variance, epsilon))


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(call: Call) -> Tensor:
    axes = _axes_from(call, call.get("axis", -1))
    return call.cast(
        call.emit("RmsNorm", call[0], call[1], axes=axes, epsilon=call.get("epsilon", 1e-5)), call[1].dtype
    )


@converts("BatchNormalization")
def batch_norm(call: Call) -> tuple[Tensor, ...]:
    x, epsilon = call[0], call.get("epsilon", 1e-5)
    if len(call[1].shape) != 1:
        call.refuse("its statistics are per position, not per channel")
    if not call.get("training_mode", 0):
        return (call.emit("BatchNorm", *(call[position] for position in range(5)), epsilon=epsilon),)
    moments = [call.reshape(y, (-1,)) for y in _moments(call, x, (0, *range(2, len(x.shape))))]
    momentum = call.get("momentum", 0.9)
    running = (
        call.emit("Add", call.scale(old, momentum), call.scale(call.cast(new, old.dtype), 1 - momentum))
        for old, new in zip((call[3], call[4]), moments)
    )
    return call.emit("BatchNorm", x, call[1], call[2], *moments, epsilon=epsilon), *running


@converts("InstanceNormalization", "GroupNormalization")
def group_norm(call: Call) -> Tensor:
    x, channels = call[0], call[0].shape[1]
    groups = call.get("num_groups") if call.op == "GroupNormalization" else channels

    def per_channel(vector: Tensor) -> Tensor:
        """Opset 18 gave one value for each group."""
        if vector.shape == (channels,):
            return vector
        repeated = call.emit("Expand", call.reshape(vector, (groups, 1)), shape=(groups, channels // groups))
        return call.reshape(repeated, (channels,))

    vectors = per_channel(call[1]), per_channel(call[2])
    return call.emit("GroupNorm", x, *vectors, groups=groups, epsilon=call.get("epsilon", 1e-5))


@converts("LpNormalization")
def lp_norm(call: Call) -> Tensor:
    length = norm(call, call[0], call.get("p", 2), _axes_from(call, call.get("axis", -1))[:1], True)
    return call.emit("Div", call[0], call.emit("Where", call.emit("Equal", length, 0), 1, length))
