"""Reading a live `ExportedProgram`, or exporting a module first."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import ModelError, OptionError
from compiler.frontends.builder.spelling import to_dtype
from compiler.frontends.torch.program import INLINED_BLOCKS, Call, Program, Size, Value
from compiler.ir import Constant, Shape
from compiler.ir.constant import Absent, Inline


def read_object(source: Any, example_inputs: Any, input_shapes: Mapping[str, Shape]) -> Program:
    import torch

    if isinstance(source, torch.export.ExportedProgram):
        return _read(source, "exported_program")
    if not isinstance(source, torch.nn.Module):
        raise ModelError(
            f"A PyTorch model is a module, an ExportedProgram or a .pt2 file, not {type(source).__name__}."
        )
    return _read(_export(source, example_inputs, input_shapes), type(source).__name__)


def _export(module: Any, example_inputs: Any, input_shapes: Mapping[str, Shape]) -> Any:
    """Axes on which `input_shapes` differs from the examples are exported as dynamic."""
    import torch

    if example_inputs is None:
        raise OptionError("A PyTorch module needs example inputs: pass example_inputs=(x, ...).")
    keywords = dict(example_inputs) if isinstance(example_inputs, Mapping) else {}
    several = isinstance(example_inputs, tuple | list)
    arguments = () if isinstance(example_inputs, Mapping) else tuple(example_inputs) if several else (example_inputs,)
    dynamic = torch.export.ShapesCollection()
    for name, example in [*zip(inspect.signature(module.forward).parameters, arguments), *keywords.items()]:
        if name in input_shapes and isinstance(example, torch.Tensor):
            pairs = enumerate(zip(input_shapes[name], example.shape))
            dynamic[example] = {axis: torch.export.Dim.AUTO for axis, (dim, size) in pairs if dim != size}
    try:
        return torch.export.export(module, arguments, keywords, dynamic_shapes=dynamic if len(dynamic) else None)
    except Exception as error:  # it runs the user's own code, which can raise anything
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.400}"
        if "Cache'> in output" in reason:
            reason = (
                "It returns a cache object, which export cannot flatten. Add use_cache=False to the example inputs."
            )
        raise ModelError(f"torch.export cannot trace {type(module).__name__} with these inputs. {reason}") from error


def _read(exported: Any, name: str) -> Program:
    program, signature = Program(name), exported.graph_signature
    tensors = {**exported.constants, **exported.state_dict}
    shared: dict[Any, Constant] = {}
    arguments = []
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs):
        value = _value(node.name, node.meta.get("val"))
        arguments.append(value)
        if not isinstance(value, Value):
            continue
        if spec.kind.name == "USER_INPUT":
            program.inputs.append(value)
        else:
            tensor = tensors[spec.target]
            key = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            shared[key] = shared.get(key) or _constant(tensor)
            program.weights[value] = spec.target, shared[key]
    results = _read_graph(exported.graph_module, arguments, program)
    kinds = [(spec.kind.name.lower(), spec.target, result) for spec, result in zip(signature.output_specs, results)]
    program.set_outputs(kinds, getattr(exported.call_spec.out_spec, "context", None))
    for symbol, limits in exported.range_constraints.items():
        lower, upper = (int(limit) if limit.is_Integer else None for limit in (limits.lower, limits.upper))
        program.ranges[str(symbol)] = lower or 0, upper
    return program


def _read_graph(module: Any, arguments: Sequence[Any], program: Program) -> Any:
    """Append the graph's calls to the program, and return what it returns."""
    known: dict[Any, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
    for node in module.graph.nodes:
        given = [_argument(argument, known) for argument in node.args]
        if node.op == "output":
            return given[0]
        if node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(module)
        elif node.target is operator.getitem:
            known[node] = given[0][given[1]] if isinstance(given[0], list) else None
        elif node.op != "placeholder" and (target := target_name(node.target)) in INLINED_BLOCKS:
            block = next(index for index, item in enumerate(given) if hasattr(item, "graph"))
            known[node] = _read_graph(given[block], given[block + 1 :], program)
        elif node.op != "placeholder":
            known[node] = _value(node.name, node.meta.get("val"), computed=True)
            keywords = {key: _argument(argument, known) for key, argument in node.kwargs.items()}
            layer = [path for path, _ in (node.meta.get("nn_module_stack") or {"": ("", "")}).values()][-1]
            mutates = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            program.calls.append(Call(target, given, keywords, known[node], layer, mutates))
    return []


def target_name(target: Any) -> str:
    if hasattr(target, "_schema") or hasattr(target, "overloads"):
        return str(target)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}".removeprefix("torch.ops.")


def _argument(argument: Any, known: Mapping[Any, Any]) -> Any:
    import torch

    if isinstance(argument, torch.fx.Node):
        return known[argument]
    if isinstance(argument, list | tuple):
        return [_argument(item, known) for item in argument]
    if isinstance(argument, torch.dtype):
        return str(argument).removeprefix("torch.")
    return None if isinstance(argument, torch.device | torch.layout | torch.memory_format) else argument


def _value(name: str, example: Any, computed: bool = False) -> Any:
    import torch

    if isinstance(example, torch.Tensor):
        dtype = str(example.dtype).removeprefix("torch.")
        return Value(name).set_type(dtype, [*map(_size, example.shape)], [*map(_size, example.stride())])
    if isinstance(example, list | tuple):
        return [_value(f"{name}.{index}", item, computed) for index, item in enumerate(example)]
    if isinstance(example, torch.SymInt) and not computed:
        raise ModelError(f"The input '{name}' is a dynamic integer. Export it as a constant, or pass it as a tensor.")
    return Value(name) if computed and example is not None else example


def _size(size: Any) -> Size:
    if isinstance(size, int):
        return size
    from sympy import srepr  # torch depends on it

    return int(size.node.expr) if size.node.expr.is_Integer else str(srepr(size.node.expr))


def _constant(tensor: Any) -> Constant:
    import torch

    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    dtype, shape = to_dtype(tensor.dtype), tuple(tensor.shape)
    if tensor.untyped_storage().device.type == "meta":
        return Constant(dtype, shape, Absent("they are on the meta device"))
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return Constant(dtype, shape, Inline(flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""))
