"""The ONNX backend interface. Models go through the compiler, and values through the simulated device's memory.

A model is compiled when it is run, once the shapes of its inputs are known. Inputs that decide a shape or an axis
(Reshape's shape, ReduceSum's axes) are frozen at that point; every other input is read by the simulated kernels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import npusim
from compiler.errors import OptionError, UnsupportedError
from compiler.frontends.onnx import load

__all__ = ["NpusimBackend", "PreparedModel", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """`result` is the `npusim.Result` of the latest run, with its timing."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = model
        self._options = {"precision": "origin", **options}
        self.result: Any = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is one array, a sequence in the model's order, or a mapping by name."""
        arrays = self._by_name(inputs)
        graph = load(self._model, {name: x.shape for name, x in arrays.items()}, shape_operands=arrays)
        self.result = npusim.simulate(npusim.compile(graph, **self._options), inputs=arrays, values=True, **kwargs)
        names = [output.name for output in self._model.graph.output]
        return namedtupledict("Outputs", names)(*(self.result.outputs[name] for name in names))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        stored = {initializer.name for initializer in self._model.graph.initializer}
        declared = [info for info in self._model.graph.input if info.name not in stored]
        for info in declared:
            if (kind := info.type.WhichOneof("value")) != "tensor_type":
                raise UnsupportedError(f"Input '{info.name}' has the type {kind}; only tensors can be inputs.")
        return _arrays(inputs, [info.name for info in declared])


def _arrays(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    """Arrays by name, from one array, a sequence in the order of `names`, or a mapping."""
    if not isinstance(inputs, Mapping):
        given = [inputs] if isinstance(inputs, np.ndarray | np.generic | onnx.TensorProto) else list(inputs)
        if len(given) != len(names):
            raise OptionError(f"The model takes {len(names)} inputs ({', '.join(names)}), but {len(given)} were given.")
        inputs = dict(zip(names, given))
    return {
        name: onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for name, x in inputs.items()
    }


class NpusimBackend(Backend):
    """Keywords are those of `npusim.compile`, such as `soc`. Here `precision` defaults to "origin"."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise OptionError(f"The simulator runs on the CPU, not on '{device}'. Choose the chip with soc=.")
        return PreparedModel(model, {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper, names = onnx.helper, [name for name in node.input if name]
        distinct = list(dict.fromkeys(names))  # an input that the node reads twice may be given once
        arrays = _arrays(inputs, names if isinstance(inputs, Sequence) and len(inputs) == len(names) else distinct)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare = NpusimBackend.prepare
run_model = NpusimBackend.run_model
run_node = NpusimBackend.run_node
supports_device = NpusimBackend.supports_device
