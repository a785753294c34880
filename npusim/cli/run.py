"""`npusim run`."""

from pathlib import Path
from typing import Any

import click

from compiler.declared import Use
from npusim.cli import atc, options
from npusim.cli.output import RUNS_FOLDER, print_json, warn


@click.command("run")
@options.model_argument
@options.out_option(f"{RUNS_FOLDER}/MODEL-CHIP")
@options.settings_options(Use.RUN)
@options.explain_option
@click.option("--advise", is_flag=True, help="Simulate likely improvements, and rank them by their gain.")
@click.option("--top", type=click.IntRange(0), metavar="N", default=10, show_default=True, help="Kernels to list.")
@options.json_option
@atc.ignored("output")
def command(
    model: str | None,
    atc_model: str | None,
    out: Path | None,
    explain: bool,
    advise: bool,
    top: int,
    as_json: bool,
    **rest: Any,
) -> None:
    """Compile MODEL, simulate it, print a summary and write a run folder.

    MODEL is a built-in workload, an .onnx, .onnx.gz or .pt2 file, a Hugging Face config.json, or a saved plan.
    """
    from npusim.results.folders import check_writable, folder_name
    from npusim.runs.pipeline import run_model

    model = options.one_model(model, atc_model)
    if out:
        check_writable(out, "run")
    plan, result = run_model(model, options.settings_of(rest))
    if advise:
        from npusim.studies import advice

        advice.advise(result)
    folder = result.save(out or Path(RUNS_FOLDER, folder_name(result.summary["model"], result.summary["soc"])))
    for warning in result.warnings:
        warn(warning)
    explanation = None
    if explain:
        from compiler.explain import explain as explained

        explanation = explained(
            plan, {(row["rank"], row["name"]): row["duration_us"] for row in result.rows("kernels")}
        )
    if as_json:
        extras: dict[str, Any] = {"explanation": explanation} if explain else {}
        extras |= {"advice": result.advice} if advise else {}
        print_json(
            {
                **result.summary,
                "out": folder,
                "warnings": atc.warnings() + result.warnings,
                "kernels": result.rows("kernels"),
                **extras,
            }
        )
        return
    from npusim.cli.summary import print_summary

    if explanation:
        click.echo(f"{explanation}\n")
    print_summary(result, folder, top)
