"""The tensor: a parameter's annotation or a shape outside a kernel, and a variable inside one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial, wraps
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar, cast

from compiler.errors import UnsupportedError, suggestion
from compiler.frontends.builder.spelling import to_dtype
from compiler.ir import DType, Shape
from compiler.tile.errors import KernelError, user_place
from compiler.tile.language.scalars import fixed, fixed_shape, is_integer
from compiler.tile.language.tracer import Scope, current, tracing
from compiler.tile.statements import Declare

MAX_ELEMENTS = 2**31 - 1
METHODS: dict[str, Callable[..., Any]] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


class Size(Enum):
    """In an annotation: any size, which the kernel sees as a symbolic integer or as a plain one."""

    DYNAMIC = "dynamic"
    STATIC = "static"

    def __repr__(self) -> str:
        return self.name


class TileOpFormat(Enum):
    TILEOP_ND = "ND"
    TILEOP_NZ = "NZ"


def method(function: Function) -> Function:
    """Makes `function(x, ...)` available as `x.function(...)` too, and gives its arguments PyPTO's other names."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    aliases = dict.fromkeys(("input", "inputs", "self", "a", "x"), names[0]) | {"dims": "perm"}

    @wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        return function(*positional, **{key if key in names else aliases.get(key, key): named[key] for key in named})

    METHODS[function.__name__] = call
    return cast(Function, call)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def call(self: Tensor, *others: Any) -> Any:
        return METHODS[name](*others, self) if reflected else METHODS[name](self, *others)

    return call


