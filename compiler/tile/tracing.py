"""Running a kernel's Python function on tensors that hold no values, to get its statements."""

import dis
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from compiler.ir import DType, Shape
from compiler.ops import Array
from compiler.tile.errors import KernelError, Place
from compiler.tile.language.scalars import Scalar
from compiler.tile.language.tensors import Size, Tensor
from compiler.tile.language.tracer import Site, Tracer
from compiler.tile.statements import Body, Parameter, Reshape, Trace, Write

MAX_TABLE_ELEMENTS = 2**20


class Argument(NamedTuple):
    """A tensor given to a kernel."""

    name: str
    dtype: DType
    shape: Shape
    annotation: Tensor | None
    array: Array | None = None


def place_of(function: Callable[..., Any]) -> Place:
    """The line of its `def`, which decorators may precede."""
    code = inspect.unwrap(function).__code__
    places = (Place(code.co_filename, code.co_firstlineno + offset) for offset in range(40))
    return next((x for x in places if re.match(r"def\b", x.text)), Place(code.co_filename, code.co_firstlineno))


def rebound_names(function: Callable[..., Any]) -> dict[str, Place]:
    """Where the function assigns to each of its local names."""
    code = inspect.unwrap(function).__code__
    return {
        (x.argval[0] if isinstance(x.argval, tuple) else x.argval): Place(code.co_filename, x.positions.lineno)
        for x in dis.get_instructions(code)
        if x.opname.startswith(("STORE_FAST", "STORE_DEREF")) and x.positions and x.positions.lineno
    }


def annotations_of(function: Callable[..., Any]) -> dict[str, Tensor]:
    """The parameters that are annotated as tensors. A postponed annotation that cannot be resolved allows any."""
    found = dict(inspect.get_annotations(function))
    with suppress(NameError, AttributeError):
        found = inspect.get_annotations(
            function, locals=inspect.getclosurevars(inspect.unwrap(function)).nonlocals, eval_str=True
        )
    named = {
        name for name, x in found.items() if x is Tensor or (isinstance(x, str) and re.search(r"\b[Tt]ensor\b", x))
    }
    return {
        name: Tensor() if name in named else x for name, x in found.items() if name in named or isinstance(x, Tensor)
    }


def trace(
    function: Callable[..., Any],
    call: Callable[[Mapping[str, Tensor]], Any],
    arguments: Sequence[Argument],
    in_place: Collection[str],
    tiles: dict[Site, Shape],
) -> Trace:
    """`call` runs the function, given a tensor for each argument by name."""
    tracer, place = Tracer(tiles), place_of(function)
    paths, body = tracer.paths(place), ()
    with tracer.active():
        while True:
            try:
                next(paths)
            except StopIteration as finished:
                body = finished.value
                break
            tensors = {x.name: _parameter(x, place) for x in arguments}
            if call(tensors) is not None:
                raise KernelError("a kernel returns nothing. Make the result a parameter: `out[:] = result`.", place)
    given = {tensors[x.name].number: x for x in arguments}
    body += _mirrored(tracer, given)
    parameters = [Parameter(number, x.name, x.dtype, x.shape, x.name in in_place) for number, x in given.items()]
    for position, (number, x) in enumerate(given.items()):
        if number in tracer.fetched and x.array is not None and x.array.size <= MAX_TABLE_ELEMENTS:
            parameters[position] = replace(parameters[position], table=tuple(map(int, x.array.flat)))
        if any(target == number for target, _ in tracer.mirrors):
            parameters[position] = replace(parameters[position], in_place=True)
    return Trace(getattr(function, "__name__", "kernel"), place, tuple(parameters), body, tuple(tracer.warnings))


def _parameter(argument: Argument, place: Place) -> Tensor:
    name, dtype, shape, annotation, _ = argument
    x = Tensor(dtype=dtype, name=name, format=annotation.format if annotation is not None else None)
    stated = annotation.shape if annotation is not None else []
    if open_at := [position for position, size in enumerate(stated) if size is Ellipsis][:1]:
        filler = [Size.STATIC] * (len(shape) - len(stated) + 1)
        stated = [*stated[: open_at[0]], *filler, *stated[open_at[0] + 1 :]]
    stated = stated or [Size.STATIC] * len(shape)
    wrong_dtype = annotation is not None and annotation.dtype not in (None, dtype)
    wrong_size = any(not isinstance(size, Size) and size not in (-1, real) for size, real in zip(stated, shape))
    if wrong_dtype or wrong_size or len(stated) != len(shape):
        raise KernelError(f"'{name}' is declared as {annotation}, but the call gives {dtype}{list(shape)}.", place)
    x.shape = [Scalar(real) if size in (Size.DYNAMIC, -1) else real for size, real in zip(stated, shape)]
    x.define()
    x.origin, x.is_parameter = x.number, True
    return x


def _mirrored(tracer: Tracer, given: Mapping[int, Argument]) -> Body:
    """A cache that is passed under a second name for its result is copied there once, unless both are one array."""
    body: Body = ()
    for (target, source), place in tracer.mirrors.items():
        a, b = given[target], given[source]
        if (
            a.array is None
            or b.array is None
            or a.array.__array_interface__["data"] != b.array.__array_interface__["data"]
        ):
            alias = tracer.number()
            body += Reshape(place, alias, source, a.dtype, a.shape), Write(place, target, alias, None)
    return body
