"""A chip's or a system's values by dotted key, and changing them as people spell them: `96MiB`, `1.6TB/s`, `2x`."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from compiler.errors import ChipError, suggestion
from compiler.target.chip import Chip, Section

Values = dict[str, Any]
"""Flat: `{"l2.size_bytes": 201326592, ...}`."""
Kind = TypeVar("Kind", bound=Section)

_SIZES = {prefix + unit: 1024**power for power, prefix in enumerate("kmgt", 1) for unit in ("", "b", "ib")}
_UNITS_BY_SUFFIX: dict[str, dict[str, float]] = {
    "_bytes": {"b": 1, **_SIZES},
    "gb_s": {"mb/s": 1e-3, "gb/s": 1, "tb/s": 1e3, "gib/s": 2**30 / 1e9, "tib/s": 2**40 / 1e9},
    "_mhz": {"mhz": 1, "ghz": 1e3},
    "_us": {"ns": 1e-3, "us": 1, "µs": 1, "μs": 1, "ms": 1e3},
    "_ns": {"ns": 1, "us": 1e3},
    "efficiency": {"%": 0.01},
    "_share": {"%": 0.01},
}
_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(.*)")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SIZE, _USABLE = "dram.size_bytes", "dram.usable_bytes"


class Quantity(NamedTuple):
    amount: float
    """In the unit of its key."""
    scaled: bool
    """It was given with a unit, or as a multiple."""


@cache
def keys_of(kind: type[Section] = Chip) -> dict[str, inspect.Type]:
    """Every value that a user may set, with its type and limits."""

    def walk(prefix: str, type_: inspect.Type) -> dict[str, inspect.Type]:
        if not isinstance(type_, inspect.StructType):
            return {prefix[1:]: type_}
        return {key: leaf for field in type_.fields for key, leaf in walk(f"{prefix}.{field.name}", field.type).items()}

    return {key: type_ for key, type_ in walk("", inspect.type_info(kind)).items() if key != "overridden"}


def flattened(table: Mapping[str, Any], prefix: str = "") -> Values:
    values: Values = {}
    for key, value in table.items():
        values |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return values


def values_of(data: Section) -> Values:
    return {key: value for key, value in flattened(msgspec.to_builtins(data)).items() if key in keys_of(type(data))}


def nested(values: Values) -> dict[str, Any]:
    """The inverse of `flattened`."""
    table: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return table


def struct_of(values: Values, kind: type[Kind]) -> Kind:
    try:
        return msgspec.convert(nested(values), kind)
    except msgspec.ValidationError as error:
        raise ChipError(f"The {_noun(kind)} is not valid: {str(error).replace('$.', '')}.") from None


def given_values(values: Values, changes: Mapping[str, Any], kind: type[Section]) -> Values:
    """The changes under their full keys, as plain numbers. A multiple is one of the value that it replaces."""
    given: Values = {}
    for spelling, value in flattened(changes).items():
        key = full_key(spelling, kind)
        if key in given:
            raise ChipError(f"The {_noun(kind)} value '{key}' is given twice. Keep one.")
        given[key] = _parsed(key, keys_of(kind)[key], value, values.get(key))
    return given


def changed_chip(values: Values, changes: Mapping[str, Any]) -> Values:
    """Memory's size and its usable part move together, unless both are given."""
    given = given_values(values, changes, Chip)
    if _SIZE in given and _USABLE not in given:
        given[_USABLE] = max(1, given[_SIZE] * values.get(_USABLE, 1) // values.get(_SIZE, 1))
    elif _SIZE not in given and _SIZE in values and given.get(_USABLE, 0) > values[_SIZE]:
        given[_SIZE] = given[_USABLE] * values[_SIZE] // values[_USABLE]
    return values | given


def key_spelling(spelling: str) -> str:
    """Letter case and hyphens do not matter in a key."""
    return spelling.strip().lower().replace("-", "_")


def full_key(spelling: str, kind: type[Section] = Chip) -> str:
    """The key as the chip, the system or the engine has it."""
    key, keys = key_spelling(spelling), keys_of(kind)
    if key in keys:
        return key
    near = [own for own in keys if own.startswith((f"{key}.", f"{key}_")) or own.endswith(f".{key}")]
    if len(near) > 1:
        raise ChipError(f"'{spelling}' is not one {_noun(kind)} value. Choose from: {', '.join(near)}.")
    hint = f" Did you mean '{near[0]}'?" if near else suggestion(key, keys)
    sections = ", ".join(dict.fromkeys(own.partition(".")[0] for own in keys))
    raise ChipError(f"A {_noun(kind)} has no value '{spelling}'.{hint or f' Keys start with: {sections}.'}")


def _noun(kind: type[Section]) -> str:
    return kind.__name__.lower()


def _parsed(key: str, type_: inspect.Type, value: Any, current: Any) -> Any:
    text = str(value).strip()
    if isinstance(type_, inspect.BoolType):
        if text.lower() not in _TRUTH:
            raise ChipError(f"{key} must be true or false, not '{text}'.")
        return _TRUTH[text.lower()]
    if not isinstance(type_, inspect.IntType | inspect.FloatType):
        return value
    amount, scaled = quantity(key, text, current)
    if (type_.ge is not None and amount < type_.ge) or (type_.le is not None and amount > type_.le):
        limits = [
            f"at {word} {limit:g}" for word, limit in (("least", type_.ge), ("most", type_.le)) if limit is not None
        ]
        raise ChipError(f"{key} must be {' and '.join(limits)}, not '{text}'.")
    if isinstance(type_, inspect.FloatType):
        return amount
    if amount != round(amount) and not (scaled and key.endswith("_bytes")):
        raise ChipError(f"{key} must be a whole number, not '{text}'.")
    return round(amount)


def quantity(key: str, text: str, current: Any) -> Quantity:
    """What the text says for this key, whose value so far is `current`."""
    units = next((units for suffix, units in _UNITS_BY_SUFFIX.items() if key.endswith(suffix)), {})
    scales = {"": 1, **units, **({} if current is None else {"x": current})}
    match = _QUANTITY.fullmatch(text.lower())
    if match and match[2] in scales and math.isfinite(amount := float(match[1].replace("_", "")) * scales[match[2]]):
        return Quantity(amount, bool(match[2]))
    example = {"b": "96MiB", "mb/s": "1.6TB/s", "mhz": "1.8GHz"}.get(next(iter(units), ""))
    forms = f"a number, an amount such as {example}," if example else "a number,"
    raise ChipError(f"{key} cannot be '{text}'. Give {forms} or a multiple such as 2x.")
