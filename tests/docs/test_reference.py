"""The reference pages name everything that the product has, and nothing that it lacks."""

import re
from importlib import import_module

import click
import pytest

import npusim
from npusim.cli.dispatch import CALIBRATIONS, COMMANDS
from npusim.results.schema import ALL_TABLES, PATH_COLUMNS
from npusim.results.summary import FIGURES

MODULES = [name for name in COMMANDS if name != "calibrate"] + [f"calibrate_{name}" for name in CALIBRATIONS]


def documented(repository, heading):
    """The names in the first column of the table under a heading of outputs.md, each with its unit."""
    text = (repository / "docs" / "reference" / "outputs.md").read_text(encoding="utf-8")
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL)[1]
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE)
    return {name: unit.strip() for names, unit in rows for name in re.findall(r"`(\w+)`", names)}


@pytest.mark.parametrize("heading", ["Summary", *(f"{table}.parquet" for table in ALL_TABLES)])
def test_every_column_is_documented_with_its_unit(repository, heading):
    units = documented(repository, heading)
    assert set(units) == set(FIGURES if heading == "Summary" else ALL_TABLES[heading.removesuffix(".parquet")])
    suffixes = {"_per_us": "1/µs", "_us": "µs", "_bytes": "bytes", "_gb_s": "GB/s", "_per_s": "1/s", "_percent": "%"}
    for name, unit in units.items():
        assert unit == next((text for suffix, text in suffixes.items() if name.endswith(suffix)), unit or "some"), name


def test_every_bound_is_documented(repository):
    assert set(documented(repository, "Causes")) == set(PATH_COLUMNS)


@pytest.mark.parametrize("module", MODULES)
def test_every_flag_is_documented_and_json_is_one(repository, module):
    manual = "".join(page.read_text(encoding="utf-8") for page in (repository / "docs").rglob("*.md"))
    command = import_module(f"npusim.cli.{module}").command
    flags = [option.opts for option in command.params if isinstance(option, click.Option) and not option.hidden]
    assert ["--json"] in flags
    assert [names[0] for names in flags if not any(re.search(rf"{name}(?![\w-])", manual) for name in names)] == []


def test_every_public_name_is_documented_and_exists(repository):
    manual = "".join(page.read_text(encoding="utf-8") for page in (repository / "docs").rglob("*.md"))
    for name in npusim.__all__:
        assert getattr(npusim, name)
        assert re.search(rf"`(npusim\.)?{name}\b", manual), name
