"""Refits the built-in systems: `python -m npusim.calibration.links.presets MEASUREMENTS`."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from compiler.files.toml import toml_text
from compiler.target import Chip, load_chip
from compiler.target.system import System
from compiler.target.systems import FITTED, load_system, system_presets
from compiler.target.values import nested, values_of
from compiler.timing.collectives import lower
from npusim.calibration.links.fit import cross_validate, fit_links, loop_floor_us, predict_us
from npusim.calibration.page import fitting_command, publish
from npusim.results.errors import Errors
from npusim.results.link_evidence import RECORD, MeasuredLinks, way_of
from npusim.results.validated import Range
from npusim.silicon.profiles.collectives import MeasuredCollective, read_collectives

TABLE = "collectives.csv"
FOLDS = 5
_SHARED_WITH = {"CloudMatrix384": "Atlas800A3"}
"""A supernode's fit goes to the server that it is made of."""


def is_set_aside(row: MeasuredCollective) -> bool:
    """About a quarter of the sets of (chip, op, ranks) are only ever scored."""
    return zlib.crc32(f"{row.soc} {row.op} {row.ranks}".encode()) % 4 == 0


def scored(folder: Path, set_aside: bool) -> Iterator[tuple[MeasuredCollective, float]]:
    """The set-aside rows, or the others, each with its prediction by the built-in system."""
    rows = read_collectives(folder / TABLE)
    for soc in sorted({row.soc for row in rows}):
        chip, own = load_chip(soc), [row for row in rows if row.soc == soc]
        floor_us = loop_floor_us([row for row in own if not is_set_aside(row)])
        chosen = [row for row in own if is_set_aside(row) == set_aside]
        yield from zip(chosen, predict_us(chosen, load_system(None, chip), chip, floor_us))


def refit(folder: Path) -> None:
    rows = [row for row in read_collectives(folder / TABLE) if not is_set_aside(row)]
    tables, record = {}, {}
    remarks: dict[str, str] = {}
    for soc in sorted({row.soc for row in rows}):
        chip, own = load_chip(soc), [row for row in rows if row.soc == soc]
        start = system_presets(fitted=False)[load_system(None, chip).name].system
        server = _SHARED_WITH.get(start.name, start.name)
        found = fit_links(own, start, chip)
        tables[server] = nested({key: float(f"{values_of(found.system)[key]:.4g}") for key in found.fitted})
        remarks |= {f"{server}.{key}": "at its limit" for key in found.at_bound}
        record[start.name] = record[server] = msgspec.to_builtins(_measured(own, start, chip))
    heading = "Link and start-up parameters, fitted to measurements. Generated: see docs/reference/systems.md."
    FITTED.write_text(toml_text(tables, heading, remarks), encoding="utf-8")
    RECORD.write_text(toml_text(record, "Generated with the fitted systems."), encoding="utf-8")
    system_presets.cache_clear()


def _measured(rows: Sequence[MeasuredCollective], system: System, chip: Chip) -> MeasuredLinks:
    """Rows near the floor of a host's loop show nothing of the device, so they are left out."""
    floor_us, ways, pairs = loop_floor_us(rows), set(), []
    for row, predicted_us in zip(rows, cross_validate(rows, system, chip, FOLDS) or ()):
        if not row.host_loop or predicted_us > 1.5 * floor_us:
            collective = row.on(system)
            ways.add(
                way_of(collective.kind, lower(collective, system, chip).vector_cores > 0, system, collective.group)
            )
            pairs.append((predicted_us, row.time_us))
    return MeasuredLinks(max(row.ranks for row in rows), tuple(sorted(ways)), Range.of(pairs))


@fitting_command(__doc__)
def main(folder: Path, score: bool, docs: Path | None) -> None:
    if not score:
        refit(folder)
    pairs: dict[str, list[tuple[float, float]]] = {}
    for row, predicted_us in scored(folder, score):
        for name in ("All", load_system(None, load_chip(row.soc)).name):
            pairs.setdefault(name, []).append((predicted_us, row.time_us))
    lines = [f"| {'Set aside' if score else 'Fitted'} | Rows | Median % | p90 % |", "|---|--:|--:|--:|"]
    for name, own in pairs.items():
        errors = Errors.of(own)
        lines.append(f"| {name} | {errors.rows} | {errors.median_percent:.1f} | {errors.p90_percent:.1f} |")
    publish({"links set aside": "\n".join(lines)}, docs if score else None)


if __name__ == "__main__":
    main()
