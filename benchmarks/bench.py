"""What every benchmark shares: running a command in a scratch folder, reading what it cost, and Markdown."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parent.parent
RUN_FOLDER = "run"
_PACKAGES = ("npusim", "compiler", "workloads", "benchmarks")
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024

Command = Sequence[str | Path]


class Cost(NamedTuple):
    cpu_s: float
    """User and system time of the whole process."""
    peak_mb: float
    output: str


class Report(NamedTuple):
    markdown: str
    """What the docs quote."""
    faults: Sequence[str] = ()
    """Figures over their budgets, and counter-examples."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Bench:
    """The command line's options, and a place to run commands.

    A child's peak memory starts from its parent's, so a process that runs them must import nothing large.
    """

    scratch: Path
    rounds: int
    quick: bool = False
    kernels: bool = False
    chips: tuple[str, ...] = ()
    laws: tuple[str, ...] = ()
    draws: int = 300
    first: int = 0
    peers_on_resnet: bool = False
    resnet: str | None = None
    resnet_input: str = "x"

    def install(self) -> None:
        """Copy the source twice: as it is, and with bytecode as `pip install` leaves it. Commands run the second."""
        for copy in (self.scratch / "source", self.scratch / "installed"):
            shutil.rmtree(copy, ignore_errors=True)
            for name in _PACKAGES:
                shutil.copytree(REPOSITORY / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        self.run(module("compileall", "-q", "installed"))

    def without_bytecode(self, command: Command) -> Command:
        return ["env", f"PYTHONPATH={self.scratch / 'source'}", *command]

    def run(self, command: Command, status: int = 0) -> Cost:
        """Ends the benchmarks if the command's exit status is another."""
        environment = os.environ | {
            "PYTHONPATH": str(self.scratch / "installed"),
            "PYTHONPYCACHEPREFIX": "",
            "PYTHONDONTWRITEBYTECODE": "1",
            "OMP_NUM_THREADS": "1",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        with (self.scratch / "output.txt").open("w+", errors="replace") as log:
            child = subprocess.Popen(command, cwd=self.scratch, env=environment, stdout=log, stderr=log)
            _, ending, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(ending)
            log.seek(0)
            output = log.read()
        if child.returncode != status:
            sys.exit(f"{output[-3000:]}\n`{shlex.join(map(str, command))}` exited {child.returncode}, not {status}.")
        return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _MAXRSS_BYTES / 1e6, output)

    def least(self, commands: Mapping[str, Command], rounds: int | None = None) -> dict[str, Cost]:
        """Each command's cheapest run. They take turns, so a busy spell on the machine touches them all."""
        runs: dict[str, list[Cost]] = {name: [] for name in commands}
        for _ in range(rounds or self.rounds):
            for name, command in commands.items():
                shutil.rmtree(self.scratch / RUN_FOLDER, ignore_errors=True)
                runs[name].append(self.run(command))
        return {name: min(costs) for name, costs in runs.items()}

    def probe(self, name: str, *arguments: str) -> float:
        """The seconds that a function of `benchmarks.probes` measures."""
        return float(self.run(module("benchmarks.probes", name, *arguments)).output.split()[-1])

    def model(self, kind: str, *sizes: int) -> str:
        """The name of an ONNX file from `benchmarks.models`, which is written on first use."""
        name = "_".join([kind, *map(str, sizes)]) + ".onnx"
        if not (self.scratch / name).exists():
            self.run(module("benchmarks.models", name, kind, *sizes))
        return name

    def resnet_file(self) -> str:
        return self.resnet or self.model("resnet50")


def module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def npusim_run(arguments: str) -> list[str]:
    return module("npusim", "run", *shlex.split(arguments), "--out", RUN_FOLDER)


def table(header: str, rows: Iterable[Sequence[str]]) -> str:
    """Markdown. In `header`, names are separated by bars, and one that starts with `>` is aligned right."""
    names = header.split("|")
    rule = "|" + "".join("--:|" if name.startswith(">") else "---|" for name in names)
    lines = [f"| {' | '.join(cells)} |" for cells in ([name.lstrip(">") for name in names], *rows)]
    return "\n".join([lines[0], rule, *lines[1:]])
