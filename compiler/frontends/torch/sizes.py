"""Dynamic dimensions: binding torch's symbols to ours, and arithmetic on them. Expressions are parsed, never run."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

from compiler.errors import ShapeError, UnsupportedError, suggestion
from compiler.frontends.torch.program import Program, Size, Value
from compiler.ir import Shape, Symbolic, ceil_div, symbol
from compiler.ir.dims import bounds, dim_max, dim_min


def require_fixed(*sizes: Any) -> None:
    if any(isinstance(size, Symbolic) for size in sizes):
        raise UnsupportedError("it needs a fixed size here; give one size, not a range, with --input-shape.")


def _fixed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For arithmetic that symbols cannot carry."""

    def checked(*numbers: Any) -> Any:
        require_fixed(*numbers)
        return function(*numbers)

    return checked


def _exact(function: Callable[..., Any]) -> Callable[..., Any]:
    """Symbols carry this with integers, but Python would mix them with a float at their bound."""
    return lambda *numbers: (_fixed(function) if float in map(type, numbers) else function)(*numbers)


def _power(base: Any, exponent: Any) -> Any:
    if not -64 <= exponent <= 64:
        raise ValueError("an exponent is too large")
    whole = type(exponent) is int and exponent >= 0
    return math.prod([base] * exponent) if whole else _fixed(operator.pow)(base, exponent)


