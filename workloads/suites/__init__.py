"""Suites: lists of models with their parameters and options, in TOML. The built-in ones lie beside this file."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import Error, FileError, LimitError, OptionError, suggestion
from compiler.files import PathLike, read_toml
from compiler.target.values import flattened
from workloads import parameters_of
from workloads.catalogue import WORKLOADS
from workloads.parameters import resolve

MAX_ENTRIES = 10_000
SUITES = {
    "vision": "Convolutional networks",
    "transformers": "BERT, ViT and GPT-2",
    "llm": "Large language models: prefill and decode, dense, quantised and with experts",
    "operators": "Single operators",
    "serving": "Benchmarks against servers of dense and expert models",
    "training": "Training steps of dense and expert models",
    "media": "Pictures and video from a text",
}
_PLURALS = {"workloads": "workload"}
_CHIP_VALUES = ("set", "overrides")

TakesList = Callable[[str], bool]
"""Whether one value of an option is a list already."""


class Entry(NamedTuple):
    name: str
    model: str
    """A built-in workload's name, or a path."""
    params: dict[str, Any]
    options: dict[str, Any]
    """As the command line or Python spells them."""
    folder: str = "."
    """That of its suite's file."""
    fail_above: tuple[str, ...] = ()
    """Its own limits for `diff`, each as [KEY=]PERCENT. A later one wins."""

    def located(self, text: str) -> str:
        """An option's text as the path of the file of that name in `folder`, if there is one."""
        path = _beside(Path(self.folder), text)
        return path if os.path.isfile(path) else text


class Suite(NamedTuple):
    name: str
    entries: tuple[Entry, ...]


def load_suite(name_or_path: PathLike, takes_list: TakesList = lambda option: True) -> Suite:
    """A built-in suite, or a file. Paths in a file are relative to its folder."""
    given = str(name_or_path)
    path = Path(__file__).with_name(f"{given.lower()}.toml") if given.lower() in SUITES else Path(given).expanduser()
    if not path.suffix and not os.path.exists(path):
        raise OptionError(f"There is no suite '{given}'.{suggestion(given, SUITES)} A suite can also be a TOML file.")
    where = f"'{given}'"
    top = _table(read_toml(path), where, ("name", "description", "params", "options", "fail_above", "workload"))
    tables = top.get("workload", [])
    tables = tables if isinstance(tables, list) else [tables]
    if not tables:
        raise FileError(
            f'{where} lists no workload. Add the line [[workload]], then a line such as model = "resnet50".'
        )
    shared = {key: _table(top.get(key, {}), f"{where}, [{key}]") for key in ("params", "options")}
    entries: dict[str, Entry] = {}
    for number, table in enumerate(tables, 1):
        for entry in _entries(table, shared, path.parent, f"{where}, workload {number}", takes_list):
            if entry.name in entries:
                raise FileError(f"{where} has two workloads named '{entry.name}'. Give workload {number} its own name.")
            entries[entry.name] = entry._replace(fail_above=(*_limits(top), *entry.fail_above))
        _check_size(len(entries), where)
    for key in shared["params"].keys() - {key for entry in entries.values() for key in entry.params}:
        known = {key for entry in entries.values() for key in parameters_of(entry.model)}
        raise OptionError(f"{where}: no workload has the parameter '{key}'.{suggestion(key, sorted(known))}")
    return Suite(str(top.get("name", "")).strip() or path.stem, tuple(entries.values()))


