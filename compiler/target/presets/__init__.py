"""The built-in chips: a file per architecture with its bins, and `fitted.toml` with what calibration found."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
FITTED = FOLDER / "fitted.toml"
_FIRST_ASCEND = 1000
"""Lower architectures are other makers'."""


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if nested else value
    return result


@cache
def preset_tables() -> dict[str, dict[str, Any]]:
    """Each preset's values as plain tables, by name."""
    fitted = tomllib.loads(FITTED.read_text(encoding="utf-8"))
    tables: dict[str, dict[str, Any]] = {}
    for path in sorted(FOLDER.glob("[0-9]*.toml"), key=lambda path: (int(path.stem) < _FIRST_ASCEND, path.stem)):
        shared = tomllib.loads(path.read_text(encoding="utf-8"))
        bins = shared.pop("bins")
        shared = merged(shared, fitted.get(path.stem, {}))
        for name, changes in bins.items():
            base = tables[changes.pop("like")] if "like" in changes else shared
            tables[name] = merged(base, {"name": name, **changes})
    return tables


@cache
def fitted_keys(architecture: int) -> frozenset[str]:
    sections = tomllib.loads(FITTED.read_text(encoding="utf-8")).get(str(architecture), {})
    return frozenset(f"{section}.{key}" for section, values in sections.items() for key in values)


def stated_timing(architecture: int) -> dict[str, Any]:
    """The timing parameters that its file takes from a source. A fit starts from these."""
    return tomllib.loads((FOLDER / f"{architecture}.toml").read_text(encoding="utf-8")).get("timing", {})