_DIVIDE = _fixed(operator.truediv)
SCALAR_OPS: dict[str, Callable[..., Any]] = {
    **{name: _exact(getattr(operator, name)) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos")},
    # Comparisons only feed the assertions that export adds, which binding the inputs has already checked.
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")},
    **{name: _fixed(getattr(math, name)) for name in ("ceil", "floor", "trunc")},
    "truediv": _DIVIDE,
    "pow": _power,
    "round": _fixed(round),
    "sym_float": _fixed(float),
    "sym_int": _fixed(int),
    "sym_max": dim_max,
    "sym_min": dim_min,
    "sym_not": operator.not_,
    "sym_sum": lambda *terms: sum(terms[0] if isinstance(terms[0], list) else terms),
    "sym_sqrt": _fixed(math.sqrt),
    "_sym_sqrt": _fixed(math.sqrt),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(SCALAR_OPS["add"], terms),
    "Mul": lambda *factors: reduce(SCALAR_OPS["mul"], factors),
    "Max": lambda *dims: reduce(dim_max, dims),
    "Min": lambda *dims: reduce(dim_min, dims),
    "CeilDiv": ceil_div,
    "Float": float,
    "Integer": int,
    "Identity": lambda dim: dim,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv", "Rational"), _DIVIDE),
    **dict.fromkeys(("FloorToInt", "floor"), SCALAR_OPS["floor"]),
    **dict.fromkeys(("CeilToInt", "ceiling"), SCALAR_OPS["ceil"]),
    "TruncToInt": SCALAR_OPS["trunc"],
    "ToFloat": SCALAR_OPS["sym_float"],
}


class Sizes:
    """A dynamic axis takes the size that the user gives, or else the range that it was exported with."""

    def __init__(self, program: Program, given: Mapping[str, Shape]) -> None:
        self._symbols: dict[str, int] = {}
        self._evaluated: dict[str, int] = {}
        inputs = {value.name: value for value in program.inputs}
        for name, shape in given.items():
            if name not in inputs:
                raise ShapeError(f"The model has no input '{name}'.{suggestion(name, inputs)}")
            if len(shape) != len(inputs[name].sizes):
                raise ShapeError(f"Input '{name}' has {len(inputs[name].sizes)} axes, but {list(shape)} was given.")
            for size, dim in zip(inputs[name].sizes, shape):
                self._solve(size, dim)
        self._take_exported_ranges(program, given)
        for name, shape in given.items():
            self._check(inputs[name], shape, program)

    def dim(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._evaluated:
            self._evaluated[size] = _evaluate(_parse(size), self._symbols)
        return self._evaluated[size]

    def shape(self, value: Value) -> Shape:
        return tuple(map(self.dim, value.sizes))

    def is_open(self, value: Value) -> bool:
        """Whether it has a size that the data decides, and that no earlier call gave."""
        return any(_symbols_of(size) - self._symbols.keys() for size in value.sizes)

    def learn(self, value: Value, shape: Shape) -> None:
        for size, dim in zip(value.sizes, shape):
            self._solve(size, dim)

    def is_contiguous(self, value: Value) -> bool:
        shape = [*map(int, self.shape(value))]
        strides = enumerate(value.strides)
        return all(shape[i] == 1 or int(self.dim(stride)) == math.prod(shape[i + 1 :]) for i, stride in strides)

    def _solve(self, size: Size, dim: int) -> None:
        """Export derives one axis from another only as `a * symbol + b`."""
        for name in _symbols_of(size):
            if name not in self._symbols:
                offset, next_one = (_evaluate(_parse(str(size)), {name: at}) for at in (0, 1))
                self._symbols[name] = (dim - offset) // max(next_one - offset, 1)

    def _take_exported_ranges(self, program: Program, given: Mapping[str, Shape]) -> None:
        unbound: dict[str, str] = {}
        for value in program.inputs:
            for axis, size in enumerate(value.sizes):
                for name in _symbols_of(size) - self._symbols.keys():
                    lower, upper = program.ranges.get(name, (0, None))
                    if upper is None:
                        unbound.setdefault(name, f"axis {axis} of '{value.name}'")
                    else:
                        self._symbols[name] = symbol(f"{value.name}.{axis}", 1 if lower <= 2 else lower, upper)
        if unbound:

            def example(axis: int, size: Size) -> str:
                if _symbols_of(size) & unbound.keys():
                    return "128" if axis else "1"
                return _as_in_flag(self.dim(size))

            dynamic = [value for value in program.inputs if value.name in given or any(map(_symbols_of, value.sizes))]
            flag = ";".join(f"{x.name}:{','.join(map(example, range(len(x.sizes)), x.sizes))}" for x in dynamic)
            raise ShapeError(
                f"The model has unbound dimensions: {', '.join(unbound.values())}. "
                f'Give their sizes, for example with --input-shape "{flag}" (input_shapes in Python).'
            )

    def _check(self, value: Value, shape: Shape, program: Program) -> None:
        for axis, (size, dim) in enumerate(zip(value.sizes, shape)):
            where = f"Axis {axis} of input '{value.name}' was given as {_as_in_flag(dim)}"
            if isinstance(size, int) and size != dim:
                remedy = "Export again with that size, or with dynamic_shapes and an example size above 1."
                raise ShapeError(f"{where}, but the program was exported with it fixed at {size}. {remedy}")
            if bounds(self.dim(size)) != bounds(dim):
                raise ShapeError(f"{where}, but the program ties it to other axes, which make it {self.dim(size)}.")
            for name in _symbols_of(size):
                (lower, upper), (least, most) = program.ranges.get(name, (0, None)), bounds(self._symbols[name])
                if least < (lower if lower > 2 else 1) or (upper is not None and most > upper):
                    exported = f"{max(lower, 1)} to {upper}" if upper else f"{max(lower, 1)} or more"
                    raise ShapeError(f"{where}, outside the range that it was exported for ({exported}).")


def _as_in_flag(dim: int) -> str:
    """`8`, or for a range, `1~8`."""
    return "~".join(map(str, dict.fromkeys(bounds(dim))))


@lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    try:
        return ast.parse(expression[:10_000], mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ShapeError(f"The size '{expression:.80}' is not an expression.") from None


def _symbols_of(size: Size) -> set[str]:
    return set() if isinstance(size, int) else {*filter(None, map(_symbol_name, ast.walk(_parse(size))))}


def _symbol_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return None


def _evaluate(node: ast.expr, symbols: Mapping[str, int]) -> Any:
    if name := _symbol_name(node):
        if name not in symbols:
            raise UnsupportedError(f"The size '{name}' depends on the data. Such models can enter through ONNX.")
        return symbols[name]
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, symbols)
        case ast.Call(ast.Name(function), arguments) if function in _FUNCTIONS:
            numbers = [_evaluate(argument, symbols) for argument in arguments]
            if function == "Float" or all(isinstance(number, int | float) for number in numbers):
                return _FUNCTIONS[function](*numbers)
    raise UnsupportedError(f"The size '{ast.unparse(node):.80}' is not arithmetic that npusim knows.")
