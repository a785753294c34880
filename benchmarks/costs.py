"""A table of what commands cost. A budget marks a slow-down that should be looked into; the docs do not show it."""

import math
import os
import platform
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import RUN_FOLDER, Bench, Report, module, table


class Budget(NamedTuple):
    yardsticks: float = math.inf
    peak_mb: float = math.inf
    times: tuple[float, str] | None = None
    """A multiple of the CPU time of an earlier row."""


class Costs:
    def __init__(self, yardstick_s: float) -> None:
        self.yardstick_s = yardstick_s
        self.cpu_s: dict[str, float] = {}
        self.rows: list[list[str]] = []
        self.faults: list[str] = []

    def add(self, label: str, cpu_s: float, peak_mb: float | None, budget: Budget) -> None:
        self.cpu_s[label] = cpu_s
        self.rows.append(
            [label, f"{cpu_s:.2f}", f"{cpu_s / self.yardstick_s:.2f}", f"{peak_mb:.0f}" if peak_mb else ""]
        )
        most_s = budget.yardsticks * self.yardstick_s
        if budget.times:
            most_s = min(most_s, budget.times[0] * self.cpu_s[budget.times[1]])
        if cpu_s > most_s:
            self.faults.append(f"{label}: {cpu_s:.2f} s is over its budget of {most_s:.2f} s.")
        if peak_mb and peak_mb > budget.peak_mb:
            self.faults.append(f"{label}: {peak_mb:.0f} MB is over its budget of {budget.peak_mb:.0f} MB.")

    def report(self) -> Report:
        figures = table("Work|>CPU (s)|>In Y|>Peak (MB)", self.rows)
        return Report(f"{_machine()} Y is {self.yardstick_s:.2f} s.\n\n{figures}", self.faults)


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    processor = found[1] if found else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}."


def of_commands(bench: Bench, work: Mapping[str, tuple[str, Budget]]) -> Report:
    """Each command line runs once, in a new process."""
    commands = {label: module("npusim", *shlex.split(line), "--out", RUN_FOLDER) for label, (line, _) in work.items()}
    spent, found = bench.least(commands, rounds=1), Costs(bench.probe("yardstick"))
    for label, (_, budget) in work.items():
        found.add(label, spent[label].cpu_s, spent[label].peak_mb, budget)
    return found.report()
