"""`npusim serve`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from compiler.declared import Use, options_of
from npusim.cli import options
from npusim.cli.engine_flags import WithEngineFlags, scripts_option
from npusim.cli.output import RUNS_FOLDER, console, print_figures, print_json, table, warn
from npusim.serving.options import Serving
from npusim.serving.wording import pool_text, serving_figures

if TYPE_CHECKING:
    from npusim.serving.result import ServingResult

_METRICS = {"ttft": "First token (TTFT)", "tpot": "Per token (TPOT)", "itl": "Between tokens (ITL)", "e2el": "Request"}


@click.command("serve", cls=WithEngineFlags)
@options.model_argument
@options.out_option(f"{RUNS_FOLDER}/serve-MODEL-CHIP")
@options.settings_options(Use.SERVE)
@options.declared(options_of(Serving).values())
@click.option(
    "--step", type=int, metavar="N", help="MODEL is a saved serving run: print this step's `npusim run` line."
)
@scripts_option
@options.json_option
def command(
    model: str | None, atc_model: str | None, out: Path | None, step: int | None, as_json: bool, **rest: Any
) -> None:
    """Simulate `vllm bench serve` against MODEL; print TTFT, TPOT and throughput, and write a folder.

    MODEL is a built-in language model, a Hugging Face config.json or its folder, or a name on the hub.
    No port is opened.
    """
    from npusim.results.folders import check_writable, folder_name
    from npusim.serving.api import serve
    from npusim.serving.result import ServingResult

    model = options.one_model(model, atc_model) if model or atc_model or not rest["scripts"] else ""
    if step is not None:
        if out or options.given(rest):
            raise click.UsageError("--step reads a saved serving run, so it takes no option but --json.")
        line = ServingResult.load(model).command(step)
        if as_json:
            print_json({"step": step, "command": line})
        else:
            click.echo(line)
        return
    if out:
        check_writable(out, "serve")
    result = serve(model, **options.given(rest))
    summary = result.summary
    folder = result.save(out or Path(RUNS_FOLDER, folder_name("serve", summary["model"], summary["soc"])))
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json({**summary, "out": folder, "warnings": result.warnings})
    else:
        _print_summary(result, folder)


def _print_summary(result: "ServingResult", folder: Path) -> None:
    summary = result.summary
    pools = ", ".join(map(pool_text, summary["pools"]))
    title = f"{summary['model']} on {summary['chips']} x {summary['soc']}"
    how = [summary["quant"], pools, f"system {summary['system']}", f"engine {summary['engine']}"]
    print_figures(title, ", ".join(filter(None, how)), serving_figures(summary))
    statistics, terminal = ("mean", "median", "p99"), console()
    metrics = {"e2el": _METRICS["e2el"]} if summary["runner"] == "pooling" else _METRICS
    rows = [(label, *(f"{result[f'{name}_{key}_ms']:,.1f}" for name in statistics)) for key, label in metrics.items()]
    terminal.print()
    terminal.print(table(("Latency", ">Mean ms", ">Median ms", ">P99 ms"), rows))
    terminal.print(
        f"\nWrote {folder}. Open its trace.json in Perfetto, make a report, or look into the slowest step:",
        soft_wrap=True,
    )
    terminal.print(
        f"  npusim export {shlex.quote(str(folder))} --format html -o report.html", style="dim", soft_wrap=True
    )
    terminal.print(
        f"  npusim serve {shlex.quote(str(folder))} --step {summary['slowest_step']}", style="dim", soft_wrap=True
    )