def _entries(
    table: Any, shared: Mapping[str, dict[str, Any]], folder: Path, where: str, takes_list: TakesList
) -> Iterator[Entry]:
    """One entry for each combination of the parameters, options and chip values that are given as lists."""
    table = {"model": table} if isinstance(table, str) else table
    table = _table(table, where, ("model", "name", "description", "params", "options", "fail_above"))
    if not isinstance(table.get("model"), str) or not table["model"].strip():
        raise FileError(f'{where} names no model. Add a line such as model = "resnet50".')
    model = _model(table["model"].strip(), folder, where)
    own_params, own_options = (_table(table.get(key, {}), f"{where}, {key}") for key in ("params", "options"))
    params = {key: value for key, value in shared["params"].items() if key in parameters_of(model)} | own_params
    options = {**shared["options"], **own_options}
    chip_values = _chip_values(shared["options"], where) | _chip_values(own_options, where)
    varied = _varied(params, lambda key: key in ("query_lens", "kv_lens")), _varied(options, takes_list)
    varied_chip = _varied(chip_values, lambda key: False)
    choices = [[(key, value) for value in own] for group in (*varied, varied_chip) for key, own in group.items()]
    if not all(choices):
        raise FileError(f"{where} has a parameter or option with an empty list of values. Fill it, or remove it.")
    _check_size(math.prod(map(len, choices)), where)
    name = str(table.get("name", "")).strip()
    for combination in map(dict, itertools.product(*choices)):
        values = _chosen(params, varied[0], combination)
        for key in values.keys() & {"query_lens", "kv_lens"} - varied[0].keys():
            values[key] = ",".join(map(str, values[key])) if isinstance(values[key], list) else values[key]
        if model in WORKLOADS:
            try:
                resolve(model, WORKLOADS[model].defaults, values)
            except Error as error:
                raise type(error)(f"{where}: {error}") from None
        chosen = {key: own for key, own in _chosen(options, varied[1], combination).items() if key not in _CHIP_VALUES}
        chosen |= {"set": _chosen(chip_values, varied_chip, combination)} if chip_values else {}
        shown = {key: values[key] for key in params if key in varied[0] or (not name and key in own_params)}
        shown |= {key: own for key, own in own_options.items() if not (name or (key in _CHIP_VALUES and varied_chip))}
        words = [name or (model if model in WORKLOADS else table["model"].strip())]
        words += [f"{key}={value}" for key, value in (shown | combination).items()]
        yield Entry(re.sub(r"[\r\n]+", " ", " ".join(words)), model, values, chosen, str(folder), _limits(table))


def _varied(values: Mapping[str, Any], takes_list: TakesList) -> dict[str, list[Any]]:
    """Where one value is a list already, only a list of lists varies it. Lengths may be listed as texts too."""

    def varies(key: str, items: list[Any]) -> bool:
        is_nested = bool(items) and isinstance(items[0], list | str if key.endswith("_lens") else list)
        return is_nested or not takes_list(key)

    return {key: value for key, value in values.items() if isinstance(value, list) and varies(key, value)}


def _chosen(values: Mapping[str, Any], varied: Mapping[str, Any], combination: Mapping[str, Any]) -> dict[str, Any]:
    return {key: combination[key] if key in varied else value for key, value in values.items()}


def _chip_values(options: Mapping[str, Any], where: str) -> dict[str, Any]:
    tables = [options[key] for key in _CHIP_VALUES if key in options]
    if not all(isinstance(table, dict) for table in tables):
        raise OptionError(f"{where}: write chip values as a table, such as set = {{l2.size_bytes = 1024}}.")
    return {key: value for table in tables for key, value in flattened(table).items()}


def _limits(table: Mapping[str, Any]) -> tuple[str, ...]:
    """From a number, a table by figure, or a list of either's texts."""
    given = table.get("fail_above", [])
    if isinstance(given, dict):
        return tuple(f"{key}={percent}" for key, percent in given.items())
    return tuple(map(str, given if isinstance(given, list) else [given]))


def _model(model: str, folder: Path, where: str) -> str:
    """A file that is missing is left for its own run to report, so that the rest of the suite still runs."""
    if (name := model.lower().replace("-", "_")) in WORKLOADS:
        return name
    path = _beside(folder, model)
    if not Path(path).suffix and not os.path.exists(path):
        raise OptionError(f"{where}: there is no workload or file '{model}'.{suggestion(model, WORKLOADS)}")
    return path


def _beside(folder: Path, path: str) -> str:
    return str(folder / os.path.expanduser(path.strip().replace("\\", "/")))


def _table(table: Any, where: str, known: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise FileError(f"{where} must be a table of keys and values, not {table!r:.60}.")
    cleaned = {}
    for spelling, value in table.items():
        key = spelling.strip().lower().replace("-", "_")
        key = _PLURALS.get(key, key) if known else key
        if known and key not in known:
            hint = "Parameters go in params = {...} and options in options = {...}."
            raise FileError(f"{where} has the unknown key '{spelling}'.{suggestion(key, known)} {hint}")
        if key in cleaned:
            raise FileError(f"{where} gives '{key}' twice, in different spellings. Keep one.")
        cleaned[key] = value
    return cleaned


def _check_size(count: int, where: str) -> None:
    if count > MAX_ENTRIES:
        raise LimitError(f"{where} expands to more than {MAX_ENTRIES:,} runs. Split it into smaller suites.")
