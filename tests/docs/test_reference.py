"""The reference pages name everything that the product has, and nothing that it lacks."""

import fnmatch
import json
import re
from importlib import import_module

import click
import pytest

import npusim
from npusim.cli.dispatch import CALIBRATIONS, COMMANDS
from npusim.results.meanings import described
from npusim.results.schema import PATH_COLUMNS

MODULES = [name for name in COMMANDS if name != "calibrate"] + [f"calibrate_{name}" for name in CALIBRATIONS]


def test_every_column_has_a_meaning_and_every_meaning_a_column(cli):
    listed = json.loads(cli("list", "columns", "--json").out)["columns"]
    assert [row for row in listed if not row["meaning"]] == []
    for table, meanings in described().items():
        columns = [row["column"] for row in listed if row["table"] == table]
        assert [glob for names in meanings for glob in names.split() if not fnmatch.filter(columns, glob)] == []


def test_every_cause_is_documented(repository):
    text = (repository / "docs" / "reference" / "outputs.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?) \|", text.split("## Causes")[1].split("\n## ")[0], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == set(PATH_COLUMNS)


@pytest.mark.parametrize("module", MODULES)
def test_every_flag_has_help_and_json_is_one(module):
    command = import_module(f"npusim.cli.{module}").command
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    assert ["--json"] in [option.opts for option in options]
    assert [option.opts for option in options if not option.help] == []


def test_every_public_name_is_documented_and_exists(repository):
    manual = "".join(page.read_text(encoding="utf-8") for page in (repository / "docs").rglob("*.md"))
    for name in npusim.__all__:
        assert getattr(npusim, name)
        assert re.search(rf"`(npusim\.)?{name}\b", manual), name
