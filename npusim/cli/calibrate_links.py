"""The part of `npusim calibrate device` that fits a system's links to tables of collectives."""

from collections.abc import Sequence
from typing import Any

from compiler.errors import FileError
from compiler.files import check_output
from compiler.target import Chip, load_chip
from compiler.target.system import System
from compiler.target.systems import SYSTEMS
from compiler.target.values import values_of
from npusim.calibration.links.fit import BOUNDS, cross_validate, fit_links, loop_floor_us, predict_us
from npusim.cli.output import warn
from npusim.results.errors import Errors
from npusim.silicon.profiles.collectives import MeasuredCollective, read_collectives


def calibrate_links(paths: Sequence[str], out: str, chip: Chip, start: System, folds: int) -> dict[str, Any]:
    """Writes the system file, and returns a report like that of a chip's fit."""
    rows = [row for path in paths for row in _own_rows(path, chip)]
    if not rows:
        raise FileError(f"No collective was measured on a chip like {chip.name}. Name the right one with --soc.")
    check_output(out, SYSTEMS.file_kind)
    found = fit_links(rows, start, chip)
    undetermined = [name for name in BOUNDS if name not in found.fitted]
    comments = dict.fromkeys(undetermined, "the data does not determine it") | dict.fromkeys(
        found.at_bound, "at its limit"
    )
    SYSTEMS.save(found.system, out, f"{start.name}, fitted to {len(rows)} measured collectives.", comments)
    stages = {
        "before": predict_us(rows, start, chip, loop_floor_us(rows)),
        "after": predict_us(rows, found.system, chip, found.floor_us),
        "held_out": cross_validate(rows, start, chip, folds),
    }
    before, after = values_of(start), values_of(found.system)
    return {
        "soc": chip.name,
        "system": start.name,
        "measurements": len(rows),
        "errors": {
            op: {stage: _errors(rows, times, op) for stage, times in stages.items() if times}
            for op in (*sorted({row.op for row in rows}), "all")
        },
        "parameters": {name: {"before": before[name], "after": after[name]} for name in BOUNDS},
        "undetermined": undetermined,
        "at_bound": found.at_bound,
    }


def _own_rows(path: str, chip: Chip) -> list[MeasuredCollective]:
    """The bins of a family have the same links."""
    rows = read_collectives(path)
    own = [row for row in rows if not row.soc or load_chip(row.soc).family == chip.family]
    if len(own) < len(rows):
        warn(f"'{path}': left out {len(rows) - len(own)} rows measured on other chips than the {chip.family}.")
    return own


def _errors(rows: Sequence[MeasuredCollective], times_us: Sequence[float], op: str) -> dict[str, float]:
    pairs = [(predicted_us, row.time_us) for row, predicted_us in zip(rows, times_us) if op in (row.op, "all")]
    return Errors.of(pairs)._asdict()
