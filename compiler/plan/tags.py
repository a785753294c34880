"""Attributes and other plain values in a form that MessagePack and JSON hold without loss."""

from collections.abc import Callable, Mapping
from typing import Any

from compiler.errors import PlanError
from compiler.ir import DType, Format, Layout, Symbolic


def tagged(value: Any) -> Any:
    """A tuple becomes an array. Any other type that MessagePack would lose becomes a map from its name to its parts."""
    match value:
        case Symbolic():
            return {"symbolic": value.terms}
        case DType():
            return {"dtype": value.value}
        case Layout():
            return {"layout": tuple(value)}
        case int() if not -(2**63) <= value < 2**64:
            return {"integer": str(value)}
        case None | int() | float() | str() | bytes():
            return value.item() if hasattr(value, "item") else value  # type: ignore[union-attr]
        case tuple():
            return list(map(tagged, value))
        case list():
            return {"list": list(map(tagged, value))}
        case Mapping():
            return {"map": [(tagged(key), tagged(item)) for key, item in value.items()]}
    if getattr(value, "ndim", None) == 0:  # a numpy scalar
        return value.item()
    raise PlanError(f"A plan holds only plain data, so this one, which has a {type(value).__name__}, cannot be saved.")


_RESTORERS: dict[str, Callable[[Any], Any]] = {
    "symbolic": Symbolic,
    "dtype": DType,
    "layout": lambda parts: Layout(Format(parts[0]), *parts[1:]),
    "integer": int,
    "list": list,
    "map": dict,
}


def restored(value: Any) -> Any:
    if isinstance(value, dict):
        ((tag, parts),) = value.items()
        return _RESTORERS[tag](restored(parts))
    return tuple(map(restored, value)) if isinstance(value, list) else value
