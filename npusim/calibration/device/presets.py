"""Refits all that is built in to a folder of measurements, or scores the chips on its set-aside part.

python -m npusim.calibration.device.presets MEASUREMENTS [--score] [--chips-only] [--docs FILE] [--plot FILE]

The chips come first, then what is fitted on top of them: links, engines and partition cost models.
"""

import re
import subprocess
import sys
from pathlib import Path

import click

from compiler.files.toml import toml_text
from compiler.target.chip import Timing
from compiler.target.presets import FITTED, stated_timing
from npusim.calibration.device import tpu
from npusim.calibration.device.cases import WHOLE_MODELS, Case
from npusim.calibration.device.fit import Fit, fit
from npusim.calibration.device.measurements import kernel_cases, network_cases, tpu_cases
from npusim.calibration.device.parameters import BOUNDS, Parameters, section_of
from npusim.calibration.device.scoring import Scored, score_set_aside, table
from npusim.results.validated import Checked, write_record
from npusim.silicon.replay.output import picture_of, plot_format


def refit(folder: Path) -> list[tuple[Case, float]]:
    """Writes the fitted presets and the record of evidence. Returns each case with its time when held out."""
    cases = kernel_cases(folder) + network_cases(folder) + tpu_cases(folder)
    fits: dict[int, Fit] = {}
    pairs: list[tuple[Case, float]] = []
    for architecture in sorted({case.chip.architecture for case in cases}):
        own = [case for case in cases if case.chip.architecture == architecture]
        names = tpu.FITTED if own[0].chip.name == tpu.CHIP else tuple(BOUNDS)
        fits[architecture] = fit(own, Parameters(Timing(**stated_timing(architecture))), names=names)
        pairs += zip(own, fits[architecture].held_out_us or ())
        click.echo(f"Fitted {architecture} to {len(own)} measurements", err=True)
    FITTED.write_text(_toml(fits), encoding="utf-8")
    write_record(Checked(case.chip.architecture, case.works, us, case.measured_us) for case, us in pairs)
    return pairs


def refit_the_rest(folder: Path) -> None:
    """Each in a process of its own, so that it reads the presets that those before it have just written."""
    for name, *arguments in (("links", folder), ("engine", folder), ("partition",)):
        if subprocess.run([sys.executable, "-m", f"npusim.calibration.{name}.presets", *arguments]).returncode:
            raise click.ClickException(f"The chips are refitted, but npusim.calibration.{name}.presets failed.")


def _toml(fits: dict[int, Fit]) -> str:
    tables: dict[str, dict[str, dict[str, float]]] = {}
    remarks = {}
    for architecture, found in fits.items():
        sections = tables[str(architecture)] = {section: {} for section in Parameters._fields}
        for name in found.fitted:
            sections[section_of(name)][name] = float(f"{found.parameters.value(name):.4g}")
            remarks[f"{architecture}.{section_of(name)}.{name}"] = found.remark(name)
    return toml_text(tables, "Fitted parameters of each architecture. Generated: see docs/accuracy.md.", remarks)


def _fold_tables(pairs: list[tuple[Case, float]]) -> dict[str, str]:
    def on_chip(case: Case) -> str:
        return f"{case.source} ({case.chip.name.removeprefix('Ascend')})"

    by_group = [Scored(case.group, case.measured_us, us) for case, us in pairs if case.group != WHOLE_MODELS]
    by_source = [Scored(on_chip(case), case.measured_us, us) for case, us in pairs]
    return {"folds by family": table("Family", by_group), "folds by set": table("Set (chip)", by_source)}


def _quote(page: Path, tables: dict[str, str]) -> None:
    """A page holds each table between `<!-- NAME -->` and `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for name, lines in tables.items():
        text, found = re.subn(f"(<!-- {name} -->\n).*?(<!-- end -->)", f"\\1\n{lines}\n\n\\2", text, flags=re.DOTALL)
        if not found:
            raise click.ClickException(f"'{page}' has no place for the table '<!-- {name} -->'.")
    page.write_text(text, encoding="utf-8")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--score", is_flag=True, help="Fit nothing, and print the error on what is set aside.")
@click.option("--chips-only", is_flag=True, help="Leave the links, engines and cost models as they are.")
@click.option("--docs", type=click.Path(exists=True, path_type=Path), help="Write the tables into this page.")
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the predictions against the measurements.")
def main(folder: Path, score: bool, chips_only: bool, docs: Path | None, plot: Path | None) -> None:
    if score:
        if not (scores := list(score_set_aside(folder))):
            raise click.ClickException(f"'{folder}' holds none of the rows and networks that are set aside.")
        tables, title = {"set aside": table("Family", scores)}, "Set-aside measurements"
    else:
        pairs = refit(folder)
        scores = [Scored(case.group, case.measured_us, us) for case, us in pairs]
        tables, title = _fold_tables(pairs), "Cross-validated predictions, all chips"
    click.echo("\n\n".join(tables.values()))
    if docs:
        _quote(docs, tables)
    if plot:
        points = [(own.group, own.measured_us, own.predicted_us) for own in scores if own.predicted_us]
        plot.write_bytes(picture_of(points, title, plot_format(plot)))
    if not (score or chips_only):
        refit_the_rest(folder)


if __name__ == "__main__":
    main()
