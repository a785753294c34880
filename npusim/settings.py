"""Checks the keywords of `compile` and `simulate`, and converts those that arrive as text."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from compiler.errors import OptionError, suggestion

Settings = TypeVar("Settings")

GEAR_FLAGS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
MODEL_SETTINGS = ("soc", "overrides", "params", "input_shapes", "example_inputs", *GEAR_FLAGS)
"""The keywords of `compile` that are not compiler options."""
_KEYWORDS = {
    "soc_version": "soc",
    "set": "overrides",
    "input_shape": "input_shapes",
    "run_shape": "run_shapes",
    "disable_pass": "disable_passes",
    "enable_pass": "enable_passes",
    "pin_cut": "pin_cuts",
    "forbid_cut": "forbid_cuts",
    "reusable_input": "reusable_inputs",
}


@dataclass(frozen=True, slots=True)
class Simulation:
    fidelity: Literal["fast", "exact"] = "fast"
    launch: Literal["graph", "eager"] = "graph"
    cache: Literal["warm", "cold"] = "warm"
    detail: tuple[str, ...] = ()


def setting_name(spelling: str) -> str:
    """The keyword behind a name as the command line spells it: `disable-pass` is `disable_passes`."""
    name = spelling.strip().lower().lstrip("-").replace("-", "_")
    return _KEYWORDS.get(name, name)


def names_of(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def checked(kind: type[Settings], values: Mapping[str, Any], ignored: Collection[str] = ()) -> Settings:
    """A dataclass of settings. "3" will do for 3, "true" for True, a path for text and one name for a tuple of them."""
    hints = _hints(kind)  # type: ignore[arg-type]
    values = {name: value for name, value in values.items() if name not in ignored}
    for name in values:
        if name not in hints:
            raise OptionError(f"There is no option '{name}'.{suggestion(name, [*hints, *ignored])}")
    return kind(**{name: _converted(name, value, hints[name]) for name, value in values.items()})


def scalar(text: str) -> Any:
    """A number or a truth value where the text spells one, else the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        if abs(number) < 2**63:
            return int(number) if number == int(number) else number
    return text


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def _converted(name: str, value: Any, hint: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(hint) is Literal:
        choices = {str(choice): choice for choice in get_args(hint)}
        if str(value).lower() not in choices:
            raise OptionError(f"'{value}' is no value for {name}. Choose from: {', '.join(choices)}.")
        return choices[str(value).lower()]
    if get_origin(hint) is tuple and not isinstance(value, list | tuple | set):
        value = () if value in (None, "") else (value,)
    if hint not in (bool, int, float, str, str | None, tuple[str, ...]):
        return tuple(value) if get_origin(hint) is tuple else value
    try:
        return msgspec.convert(value.item() if hasattr(value, "item") else value, hint, strict=False)
    except msgspec.ValidationError as error:
        raise OptionError(f"{value!r} is no value for {name}: {str(error).lower()}.") from None
