"""Measure npusim and its peers, and print the figures of docs/performance.md.

Run from the repository's root: python -m benchmarks --help
"""

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks import peers, scaling, serving, speed
from benchmarks.bench import MISSED, REPOSITORY, Bench, module

PAGE = REPOSITORY / "docs" / "performance.md"
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--quick", is_flag=True, help="One round, no peers, and few models in fast against exact.")
@click.option("--peers-on-resnet", is_flag=True, help="Run the peers on ResNet-50 too: many minutes and gigabytes.")
@click.option("--resnet", type=click.Path(True, dir_okay=False, resolve_path=True), help="An export with a free batch.")
@click.option("--resnet-input", default="x", show_default=True, help="The name of that export's input.")
@click.option("--scratch", type=click.Path(file_okay=False), help="Keep models and the peers' installations here.")
@click.option("--update", is_flag=True, help="Also put the figures into docs/performance.md.")
def main(
    quick: bool, peers_on_resnet: bool, resnet: str | None, resnet_input: str, scratch: str | None, update: bool
) -> None:
    """Measure CPU time and peak memory, and print Markdown. Exits 1 if a goal is missed."""
    if quick and (update or peers_on_resnet):
        raise click.UsageError("--quick leaves out the peers, so it goes with neither --update nor --peers-on-resnet.")
    with ExitStack() as cleanup:
        folder = Path(scratch or cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        bench, text = Bench(folder, rounds=1 if quick else 5), ""
        bench.install()
        for part in _parts(bench, resnet or bench.model("resnet50"), resnet_input, quick, peers_on_resnet):
            click.echo(f"{part}\n")
            text += f"{part}\n\n"
    if update:
        PAGE.write_text(_FIGURES.sub(lambda _: f"\n{text}", PAGE.read_text("utf-8")), "utf-8")
    raise SystemExit(1 if MISSED in text else 0)


def _parts(bench: Bench, resnet: str, input_name: str, quick: bool, peers_on_resnet: bool) -> Iterator[str]:
    measured = speed.measure(bench, resnet, input_name)
    yield f"## Speed\n\n{_machine()} Y is {measured.yardstick_s:.2f} s.\n\n{measured.markdown}"
    if not quick:
        files = {speed.GEMM: bench.model("gemm", 1024)} | ({speed.RESNET: resnet} if peers_on_resnet else {})
        work = {label: (path, measured.costs[label]) for label, path in files.items()}
        yield f"## Other simulators\n\n{peers.report(bench, work)}"
    steps = "" if quick else bench.run(module("benchmarks.serving")).output.strip()
    yield f"## Serving\n\n{serving.costs(bench)}\n\n{steps}".strip()
    yield f"## Large graphs\n\n{scaling.growth(bench)}"
    yield f"## Refusals\n\n{scaling.refusals(bench)}"
    agreement = bench.run(module("benchmarks.agreement", *["--quick"] * quick)).output.strip()
    yield f"## `fast` against `exact`\n\n{agreement}"


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    processor = found[1] if found else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}."


if __name__ == "__main__":
    main()
