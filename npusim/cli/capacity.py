"""`npusim capacity`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from compiler.declared import Use, options_of
from npusim.cli import options
from npusim.cli.engine_flags import WithEngineFlags, scripts_option
from npusim.cli.output import RUNS_FOLDER, console, print_figures, print_json, printable, table, warn
from npusim.serving.options import Serving
from npusim.serving.search.limits import Limits
from npusim.serving.wording import cost_lines, serving_figures

if TYPE_CHECKING:
    from npusim.results.schema import Row
    from npusim.serving.search.result import Capacity

_MOST_ROWS, _MOST_LINES = 12, 8


@click.command("capacity", cls=WithEngineFlags)
@options.model_argument
@options.declared(options_of(Limits).values())
@options.out_option(f"{RUNS_FOLDER}/capacity-MODEL-CHIP")
@options.settings_options(Use.SERVE)
@options.declared(options_of(Serving).values())
@options.runner_options
@scripts_option
@options.json_option
def command(
    model: str | None,
    atc_model: str | None,
    out: Path | None,
    workers: int | None,
    scheduler: str | None,
    fresh: bool,
    as_json: bool,
    **rest: Any,
) -> None:
    """Find the fewest or cheapest chips that serve MODEL within limits on TTFT and TPOT, or the load that --chips hold.

    It searches layouts, replicas, pools, drafts and batch limits, apart from those that are given. --soc may list
    several chips, with commas.
    """
    from npusim.batch.schedule import Pool
    from npusim.results.folders import folder_name
    from npusim.serving.search.question import question_of
    from npusim.serving.search.result import answered

    named = options.one_model(model, atc_model) if model or atc_model or not rest["scripts"] else ""
    question = question_of(named, options.given(rest))
    folder = out or Path(RUNS_FOLDER, folder_name("capacity", question.model, question.soc.replace(", ", "-")))
    answer = answered(question, Pool(workers, scheduler, fresh), folder)
    for warning in answer.warnings:
        warn(warning)
    if as_json:
        print_json({**vars(answer), "out": folder})
    else:
        _print_answer(answer, folder)
        click.echo(f"\nWrote {folder}.")


def _print_answer(answer: "Capacity", folder: Path) -> None:
    from npusim.serving.search.result import LAUNCH_FILE
    from npusim.serving.search.wording import answer_text

    terminal, limits, best, sure = console(), Limits(**answer.limits), answer.best, answer.sure
    names_chip = bool(best and best["soc"] != answer.soc)
    asked = " and ".join(f"{metric.upper()} within {limit:,g} ms" for metric, limit in limits.given.items())
    figures = [("Answer", answer.verdict, "")]
    figures += cost_lines(best or {})
    if best and sure is best:
        figures.append(("To be sure", "The same", ", even at the slow end of its range."))
    elif sure:
        text = answer_text(sure, limits, names_chip).removesuffix(".")
        figures.append(("To be sure", text, " even at the slow end of the range."))
    elif best and not best["no_range_reason"]:
        figures.append(("To be sure", "Nothing that was searched", " holds at the slow end of its range."))
    figures += serving_figures(best) if best else ()
    print_figures(f"{answer.model} on {answer.soc}", f"{limits.statistic} {asked}", figures)
    if answer.candidates:
        terminal.print()
        _print_candidates(answer, limits)
    pruned = ", ".join(f"{count:,} by {by}" for by, count in Counter(row["by"] for row in answer.pruned).items())
    counts = f"{len(answer.candidates):,} candidate{'s' * (len(answer.candidates) != 1)}"
    terminal.print(f"\nSimulated {counts}{f'; pruned {pruned}' if pruned else ''}.", style="dim")
    if len(lines := (answer.launch or "").splitlines()) > _MOST_LINES:
        terminal.print(f"\nLaunch it with the lines in {printable(str(folder / LAUNCH_FILE))}.", soft_wrap=True)
    elif lines:
        terminal.print("\nLaunch it with:", *(f"  {printable(line)}" for line in lines), sep="\n", soft_wrap=True)


def _print_candidates(answer: "Capacity", limits: Limits) -> None:
    """The answers, and then those that say most about them: the ones that cost no more."""
    from npusim.serving.search.verdicts import MISSES
    from npusim.serving.search.wording import layout_text

    def cost(row: "Row") -> float:
        return float(row["cost_per_hour"] or row["chips"])

    def outcome(row: "Row") -> str:
        names = [name for name, own in (("best", answer.best), ("sure", answer.sure)) if row is own]
        return ", ".join(names or [MISSES[name] for name in row["misses"]] or ["meets"])

    def interest(row: "Row") -> tuple[bool, bool]:
        return row is not answer.best and row is not answer.sure, cost(row) > cost(answer.best or row)

    rows = sorted(sorted(answer.candidates, key=interest)[:_MOST_ROWS], key=cost)
    columns: dict[str, list[Any]] = {">Chips": [row["chips"] for row in rows]}
    if len({row["soc"] for row in answer.candidates}) > 1:
        columns["Chip"] = [row["soc"].removeprefix("Ascend") for row in rows]
    columns["Layout"] = [layout_text(row) for row in rows]
    if limits.chips:
        columns[">Load"] = [f"{row['request_rate'] or row['max_concurrency']:,g}" for row in rows]
    columns[">Seqs"] = [row["max_num_seqs"] for row in rows]
    columns[">Tokens"] = [row["prefill_max_num_batched_tokens"] or row["max_num_batched_tokens"] for row in rows]
    columns[">TTFT ms"] = [f"{row['ttft_ms']:,.1f}" for row in rows]
    columns[">TPOT ms"] = [f"{row['tpot_ms']:,.1f}" for row in rows]
    if limits.price:
        columns[">An hour"] = [f"{row['cost_per_hour']:,.2f}" for row in rows]
    else:
        columns[">Tok/s a chip"] = [f"{row['output_throughput_per_chip']:,.1f}" for row in rows]
    columns["Limits"] = [outcome(row) for row in rows]
    console().print(table(tuple(columns), list(zip(*columns.values()))))
