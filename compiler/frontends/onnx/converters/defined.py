"""Ops that the standard defines in terms of other ops, and that are imported through that definition."""

from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.tensors import ONNX_TYPES
from compiler.ir import Tensor

_DEFINED = """
    AffineGrid BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupedMatMul HammingWindow HannWindow
    LinearAttention MeanVarianceNormalization NegativeLogLikelihoodLoss Pack SoftmaxCrossEntropyLoss Unpack
"""


def _type_of(x: Tensor | None) -> TypeProto:
    return helper.make_tensor_type_proto(ONNX_TYPES[x.dtype], [*map(int, x.shape)]) if x else TypeProto()


@converts(*_DEFINED.split())
def through_definition(call: Call) -> tuple[Any, ...]:
    if not defs.has(call.op, call.opset):
        call.refuse(f"the installed onnx package does not define it in opset {call.opset}")
    schema: Any = defs.get_schema(call.op, call.opset)
    node = NodeProto(op_type=call.op, input=call.proto.input, output=call.proto.output)
    for name, attribute in call.attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    for name, declared in schema.attributes.items():
        if declared.default_value.type != AttributeProto.UNDEFINED:
            call.attributes.setdefault(name, declared.default_value)
    if schema.has_function:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        version = min(schema.context_dependent_function_opset_versions)
        types = [_type_of(x).SerializeToString() for x in call.inputs]
        body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    if not body:
        call.refuse("the standard gives no definition for these inputs")
    return call.importer.inline_function(call, FunctionProto.FromString(body), standard=True)
