"""The walk over a model: its graph, the bodies of its functions and the branches of its control flow."""

from collections import ChainMap, Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, defs

from compiler.errors import LimitError, ModelError, UnsupportedError
from compiler.frontends.onnx.call import CONVERTERS, Call, Frame, Scope
from compiler.frontends.onnx.cutting import chosen_outputs
from compiler.frontends.onnx.emitter import Emitter
from compiler.frontends.onnx.files import ModelFile
from compiler.frontends.onnx.inputs import input_types
from compiler.frontends.onnx.run_time_sizes import bounded
from compiler.frontends.onnx.tensors import constant_of, sparse_constant_of
from compiler.ir import Graph, Shape, Tensor
from compiler.ir.constant import FileSlice
from compiler.ir.graph import check_node_count
from compiler.ops import Array

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MAX_DEPTH = 40
"""How deeply functions and control flow may nest."""
_STANDARD = ("", "ai.onnx")


class Importer:
    def __init__(self, file: ModelFile, shape_operands: Mapping[str, Array]) -> None:
        self.file = file
        name = file.path.name.removesuffix(".gz").removesuffix(".onnx") if file.path else file.model.graph.name
        self.graph = Graph(name or "model")
        self.emitter = Emitter(self.graph, shape_operands)
        self._functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self._converted = 0
        self._size_limits: dict[str, Shape] = {}
        self._warnings: dict[str, None] = {}

    def run(self, input_shapes: Mapping[str, Shape], out_nodes: Sequence[str] = ()) -> Graph:
        model, graph = self.file.model, self.graph
        if not model.graph.output or not model.opset_import:
            source = f"'{self.file.path}'" if self.file.path else "The model"
            raise ModelError(f"{source} has no outputs or no opset: it is truncated, or is not an ONNX model.")
        self.check_size(len(model.graph.node))
        if any(isinstance(text, bytes) for text in _texts(model)):  # what protobuf gives for bad UTF-8
            raise ModelError("The model holds names that are not text: it is damaged. Download or export it again.")
        frame = Frame({}, _opset(model.opset_import, NEWEST_OPSET))
        names = chosen_outputs(model.graph.node, out_nodes) or [output.name for output in model.graph.output]
        nodes = _needed(model.graph.node, names) if out_nodes else model.graph.node
        self._check_ops(nodes, frame.opset)
        stored = {x.name for x in model.graph.initializer} | {x.values.name for x in model.graph.sparse_initializer}
        computed = {name for node in model.graph.node for name in node.output}
        self._size_limits = {name: shape for name, shape in input_shapes.items() if name in computed}
        input_shapes = {name: shape for name, shape in input_shapes.items() if name not in computed}
        for name, type_ in input_types([x for x in model.graph.input if x.name not in stored], input_shapes).items():
            frame.scope[name] = graph.add_input(name, *type_)
        self._add_initializers(model.graph, frame.scope, self.file.skipped)
        for name, value in zip(names, self._convert(nodes, frame, names)):
            if not isinstance(value, Tensor):
                raise UnsupportedError(f"Output '{name}' is a sequence or an optional; only tensors can be outputs.")
            graph.outputs[name] = self.emitter.at_run_time(value)
        self.emitter.drop_absorbed()
        graph.sort()
        graph.info.warn(*self._warnings)
        if leading := [x.shape[0] for x in graph.inputs.values() if len(x.shape) > 1]:
            graph.info.batch = leading[0]
        return graph

    def inline_graph(self, call: Call, body: GraphProto, inputs: Sequence[Any] = (), label: str = "") -> list[Any]:
        """Convert a branch, or one turn of a loop, in the scope of the node that holds it."""
        scope = ChainMap({info.name: value for info, value in zip(body.input, inputs)}, call.frame.scope)
        self._add_initializers(body, scope, {})
        frame = replace(call.frame, scope=scope, prefix=f"{call.name}/{label}", depth=call.frame.depth + 1)
        return self._convert(body.node, frame, [output.name for output in body.output])

    def inline_function(self, call: Call, function: FunctionProto, *, standard: bool = False) -> tuple[Any, ...]:
        scope = {name: call.optional(position) for position, name in enumerate(function.input)}
        arguments = {default.name: default for default in function.attribute_proto} | call.attributes
        opset = _opset(function.opset_import, call.opset)
        layers = call.layers if standard else call.frame.layers
        frame = Frame(scope, opset, f"{call.name}/", arguments, layers, call.frame.depth + 1)
        wanted = [name if call.wants(position) else "" for position, name in enumerate(function.output)]
        return tuple(self._convert(function.node, frame, wanted))

    def warn_once(self, message: str) -> None:
        self._warnings[message] = None

    def check_size(self, more_nodes: int) -> None:
        check_node_count(self._converted + more_nodes)

    def _add_initializers(self, graph: GraphProto, scope: Scope, skipped: Mapping[int, FileSlice]) -> None:
        for position, proto in enumerate(graph.initializer):
            constant = constant_of(proto, self.file.path, skipped.get(position))
            scope[proto.name] = self.graph.add_constant(proto.name, constant)
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            scope[name] = self.graph.add_constant(name, sparse_constant_of(sparse, self.file.path))

    def _convert(self, nodes: Sequence[NodeProto], frame: Frame, outputs: Sequence[str]) -> list[Any]:
        """Convert each node once its inputs exist, so the file need not be sorted."""
        if frame.depth > MAX_DEPTH:
            raise LimitError(f"Functions and control flow nest over the limit of {MAX_DEPTH} levels.")
        self.check_size(len(nodes))
        self._converted += len(nodes) + 1
        ready, scope = deque(nodes), frame.scope
        waiting: dict[str, list[NodeProto]] = {}
        while ready:
            proto = ready.popleft()
            if missing := next((name for name in _reads(proto) if name not in scope), None):
                waiting.setdefault(missing, []).append(proto)
                continue
            call = Call(self, proto, frame)
            for name, result in zip(proto.output, self._convert_node(call)):
                if name in self._size_limits and not frame.depth:
                    result = bounded(call, name, result, self._size_limits[name])
                if name:
                    scope[name] = result
                    ready.extendleft(waiting.pop(name, ()))
        if waiting:
            raise ModelError(_why_stuck(waiting))
        for name in outputs:
            if name and name not in scope:
                raise ModelError(f"Nothing in the model produces the output '{name}'.")
        return [scope.get(name) for name in outputs]

    def _convert_node(self, call: Call) -> tuple[Any, ...]:
        if function := self._function_of(call.proto):
            return self.inline_function(call, function)
        if (converter := CONVERTERS.get(_op_name(call.proto))) is None:
            call.refuse("there is no converter for it")
        try:
            results = converter(call)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            operands = [x for x in call.inputs if x is not None]
            raise ModelError(f"{call} is malformed: its attributes do not suit its inputs {operands}.") from error
        results = results if isinstance(results, tuple) else (results,)
        if any(call.proto.output[len(results) :]):
            call.refuse(f"only its first {len(results)} output(s) can be computed")
        return results

    def _function_of(self, proto: NodeProto) -> FunctionProto | None:
        return self._functions.get((proto.domain, proto.op_type, proto.overload)) if self._functions else None

    def _check_ops(self, all_nodes: Sequence[NodeProto], opset: int) -> None:
        """Refuse every unsupported op at once, and an oversized model before any of it is expanded."""
        census: dict[int, Counter[str]] = {}

        def count(nodes: Iterable[NodeProto], depth: int) -> Counter[str]:
            if depth > MAX_DEPTH:
                raise ModelError(f"The model's functions call themselves, or nest over {MAX_DEPTH} levels deep.")
            total: Counter[str] = Counter()
            for proto in _with_bodies(nodes):
                if function := self._function_of(proto):
                    if id(function) not in census:
                        census[id(function)] = count(function.node, depth + 1)
                    total.update(census[id(function)])
                else:
                    total[_op_name(proto)] += 1
            return total

        counts = count(all_nodes, 0)
        self.check_size(counts.total())
        refused = [f"{op}{why} x{n}" for op, n in counts.most_common() if (why := _refusal(op, opset)) is not None]
        if refused:
            raise UnsupportedError(
                f"The model uses ops that are not supported: {', '.join(refused)}. "
                f"`npusim list ops` shows those that are, in opsets {OLDEST_OPSET} to {NEWEST_OPSET}."
            )


