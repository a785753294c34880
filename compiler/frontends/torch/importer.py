"""Running a program's calls through their converters."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from compiler.errors import Error, ModelError, ShapeError, UnsupportedError
from compiler.frontends.builder import Builder, Handle
from compiler.frontends.builder.spelling import to_dtype
from compiler.frontends.torch.aliases import Cell
from compiler.frontends.torch.folding import idle_calls
from compiler.frontends.torch.program import Call, Program, Value
from compiler.frontends.torch.registry import Aliasing, Converter, Pairs, find
from compiler.frontends.torch.sizes import SCALAR_OPS, Sizes
from compiler.ir import Constant, Graph, Node, Shape, Tensor, TensorType
from compiler.ir.constant import Absent
from compiler.ir.dims import is_data_size, symbols_in
from compiler.ir.graph import check_node_count


def import_program(program: Program, input_shapes: Mapping[str, Shape]) -> Graph:
    check_node_count(len(program.calls))
    _refuse_unsupported(program, set())
    sizes = Sizes(program, input_shapes)
    importer = _Importer(program, sizes, set())
    # Which inputs and buffers are written, and so must stay on the device, shows only once views are traced.
    if written := importer.run():
        _refuse_unsupported(program, written)
        importer = _Importer(program, sizes, written)
        importer.run()
    return importer.graph()


def _scalar_op(call: Call) -> Any:
    library, _, name = call.target.rpartition(".")
    return SCALAR_OPS.get(name) if library in ("_operator", "builtins", "math", "torch") else None


def _refuse_unsupported(program: Program, written: set[Value]) -> None:
    idle = idle_calls(program, written)
    working = (call for call in program.calls if id(call) not in idle)
    lacking = [call for call in working if not (find(call.target, call.is_complex)[0] or _scalar_op(call))]
    missing = Counter(call.target + " on complex numbers" * call.is_complex for call in lacking)
    if missing:
        listed = ", ".join(f"{target} ({count})" for target, count in missing.most_common())
        raise UnsupportedError(
            f"The program has ops with no converter, with their counts: {listed}. "
            "Write one for each with npusim.torch.register_converter, or export the model to ONNX."
        )


class _Importer:
    def __init__(self, program: Program, sizes: Sizes, state: set[Value]) -> None:
        self.program, self.sizes, self.state = program, sizes, state
        self.builder = Builder(program.name)
        self.known: dict[Value, Any] = {}
        """A Cell for each tensor, and a number for each size."""
        self.sources: dict[Value, tuple[str, Handle]] = {}

    def run(self) -> set[Value]:
        """Convert every call. Returns the inputs and weights that were written."""
        self._add_sources()
        with self.builder:
            for call in self.program.calls:
                with self.builder.scope("" if call.layer.startswith("_empty_nn_module") else call.layer):
                    self._convert(call)
            for value, (name, _) in self.sources.items():
                if name in self.program.writes:
                    self.known[value].write(self._handles(self.program.writes[name]))
        return {value for value, (_, handle) in self.sources.items() if self.known[value].tensor is not handle.tensor}

    def graph(self) -> Graph:
        builder = self.builder
        with builder:
            results = {name: self._handles(value) for name, value in self.program.outputs.items()}
            outputs = {name: y if isinstance(y, Handle) else builder.const(y) for name, y in results.items()}
            for value, (name, handle) in self.sources.items():
                if value in self.state:
                    builder.write(handle, self._handles(value))
                    outputs.setdefault(name, handle)
            builder.output(**outputs)
        if buffers := [name for value, (name, _) in self.program.weights.items() if value in self.state]:
            builder.warn(
                f"The model writes {len(buffers)} of its buffers, such as '{buffers[0]}'. They are inputs that stay on "
                "the device, so for values, give their starting contents among the inputs."
            )
        builder.info.gradients = tuple(self.program.gradients)
        builder.drop_unused()
        return _ordered_after_sizes(builder.graph)

    def _add_sources(self) -> None:
        builder, input_names = self.builder, {value.name for value in self.program.inputs}
        tied: dict[int, Handle] = {}
        for value in self.program.inputs:
            dtype, shape = self._expected(value)
            self.sources[value] = value.name, builder.input(value.name, shape, dtype, state=value in self.state)
        for value, (name, constant) in self.program.weights.items():
            name = value.name if name in input_names else name
            if value in self.state:
                self.sources[value] = name, builder.input(name, constant.shape, constant.dtype, state=True)
            else:
                if id(constant) not in tied:
                    tied[id(constant)] = builder.const(constant, name=name)
                self.sources[value] = name, tied[id(constant)]
        self.known = {value: Cell(handle.tensor) for value, (_, handle) in self.sources.items()}

    def _convert(self, call: Call) -> None:
        converter, is_twin = find(call.target, call.is_complex)
        if not (converter or _scalar_op(call)):
            self._fold(call)
            return
        try:
            arguments, keywords = self._handles(call.arguments), {k: self._handles(v) for k, v in call.keywords.items()}
            if converter is None:
                self.known[call.result] = _scalar_op(call)(*arguments)
                return
            given = [*zip([*call.arguments, *call.keywords.values()], [*arguments, *keywords.values()])]
            before = [(value, handle, handle.tensor) for value, handle in given if isinstance(handle, Handle)]
            results = self._results(call, converter, arguments, keywords)
            # The in-place twin of a view, such as `squeeze_`, changes no element, and export goes on from its result.
            if is_twin and converter.aliasing is Aliasing.NEVER:
                self.known[call.result] = self.known[call.arguments[0]]
                self.known[call.result].write(results[0])
                return
            for value, handle, tensor in before:
                if call.mutates and handle.tensor is not tensor:
                    self.known[value].write(handle)
            for index, (value, result) in enumerate(zip(_listed(call.result), results)):
                if isinstance(value, Value):
                    self.known[value] = self._cell(call, converter, index, result, arguments, keywords)
        except Error as error:
            raise type(error)(f"{_describe(call)}: {error}") from error.__cause__
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"its converter cannot take these arguments ({type(error).__name__}: {error})."
            raise UnsupportedError(f"{_describe(call)}: {message}") from error

    def _fold(self, call: Call) -> None:
        """Its results are constants. Their values are not known, which only a run with values minds."""
        unknown = Absent(f"it comes from {call.target}, which has no converter")
        for value in _listed(call.result):
            if type_ := self._expected(value):
                self.known[value] = Cell(self.builder.const(Constant(type_.dtype, type_.shape, unknown)).tensor)

    def _results(self, call: Call, converter: Converter, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """The converter's results, held to the dtypes and shapes that torch found. An unread one may be None."""
        values = [value for value in _listed(call.result) if isinstance(value, Value)]
        from_data = any(map(self.sizes.is_open, values))
        results = _listed(converter(arguments, keywords, None if from_data else self._expected(call.result)))
        for value, result in zip(values, results) if from_data else ():
            self.sizes.learn(value, result.shape)
        expected = self._expected(call.result)
        if call.result is not None and len(results) != len(_listed(expected)):
            raise ModelError(f"its converter returned {len(results)} results, but the op has {len(_listed(expected))}.")
        for index, (result, type_) in enumerate(zip(results, _listed(expected))):
            if type_ and (result is not None or not call.target.startswith("aten.")):
                if not isinstance(result, Handle):
                    raise ModelError(f"its converter must return graph tensors, not {result!r:.60}.")
                if [*map(int, result.shape)] != [*map(int, type_.shape)]:
                    raise ShapeError(f"its result has the shape {list(result.shape)}, not {list(type_.shape)}.")
                results[index] = result.to(type_.dtype)
        return results

    def _cell(
        self, call: Call, converter: Converter, index: int, result: Any, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        if not isinstance(result, Handle):
            return result
        if not self._is_view(call, converter.aliasing, result, arguments):
            return Cell(result.tensor)
        base = self.known[call.arguments[0]]
        if result.tensor is base.tensor:
            return base

        def remake(tensor: Tensor) -> Tensor:
            handle: Handle = self._results(call, converter, [Handle(self.builder, tensor), *arguments[1:]], keywords)[
                index
            ]
            return handle.tensor

        return Cell(result.tensor, base, base.tensor, remake)

    def _is_view(self, call: Call, aliasing: Aliasing, result: Handle, arguments: list[Any]) -> bool:
        if aliasing is Aliasing.IF_CONTIGUOUS:
            return self.sizes.is_contiguous(call.arguments[0]) or not self.sizes.is_contiguous(call.result)
        if aliasing is Aliasing.IF_UNCHANGED:
            return result.tensor is arguments[0].tensor and call.result.strides == call.arguments[0].strides
        return aliasing is Aliasing.ALWAYS

    def _handles(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._handles(item) for item in argument]
        if not isinstance(argument, Value):
            return argument
        known = self.known.get(argument)
        if known is None:
            raise UnsupportedError(f"The value '{argument.name}' is needed, but npusim does not compute it.")
        return (
            (Pairs if argument.is_complex else Handle)(self.builder, known.read()) if isinstance(known, Cell) else known
        )

    def _expected(self, result: Any) -> Any:
        if isinstance(result, list):
            return [self._expected(item) for item in result]
        if isinstance(result, Value) and result.dtype:
            return TensorType(to_dtype(result.dtype), self.sizes.shape(result))
        return None


def _ordered_after_sizes(graph: Graph) -> Graph:
    """A node that uses a data-dependent size, but reads no tensor of that size, waits for the node that decides it."""
    deciders: dict[str, Node] = {}
    for node in graph.nodes:
        for name in symbols_in(node.attributes).keys() - symbols_in([x.shape for x in node.operands]).keys():
            if is_data_size(name):
                node.keep = True
                graph.order(deciders.setdefault(name, node), node)
    return graph


def _listed(result: Any) -> list[Any]:
    return list(result) if type(result) in (list, tuple) else [result]


def _describe(call: Call) -> str:
    return f"{call.target} in '{call.layer}'" if call.layer else call.target
