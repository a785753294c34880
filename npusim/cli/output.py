"""How commands print. Results go to stdout; progress and warnings to stderr. Users' text is never read as markup."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
import msgspec

from compiler.errors import printable, printable_lines
from npusim.results.encoding import json_bytes
from npusim.results.units import size

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from npusim.studies.folder import Batch

RUNS_FOLDER = "traces"
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_WIDTH_OF_A_PIPE = 160
_MOST_ERRORS = 20


def print_json(document: Any) -> None:
    text = msgspec.json.format(json_bytes(document), indent=2).decode()
    click.echo(_NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text))  # ASCII survives any terminal's encoding


def warn(message: str) -> None:
    click.echo(f"{click.style('Warning:', fg='yellow')} {printable_lines(message)}", err=True)


def console() -> Console:
    from rich.console import Console

    made = Console(markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = max(made.width, _WIDTH_OF_A_PIPE)
    return made


def print_figures(title: str, how: str, figures: Iterable[tuple[str, str, str]]) -> None:
    """A heading, and under it lines of a label, a headline and the rest."""
    from rich.table import Table
    from rich.text import Text

    terminal, lines = console(), Table.grid(padding=(0, 2))
    terminal.print(Text.assemble((printable(title), "bold"), (printable(f"  ({how})"), "dim")))
    lines.add_column(style="cyan", no_wrap=True)
    for label, headline, rest in figures:
        lines.add_row(f"  {label}", Text.assemble((headline, "bold"), printable(rest)))
    terminal.print()
    terminal.print(lines)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> Table:
    """A header that starts with `>` aligns its column to the right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    made.title, made.title_justify, made.title_style = title and Text(printable(title), "bold"), "left", "bold"
    for header in headers:
        numeric = header.startswith(">")
        made.add_column(
            Text(header.removeprefix(">")), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return made


def shortened(text: str, width: int) -> str:
    """Keeps the end, where layer names differ."""
    from rich.cells import cell_len

    if cell_len(text) <= width:
        return text
    tail = text[3 - width :]
    while cell_len(tail) > width - 3:
        tail = tail[1:]
    return f"...{tail}"


def memory_parts(sizes: Mapping[str, Any]) -> str:
    labels = {"weights": "weights", "kv_cache": "KV cache", "activations": "activations", "workspace": "workspace"}
    labels["hccl"] = "HCCL buffers"
    return ", ".join(f"{label} {size(sizes[f'{key}_bytes'])}" for key, label in labels.items() if sizes[f"{key}_bytes"])


def report_batch(batch: Batch, naming_columns: Sequence[str], as_json: bool) -> int:
    """Each distinct warning and error once, then where the table is. Returns the exit status."""
    for warning in dict.fromkeys(warning for row in batch.rows for warning in row["warnings"] or ()):
        warn(warning)
    by_error: dict[str, list[str]] = {}
    for row in batch.failures:
        by_error.setdefault(row["error"], []).append(" ".join(str(row[column]) for column in naming_columns))
    for error, names in list(by_error.items())[:_MOST_ERRORS]:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        click.echo(f"{click.style('Failed:', fg='red')} {printable_lines(f'{names[0]}{others}: {error}')}", err=True)
    if not as_json:
        failed = f", {len(batch.failures)} of them with an error" if batch.failures else ""
        click.echo(f"\nWrote {len(batch.rows)} rows to {batch.folder / 'results.parquet'}{failed}.")
    return 1 if batch.failures else 0
