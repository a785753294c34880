"""Matrix products and convolutions. One whose operands are dequantised becomes a quantised op."""

from typing import Any

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters import qdq
from compiler.ir import Shape, Tensor, ceil_div
from compiler.ir.dims import dim_max
from compiler.ops.windows import WINDOW_DEFAULTS, Window


def product(call: Call, op: str, a: Tensor, b: Tensor, *vectors: Tensor | None, **attributes: Any) -> Tensor:
    """A matrix product with numpy's rule for operands of rank 1."""
    row, column = len(a.shape) == 1, len(b.shape) == 1
    a, b = call.reshape(a, (1, -1)) if row else a, call.reshape(b, (-1, 1)) if column else b
    y = call.emit(op, a, b, *vectors, **attributes)
    return call.reshape(y, (*y.shape[:-2], *y.shape[-2:-1] * (not row), *y.shape[-1:] * (not column)))


@converts("MatMul")
def matmul(call: Call) -> Tensor:
    return qdq.matmul(call, call[0], call[1], None) or product(call, "MatMul", call[0], call[1])


@converts("Gemm")
def gemm(call: Call) -> Tensor:
    a, b, alpha, beta = call[0], call[1], call.get("alpha", 1.0), call.get("beta", 1.0)
    transposes = {
        "transpose_a": bool(call.get("transA", 0)) and len(a.shape) > 1,
        "transpose_b": bool(call.get("transB", 0)),
    }
    addend = call.scale(call[2], beta) if call.optional(2) and beta else None
    columns, bias = b.shape[0 if transposes["transpose_b"] else 1], None
    if addend and alpha == 1 and addend.shape in ((columns,), (1, columns)):
        bias, addend = call.reshape(addend, (columns,)), None
    y = qdq.matmul(call, a, b, bias, **transposes) or product(call, "MatMul", a, b, bias, **transposes)
    y = call.scale(y, alpha)
    return call.emit("Add", y, addend) if addend else y


def _halves(call: Call, totals: list[int]) -> Shape:
    """Split each axis's padding between its two ends."""
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (*small, *large) if call.get("auto_pad", "") == "SAME_UPPER" else (*large, *small)


def stated_window(call: Call) -> dict[str, Shape]:
    """Strides, dilations and pads as the node gives them, empty where it does not."""
    return {name: call.get(name, ()) for name in WINDOW_DEFAULTS}


def window_attributes(call: Call, sizes: Shape, kernel: Shape) -> dict[str, Shape]:
    """Strides, dilations and pads, spelt out."""
    window = Window.of(stated_window(call), kernel)
    pads, mode = (*window.leading, *window.trailing), call.get("auto_pad", "NOTSET")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(sizes, window.strides, window.extents)
        pads = _halves(call, [dim_max((ceil_div(n, step) - 1) * step + extent - n, 0) for n, step, extent in axes])
    elif mode == "VALID":
        pads = (0,) * len(pads)
    elif mode not in ("NOTSET", ""):
        call.refuse(f"its auto_pad is '{mode}', not NOTSET, SAME_UPPER, SAME_LOWER or VALID")
    return {"strides": window.strides, "dilations": window.dilations, "pads": pads}


def conv_attributes(call: Call, x: Tensor, w: Tensor) -> dict[str, Any]:
    return {**window_attributes(call, x.shape[2:], w.shape[2:]), "groups": call.get("group", 1)}


@converts("Conv")
def conv(call: Call) -> Tensor:
    x, w, bias = call[0], call[1], call.optional(2)
    attributes = conv_attributes(call, x, w)
    return qdq.conv(call, x, w, bias, attributes) or call.emit("Conv", x, w, bias, **attributes)


@converts("ConvTranspose")
def conv_transpose(call: Call) -> Tensor:
    x, w = call[0], call[1]
    attributes = conv_attributes(call, x, w)
    window, sizes = Window.of(attributes, w.shape[2:]), x.shape[2:]
    extra = call.get("output_padding", (0,) * len(sizes))
    wanted = call.get("output_shape", ())[-len(sizes) :]
    if not wanted and call.get("auto_pad", "").startswith("SAME"):
        wanted = [size * stride for size, stride in zip(sizes, window.strides)]
    if wanted:
        axes = zip(sizes, window.strides, window.extents, extra, wanted)
        attributes["pads"] = _halves(
            call, [(n - 1) * step + extent + more - out for n, step, extent, more, out in axes]
        )
    return call.emit("ConvTranspose", x, w, call.optional(2), output_padding=extra, **attributes)
