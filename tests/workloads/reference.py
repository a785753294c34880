"""Evaluating a graph node by node with numpy, with no compiler and no device."""

import numpy as np

from compiler.ir.dims import bind
from compiler.ops import evaluate
from compiler.ops.constants import materialise


def run_graph(graph, inputs, sizes=None):
    sizes = sizes or {}
    values = {tensor: materialise(tensor.constant, sizes) for tensor in graph.tensors() if tensor.constant}
    values |= {tensor: np.asarray(inputs[name]).astype(tensor.dtype.numpy) for name, tensor in graph.inputs.items()}
    for node in graph.nodes:
        operands = [None if tensor is None else values[tensor] for tensor in node.inputs]
        values.update(zip(node.outputs, evaluate(node.op, bind(node.attributes, sizes), operands)))
    return {name: values[tensor] for name, tensor in graph.outputs.items()}
