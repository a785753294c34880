"""The page of accuracy figures. It holds each table between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

_HEADLINES = {
    "Image classifiers on the 310P3": ("set aside", "whole models (310P3)"),
    "Single matmuls, mostly on the 910B": ("set aside", "matmul"),
    "Single attention kernels": ("set aside", "attention"),
    "Single changes of layout": ("set aside", "layout"),
    "Collectives": ("links set aside", "All"),
    "Training steps": ("training set aside", "grade A, all"),
    "FLUX.1 pictures": ("diffusion set aside", "All"),
    "Serving on one chip *": ("engines left out", "vllm-ascend, one chip"),
    "Serving on several chips *": ("engines left out", "vllm-ascend, several chips"),
}
"""By its words in the README, the table and the row of each."""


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
        found = _place(name, text)
        text = f"{text[: found.start()]}\n{lines}\n\n{text[found.end() :]}"
    return text


def headline_table(text: str) -> str:
    """The README's rows, from the page's text."""
    lines = ["| What was measured | Rows | Median error % | p90 % |", "|---|--:|--:|--:|"]
    for words, (name, label) in _HEADLINES.items():
        rows = ([cell.strip() for cell in line.split("|")[1:]] for line in _place(name, text)[0].strip().splitlines())
        _, count, median, p90, *_ = next(row for row in rows if row[0] == label)
        lines.append(f"| {words} | {count} | {float(median):.0f} | {float(p90):.0f} |")
    return "\n".join(lines)


def _place(name: str, text: str) -> re.Match[str]:
    if not (found := re.search(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", text, re.DOTALL)):
        raise click.ClickException(f"The page has no place for the table '<!-- {name} -->'.")
    return found
