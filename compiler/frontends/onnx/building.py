"""Converters that are written with the graph builder's tensors: those that frontends share, and users' own."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto, numpy_helper

from compiler.errors import Error, ModelError, OptionError
from compiler.frontends.builder import Builder, Handle
from compiler.frontends.onnx.call import CONVERTERS, Call
from compiler.ir import Attributes, Node, Tensor


class CallBuilder(Builder):
    """Adds its ops to the model that is being imported, as part of one ONNX node."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._graph = call, call.emitter.graph

    def __enter__(self) -> "CallBuilder":
        super().__enter__()
        return self

    def inputs(self, count: int = 0) -> list[Any]:
        """The node's inputs, at least `count` of them. An absent one is None."""
        tensors = map(self._call.optional, range(max(count, len(self._call.inputs))))
        return [tensor and Handle(self, tensor) for tensor in tensors]

    def _add(self, op: str, inputs: Sequence[Tensor | None], attributes: Attributes, name: str) -> Node:
        outputs = self._call.emit_all(op, *inputs, **attributes)
        node = outputs[0].producer or Node(name, op, [], outputs)  # it may have been folded
        self._call.emitter.absorbed.add(node)
        return node


def register(name: str, function: Callable[..., Any]) -> None:
    """`function` takes the node's inputs by position and its attributes by name."""
    if not isinstance(name, str) or not name.strip():
        raise OptionError(f"{name!r:.80} does not name an ONNX op. Give its type as text, such as 'my.domain.MyOp'.")

    def convert(call: Call) -> tuple[Tensor, ...]:
        attributes = {key: _plain(call.get(key)) for key in call.attributes}
        with CallBuilder(call) as builder:
            inputs = builder.inputs()
            try:
                results = function(*inputs, **attributes)
            except Error as error:
                raise type(error)(f"{call}: {error}") from error.__cause__
            except Exception as error:  # it is the user's own code, which can raise anything
                raise ModelError(f"{call}: its converter failed ({type(error).__name__}: {error}).") from error
        results = results if isinstance(results, list | tuple) else [results]
        if not all(isinstance(result, Handle) and result.builder is builder for result in results):
            raise ModelError(f"{call}: its converter must return graph tensors, not {results!r:.60}.")
        return tuple(result.tensor for result in results)

    CONVERTERS[name.replace("::", ".").removeprefix("ai.onnx.").lstrip(".")] = convert


def _plain(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
