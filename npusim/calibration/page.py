"""Pages with generated tables. They hold each between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click


def fitting_command(help_text: str | None) -> Callable[[Callable[..., None]], click.Command]:
    """The function gets `folder`, `score` and `docs`."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        page = click.Path(exists=True, dir_okay=False, path_type=Path)
        function = click.option("--docs", type=page, help="Write the tables into this page.")(function)
        function = click.option("--score", is_flag=True, help="Fit nothing, and score what is set aside.")(function)
        function = click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))(function)
        return click.command(help=help_text)(function)

    return decorate


def publish(tables: Mapping[str, str], page: Path | None) -> None:
    click.echo("\n\n".join(tables.values()))
    if page:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), tables), encoding="utf-8")


def with_tables(text: str, tables: Mapping[str, str]) -> str:
    for name, lines in tables.items():
        if not (found := place_of(name).search(text)):
            raise click.ClickException(f"The page has no place for the table '<!-- {name} -->'.")
        text = f"{text[: found.start()]}\n{lines}\n\n{text[found.end() :]}"
    return text


def place_of(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {re.escape(name)} -->\n)(?:(?!<!--).)*(?=<!-- end -->)", re.DOTALL)
