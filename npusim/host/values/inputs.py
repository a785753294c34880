"""A run's input arrays: read from a file, checked against the graph, or drawn from a seed."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from compiler.errors import OptionError, ShapeError, suggestion
from compiler.ir import DType, Graph, Tensor, TensorRole
from compiler.ir.casting import convert
from compiler.ir.dims import bind
from compiler.ops import Array
from npusim.host.values.arrays import outlines_in, read_npz

_KEEPS_VALUES = ("Reshape", "Identity", "Cast", "TensorMove", "Transpose")
_WIDEST_BYTES = 8
"""Of an element, as numpy saves it by default."""
_SPARE_BYTES = 2**26
"""Up to here, a wrong array is read, and gets the error that says exactly what is wrong with it."""


def read_inputs(inputs: Mapping[str, Any] | str | os.PathLike[str], graph: Graph, chips: int = 1) -> dict[str, Array]:
    """Arrays in the dtypes of the graph's inputs. State, such as a KV cache, and optional ones may be left out."""
    if isinstance(inputs, str | os.PathLike):
        inputs = _read_file(inputs, graph, chips)
    if not isinstance(inputs, Mapping):
        raise OptionError(f"Inputs must be arrays by name ({_names(graph)}) or a file, not a {type(inputs).__name__}.")
    for name in inputs:
        if name not in graph.inputs:
            hint = suggestion(str(name), graph.inputs) or f" Its inputs are: {_names(graph)}."
            raise OptionError(f"The model has no input '{name}'.{hint}")
    for name, tensor in graph.inputs.items():
        if name not in inputs and not tensor.is_state and tensor.role is not TensorRole.OPTIONAL:
            raise OptionError(
                f"The input '{name}' ({tensor.dtype}{list(tensor.shape)}) is missing. "
                "Give every input, or none to have seeded random ones."
            )
    arrays = {name: as_dtype(value, graph.inputs[name].dtype, f"The input '{name}'") for name, value in inputs.items()}
    for name, array in arrays.items():
        tensor = graph.inputs[name]
        if tensor.role is TensorRole.TOKENS and array.shape in ((tensor.elements,), (1, tensor.elements)):
            arrays[name] = array.reshape(bind(tensor.shape, {}))
    return arrays


def complete_inputs(graph: Graph, given: Mapping[str, Array] | None = None, seed: int = 0) -> dict[str, Array]:
    """`given`, and seeded random values for the other inputs."""
    return {name: given[name] if given and name in given else random_input(graph, name, seed) for name in graph.inputs}


def random_input(graph: Graph, name: str, seed: int = 0) -> Array:
    """The values do not depend on the graph's other inputs."""
    tensor = graph.inputs[name]
    generator = np.random.default_rng([seed, zlib.crc32(name.encode("utf-8", "replace"))])
    low, high = graph.info.input_ranges.get(name) or _default_range(tensor)
    shape = bind(tensor.shape, {})
    if tensor.dtype.is_float:
        drawn = generator.random(shape, np.float32) * np.float32(high - low) + np.float32(low)
    else:
        drawn = generator.integers(int(low), max(int(high), int(low) + 1), shape)
    return convert(np.asarray(drawn), tensor.dtype.numpy)


def as_array(value: Any, what: str) -> Array:
    """A numeric array from an array, a CPU torch tensor, a list or a number."""
    try:
        if hasattr(value, "detach"):  # numpy cannot take torch's narrow floats as they are
            value, name = value.detach(), str(value.dtype).removeprefix("torch.")
            narrow = next((d for d in DType if d.numpy_name == name and not hasattr(np, name)), None)
            with np.errstate(invalid="ignore"):  # memory that was never written may hold signalling NaNs
                value = value.float().numpy().astype(narrow.numpy) if narrow else value.numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"{what} is not an array: {error}") from None
    if array.dtype.kind == "c":  # a model holds a complex tensor as pairs of floats
        return np.stack([array.real, array.imag], -1)
    if array.dtype.kind not in "fiubV" or array.dtype.names:
        raise OptionError(f"{what} must hold real numbers, not {array.dtype}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def as_dtype(value: Any, dtype: DType, what: str) -> Array:
    """Floats are rounded to a float dtype. An integer dtype takes only values that it holds exactly."""
    array = as_array(value, what)
    if array.dtype.type is np.void:  # how numpy saves bf16, fp8 and int4
        if array.dtype.itemsize != dtype.numpy.itemsize or hasattr(np, dtype.numpy_name):
            raise ShapeError(f"{what} holds raw bytes, not {dtype}. Save it as float32 or as integers.")
        return array.view(dtype.numpy)
    with np.errstate(all="ignore"):
        result = convert(array, dtype.numpy)
        if result is not array and not dtype.is_float:
            same_sign = np.array_equal(result.astype(np.float32) < 0, array < 0)
            if not (same_sign and np.array_equal(result.astype(array.dtype), array)):
                raise ShapeError(f"{what} must be {dtype}, which cannot hold its {array.dtype} values. Convert it.")
    return result


def _names(graph: Graph) -> str:
    names = list(graph.inputs)
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8) if names else "it has none"


def _default_range(tensor: Tensor) -> tuple[float, float]:
    """Floats lie in [-1, 1). Integers span the table that they index, or the pixels' range, and else are 0 or 1."""
    if tensor.dtype.is_float:
        return -1, 1
    if tensor.dtype in (DType.UINT8, DType.INT8):
        return (0, 256) if tensor.dtype is DType.UINT8 else (-128, 128)
    tables, pending = [], [tensor]
    while pending:
        for node, position in pending.pop().uses:
            if node.op in _KEEPS_VALUES:
                pending += node.outputs
            elif node.op in ("Gather", "ScatterUpdate") and position == 1:
                tables.append(int(node.input(0).shape[node.attributes["axis"]]))
    return 0, min(*tables, 2 ** (tensor.dtype.bits - 1)) if tables else 2


def read_input_file(path: str | os.PathLike[str], graphs: Iterable[Graph], chips: int = 1) -> dict[str, Array]:
    """A file with far more in it than these graphs' inputs hold on all chips is refused before it is unpacked."""
    inputs = {name: tensor for graph in graphs for name, tensor in graph.inputs.items()}
    most_bytes = _SPARE_BYTES + _WIDEST_BYTES * chips * sum(tensor.elements for tensor in inputs.values())
    outlines = outlines_in(path)
    if sum(outline.nbytes for outline in outlines.values()) > most_bytes:
        name = max(outlines, key=lambda own: outlines[own].nbytes)
        wanted = ", ".join(f"{own}: {list(tensor.shape)}" for own, tensor in list(inputs.items())[:8])
        raise ShapeError(f"'{path}' has '{name}' of shape {list(outlines[name].shape)}, and the model takes {wanted}.")
    return read_npz(path)


def _read_file(path: str | os.PathLike[str], graph: Graph, chips: int) -> dict[str, Array]:
    """Arrays that `numpy.savez` got without names go to the inputs in order."""
    arrays = read_input_file(path, [graph], chips)
    unnamed = list(arrays) == [f"arr_{position}" for position in range(len(graph.inputs))]
    return dict(zip(graph.inputs, arrays.values())) if unnamed and "arr_0" not in graph.inputs else arrays
