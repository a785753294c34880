"""Pooling, and local response normalisation, which pools across channels."""

import math
from typing import Any

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters.linear import window_attributes
from compiler.frontends.onnx.converters.reduction import norm, power
from compiler.ir import Tensor
from compiler.ops.windows import Window


def _attributes(call: Call) -> dict[str, Any]:
    kernel = call.get("kernel_shape")
    ceil_mode = bool(call.get("ceil_mode", 0))
    return {"kernel": kernel, "ceil_mode": ceil_mode, **window_attributes(call, call[0].shape[2:], kernel)}


@converts("MaxPool")
def max_pool(call: Call) -> tuple[Tensor, ...]:
    y = call.emit("MaxPool", call[0], **_attributes(call))
    if not call.wants(1):
        return (y,)
    return y, call.emit("MaxPoolIndices", call[0], column_major=bool(call.get("storage_order", 0)), **_attributes(call))


@converts("AveragePool")
def average_pool(call: Call) -> Tensor:
    include, attributes = bool(call.get("count_include_pad", 0)), _attributes(call)
    if include and max(attributes["dilations"]) > 1:
        window, sizes = Window.of(attributes, attributes["kernel"]), call[0].shape[2:]
        if window.output_sizes(sizes, attributes["ceil_mode"]) != window.output_sizes(sizes):
            call.refuse("runtimes disagree on the divisor of a dilated window that ceil_mode pushes past the padding")
    return call.emit("AveragePool", call[0], count_include_pad=include, **attributes)


@converts("LpPool")
def lp_pool(call: Call) -> Tensor:
    p, attributes = call.get("p", 2), _attributes(call)
    powers = power(call, call.emit("Abs", call[0]), p)
    return power(call, call.emit("SumPool", powers, **attributes), 1 / p)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(call: Call) -> Tensor:
    axes = tuple(range(2, len(call[0].shape)))
    if call.op == "GlobalLpPool":
        return norm(call, call[0], call.get("p", 2), axes, True)
    return call.emit("ReduceMax" if call.op == "GlobalMaxPool" else "ReduceMean", call[0], axes=axes, keepdims=True)


@converts("MaxUnpool")
def max_unpool(call: Call) -> Tensor:
    x, kernel = call[0], call.get("kernel_shape")
    window = window_attributes(call, x.shape[2:], kernel)
    axes = zip(x.shape[2:], window["strides"], kernel, window["pads"], window["pads"][len(kernel) :])
    plain = (*x.shape[:2], *((n - 1) * step + size - a - b for n, step, size, a, b in axes))
    shape = call.numbers(2, default=plain)
    flat = (call.reshape(tensor, (-1,)) for tensor in (call[1], x))
    y = call.emit("ScatterElements", call.fill(0, x.dtype, (math.prod(shape),)), *flat, axis=0)
    return call.reshape(y, shape)


@converts("LRN")
def local_response_norm(call: Call) -> Tensor:
    x, size = call[0], call.get("size")
    attributes = {"alpha": call.get("alpha", 1e-4), "beta": call.get("beta", 0.75), "bias": call.get("bias", 1.0)}
    return call.emit("LRN", x, size=size, **attributes)
