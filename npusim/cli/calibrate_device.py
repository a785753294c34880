"""`npusim calibrate device`: fit a chip's timing parameters to measurements."""

import shlex
from typing import Any

import click

from compiler.errors import OptionError
from compiler.files import check_output
from compiler.target import CHIPS, Chip, load_chip
from compiler.target.systems import load_system, split_overrides
from npusim.calibration.device.cases import Case
from npusim.calibration.device.fit import FOLDS, Fit
from npusim.calibration.device.own import cases_in, fitted, save_chip
from npusim.calibration.device.parameters import Parameters
from npusim.calibration.device.report import errors_by_group
from npusim.cli.calibrate_links import calibrate_links
from npusim.cli.options import chip_options, json_option
from npusim.cli.output import console, print_json, printable, table, warn
from npusim.silicon.profiles.collectives import is_collective_table


@click.command("device")
@click.argument("paths", metavar="PROFILE.csv...", nargs=-1, required=True)
@click.option("--out", "--output", "-o", metavar="FILE.toml", required=True, help="The chip or system to write.")
@click.option("--folds", type=click.IntRange(0, 20), default=FOLDS, show_default=True, help="0 skips cross-validation.")
@click.option("--system", metavar="NAME|FILE", help="The system that collectives ran on; by default the chip's own.")
@chip_options
@json_option
def command(
    paths: tuple[str, ...], out: str, folds: int, system: str | None, soc: str, overrides: dict, as_json: bool
) -> None:
    """Fit the timing parameters of the chip named by --soc to profiles measured on it, and write a chip file.

    A file with the columns model and latency_ms is read as a list of whole-model latencies. One with op, ranks,
    bytes and time_us is a table of collectives: it fits the links instead, and a system file is written.
    """
    chip_values, system_values = split_overrides(overrides)
    chip, tables = load_chip(soc, chip_values), [path for path in paths if is_collective_table(path)]
    if len(tables) == len(paths):
        report = calibrate_links(paths, out, chip, load_system(system, chip, system_values), folds)
    elif tables:
        raise OptionError(f"'{tables[0]}' fits a system, and the other files a chip. Run the command once for each.")
    elif system or system_values:
        raise OptionError("A system's values go with a table of collectives. These files fit a chip.")
    else:
        report = _calibrate_chip(paths, out, chip, folds)
    if as_json:
        print_json({**report, "out": out})
    else:
        _print(report, out)


def _calibrate_chip(paths: tuple[str, ...], out: str, chip: Chip, folds: int) -> dict[str, Any]:
    cases = cases_in(paths, chip, warn)
    check_output(out, CHIPS.file_kind)
    found = fitted(paths, cases, chip, folds, warn)
    save_chip(found, chip, out)
    return _report(cases, found, chip)


def _report(cases: list[Case], found: Fit, chip: Chip) -> dict[str, Any]:
    errors: dict[str, dict[str, Any]] = {}
    for stage, times in (("before", found.before_us), ("after", found.after_us), ("held_out", found.held_out_us)):
        pairs = list(zip(cases, times or ()))
        for group, figures in (errors_by_group(pairs) | errors_by_group(pairs, lambda _: "all")).items():
            errors.setdefault(group, {})[stage] = figures._asdict()
    parameters = {
        name: {"before": Parameters.of(chip).value(name), "after": found.parameters.value(name)}
        for name in found.fitted
    }
    return {
        "soc": chip.name,
        "measurements": len(cases),
        "errors": errors,
        "parameters": parameters,
        "undetermined": found.undetermined,
        "at_bound": found.at_bound,
    }


def _print(report: dict[str, Any], out: str) -> None:
    def cell(figures: dict[str, float] | None) -> str:
        return f"{figures['median_percent']:.1f} / {figures['p90_percent']:.1f}" if figures else "-"

    def remark(name: str) -> str:
        remarks = (("at its limit", "at_bound"), ("not determined by the data", "undetermined"))
        return "; ".join(text for text, key in remarks if name in report[key])

    errors = (
        (group, stages["before"]["rows"], *(cell(stages.get(stage)) for stage in ("before", "after", "held_out")))
        for group, stages in report["errors"].items()
    )
    parameters = (
        (name, f"{values['before']:.4g}", f"{values['after']:.4g}", remark(name))
        for name, values in report["parameters"].items()
    )
    screen = console()
    screen.print(table(("Group", ">Rows", ">Before", ">After", ">Held out"), errors, "Error in percent, median / p90"))
    screen.print()
    screen.print(table(("Parameter", ">Before", ">After", ""), parameters))
    screen.print(
        printable(f"Wrote {out}. Use it with --{'system' if 'system' in report else 'soc'} {shlex.quote(out)}"),
        soft_wrap=True,
    )