class Tensor:
    """`Tensor(shape, dtype)`. Inside a kernel it declares a tensor, which must be written before it is read."""

    __array_ufunc__ = None
    number = 0
    """Its variable; 0 outside a kernel."""
    scope: Scope | None = None
    root = 0
    """The variable whose memory it shares."""
    origin = 0
    """The parameter of which it is a window, if any."""
    is_parameter = False
    data: Any = None
    """Outside a kernel, the array or torch tensor that `from_torch` wrapped."""
    _cache_policies: Mapping[Any, bool] = MappingProxyType({})
    extent: Callable[[], list[Any] | None] | None = None
    """Its valid shape, where tracing can know it. See `extents.py`."""
    was_measured = False
    viewed: frozenset[int] = frozenset()
    """The local tensors from whose windows it was computed in this loop body."""

    def __init__(
        self, shape: Sequence[Any] | None = None, dtype: Any = None, name: str = "", format: TileOpFormat | None = None
    ) -> None:
        if not isinstance(shape, Sequence | None) or isinstance(shape, str):
            raise KernelError(f"a shape must be a list of sizes, not {shape!r:.60}.")
        self.shape: list[Any] = list(shape or ())
        self.dtype: Any = None if dtype is None else dtype_of(dtype)
        self.name, self.format = name, format or TileOpFormat.TILEOP_ND
        if tracing() and self.shape and all(map(is_integer, self.shape)):
            self.declare(self.shape, self.dtype or DType.FP32)

    def __class_getitem__(cls, parts: Any) -> Tensor:
        parts = parts if isinstance(parts, tuple) else (parts,)
        shape = next((part for part in parts if isinstance(part, list | tuple)), None)
        layout = next((part for part in parts if isinstance(part, TileOpFormat)), None)
        return Tensor(shape, next((part for part in parts if isinstance(part, DType)), None), format=layout)

    def declare(self, shape: Sequence[Any], dtype: DType) -> None:
        """Make it a new local tensor, with no values yet."""
        self.shape, self.dtype = list(shape), dtype
        self.define()
        current().emit(Declare(user_place(), self.number, str(self.name) or "a local tensor", dtype, self.sizes))

    def define(self) -> Tensor:
        """Make it a variable of the kernel being traced."""
        tracer, sizes = current(), fixed_shape(self.shape, "a tensor's shape")
        if min(sizes, default=0) < 1 or math.prod(sizes) > MAX_ELEMENTS:
            raise KernelError(f"a tensor needs an axis, and from 1 to 2^31 - 1 elements; its shape is {list(sizes)}.")
        self.sizes, self.scope = sizes, tracer.scopes[-1]
        self.number = self.root = tracer.number()
        return self

    @property
    def dim(self) -> int:
        return len(self.shape)

    ndim = dim

    @property
    def valid_shape(self) -> list[Any]:
        """The corner that holds real values, as integers that may depend on a loop."""
        self.was_measured = True
        if self.extent is None and (self.is_parameter or self.scope is None):
            return list(self.shape)
        if not (valid := self.extent and self.extent()):
            raise KernelError(
                "this tensor's valid shape is known only when the kernel runs, since it was written to, joined or "
                "reshaped. Read valid_shape from the view that it came from."
            )
        return list(valid)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __mod__, __pow__ = _operator("floor_div"), _operator("remainder"), _operator("pow")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __and__, __or__, __invert__ = _operator("logical_and"), _operator("logical_or"), _operator("logical_not")
    __neg__, __abs__, __matmul__ = _operator("neg"), _operator("abs"), _operator("matmul")
    __getitem__, __setitem__ = _operator("_read"), _operator("_write")
    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return self

    def __bool__(self) -> NoReturn:
        raise KernelError("a tensor is neither true nor false. Use where(), or read one integer from it: x[0, 0].")

    def __iter__(self) -> NoReturn:
        raise KernelError("a tensor cannot be iterated over. Use loop() and view().")

    def assemble(self, input: Tensor, offsets: Sequence[Any]) -> None:
        METHODS["assemble"](input, offsets, self)

    def where(self, *operands: Any, **named: Any) -> Tensor:
        """PyPTO's `x.where(condition, y)` keeps x where the condition holds. A condition chooses between two others."""
        first = operands[0] if operands else named.get("condition")
        if self.dtype is DType.BOOL or not isinstance(first, Tensor) or first.dtype is not DType.BOOL:
            return METHODS["where"](self, *operands, **named)
        return METHODS["where"](first, self, *operands[1:], *(named[key] for key in named if key != "condition"))

    def set_cache_policy(self, policy: Any = None, value: bool = True) -> None:
        """A hint."""
        self._cache_policies = {**self._cache_policies, policy: value}

    def get_cache_policy(self, policy: Any) -> bool:
        return self._cache_policies.get(policy, False)

    @property
    def id(self) -> int:
        return self.number

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in METHODS:
            raise UnknownName(f"A tile tensor has no '{name}'.{suggestion(name, METHODS)}")
        return partial(METHODS[name], self)

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"


class UnknownName(UnsupportedError, AttributeError):
    """Bad input, and also what `hasattr` expects."""


def new_tensor(shape: Sequence[Any], dtype: DType, sources: Iterable[Tensor] = ()) -> Tensor:
    """A variable that the statement about to be emitted defines."""
    result = Tensor(dtype=dtype)
    result.shape = list(shape)
    result.define()
    result.viewed = frozenset().union(*(x.viewed for x in sources if x.scope is result.scope))
    return result


def live(x: Any) -> Tensor:
    """The argument, if it is a tensor that the kernel may use here."""
    current()
    if not isinstance(x, Tensor) or x.scope is None:
        raise KernelError(
            f"a tensor of the kernel is needed here, not {x!r:.60}. Pass arrays as arguments, or make one with full()."
        )
    if not x.scope.is_open:
        raise KernelError(
            f"this uses a tensor made in the loop at line {x.scope.place.line}, which lives for one trip. To carry a "
            "value, declare it before the loop and write `total[:] = total + x`, not `total = total + x`."
        )
    return x


def dtype_of(spelling: Any) -> DType:
    try:
        return to_dtype(spelling)
    except UnsupportedError as error:
        raise KernelError(str(error)) from None


def axis_of(dim: Any, shape: Shape) -> int:
    if not -len(shape) <= (axis := fixed(dim, "an axis")) < len(shape):
        raise KernelError(f"a tensor of shape {list(shape)} has no axis {axis}.")
    return axis % len(shape)
