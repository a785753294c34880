"""Converters by op, in torchair's manner: a function takes the op's arguments, tensors as handles, and adds nodes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from compiler.errors import OptionError
from compiler.frontends.builder import Handle

Function = TypeVar("Function", bound=Callable[..., Any])
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}


class Aliasing(Enum):
    """Whether the result shares memory with the first argument, so that writing to one changes the other."""

    NEVER = auto()
    ALWAYS = auto()
    IF_CONTIGUOUS = auto()
    IF_UNCHANGED = auto()


@dataclass(frozen=True, slots=True)
class Converter:
    function: Callable[..., Any]
    aliasing: Aliasing
    parameters: frozenset[str]

    def __call__(self, arguments: list[Any], keywords: Mapping[str, Any], meta_outputs: Any) -> Any:
        """Where a tensor lives means nothing here, so those keywords reach only a converter that names them."""
        keywords = {key: value for key, value in keywords.items() if key in self.parameters or key not in _PLACEMENT}
        if "meta_outputs" in self.parameters:
            keywords["meta_outputs"] = meta_outputs
        return self.function(*arguments, **keywords)


class Pairs(Handle):
    """A complex tensor, held as floats with a last axis for the real and the imaginary part."""


CONVERTERS: dict[str, Converter] = {}
COMPLEX: dict[str, Converter] = {}
"""For calls that take or give a complex tensor."""


def register(name: str, function: Callable[..., Any], aliasing: Aliasing = Aliasing.NEVER) -> None:
    """`name` is `library.op` for every overload, or `library.op.overload`. It replaces what was registered before."""
    if name.count(".") not in (1, 2):
        raise OptionError(f"'{name}' does not name a PyTorch op. Give torch.ops.library.op, or the text 'library.op'.")
    for overload in [key for key in CONVERTERS if key.startswith(f"{name}.")]:
        del CONVERTERS[overload]
    CONVERTERS[name] = Converter(function, aliasing, frozenset(inspect.signature(function).parameters))


def aten(
    names: str, aliasing: Aliasing = Aliasing.NEVER, table: dict[str, Converter] = CONVERTERS
) -> Callable[[Function], Function]:
    """Register a built-in converter for ATen ops, given by their names with spaces between."""

    def decorate(function: Function) -> Function:
        parameters = frozenset(inspect.signature(function).parameters)
        table.update({f"aten.{name}": Converter(function, aliasing, parameters) for name in names.split()})
        return function

    return decorate


def find(target: str, is_complex: bool = False) -> tuple[Converter | None, bool]:
    """The op's converter, and whether that is its functional twin's, whose result belongs in the first argument."""
    op, _, overload = target.rpartition(".")
    if is_complex and op.startswith("aten."):
        return COMPLEX.get(target) or COMPLEX.get(op), False
    if converter := CONVERTERS.get(target) or CONVERTERS.get(op):
        return converter, False
    if op.startswith("aten.__i") and op.endswith("__"):
        return CONVERTERS.get(op.replace("__i", "__")), True
    twin = op.removesuffix("_")
    return CONVERTERS.get(f"{twin}.{overload}") or CONVERTERS.get(twin), True
