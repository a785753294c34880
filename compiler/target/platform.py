"""CANN's platform files (`platform_config/*.ini`).

They give core counts, the clock and buffer sizes. The rest comes from the most similar preset. That includes the
rates: a file's are each core's share of a common pool, and some describe an older chip.
"""

import configparser
import re
from contextlib import suppress
from pathlib import Path

from compiler.errors import ChipError
from compiler.files import MAX_SETTINGS_BYTES, PathLike, read_text
from compiler.target.chip import Chip
from compiler.target.names import exact_preset, nearest_preset, preset, preset_names
from compiler.target.values import Values, changed_chip, values_of

_KEYS = {
    "socinfo.ai_core_cnt": "cores.cube",
    "socinfo.cube_core_cnt": "cores.cube",
    "socinfo.vector_core_cnt": "cores.vector",
    "socinfo.ai_cpu_cnt": "cores.aicpu",
    "socinfo.memory_size": "dram.size_bytes",
    "socinfo.l2_size": "l2.size_bytes",
    "aicorespec.cube_freq": "clock_mhz",
    "aicorespec.l0_a_size": "core.l0a_bytes",
    "aicorespec.l0_b_size": "core.l0b_bytes",
    "aicorespec.l0_c_size": "core.l0c_bytes",
    "aicorespec.l1_size": "core.l1_bytes",
    "aicorespec.ub_size": "core.ub_bytes",
}
_COPIED_DDR_RATES = {1001: 32, 2002: 17, 2201: 32, 3002: 17}
"""By architecture, the `ddr_rate` that all of CANN's files carry, whatever memory the bin has."""


def read_platform_file(path: PathLike) -> tuple[Values, str]:
    """The chip's values, and the preset that supplied those that the file lacks."""
    entries = _entries(path)
    given = {key: entries[entry] for entry, key in _KEYS.items() if entries.get(entry, "0") != "0"}
    if "cores.cube" not in given:
        raise ChipError("It has no ai_core_cnt under [SoCInfo]. Give a file from CANN's platform_config folder.")
    name = entries.get("version.soc_version", Path(path).stem)
    stated = changed_chip({}, given)
    stated.pop("dram.usable_bytes", None)
    base = preset(exact_preset(name) or nearest_preset(stated | _kind(entries, name)))
    if not base.cores.split and not base.cores.vector:
        given.pop("cores.vector", None)  # these are the combined cores' own Vector units
    values = changed_chip(values_of(base), {**given, "name": name})
    core_mhz = values["cores.cube"] * values["clock_mhz"]
    values["l2.bandwidth_gb_s"] *= core_mhz / (base.cores.cube * base.clock_mhz)
    if not exact_preset(name):
        values["dram.bandwidth_gb_s"] = _dram_gb_s(entries, base, core_mhz, values["dram.size_bytes"])
    return values, base.name


def _dram_gb_s(entries: dict[str, str], base: Chip, core_mhz: float, size_bytes: int) -> float:
    """The file's own rate if it has one. Otherwise a bin with as much memory has as many stacks of it."""
    with suppress(KeyError, ValueError):
        rate = float(entries["aicorememoryrates.ddr_rate"])
        if rate > 0 and rate != _COPIED_DDR_RATES.get(base.architecture):
            return core_mhz * rate / 1000
    bins = (own for own in (base, *map(preset, preset_names())) if own.architecture == base.architecture)
    return next((own for own in bins if own.dram.size_bytes == size_bytes), base).dram.bandwidth_gb_s


def _entries(path: PathLike) -> dict[str, str]:
    """The values that are not blank, by `section.key` in lower case."""
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, allow_no_value=True, inline_comment_prefixes=("#", ";")
    )
    try:
        parser.read_file(line.strip() for line in read_text(path, MAX_SETTINGS_BYTES).split("\n"))
    except configparser.Error as error:
        raise ChipError(f"It is not an .ini file: {error.message.splitlines()[0]}") from None
    pairs = ((section, *item) for section in parser.sections() for item in parser.items(section))
    return {f"{section.strip().lower()}.{key}": value.strip("\"'") for section, key, value in pairs if value}


def _kind(entries: dict[str, str], name: str) -> Values:
    """The architecture, and the family if it is a known one. Older files have no NpuArch, so their family tells."""
    families = {preset(own).family.lower(): preset(own) for own in preset_names()}
    known = sorted({str(own.architecture) for own in families.values()})
    family = entries.get("version.short_soc_version", "").lower()
    if not family and (match := re.match(r"ascend(910b(?=\d)|910_93|910|310p|310b|950)", name.lower())):
        family = match[0]
    kin, stated = families.get(family), entries.get("version.npuarch")
    if kin and stated in (None, str(kin.architecture)):
        return {"architecture": kin.architecture, "family": kin.family}
    if stated is None:
        raise ChipError(f"It does not say its architecture. Add NpuArch under [version]: {', '.join(known)}.")
    if stated not in known:
        raise ChipError(f"Its NpuArch is {stated}, and npusim models only {', '.join(known)}.")
    return {"architecture": int(stated)}
