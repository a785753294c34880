"""`npusim list`."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import click

from npusim.cli.options import json_option
from npusim.cli.output import console, print_json, table
from npusim.results.units import size


class _Listing(NamedTuple):
    items: list[dict[str, Any]]
    columns: dict[str, Callable[[dict[str, Any]], Any]]
    """Each header of the table, with what makes its cell from an item."""
    note: str


def _chips() -> _Listing:
    from compiler.target import load_chip, preset_names
    from compiler.target.values import values_of

    chips = [load_chip(name) for name in preset_names()]
    return _Listing(
        [{**values_of(chip), "fp16_tflops": 2 * chip.peak_macs_per_us() / 1e6} for chip in chips],
        {
            "Chip": lambda chip: chip["name"],
            ">Cube": lambda chip: chip["cores.cube"],
            ">Vector": lambda chip: chip["cores.vector"],
            "Cores": lambda chip: "split" if chip["cores.split"] else "coupled",
            ">MHz": lambda chip: f"{chip['clock_mhz']:,.0f}",
            ">fp16 TFLOPS": lambda chip: f"{chip['fp16_tflops']:,.0f}",
            ">L2": lambda chip: size(chip["l2.size_bytes"]),
            ">DRAM": lambda chip: size(chip["dram.size_bytes"]),
            ">GB/s": lambda chip: f"{chip['dram.bandwidth_gb_s']:,.0f}",
        },
        "Figures are for one chip, not a card. --json gives every value, under the keys that --set takes.",
    )


def _systems() -> _Listing:
    from compiler.target.systems import system_presets
    from compiler.target.values import values_of

    return _Listing(
        [
            {**values_of(system), "description": description, "families": families}
            for system, description, families in system_presets().values()
        ],
        {
            "System": lambda item: item["name"],
            "Usual for": lambda item: ", ".join(item["families"]),
            ">Chips": lambda item: item["chips_per_server"] * item["servers_per_supernode"],
            ">GB/s": lambda item: f"{item['server.gb_s']:,.0f} a {'peer' if item['mesh'] else 'chip'}",
            "Description": lambda item: item["description"],
        },
        "More chips repeat the system over its network. --json gives every value, for --set system.KEY=VALUE.",
    )


def _workloads() -> _Listing:
    from workloads import WORKLOADS

    return _Listing(
        [{"name": name, "description": each.description, "params": each.defaults} for name, each in WORKLOADS.items()],
        {
            "Workload": lambda item: item["name"],
            "Description": lambda item: item["description"],
            "Parameters": lambda item: " ".join(
                f"{key}={value}" for key, value in item["params"].items() if value != ()
            ),
        },
        "Change a parameter with --param KEY=VALUE.",
    )


def _suites() -> _Listing:
    from npusim.studies.entries import find_suite
    from workloads.suites import SUITES

    return _Listing(
        [
            {"name": name, "description": description, "workloads": [entry.name for entry in find_suite(name).entries]}
            for name, description in SUITES.items()
        ],
        {
            "Suite": lambda item: item["name"],
            ">Workloads": lambda item: len(item["workloads"]),
            "Description": lambda item: item["description"],
        },
        "Run one with `npusim suite NAME`.",
    )


def _ops() -> _Listing:
    from compiler.frontends import onnx, torch
    from compiler.ops.registry import OPS

    groups = {"onnx": onnx.supported_ops(), "torch": torch.supported_ops(), "ge": sorted(OPS)}
    return _Listing(
        [{"frontend": frontend, "count": len(names), "ops": names} for frontend, names in groups.items()],
        {
            "Frontend": lambda item: item["frontend"],
            ">Count": lambda item: item["count"],
            "Ops": lambda item: ", ".join(item["ops"]),
        },
        "A model with any other op is refused, and the op is named.",
    )


def _passes() -> _Listing:
    from compiler.passes import PIPELINE

    return _Listing(
        [
            {
                key: getattr(each, key)
                for key in ("name", "description", "default_on", "level", "required", "cann_names")
            }
            for each in PIPELINE
        ],
        {
            "Pass": lambda item: item["name"],
            "Default": lambda item: "always" if item["required"] else "on" if item["default_on"] else "off",
            ">Level": lambda item: item["level"],
            "Description": lambda item: item["description"] + "".join(f"; {name}" for name in item["cann_names"]),
        },
        "In running order. Switch one with --disable-pass NAME or --enable-pass NAME. CANN's names come last.",
    )


def _columns() -> _Listing:
    from npusim.results.meanings import meanings_of
    from npusim.results.schema import ALL_TABLES
    from npusim.results.summary import FIGURES
    from npusim.serving.summary import FIGURES as SERVING_FIGURES

    tables = {"summary": FIGURES, **ALL_TABLES, "serve": SERVING_FIGURES}
    return _Listing(
        [
            {"table": name, "column": column, "meaning": meaning}
            for name, columns in tables.items()
            for column, meaning in meanings_of(name, columns).items()
        ],
        {title: itemgetter(title.lower()) for title in ("Table", "Column", "Meaning")},
        "A name ends in its unit. `summary` is that of a run, and `serve` that of a serving run.",
    )


_LISTINGS = {
    "chips": _chips,
    "systems": _systems,
    "workloads": _workloads,
    "suites": _suites,
    "ops": _ops,
    "passes": _passes,
    "columns": _columns,
}


@click.command("list")
@click.argument("topic", type=click.Choice(list(_LISTINGS), case_sensitive=False))
@json_option
def command(topic: str, as_json: bool) -> None:
    """List the built-in chips, systems, workloads or suites, the ops, the passes, or the columns of results."""
    items, columns, note = _LISTINGS[topic]()
    if as_json:
        print_json({topic: items})
        return
    terminal = console()
    terminal.print(table(list(columns), ([cell(item) for cell in columns.values()] for item in items)))
    terminal.print(f"\n{note}", style="dim")
