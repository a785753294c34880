"""What each figure and column means, in words."""

import tomllib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib.resources import files


def described() -> dict[str, dict[str, str]]:
    """By table, and by the names or globs that share a meaning."""
    return tomllib.loads((files(__package__) / "columns.toml").read_text("utf-8"))


def meanings_of(table: str, columns: Iterable[str]) -> dict[str, str | None]:
    globs = [(glob, meaning) for names, meaning in described()[table].items() for glob in names.split()][::-1]
    return {name: next((meaning for glob, meaning in globs if fnmatchcase(name, glob)), None) for name in columns}
