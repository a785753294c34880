"""Refits all that is built in to a folder of measurements, or scores the chips on its set-aside part.

python -m npusim.calibration.device.presets MEASUREMENTS [--score] [--chips-only] [--docs FILE] [--plot FILE]

The chips come first, then what is fitted on top of them: links, engines, training and partition cost models.
"""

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
from npusim.calibration.page import fitting_command, publish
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


def run_the_rest(folder: Path, score: bool, docs: Path | None) -> None:
    """Each in a process of its own, so that it reads the presets that those before it have just written."""
    arguments = [str(folder), *["--score"] * score, *(["--docs", str(docs)] if docs else [])]
    commands = [[module, *arguments] for module in ("links.presets", "engine.presets", "training", "diffusion")]
    for module, *words in commands if score else [*commands, ["partition.presets"]]:
        if subprocess.run([sys.executable, "-m", f"npusim.calibration.{module}", *words]).returncode:
            raise click.ClickException(f"The chips are done, but npusim.calibration.{module} failed.")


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
        kind = case.source if case.group == WHOLE_MODELS else "kernels"
        return f"{case.chip.family.removeprefix('Ascend')}, {kind}"

    by_group = [Scored(case.group, case.measured_us, us) for case, us in pairs if case.group != WHOLE_MODELS]
    by_chip = [Scored(on_chip(case), case.measured_us, us) for case, us in pairs]
    return {"folds by family": table("Family", by_group), "folds by chip": table("Measured on", by_chip)}


@fitting_command(__doc__)
@click.option("--chips-only", is_flag=True, help="Leave out all that is fitted on top of the chips.")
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
    publish(tables, docs)
    if plot:
        points = [(own.group, own.measured_us, own.predicted_us) for own in scores if own.predicted_us]
        plot.write_bytes(picture_of(points, title, plot_format(plot)))
    if not chips_only:
        run_the_rest(folder, score, docs)


if __name__ == "__main__":
    main()
