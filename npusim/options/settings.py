"""All that a user can ask of one run, as one checked object. Values that arrive as text are converted."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from compiler.errors import OptionError, suggestion
from compiler.files import PathLike
from compiler.options import ATC_PRECISIONS, Options
from compiler.target import DEFAULT_CHIP, Chip, load_chip
from compiler.target.system import System
from compiler.target.systems import PREFIX, load_system, split_overrides

Group = TypeVar("Group")
Shapes = str | Mapping[str, Any]
Gears = str | Sequence[Any]

GEAR_FLAGS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
_KEYWORDS = {
    "soc_version": "soc",
    "set": "overrides",
    "input_shape": "input_shapes",
    "run_shape": "run_shapes",
    "disable_pass": "disable_passes",
    "enable_pass": "enable_passes",
    "typical_count": "typical_counts",
    "pin_cut": "pin_cuts",
    "forbid_cut": "forbid_cuts",
    "reusable_input": "reusable_inputs",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "data_parallel_size": "dp",
    "enable_expert_parallel": "ep",
}


@dataclass(frozen=True, slots=True)
class Simulation:
    fidelity: Literal["fast", "exact"] = "fast"
    launch: Literal["graph", "eager"] = "graph"
    cache: Literal["warm", "cold"] = "warm"
    detail: tuple[str, ...] = ()
    typical_counts: tuple[str, ...] = ()
    """Each is `N` or `LAYER=N`."""


@dataclass(frozen=True, slots=True)
class Settings:
    """Made by `Settings.of` and `changed`, which take the flat keywords of `compile` and `simulate`."""

    soc: PathLike | Chip = DEFAULT_CHIP
    overrides: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    input_shapes: Shapes | None = None
    example_inputs: Any = None
    dynamic_batch_size: Gears | None = None
    dynamic_image_size: Gears | None = None
    dynamic_dims: Gears | None = None
    values: bool = False
    inputs: PathLike | None = None
    run_shapes: Shapes | None = None
    """What `simulate` calls `input_shapes`."""
    options: Options = field(default_factory=Options)
    simulation: Simulation = Simulation()
    given: tuple[str, ...] = ()
    """The keywords that the user gave, so that a default never overrides a suite's or a saved plan's own setting."""

    @staticmethod
    def of(**keywords: Any) -> "Settings":
        return Settings().changed(**keywords)

    @staticmethod
    def names() -> list[str]:
        return [*_OWN, *names_of(Options), *names_of(Simulation)]

    def changed(self, **keywords: Any) -> "Settings":
        """None puts a keyword back to its default. A misspelt name or value is refused."""
        values = {name: value for name, value in (self.keywords | keywords).items() if value is not None}
        for name in ("overrides", "params"):
            if not isinstance(values.get(name, {}), Mapping):
                raise OptionError(f"{name} must be a dict from key to value, not {values[name]!r}.")
        return replace(
            checked(Settings, {name: values[name] for name in _OWN if name in values}),
            options=checked(Options, values, ignored=(*_OWN, *names_of(Simulation))),
            simulation=checked(Simulation, values, ignored=(*_OWN, *names_of(Options))),
            given=tuple(values),
        )

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that were given, from which `Settings.of` makes these settings again."""
        groups = (self.options, self.simulation, self)
        return {name: next(getattr(group, name) for group in groups if hasattr(group, name)) for name in self.given}

    def chip(self) -> Chip:
        return load_chip(self.soc, split_overrides(self.overrides)[0])

    def system(self, chip: Chip) -> System:
        return load_system(self.options.system, chip, split_overrides(self.overrides)[1])

    def pinned(self) -> "Settings":
        """With the chip itself in place of its name and its overrides, so that no chip file is read again."""
        of_system = {PREFIX + key: value for key, value in split_overrides(self.overrides)[1].items()}
        return self.changed(soc=self.chip(), overrides=of_system or None)


_OWN = tuple(each.name for each in fields(Settings) if each.name not in ("options", "simulation", "given"))
RUN_KEYWORDS = (*(each.name for each in fields(Simulation)), "values", "inputs", "run_shapes")
"""Those that do not change the plan."""


def setting_name(spelling: str) -> str:
    """The keyword behind a name as the command line spells it: `disable-pass` is `disable_passes`."""
    name = spelling.strip().lower().lstrip("-").replace("-", "_")
    return _KEYWORDS.get(name, name)


def names_of(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def checked(kind: type[Group], values: Mapping[str, Any], ignored: Collection[str] = ()) -> Group:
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
        value = ATC_PRECISIONS.get(str(value).lower(), value) if name == "precision" else value
        if str(value).lower() not in choices:
            raise OptionError(f"'{value}' is no value for {name}. Choose from: {', '.join(choices)}.")
        return choices[str(value).lower()]
    if get_origin(hint) is tuple and not isinstance(value, list | tuple | set):
        value = () if value in (None, "") else (value,)
    if hint == tuple[str, ...]:
        value = [str(item) if isinstance(item, os.PathLike) or type(item) is int else item for item in value]
    elif hint == str | None and type(value) is int:
        value = str(value)
    if hint not in (bool, int, float, str, tuple[str, ...], bool | None, int | None, float | None, str | None):
        return tuple(value) if get_origin(hint) is tuple else value
    try:
        return msgspec.convert(value.item() if hasattr(value, "item") else value, hint, strict=False)
    except msgspec.ValidationError as error:
        raise OptionError(f"{value!r} is no value for {name}: {str(error).lower()}.") from None
