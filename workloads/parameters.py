"""Checking a workload's parameters. Each takes the type of its default, and may arrive as text."""

import re
from collections.abc import Mapping
from typing import Any

from compiler.errors import LimitError, OptionError, suggestion

MAX_LAYERS = 512
_MAX_SIZE = 2**40
_MAX_ENTRIES = 2**16
_CHOICES = {
    "phase": ("prefill", "decode"),
    "dtype": ("fp16", "bf16", "fp32", "int8", "int32", "fp8"),
}
_SYNONYMS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_MAY_BE_ZERO = ("axis", "top_k")
_MAY_BE_RANGES = ("batch", "seq_len", "rows", "m")


def resolve(workload: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(defaults)
    for spelling, value in given.items():
        key = spelt(spelling)
        if key not in defaults:
            near = suggestion(key, defaults)
            listed = f" It takes: {', '.join(defaults)}." if "Did you mean" in near else ""
            raise OptionError(f"{workload} has no parameter '{spelling}'.{near}{listed}")
        if isinstance(defaults[key], tuple):
            values[key] = _sizes(key, value)
        else:
            values[key] = _parse(key, str(value).strip(), defaults[key])
    if values.get("layers", 0) > MAX_LAYERS:
        raise LimitError(f"layers={values['layers']} is past the limit of {MAX_LAYERS}.")
    return values


def spelt(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _parse(key: str, text: str, default: Any) -> Any:
    if isinstance(default, bool):
        if text.lower() not in _TRUTH:
            raise OptionError(f"The parameter {key} must be true or false, not '{text}'.")
        return _TRUTH[text.lower()]
    if isinstance(default, int):
        return _size(key, text, 0 if default == 0 or key in _MAY_BE_ZERO else 1)
    if isinstance(default, float):
        if not re.fullmatch(r"\+?([0-9]{1,9}\.?[0-9]*|\.[0-9]+)([eE]-[0-9]+)?", text):
            raise OptionError(f"The parameter {key} must be a number that is not negative, not '{text}'.")
        return float(text)
    if key not in _CHOICES:
        return text.lower() if key.endswith("quant") else text
    choice = _SYNONYMS.get(text.lower(), text.lower())
    if choice not in _CHOICES[key]:
        raise OptionError(f"The parameter {key} cannot be '{text}'.{suggestion(text, _CHOICES[key])}")
    return choice


def _sizes(key: str, value: Any) -> tuple[int, ...]:
    """A list, or its entries with commas between them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, list | tuple | range) else re.findall(r"[^\s,;()\[\]]+", str(value))
    if len(items) > _MAX_ENTRIES:
        raise LimitError(f"The parameter {key} has {len(items):,} entries, past the limit of {_MAX_ENTRIES:,}.")
    return tuple(_size(key, str(item).strip(), 1) for item in items)


def _size(key: str, text: str, least: int) -> int:
    """A whole number; or, written `1~8`, a dimension that is bound at run time."""
    if "~" in text and key in _MAY_BE_RANGES:
        from compiler.ir import symbol

        lower, upper = (_size(key, part.strip().replace("~", "?"), 1) for part in text.split("~", 1))
        if lower > upper:
            raise OptionError(f"The range {key}={text} is empty; write the smaller size first.")
        return symbol(key, lower, upper)
    match = re.fullmatch(r"\+?([0-9]{1,100})(\.0)?", text.replace("_", ""))
    if not match or int(match[1]) < least:
        raise OptionError(f"The parameter {key} must be a whole number of {least} or more, not '{text}'.")
    if int(match[1]) > _MAX_SIZE:
        raise LimitError(f"{key}={text} is past the limit of 2^40; sizes made from it would overflow.")
    return int(match[1])