def _refusal(op: str, opset: int) -> str | None:
    if op not in CONVERTERS:
        return ""
    if "." in op or OLDEST_OPSET <= opset <= NEWEST_OPSET or not defs.has(op):
        return None
    try:  # outside the range, an op is accepted if its definition is one that opsets inside the range share
        nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
        same = defs.get_schema(op, min(opset, 2**30)).since_version == defs.get_schema(op, nearest).since_version
    except (defs.SchemaError, TypeError):
        same = False
    return None if same else f" (as of opset {opset})"


def _op_name(proto: NodeProto) -> str:
    return str(proto.op_type) if proto.domain in _STANDARD else f"{proto.domain}.{proto.op_type}"


def _opset(imports: Iterable[OperatorSetIdProto], default: int) -> int:
    return next((entry.version for entry in imports if entry.domain in _STANDARD), default)


def _bodies(proto: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def _with_bodies(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for proto in nodes:
        yield proto
        for body in _bodies(proto):
            yield from _with_bodies(body.node)


def _texts(model: ModelProto) -> Iterator[str | bytes]:
    graph = model.graph
    yield graph.name
    for node in _with_bodies([*graph.node, *(node for function in model.functions for node in function.node)]):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
    for info in (*graph.input, *graph.output):
        yield from (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    for tensor in graph.initializer:
        yield from (tensor.name, *(entry.value for entry in tensor.external_data))


def _reads(proto: NodeProto) -> Iterator[str]:
    """The names that a node reads, with those that its bodies take from outside."""
    yield from filter(None, proto.input)
    for body in _bodies(proto):
        local = {x.name for x in body.input} | {x.name for x in body.initializer}
        local |= {name for node in body.node for name in node.output}
        read = [name for node in body.node for name in _reads(node)] + [output.name for output in body.output]
        yield from (name for name in read if name not in local)


def _needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    makers = {name: position for position, node in enumerate(nodes) for name in node.output}
    found, pending = set(), list(outputs)
    while pending:
        if (position := makers.get(pending.pop())) is not None and position not in found:
            found.add(position)
            pending += _reads(nodes[position])
    return [nodes[position] for position in sorted(found)]


def _why_stuck(waiting: Mapping[str, list[NodeProto]]) -> str:
    stuck = [(proto, name) for name, protos in waiting.items() for proto in protos]
    producers = {output: proto for proto, _ in stuck for output in proto.output}
    try:
        TopologicalSorter({output: [name] for proto, name in stuck for output in proto.output}).prepare()
    except CycleError as error:
        names = [f"'{producers[name].name or name}'" for name in error.args[1]]
        return f"The graph has a cycle: {' -> '.join(names[:12])}{' ...' * (len(names) > 12)}."
    proto, name = next(entry for entry in stuck if entry[1] not in producers)
    return f"Node '{proto.name}' ({proto.op_type}) reads '{name}', which nothing in the model produces."
