"""Static W8A8 quantisation of every convolution and matmul that has a weight, with residual branches in int8 too."""

from compiler.ir import Constant, DType, Graph, Node, Tensor
from compiler.target import Chip
from npusim.studies.rewrites.editing import add, folded, replace, weight

_QUANTISED = {"Conv": "QuantConv", "MatMul": "QuantMatMul"}
_LEAST_DEPTH = 16
"""Layers that read fewer channels, such as an image's three or a depthwise filter's one, would only gain padding."""


def quantised(graph: Graph, chip: Chip) -> Graph | None:
    graph = folded(graph, chip)
    chosen = [node for node in graph.nodes if _suits(node)]
    step = graph.add_constant("activation_step", Constant.of(0.05, DType.FP32))
    narrowed: dict[Tensor, Tensor] = {}
    for node in chosen:
        x, w, y = node.input(0), node.input(1), node.outputs[0]
        if x not in narrowed:
            (narrowed[x],) = add(graph, node, "Quantize", x, step)
            for reader, position in [use for use in x.uses if use[0].op == "Add"]:
                graph.set_input(reader, position, *add(graph, reader, "Dequantize", narrowed[x], step, to=x.dtype))
        if w not in narrowed:
            narrowed[w] = weight(graph, w.name, DType.INT8, w.shape)
        scale = weight(graph, f"{w.name}/scale", DType.FP32, (y.shape[1 if node.op == "Conv" else -1],))
        operands = narrowed[x], narrowed[w], scale, node.optional_input(2)
        attributes = {**node.attributes, "out_dtype": y.dtype, "hf32": False}
        replace(graph, node, add(graph, node, _QUANTISED[node.op], *operands, **attributes))
    return graph if chosen else None


def _suits(node: Node) -> bool:
    if node.op not in _QUANTISED:
        return False
    x, w = node.input(0), node.input(1)
    depth = w.shape[1] if node.op == "Conv" else w.shape[-1 if node.attributes["transpose_b"] else -2]
    return w.constant is not None and x.dtype.is_float and x.dtype.bits > 8 and depth >= _LEAST_DEPTH
