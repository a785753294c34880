"""`npusim train`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npusim.cli import options
from npusim.cli.engine_flags import scripts_option
from npusim.cli.output import RUNS_FOLDER, console, print_figures, print_json, printable, table, warn
from npusim.options.settings import OPTIONS
from npusim.results.units import duration, size
from npusim.serving.launch.flags import is_flag, values_after
from npusim.training.flags import foreign_flags, name_of
from npusim.training.options import OF_SETTINGS, TRAINING_OPTIONS

if TYPE_CHECKING:
    from npusim.training.result import TrainingResult

_MOST_CANDIDATES = 8


class WithMegatronFlags(click.Command):
    """The flags that are not its own reach the command's function as further keywords."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        kept: list[str] = []
        found: dict[str, Any] = {}
        at = 0
        while at < len(words):
            name, value = name_of(words[at]), words[at].partition("=")[2]
            foreign = foreign_flags().get(name) if is_flag(words[at]) else None
            takes = "*" if name == "lora_target_modules" else foreign.takes if foreign else None
            values = [] if value or not takes else values_after(words[at:])[: 1 if takes == "=" else None]
            if takes is None:
                kept.append(words[at])
            elif takes and not (value or values):
                raise click.UsageError(f"{words[at]} needs a value.")
            else:
                found[name] = value or " ".join(values) or True
            at += 1 + len(values)
        left = super().parse_args(context, kept)
        for name, own in found.items():
            context.params[name] = own
            context.set_parameter_source(name, click.core.ParameterSource.COMMANDLINE)
        return left


training_options = options.group(
    options.declared(OPTIONS[name] for name in OF_SETTINGS),
    options.declared(TRAINING_OPTIONS.values(), negatable=True),
    scripts_option,
)


@click.command("train", cls=WithMegatronFlags, epilog="It also takes the other flags of Megatron and MindSpeed.")
@click.argument("model", default="")
@options.out_option(f"{RUNS_FOLDER}/train-MODEL-CHIP")
@training_options
@click.option("--search", is_flag=True, help="Pick the quickest layout, micro-batch and recomputation that fit.")
@click.option("--advise", is_flag=True, help="Simulate likely improvements, and rank them by their gain.")
@options.worker_options
@options.json_option
def command(model: str, out: Path | None, workers: int | None, as_json: bool, **rest: Any) -> None:
    """Simulate one step of training MODEL as MindSpeed runs it; print its time and memory, and write a folder.

    MODEL is a built-in language model, a Hugging Face config.json or its folder, or a name on the hub. Megatron's flags
    may give its sizes in its place.
    """
    from npusim.results.folders import check_writable, folder_name
    from npusim.training.api import train

    if out:
        check_writable(out, "train")
    result = train(model, workers=workers, **options.given(rest))
    folder = result.save(out or Path(RUNS_FOLDER, folder_name("train", result["model"], result["soc"])))
    for warning in result.warnings:
        warn(warning)
    if not as_json:
        _print_summary(result, folder)
        return
    extras: dict[str, Any] = {"best": result.best, "candidates": result.candidates} if result.candidates else {}
    extras |= {"advice": result.advice} if result.advice else {}
    print_json({**result.summary, "launch": result.launch, **extras, "out": folder, "warnings": result.warnings})


def _print_summary(result: "TrainingResult", folder: Path) -> None:
    from npusim.cli.advice import print_advice
    from npusim.training.wording import how_of, training_figures

    summary, terminal = result.summary, console()
    title = f"Training {summary['model']} on {summary['chips']} x {summary['soc']}"
    print_figures(title, ", ".join(how_of(summary)), training_figures(summary))
    if result.candidates:
        rows = [
            (
                row["layout"],
                row["schedule"] if row["pp"] > 1 else "",
                row["micro_batch_size"],
                row["recompute"],
                duration(row["latency_us"]),
                f"{row['mfu']:.1%}",
                size(row["peak_memory_bytes"]),
            )
            for row in result.candidates[:_MOST_CANDIDATES]
        ]
        headers = ("Layout", "Schedule", ">Micro-batch", "Recomputed", ">Step", ">MFU", ">Memory")
        terminal.print()
        terminal.print(table(headers, rows, f"The quickest of {len(result.candidates)} candidates"))
        terminal.print(f"\nLaunch it with:\n  {printable(result.launch)}", soft_wrap=True)
    if result.advice:
        print_advice(result.advice)
    terminal.print(f"\nWrote {folder}. Open its trace.json in Perfetto, or make a report:", soft_wrap=True)
    export = f"  npusim export {shlex.quote(str(folder))} --format html -o report.html"
    terminal.print(export, style="dim", soft_wrap=True)
