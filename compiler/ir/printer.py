"""A stable text form of the graph, one node a line, for people and for tests."""

from collections.abc import Callable
from typing import Any

from compiler.ir.graph import Attributes, Graph, Node, Tensor
from compiler.ir.layout import Format, Layout


def layout_text(layout: Layout) -> str:
    return str(layout.format) if layout.format is Format.ND else f"{layout.format}/{layout.c0}"


def type_text(tensor: Tensor) -> str:
    """Such as `fp16[1,3,224,224]`, followed by `@NC1HWC0/16` (format and C0) unless it is stored as ND."""
    text = f"{tensor.dtype}[{','.join(map(repr, tensor.shape))}]"
    return text if tensor.layout.format is Format.ND else f"{text}@{layout_text(tensor.layout)}"


def value_text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(value_text, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else repr(value) if isinstance(value, int) else str(value)


def _node_text(node: Node, defaults: Attributes) -> str:
    """Attributes that equal `defaults` are left out."""
    arguments = [f"%{tensor.name}" if tensor else "_" for tensor in node.inputs]
    arguments += [
        f"{key}={value_text(value)}"
        for key, value in sorted(node.attributes.items())
        if key not in defaults or defaults[key] != value
    ]
    results = ", ".join(f"%{tensor.name}: {type_text(tensor)}" for tensor in node.outputs)
    notes = {
        "after": tuple(other.name for other in node.after),
        "stream": node.stream_label,
        "cores": node.core_limit,
        "keep": node.keep,
        "layers": node.layers if node.layers != (node.name,) else (),
    }
    suffix = "".join(f" {key}={value_text(value)}" for key, value in notes.items() if value)
    return f"{results} = {node.op}({', '.join(arguments)}){suffix}"


def graph_text(graph: Graph, defaults_of: Callable[[str], Attributes] = lambda op: {}) -> str:
    lines = [f"input %{tensor.name}: {type_text(tensor)}" for tensor in graph.inputs.values()]
    lines += [f"const %{tensor.name}: {type_text(tensor)}" for tensor in graph.tensors() if tensor.constant]
    lines += [_node_text(node, defaults_of(node.op)) for node in graph.nodes]
    lines += [f"output {name} = %{tensor.name}" for name, tensor in graph.outputs.items()]
    return f"graph {graph.name}\n" + "".join(f"  {line}\n" for line in lines)
