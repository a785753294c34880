"""`npusim compile`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from compiler.declared import Use
from npusim.cli import atc, options
from npusim.cli.output import memory_parts, print_json, printable, warn
from npusim.results.units import size


@click.command("compile")
@options.model_argument
@click.option("--output", "-o", type=click.Path(path_type=Path), metavar="PLAN", help="The plan file to write.")
@options.settings_options(Use.COMPILE)
@options.explain_option
@options.json_option
def command(
    model: str | None, atc_model: str | None, output: Path | None, explain: bool, as_json: bool, **rest: Any
) -> None:
    """Compile MODEL to a plan, which `npusim run PLAN` simulates. Without -o, the plan is only described."""
    from compiler.plan.file import save_plan
    from npusim.results.stages import held_memory
    from npusim.runs.api import compile_with

    model = options.one_model(model, atc_model)
    plan = compile_with(model, options.settings_of(rest))
    warnings = plan.warnings + (save_plan(plan, output) if output else [])
    if plan.options.get("check_precision"):
        warnings.append("Precision is checked when values are computed. Use `npusim run MODEL --check-precision`.")
    for warning in warnings:
        warn(warning)
    explanation = None
    if explain:
        from compiler.explain import explain as explained

        explanation = explained(plan)
    parts = [stage.plan for stage in plan.stages] or [plan]
    memory = held_memory(plan.stages) if plan.stages else plan.fullest.memory
    layout = plan.staging.parallelism if plan.staging else plan.parallelism
    kernels = [
        {"name": task.name, "type": task.kernel.type, "ops": task.kernel.ops, "engine": task.kernel.engine}
        | {"stream": task.stream, "layers": task.layers, "tiling": task.kernel.tiling, "cut_reason": task.reason}
        | {"rank": own.rank}
        for part in parts
        for own in part.ranks
        for task in own.kernel_tasks
    ]
    summary = {
        "model": plan.source.name,
        "soc": plan.chip.name,
        "chips": layout.chips,
        "plan": output,
        "peak_memory_bytes": memory.total_bytes,
        **memory._asdict(),
        "fits": memory.total_bytes <= plan.chip.dram.usable_bytes,
        "estimated_us": plan.estimated_us,
        "stages": [{"name": stage.name, "repeats": stage.repeats} for stage in plan.stages],
        "gears": [sizes for sizes, _ in plan.gears],
        "warnings": atc.warnings() + warnings,
        "kernels": kernels,
    }
    if as_json:
        decisions = [decision._asdict() for decision in plan.ranks[0].decisions]
        print_json(summary | ({"decisions": decisions, "explanation": explanation} if explain else {}))
        return
    if explanation:
        click.echo(f"{explanation}\n")
    types = ", ".join(f"{count} {name}" for name, count in Counter(row["type"] for row in kernels).most_common())
    gears = f", the largest of {len(plan.gears)} gears" if plan.gears else ""
    chips = f"{layout.chips:,} x " * (layout.chips > 1) + plan.chip.name
    click.secho(printable(f"{summary['model']} for {chips}{gears}"), bold=True)
    if plan.system:
        collectives = sum(len(own.collective_tasks) for own in plan.ranks)
        click.echo(printable(f"  Layout   {layout} on {plan.system.name}, with {collectives:,} collectives"))
    if plan.stages:
        click.echo(printable("  Stages   " + ", ".join(f"{own.name} x {own.repeats:.4g}" for own in plan.stages)))
    click.echo(f"  Kernels  {len(kernels):,}: {types}")
    click.echo(f"  Memory   {size(memory.total_bytes)}: {memory_parts(summary)}")
    click.echo(f"Wrote {output}." if output else "Add -o PLAN to save the plan.")
