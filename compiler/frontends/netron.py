"""A graph as an ONNX file for viewers such as Netron. It holds npusim's own ops and no weights, so it cannot run."""

from typing import Any

from onnx import TensorProto, ValueInfoProto, helper

from compiler.ir import Graph, Node, Tensor
from compiler.ir.printer import layout_text, type_text, value_text

_DOMAIN = "npusim"
_ONNX_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "float8_e4m3fn": "FLOAT8E4M3FN", "float8_e5m2": "FLOAT8E5M2"}


def viewable_model(graph: Graph) -> bytes:
    tensors = list(graph.tensors())
    taken = {tensor.name for tensor in tensors}
    nodes, outputs = [_node(node) for node in graph.nodes], []
    for name, tensor in graph.outputs.items():
        label = name if name not in taken or name == tensor.name else f"{name} (output)"
        outputs.append(_value_info(tensor, label))
        if label != tensor.name:
            nodes.append(helper.make_node("NetOutput", [tensor.name], [label], domain=_DOMAIN))
    body = helper.make_graph(
        nodes,
        graph.name or "graph",
        [_value_info(tensor, tensor.name) for tensor in graph.inputs.values()],
        outputs,
        [_placeholder(tensor) for tensor in tensors if tensor.constant],
        value_info=[_value_info(tensor, tensor.name) for tensor in tensors if tensor.producer],
    )
    model = helper.make_model(body, producer_name="npusim", opset_imports=[helper.make_opsetid(_DOMAIN, 1)])
    return bytes(model.SerializeToString())


def _element_type(tensor: Tensor) -> Any:
    return getattr(TensorProto, _ONNX_NAMES.get(tensor.dtype.numpy_name, tensor.dtype.numpy_name.upper()))


def _value_info(tensor: Tensor, name: str) -> ValueInfoProto:
    shape = [dim if type(dim) is int else repr(dim) for dim in tensor.shape]
    return helper.make_tensor_value_info(name, _element_type(tensor), shape, doc_string=layout_text(tensor.layout))


def _placeholder(tensor: Tensor) -> TensorProto:
    proto = TensorProto(name=tensor.name, data_type=_element_type(tensor), dims=list(map(int, tensor.shape)))
    proto.doc_string, proto.data_location = layout_text(tensor.layout), TensorProto.EXTERNAL
    proto.external_data.add(key="location", value="weights-not-included")
    return proto


def _node(node: Node) -> Any:
    shown = {
        **node.attributes,
        "stored_as": tuple(map(type_text, node.outputs)),
        "layers": node.layers,
        "after": tuple(other.name for other in node.after),
        "stream_label": node.stream_label,
        "core_limit": node.core_limit,
    }
    inputs = [tensor.name if tensor else "" for tensor in node.inputs]
    proto = helper.make_node(node.op, inputs, [tensor.name for tensor in node.outputs], node.name, domain=_DOMAIN)
    proto.attribute.extend(
        helper.make_attribute(key, value_text(value)) for key, value in shown.items() if value not in (None, ())
    )
    return proto
