"""Regenerates the fitted presets, the validation record and the accuracy figures from a folder of measurements.

python -m npusim.calibration.device.presets MEASUREMENTS [--plot docs/accuracy.png]
"""

from collections.abc import Iterator
from pathlib import Path

import click

from compiler.files import write_atomically
from compiler.target import load_chip
from compiler.target.chip import Timing
from compiler.target.presets import FITTED
from npusim.calibration.device.cases import Case, of_latency, of_profile
from npusim.calibration.device.fit import BOUNDS, Fit, fit
from npusim.calibration.device.report import errors_by_group
from npusim.results.validated import Checked, write_record
from npusim.silicon.profiles import read_latencies, read_profile
from npusim.silicon.replay.output import draw_points

PROFILES = {
    "gemm-910b": ("Ascend910B1", {}),
    "attention-910b": ("Ascend910B1", {}),
    "gpt-910b1": ("Ascend910B1", {}),
    "operators-910b2": ("Ascend910B2", {}),
    "alexnet-910b2": ("Ascend910B2", {}),
    "qwen3-910b4": ("Ascend910B4", {"clock_mhz": 1650}),
    "operators-950pr": ("Ascend950PR", {}),
    "networks-910-gen1": ("Ascend910B-gen1", {}),
    "alexnet-910a": ("Ascend910A", {}),
    "resnet50-310p": ("Ascend310P3", {}),
    "qwen-310p3": ("Ascend310P3", {}),
    "yolov8n-310b4": ("Ascend310B4", {"clock_mhz": 520}),
}
"""Each file of `kernels/`, with the chip that it ran on."""


def measured_cases(folder: Path, architecture: int | None = None) -> Iterator[Case]:
    for name, (soc, overrides) in PROFILES.items():
        if architecture in (None, (chip := load_chip(soc, overrides)).architecture):
            yield from of_profile(read_profile(folder / "kernels" / f"{name}.csv"), name, chip)[0]
    for latency in read_latencies(folder / "models" / "latencies.csv"):
        if architecture in (None, (chip := load_chip(latency.soc)).architecture):
            yield of_latency(latency, "latencies", chip)


def _toml(fits: dict[int, Fit]) -> str:
    lines = ["# Fitted timing parameters, one table per architecture. Generated: see docs/accuracy.md."]
    for architecture, found in fits.items():
        lines += ["", f"[{architecture}]"]
        for name in BOUNDS:
            remark = " # the data does not determine it" * (name in found.undetermined)
            lines.append(f"{name} = {float(f'{getattr(found.timing, name):.4g}')}{remark}")
    return "\n".join(lines) + "\n"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--plot", type=click.Path(path_type=Path), help="Draw held-out predictions against measurements.")
def main(folder: Path, plot: Path | None) -> None:
    fits: dict[int, Fit] = {}
    pairs: list[tuple[Case, float]] = []
    for architecture in sorted({load_chip(soc).architecture for soc, _ in PROFILES.values()}):
        cases = list(measured_cases(folder, architecture))
        fits[architecture] = fit(cases, Timing())
        pairs += zip(cases, fits[architecture].held_out_us or ())
        click.echo(f"Fitted {architecture} to {len(cases)} measurements", err=True)
    write_atomically(FITTED, _toml(fits))
    write_record(Checked(case.chip.architecture, case.works, us, case.measured_us) for case, us in pairs)
    if plot:
        draw_points(plot, [(case.group, case.measured_us, us) for case, us in pairs], "Held-out predictions, all chips")
    for title, key in (("Group", lambda case: case.group), ("Data set", lambda case: case.source)):
        click.echo(f"\n| {title} | Rows | Median % | p90 % | Mean % |\n|---|--:|--:|--:|--:|")
        for name, (rows, median, p90, mean) in errors_by_group(pairs, key).items():
            click.echo(f"| {name} | {rows} | {median:.1f} | {p90:.1f} | {mean:.1f} |")


if __name__ == "__main__":
    main()
