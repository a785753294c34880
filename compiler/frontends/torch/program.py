"""An exported program as plain data, the same whether it came from a live object or from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from compiler.errors import UnsupportedError
from compiler.ir import Constant

Size = int | str
"""A number, or an expression over symbols as sympy's `srepr` writes it."""
INLINED_BLOCKS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or with no dtype, a number that is computed from sizes."""

    name: str
    dtype: str | None = None
    sizes: Sequence[Size] = ()
    strides: Sequence[Size] = ()
    is_complex: bool = False

    def set_type(self, dtype: str, sizes: Sequence[Size], strides: Sequence[Size]) -> "Value":
        """A complex tensor becomes one of floats, with a last axis for its two parts."""
        self.dtype, self.sizes, self.strides, self.is_complex = dtype, sizes, strides, dtype in _PARTS
        if self.is_complex:
            doubled = [2 * size if isinstance(size, int) else f"Mul(Integer(2), {size})" for size in strides]
            self.dtype, self.sizes, self.strides = _PARTS[dtype], [*sizes, 2], [*doubled, 1]
        return self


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

    @property
    def is_complex(self) -> bool:
        groups = [item if isinstance(item, list) else [item] for item in (*self.arguments, self.result)]
        return any(isinstance(value, Value) and value.is_complex for group in groups for value in group)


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
    gradients: list[str] = field(default_factory=list)
    """The outputs that are those of parameters."""

    def set_outputs(self, results: Sequence[tuple[str, str | None, Any]], keys: Any) -> None:
        """Each result comes with its kind and with the input or weight that it concerns.

        The model's own outputs take the keys of the dict that it returns, if that is a flat one.
        """
        own = [result for kind, _, result in results if kind in ("user_output", "loss_output")]
        named = isinstance(keys, list) and len(keys) == len(own) and all(isinstance(key, str) for key in keys)
        for index, result in enumerate(own):
            if isinstance(result, Value):
                self.outputs[keys[index] if named else f"output_{index}" if index else "output"] = result
        for kind, target, result in results:
            if kind.endswith("_mutation"):
                self.writes[str(target)] = result
            elif kind.startswith("gradient_to_"):
                self.outputs[f"{target}.grad"] = result
                self.gradients += [f"{target}.grad"] * (kind == "gradient_to_parameter")
            elif kind not in ("user_output", "loss_output", "token"):
                raise UnsupportedError(f"The program has an output of the kind '{kind}', which npusim does not know.")
