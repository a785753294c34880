"""What `--vary KEY=V1,V2,...` means."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any, Literal, NamedTuple

from compiler.declared import Use
from compiler.errors import ChipError, OptionError, suggestion
from compiler.shapes import shapes_text
from compiler.target import Chip, load_chip
from compiler.target.systems import PREFIX
from compiler.target.values import full_key, keys_of, values_of
from npusim.options.settings import OPTIONS, Settings, options_for, plain_key, setting_name
from npusim.runs.models import model_file, parameters_of

_SHAPES = tuple(name for name, option in OPTIONS.items() if option.flag.metavar == "SHAPES")
_LISTS = tuple(name for name, option in OPTIONS.items() if option.is_list)
_OPTIONS = tuple(option.name for option in options_for(Use.BATCH) if option.flag.help and not option.is_table)


class Axis(NamedTuple):
    key: str
    """Its column in the results."""
    kind: Literal["chip", "param", "option", "job"]
    """A job is a serving run or a training step, whose own keys its study applies."""
    values: tuple[Any, ...]
    """All numbers, all truth values or all text, as the column holds them."""

    @property
    def is_numeric(self) -> bool:
        return type(self.values[0]) in (int, float)

    @property
    def changes_the_work(self) -> bool:
        return (
            self.kind == "param"
            or self.key.startswith(("random_", "requests", "seq_length"))
            or setting_name(self.key) in _SHAPES
        )

    def applied(self, settings: Settings, value: Any) -> Settings:
        if self.kind == "job":
            return settings
        if self.kind != "option":
            group = "overrides" if self.kind == "chip" else "params"
            return settings.changed(**{group: {**getattr(settings, group), self.key: value}})
        if (name := setting_name(self.key)) in _LISTS:
            value = [] if value == "none" else str(value).split("+")
        return settings.changed(**{name: None if value == "none" else value})


Varied = tuple[str, list[str]]
"""A key and its values, spelt as on the command line."""


def parsed(text: str) -> Varied:
    name, _, listed = text.partition("=")
    key = plain_key(name)
    values = [value.strip() for value in listed.split("|" if setting_name(key) in _SHAPES else ",") if value.strip()]
    if not key or not values:
        raise OptionError(f"--vary {text} is not KEY=V1,V2,... For example: --vary batch=1,8,64")
    return key, values


def spelled(key: str, values: Iterable[Any]) -> Varied:
    """From Python's values. None leaves an option at its default."""
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else []
    if not isinstance(key, str) or not listed:
        raise OptionError(f"vary[{key!r}] must be a list of one or more values, not {values!r}.")
    return plain_key(key), [_text(plain_key(key), value) for value in listed]


def scalar(text: str) -> Any:
    """What a column holds for this text: a number or a truth value where it spells one."""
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


def _text(key: str, value: Any) -> str:
    if setting_name(key) in _SHAPES and isinstance(value, Mapping):
        return shapes_text(value)
    if setting_name(key) in _LISTS and isinstance(value, list | tuple):
        return "+".join(map(str, value)) or "none"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is not None and not isinstance(value, str | Number):
        raise OptionError(f"A value of '{key}' must be a number, text or a path, not a {type(value).__name__}.")
    return "none" if value is None else str(value)


def axes_of(varied: Sequence[Varied], model: str, settings: Settings, of_job: Collection[str] = ()) -> list[Axis]:
    """A misspelt key, chip or option is refused here. A value that only some points cannot take fails those points."""
    axes: dict[str, Axis] = {}
    chips_vary = any(setting_name(key) == "soc" for key, _ in varied)
    for key, values in varied:
        if key in of_job:
            axis = Axis(key, "job", _column([scalar(text) for text in values]))
        else:
            axis = _axis(key, values, model, settings, chips_vary)
        if setting_name(axis.key) in axes:
            raise OptionError(f"'{key}' is varied twice. List all its values in one --vary.")
        axes[setting_name(axis.key)] = axis
    return list(axes.values())


def _axis(key: str, texts: list[str], model: str, settings: Settings, chips_vary: bool) -> Axis:
    if setting_name(key) == "soc":
        names = [(text, load_chip(text).name) for text in texts]
        return Axis("soc", "option", _column([text if os.path.isfile(text) else name for text, name in names]))
    if setting_name(key) in _OPTIONS:
        axis = Axis(key, "option", _column([scalar(text) for text in texts]))
        for value in axis.values:
            axis.applied(Settings(), value)
        return axis
    if key.startswith(PREFIX):
        settings.changed(overrides={key: texts[0]}).system(settings.chip())
        return Axis(key, "chip", _column([scalar(text) for text in texts]))
    if key in keys_of() or "." in key:
        key, chip = full_key(key), load_chip(settings.soc)
        if chips_vary and any(text.lower().endswith("x") for text in texts):  # 2x is another amount on each chip
            return Axis(key, "chip", _column(texts))
        return Axis(key, "chip", _column([_chip_value(chip, key, text) for text in texts]))
    if key in (params := parameters_of(model_file(model) or model)):
        return Axis(key, "param", _column([scalar(text) for text in texts]))
    near = suggestion(key, [*params, *_OPTIONS, *keys_of()])
    sizes = f"a parameter ({', '.join(params)})" if params else "input_shape, with | between shapes"
    raise OptionError(f"'{key}' cannot be varied.{near} A key is soc, a chip value, an option's name or {sizes}.")


def _chip_value(chip: Chip, key: str, text: str) -> Any:
    """The value as the chip holds it, so that 64MiB becomes a number."""
    with suppress(ChipError):
        return values_of(load_chip(chip, {key: text})).get(key, scalar(text))
    if isinstance(value := scalar(text), str):
        load_chip(chip, {key: text})  # no number at all, which the chip loader explains
    return value


def _column(values: list[Any]) -> tuple[Any, ...]:
    kinds = set(map(type, values))
    if len(kinds) > 1:
        values = [float(value) if kinds == {int, float} else str(value) for value in values]
    return tuple(dict.fromkeys(values))
