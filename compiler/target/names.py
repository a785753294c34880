"""Finding a preset: by the name that a user types, or by likeness to a chip that has none."""

from functools import cache

import msgspec

from compiler.errors import ChipError, suggestion
from compiler.target.catalogue import bare
from compiler.target.chip import Chip
from compiler.target.presets import preset_tables
from compiler.target.values import Values, values_of

_SAME_CHIP = {"950": "950pr", "950pr9589": "950pr", "710": "310p3", "tpuv3": "tpuv3core"}
"""Other names of presets. Older releases of CANN call the 310P the 710."""
_PRODUCTS = {"a2": "Ascend910B", "a3": "Ascend910_93"}
"""The family of chips behind each generation of Atlas products."""


def preset_names() -> list[str]:
    return list(preset_tables())


@cache
def preset(name: str) -> Chip:
    return msgspec.convert(preset_tables()[name], Chip)


def exact_preset(spelling: str) -> str | None:
    """Letter case, `Ascend` and punctuation do not matter."""
    short = _SAME_CHIP.get(_bare(spelling), _bare(spelling))
    return next((name for name in preset_tables() if _bare(name) == short), None)


def preset_named(spelling: str) -> str:
    """A family's name will do if it has one member."""
    if name := exact_preset(spelling):
        return name
    short = _bare(spelling)
    if short == "310":
        raise ChipError(
            "Ascend310 is an older chip than the 310P and the 310B, with two cores. npusim has no preset for it, for "
            "want of a platform file or a measured kernel. Use Ascend310P3 or Ascend310B1, or give your Ascend310.ini."
        )
    members = [name for name in preset_tables() if short and _bare(name).startswith(short)]
    members = members or [name for name in preset_tables() if preset(name).family == _PRODUCTS.get(short)]
    if len(members) > 1:
        raise ChipError(f"The chip '{spelling}' is ambiguous. Choose from: {', '.join(members)}.")
    if members and _bare(preset(members[0]).family) == short:
        return members[0]
    hint = suggestion(f"Ascend{short}", preset_tables())
    raise ChipError(f"There is no chip '{spelling}'.{hint} `npusim list chips` lists them; a file's path also works.")


def differences(values: Values, name: str) -> tuple[str, ...]:
    """The keys whose values are not the preset's."""
    own = values_of(preset(name))
    ignored = ("name", "stale_fit", *["energy."] * (not values.get("energy.max_w")))
    return tuple(key for key in own if not key.startswith(ignored) and values.get(key, own[key]) != own[key])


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
    return bare(name).removeprefix("ascend")
