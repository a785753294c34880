"""The ONNX files that the benchmarks run: python -m benchmarks.models FILE KIND [SIZE...]"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Network:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int, mean: float = 0.0, spread: float = 0.02) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) * spread + mean)

    def model(self, shape: Sequence[int | str], *results: str, dtype: int = TensorProto.FLOAT) -> onnx.ModelProto:
        """Its one input is called `x`."""
        inputs = [helper.make_tensor_value_info("x", dtype, shape)]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
        graph = helper.make_graph(self.nodes, "benchmark", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def resnet50(batch: int | str = "batch") -> onnx.ModelProto:
    """Version 1.5, with all 102 MB of its weights in the file and its batch norms not yet folded."""
    net = _Network()

    def convolve(x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        weight = net.weight(filters, channels, size, size, spread=1 / (size * math.sqrt(channels)))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = net.op("Conv", x, weight, **window)
        return net.op("BatchNormalization", x, *(net.weight(filters, mean=mean) for mean in (1, 0, 0, 1)))

    x, channels = net.op("Relu", convolve("x", 3, 64, 7, 2)), 64
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = net.op("Relu", convolve(x, channels, width, 1))
            y = convolve(net.op("Relu", convolve(y, width, width, 3, stride)), width, 4 * width, 1)
            shortcut = x if block else convolve(x, channels, 4 * width, 1, stride)
            x, channels = net.op("Relu", net.op("Add", y, shortcut)), 4 * width
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.model([batch, 3, 224, 224], net.op("Gemm", x, net.weight(1000, 2048), net.weight(1000), transB=1))


def bert_base() -> onnx.ModelProto:
    """128 tokens at batch 1, with attention and GELU in pieces, as exporters write them."""
    net, tokens, hidden, heads = _Network(), 128, 768, 12

    def dense(x: str, rows: int = hidden, columns: int = hidden) -> str:
        return net.op("Add", net.op("MatMul", x, net.weight(rows, columns)), net.weight(columns))

    def add_norm(x: str, y: str) -> str:
        return net.op("LayerNormalization", net.op("Add", x, y), net.weight(hidden, mean=1), net.weight(hidden))

    def with_number(kind: str, x: str, number: float) -> str:
        return net.op(kind, x, net.constant(np.float32(number)))

    def split_heads(x: str, order: Sequence[int]) -> str:
        return net.op("Transpose", net.op("Reshape", dense(x), net.constant([1, tokens, heads, -1])), perm=order)

    x = add_norm(net.op("Gather", net.weight(30522, hidden), "x"), net.weight(tokens, hidden))
    for _ in range(12):
        scores = with_number("Div", net.op("MatMul", split_heads(x, (0, 2, 1, 3)), split_heads(x, (0, 2, 3, 1))), 8)
        y = net.op("MatMul", net.op("Softmax", scores, axis=-1), split_heads(x, (0, 2, 1, 3)))
        y = net.op("Reshape", net.op("Transpose", y, perm=(0, 2, 1, 3)), net.constant([1, tokens, hidden]))
        x = add_norm(dense(y), x)
        y = dense(x, columns=4 * hidden)
        gate = with_number("Add", net.op("Erf", with_number("Div", y, math.sqrt(2))), 1)
        x = add_norm(dense(with_number("Mul", net.op("Mul", y, gate), 0.5), rows=4 * hidden), x)
    return net.model([1, tokens], x, dtype=TensorProto.INT64)


def gemm(size: int) -> onnx.ModelProto:
    net = _Network()
    return net.model([size, size], net.op("Gemm", "x", net.weight(size, size)))


def chain(nodes: int) -> onnx.ModelProto:
    """Every node reads the one before it."""
    net, x = _Network(), "x"
    while len(net.nodes) < nodes:
        x = _layer(net, x)
    return net.model([64, 32], x)


def fan(nodes: int) -> onnx.ModelProto:
    """Every branch reads the input, and its result stays alive until one last node reads them all."""
    net = _Network()
    branches = [_layer(net, "x") for _ in range(nodes // 4)]
    return net.model([64, 32], net.op("Concat", *branches, axis=1))


def outputs(nodes: int) -> onnx.ModelProto:
    """Every branch reads the input, and fusion replaces the output that it ends in."""
    net = _Network()
    return net.model([64, 32], *(_dense(net, "x") for _ in range(nodes // 2)))


def _dense(net: _Network, x: str) -> str:
    return net.op("Add", net.op("MatMul", x, net.weight(32, 32)), net.weight(32))


def _layer(net: _Network, x: str) -> str:
    return net.op("Softmax", net.op("Relu", _dense(net, x)))


def relus(nodes: int) -> onnx.ModelProto:
    """The cheapest graph of this size to write."""
    net, x = _Network(), "x"
    for _ in range(nodes):
        x = net.op("Relu", x)
    return net.model([16], x)


KINDS = {build.__name__: build for build in (resnet50, bert_base, gemm, chain, fan, outputs, relus)}

if __name__ == "__main__":
    path, kind, *sizes = sys.argv[1:]
    onnx.save(KINDS[kind](*map(int, sizes)), path)
