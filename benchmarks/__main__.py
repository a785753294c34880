"""The one command line of the benchmarks. From the repository's root: python -m benchmarks --help"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click

from benchmarks.bench import Bench
from benchmarks.tables import TABLES, measure, write


def _listing() -> str:
    lines = (f"{name + ('' if table.slow else ' *'):<17}{table.about}" for name, table in TABLES.items())
    return "\b\nTables (* by default):\n" + "\n".join(lines)


@click.command(context_settings={"help_option_names": ["-h", "--help"]}, epilog=_listing())
@click.argument("names", metavar="[TABLE]...", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--all", "everything", is_flag=True, help="Every table, the slow ones too.")
@click.option("--update", is_flag=True, help="Also write each table into the page of docs/ that quotes it.")
@click.option("--quick", is_flag=True, help="One round, and few models in `agreement`.")
@click.option("--kernels", is_flag=True, help="agreement: list each kernel that is more than 5% off.")
@click.option("--chip", "chips", multiple=True, help="partitioning, cost-model: this chip instead. Repeatable.")
@click.option("--law", "laws", multiple=True, help="laws: only this one. Repeatable.")
@click.option("--draws", type=click.IntRange(1), default=Bench.draws, show_default=True, help="laws: for each law.")
@click.option("--first", type=int, default=Bench.first, help="laws: the first seed.")
@click.option("--peers-on-resnet", is_flag=True, help="peers: ResNet-50 too, which takes many minutes and gigabytes.")
@click.option("--resnet", type=click.Path(True, dir_okay=False, resolve_path=True), help="An export with a free batch.")
@click.option("--resnet-input", default=Bench.resnet_input, show_default=True, help="The name of that export's input.")
@click.option("--scratch", type=click.Path(file_okay=False), help="Keep models and the peers' installations here.")
def main(names: tuple[str, ...], everything: bool, update: bool, scratch: str | None, **options: Any) -> None:
    """Measure npusim and print Markdown tables. Exits 1 if a figure is over its budget, or a law is broken."""
    if update and (options["quick"] or options["chips"] or options["laws"]):
        raise click.UsageError("--update writes whole tables, so leave out --quick, --chip and --law.")
    chosen = [name for name, table in TABLES.items() if everything or (name in names if names else not table.slow)]
    if options["peers_on_resnet"] and "peers" not in chosen:
        chosen.append("peers")
    failed = False
    with ExitStack() as cleanup:
        folder = Path(scratch or cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, rounds=1 if options["quick"] else 3, **options)
        if any(TABLES[name].runs_commands for name in chosen):
            bench.install()
        for name in chosen:
            # A new process has rehearsed no kernel and cached no tiling, whichever tables came before.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                report, cpu_s = process.submit(measure, name, bench).result()
            click.echo("\n".join([f"## {name}", "", report.markdown, "", *report.notes]))
            click.echo("\n".join([*report.faults, f"That took {cpu_s:.0f} s of CPU time.\n"]), err=True)
            failed |= bool(report.faults)
            if update:
                write(name, report.markdown)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
