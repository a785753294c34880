"""Finding a preset: by the name that a user types, or by likeness to a chip that has none."""

import re
from functools import cache

import msgspec

from compiler.errors import ChipError, suggestion
from compiler.target.chip import Chip
from compiler.target.presets import preset_tables
from compiler.target.values import Values, values_of


def preset_names() -> list[str]:
    return list(preset_tables())


@cache
def preset(name: str) -> Chip:
    return msgspec.convert(preset_tables()[name], Chip)


def exact_preset(spelling: str) -> str | None:
    """Letter case, `Ascend` and punctuation do not matter."""
    return next((name for name in preset_tables() if _bare(name) == _bare(spelling)), None)


def preset_named(spelling: str) -> str:
    """A family's name will do if it has one member."""
    if name := exact_preset(spelling):
        return name
    bare = _bare(spelling)
    members = [name for name in preset_tables() if bare and _bare(name).startswith(bare)]
    if len(members) > 1:
        raise ChipError(f"The chip '{spelling}' is ambiguous. Choose from: {', '.join(members)}.")
    if members and _bare(preset(members[0]).family) == bare:
        return members[0]
    hint = suggestion(f"Ascend{bare}", preset_tables())
    raise ChipError(f"There is no chip '{spelling}'.{hint} `npusim list chips` lists them; a file's path also works.")


def differences(values: Values, name: str) -> tuple[str, ...]:
    """The keys whose values are not the preset's."""
    own = values_of(preset(name))
    return tuple(key for key in own if key != "name" and values.get(key, own[key]) != own[key])


def nearest_preset(values: Values) -> str:
    """The preset of that name, or else the one that differs least, of the same architecture and family if it can."""
    return exact_preset(values.get("name", "")) or min(
        preset_tables(),
        key=lambda name: (
            preset(name).architecture != values.get("architecture"),
            preset(name).family != values.get("family"),
            len(differences(values, name)),
        ),
    )


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("ascend")
