"""`npusim capacity`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from compiler.declared import Use, options_of
from npusim.cli import options
from npusim.cli.engine_flags import WithEngineFlags, scripts_option
from npusim.cli.output import RUNS_FOLDER, console, print_figures, print_json, printable, table, warn
from npusim.cli.serve import serving_figures
from npusim.serving.options import Load, Server
from npusim.serving.search.limits import Limits

if TYPE_CHECKING:
    from npusim.serving.search.result import Capacity

_MOST_ROWS = 12


@click.command("capacity", cls=WithEngineFlags)
@options.model_argument
@options.declared(options_of(Limits).values())
@options.out_option(f"{RUNS_FOLDER}/capacity-MODEL-CHIP")
@options.settings_options(Use.SERVE)
@options.declared(options_of(Load).values())
@options.declared(options_of(Server).values())
@options.worker_options
@scripts_option
@options.json_option
def command(
    model: str | None, atc_model: str | None, out: Path | None, workers: int | None, as_json: bool, **rest: Any
) -> None:
    """Find the fewest chips that serve MODEL under a load within limits on TTFT and TPOT.

    It searches --tp, --pp, --dp, --ep, --max-num-seqs and --max-num-batched-tokens, apart from those that are given.
    """
    from npusim.results.folders import check_writable, folder_name
    from npusim.serving.search.result import capacity

    if out:
        check_writable(out, "capacity")
    named = options.one_model(model, atc_model) if model or atc_model or not rest["scripts"] else ""
    answer = capacity(named, workers=workers, **options.given(rest))
    folder = answer.save(out or Path(RUNS_FOLDER, folder_name("capacity", answer.model, answer.soc)))
    for warning in answer.warnings:
        warn(warning)
    if as_json:
        print_json({**vars(answer), "out": folder})
    else:
        _print_answer(answer)
        click.echo(f"\nWrote {folder}.")


def _print_answer(answer: "Capacity") -> None:
    from npusim.serving.search.search import layout_of

    terminal, limits = console(), Limits(**answer.limits)
    asked = " and ".join(f"{metric.upper()} within {limit:,g} ms" for metric, limit in limits.given.items())
    figures = [("Answer", answer.verdict, ""), *(serving_figures(answer.best) if answer.best else ())]
    print_figures(f"{answer.model} on {answer.soc}", f"{limits.statistic} {asked}", figures)
    of_layouts = {layout_of(row): row for row in reversed(answer.candidates)}
    fewest = answer.best["chips"] if answer.best else limits.max_chips
    rows = [row for row in answer.candidates if row is of_layouts[layout_of(row)]]
    rows = sorted(sorted(rows, key=lambda row: row["chips"] > fewest)[:_MOST_ROWS], key=lambda row: row["chips"])
    cells = [
        (
            *(row["chips"], layout_of(row), row["max_num_seqs"], row["max_num_batched_tokens"]),
            *(f"{row[key]:,.1f}" for key in ("ttft_ms", "tpot_ms", "output_throughput_per_chip")),
            "best"
            if row is answer.best
            else "meets"
            if row["meets"]
            else f"misses {' and '.join(map(str.upper, row['misses']))}",
        )
        for row in rows
    ]
    if cells:
        headers = (">Chips", "Layout", ">Seqs", ">Tokens", ">TTFT ms", ">TPOT ms", ">Tok/s a chip", "Limits")
        terminal.print()
        terminal.print(table(headers, cells))
    pruned = ", ".join(f"{count:,} by {by}" for by, count in Counter(row["by"] for row in answer.pruned).items())
    counts = f"{len(answer.candidates):,} benchmarks of {len(of_layouts):,} layouts"
    terminal.print(f"\nSimulated {counts}{f'; pruned {pruned}' if pruned else ''}.", style="dim")
    if answer.launch:
        terminal.print(f"\nLaunch it with:\n  {printable(answer.launch)}", soft_wrap=True)
