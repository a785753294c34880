"""An option is one field of a dataclass, annotated with a `Flag`.

The command line, the keys of suites and sweeps, the files that travel with a point, and printed commands all follow
from that field. Values that arrive as text are converted here, and nowhere else.
"""

import enum
import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from compiler.errors import LimitError, OptionError, suggestion

Group = TypeVar("Group")


class Use(enum.Flag):
    """The commands that take an option."""

    COMPILE = enum.auto()
    RUN = enum.auto()
    BATCH = enum.auto()
    """Suites and sweeps."""
    SERVE = enum.auto()
    """Serving runs, and the commands that make many of them."""


EVERYWHERE = Use.COMPILE | Use.RUN | Use.BATCH | Use.SERVE
UNSERVED = Use.COMPILE | Use.RUN | Use.BATCH
SIMULATING = Use.RUN | Use.BATCH


@dataclass(frozen=True)
class Flag:
    help: str = ""
    """Empty for an option that only Python can give."""
    metavar: str | None = None
    use: Use = EVERYWHERE
    spellings: tuple[str, ...] = ()
    """On the command line, the usual one first. By default it is the field's name."""
    reads_file: bool = False
    """Its value is, or may be, the path of a file to read."""
    least: float | None = None
    most: float | None = None
    """Past this it is a `LimitError`."""
    aliases: Mapping[str, Any] = field(default_factory=dict)
    """Other names of its choices, in lower case."""
    shown_default: str = ""
    """For --help, where the field's default says nothing."""


@dataclass(frozen=True)
class Option:
    """A field with its flag."""

    name: str
    hint: Any
    """Its type, without None."""
    default: Any
    flag: Flag

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.flag.spellings or (flag_of(self.name),)

    @property
    def is_list(self) -> bool:
        return get_origin(self.hint) is tuple

    @property
    def is_table(self) -> bool:
        """Whether it is given as KEY=VALUE."""
        return get_origin(self.hint) is Mapping

    @property
    def choices(self) -> dict[str, Any]:
        """By their text. It may take a function beside them."""
        literals = (own for own in (self.hint, *get_args(self.hint)) if get_origin(own) is Literal)
        return {str(choice): choice for literal in literals for choice in get_args(literal)}

    def converted(self, value: Any) -> Any:
        """ "3" will do for 3, "true" for True, a path for text, and one name for a list of them."""
        if self.is_table and not isinstance(value, Mapping):
            raise OptionError(f"{self.name} must be a dict from key to value, not {value!r}.")
        if self.is_list:
            items = value if isinstance(value, list | tuple | set) else [] if value == "" else [value]
            return tuple(self._one(item, get_args(self.hint)[0]) for item in items)
        return self._one(value, self.hint)

    def check(self, value: Any) -> None:
        least, most, name = self.flag.least, self.flag.most, self.spellings[0]
        if least is not None and not value >= least:
            raise OptionError(f"{name} must be {least:g} or more, not {value}.")
        if most is not None and value > most:
            raise LimitError(f"{name} {value} is past the limit of {most:,}.")

    def _one(self, value: Any, hint: Any) -> Any:
        if isinstance(value, os.PathLike) or (hint is str and type(value) is int):
            value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if (choices := self.choices) and not (callable(value) and get_origin(hint) is not Literal):
            text = str(value).lower()
            text = str(self.flag.aliases.get(text, text))
            if text not in choices:
                raise OptionError(f"'{value}' is no value for {self.name}. Choose from: {', '.join(choices)}.")
            return choices[text]
        if hint not in (bool, int, float, str):
            return value
        try:
            return msgspec.convert(value.item() if hasattr(value, "item") else value, hint, strict=False)
        except msgspec.ValidationError as error:
            raise OptionError(f"{value!r} is no value for {self.name}: {str(error).lower()}.") from None


@cache
def options_of(kind: Any) -> dict[str, Option]:
    """The fields of a dataclass that have a `Flag`."""
    hints, options = get_type_hints(kind, include_extras=True), {}
    for own in fields(kind):
        if get_origin(hints[own.name]) is Annotated:
            hint, flag = get_args(hints[own.name])
            if get_origin(hint) in (Union, UnionType) and get_args(hint)[1:] == (NoneType,):
                hint = get_args(hint)[0]
            options[own.name] = Option(own.name, hint, None if own.default is MISSING else own.default, flag)
    return options


def checked(kind: type[Group], values: Mapping[str, Any], others: Collection[str] = ()) -> Group:
    """The dataclass with these values, converted and within their bounds. Those named in `others` are not its own."""
    options, converted = options_of(kind), {}  # type: ignore[arg-type]
    for name, value in values.items():
        if name in others:
            continue
        if name not in options:
            raise OptionError(f"There is no option '{name}'.{suggestion(name, [*options, *others])}")
        if value is not None:
            converted[name] = options[name].converted(value)
            options[name].check(converted[name])
    return kind(**converted)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
