"""A traced kernel, as plain data. Tensors and integers are variables, known by number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from compiler.errors import PlanError
from compiler.ir import Attributes, DType, Shape
from compiler.tile.errors import Place
from compiler.tile.expressions import Expression

FORMAT_VERSION = 2
CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("MatMul", *CONVOLUTIONS)
Expressions = tuple[Expression, ...]
Axes = tuple[int | None, ...]


class Parameter(Struct, frozen=True):
    number: int
    name: str
    dtype: DType
    shape: Shape
    in_place: bool = False
    """What the kernel does not write keeps its value."""
    table: tuple[int, ...] | None = None
    """Its values, where the kernel reads them as integers and they were given."""


class Literal(Struct, frozen=True):
    """A number as an operand: a float's text, or an integer expression."""

    dtype: DType
    value: str | Expression


class Located(Struct, frozen=True, tag=True):
    place: Place


class Declare(Located, frozen=True):
    result: int
    name: str
    dtype: DType
    shape: Shape


class View(Located, frozen=True):
    result: int
    source: int
    shape: Shape
    offsets: Expressions
    valid: Expressions | None


class Reshape(Located, frozen=True):
    result: int
    source: int
    dtype: DType
    shape: Shape
    valid: Expressions | None = None
    shares: bool = False
    """Writes to the result reach the source."""


class Operation(Located, frozen=True):
    op: str
    settings: dict[str, Any]
    operands: tuple[int | Literal, ...]
    axes: tuple[Axes, ...]
    """For each axis of each operand, the axis of the result that it runs along, if any."""
    results: tuple[tuple[int, DType], ...]
    shape: Shape
    tile: Shape
    """Along the result's axes. A product has (mL0, mL1, kL0, kL1, nL0, nL1, split k)."""
    tile_bytes: int = 0
    """The UB that one tile of its operands and results takes."""
    whole: tuple[int, ...] = ()
    """Axes that cannot be shared out among tasks."""
    label: str = ""

    @property
    def attributes(self) -> Attributes:
        """JSON knows neither tuples nor dtypes."""
        return {
            key: DType(value)
            if key == "to" or key.endswith("dtype")
            else tuple(value)
            if type(value) is list
            else value
            for key, value in self.settings.items()
        }


class Write(Located, frozen=True):
    target: int
    source: int
    offsets: Expressions | None
    """None replaces the whole target, valid shape included."""
    tile: Shape = ()
    parallel: bool = False
    adds: bool = False
    """The tile is added to what is there, atomically, so such writes need no order."""


class WriteRows(Located, frozen=True):
    """Rows of `source` go to the rows of `target` that `index` lists."""

    target: int
    source: int
    index: int
    tile: Shape = ()
    along: tuple[int, int] | None = None
    """(first, count): the index runs over these axes of the target, as if they were one, and not over its rows."""
    adds: bool = False


class Fetch(Located, frozen=True):
    """Reads one element as an integer."""

    result: int
    source: int
    index: Expressions


class Branch(Located, frozen=True):
    condition: Expression
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...]


class Loop(Located, frozen=True):
    index: int
    name: str
    start: Expression
    trips: Expression
    step: int
    body: tuple[Statement, ...]
    parallel: bool = False
    pack: int = 1
    """Trips that one task may hold."""


Statement = Declare | View | Reshape | Operation | Write | WriteRows | Fetch | Branch | Loop
Body = tuple[Statement, ...]


class Trace(Struct, frozen=True):
    name: str
    place: Place
    parameters: tuple[Parameter, ...]
    body: Body
    warnings: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION


def flattened(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from flattened(statement.body)
        elif isinstance(statement, Branch):
            yield from flattened(statement.then + statement.otherwise)


def read_variables(body: Body) -> set[int]:
    read: set[int] = set()
    for statement in flattened(body):
        if isinstance(statement, Operation):
            read.update(x for x in statement.operands if isinstance(x, int))
        elif isinstance(statement, WriteRows):
            read.update((statement.source, statement.index))
        elif isinstance(statement, View | Reshape | Write | Fetch):
            read.add(statement.source)
    return read


def written_variables(body: Body) -> set[int]:
    """The targets of writes, and the tensors whose memory they share."""
    written = set()
    for statement in reversed(list(flattened(body))):
        if isinstance(statement, Write | WriteRows):
            written.add(statement.target)
        elif isinstance(statement, Reshape) and statement.shares and statement.result in written:
            written.add(statement.source)
    return written


def to_text(trace: Trace) -> str:
    return msgspec.json.encode(trace).decode()


def from_text(text: str) -> Trace:
    try:
        trace = msgspec.json.decode(text, type=Trace)
    except msgspec.DecodeError as error:
        raise PlanError(f"A tile kernel in this plan cannot be read ({error}). Compile the model again.") from None
    if trace.format_version > FORMAT_VERSION:
        raise PlanError(f"The tile kernel '{trace.name}' was saved by a newer npusim. Upgrade, or compile it again.")
    return trace
