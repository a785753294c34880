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


def with_state(graph):
    """The graph, with what it leaves in its caches as further outputs."""
    graph.outputs.update({node.input(0).name: node.input(1) for node in graph.nodes if node.op == "Assign"})
    return graph


def carried(outputs, graph, tokens):
    """The state inputs of `graph`, after a prompt of so many tokens. A cache shorter than that is a ring or a chunk."""
    inputs = {}
    for name in [name for name, x in graph.inputs.items() if x.is_state]:
        inputs[name] = np.zeros(graph.inputs[name].shape) if "cache" in name else outputs[name]
        for position in range(tokens if "cache" in name else 0):
            inputs[name][:, position % inputs[name].shape[1]] = outputs[name][:, position]
    return inputs
