"""An exported program as plain data, the same whether it came from a live object or from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from compiler.ir import Constant

Size = int | str
"""A number, or an expression over symbols as sympy's `srepr` writes it."""
INLINED_BLOCKS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or with no dtype, a number that is computed from sizes."""

    name: str
    dtype: str | None = None
    sizes: Sequence[Size] = ()
    strides: Sequence[Size] = ()


@dataclass(frozen=True, slots=True)
class Call:
    target: str
    """Such as `aten.add.Tensor`."""
    arguments: list[Any]
    keywords: dict[str, Any]
    result: Any
    """A Value, a list of them, or None."""
    layer: str
    mutates: bool


@dataclass(slots=True)
class Program:
    name: str
    inputs: list[Value] = field(default_factory=list)
    weights: dict[Value, tuple[str, Constant]] = field(default_factory=dict)
    """Parameters, buffers and constants, with their names in the module. Tied weights share one Constant."""
    calls: list[Call] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    writes: dict[str, Value] = field(default_factory=dict)
    """The last value of each input or buffer, by its name, in a program whose mutations were made functional."""
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)

    def set_outputs(self, results: Sequence[Any], keys: Any) -> None:
        """Outputs take the keys of the dict that the model returns, if it is a flat one."""
        named = isinstance(keys, list) and len(keys) == len(results) and all(isinstance(key, str) for key in keys)
        for index, result in enumerate(results):
            if isinstance(result, Value):
                self.outputs[keys[index] if named else f"output_{index}" if index else "output"] = result
