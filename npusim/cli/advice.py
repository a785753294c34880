"""Advice, for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from npusim.cli.output import console, printable, table
from npusim.results.units import duration


def print_advice(advice: Mapping[str, Any]) -> None:
    terminal = console()
    terminal.print()
    if advice["suggestions"]:
        rows = [
            (
                f"{row['gain_percent']:.1f}%",
                duration(row["latency_us"]),
                Text.assemble(printable(row["title"]), (f"\n{row['caveat']}".rstrip(), "dim")),
                row["how"],
            )
            for row in advice["suggestions"]
        ]
        terminal.print(table((">Saves", ">Latency", "Change", "How"), rows, "Advice: each change simulated by itself"))
    elif advice["no_gain"]:
        terminal.print("None of the changes that were simulated saves time.")
    if advice["no_gain"]:
        tried = ", ".join(f"{row['kind']} ({row['gain_percent']:z.1f}%)" for row in advice["no_gain"])
        terminal.print(f"No gain from: {tried}", style="dim")
    for note in advice["notes"]:
        terminal.print(printable(note))
