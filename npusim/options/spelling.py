"""Keywords as the words of a command line, and the paths among them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from compiler.declared import Option


def words_of(keywords: Mapping[str, Any], options: Mapping[str, Option]) -> list[str]:
    """The arguments that give these keywords. Defaults, and what only Python can give, are left out."""
    words: list[str] = []
    for name, value in keywords.items():
        option = options[name]
        flag = option.spellings[0]
        if not option.flag.help or (value == option.default and name != "soc"):
            continue
        if option.is_table:
            words += [word for key, own in value.items() for word in (flag, f"{key}={own}")]
        elif option.is_list:
            words += [word for own in value for word in (flag, str(own))]
        elif option.hint is bool:
            words.append(flag if value else f"--no-{flag.removeprefix('--')}")
        else:
            words += [flag, str(getattr(value, "name", value))]
    return words


def with_paths(
    keywords: Mapping[str, Any], options: Mapping[str, Option], change: Callable[[str], str]
) -> dict[str, Any]:
    """The keywords, with `change` applied to every text that may be the path of a file to read."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(own) for own in value]
        return change(os.fspath(value)) if isinstance(value, str | os.PathLike) else value

    return {
        name: changed(value) if name in options and options[name].flag.reads_file else value
        for name, value in keywords.items()
    }
