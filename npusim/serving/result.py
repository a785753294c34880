"""A serving run's result: its figures and tables, saved as a folder and read back."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from compiler.errors import FileError, OptionError
from compiler.files import PathLike
from npusim import __version__
from npusim.results.folders import Folder
from npusim.serving.commands import step_arguments
from npusim.serving.steps import PARTS
from npusim.serving.summary import FIGURES, ServingSummary

if TYPE_CHECKING:
    import pandas
    import pyarrow

FILES = ("requests.parquet", "steps.parquet", "trace.json")
_KEYS = {"summary": dict, "settings": dict, "engine": dict, "run": list, "warnings": list}


class ServingResult:
    """`summary` has the figures of `vllm bench serve`; `requests` and `steps` are pandas tables."""

    def __init__(self, record: Mapping[str, Any], make_file: Callable[[str], bytes]) -> None:
        self.npusim_version: str = record.get("npusim_version", __version__)
        self.summary: ServingSummary = record["summary"]
        self.settings: dict[str, Any] = record["settings"]
        self.engine: dict[str, Any] = record["engine"]
        self.run: list[str] = record["run"]
        """The arguments that all its steps' `npusim run` lines start with."""
        self.warnings: list[str] = record["warnings"]
        self._file = cache(make_file)

    @property
    def attribution(self) -> dict[str, float]:
        """A request's mean latency in microseconds, by what it was spent on."""
        return {part: 1000 * self[f"{part}_ms"] for part in ("queueing", *PARTS)}

    def __getitem__(self, figure: str) -> Any:
        return cast(dict[str, Any], self.summary)[figure]

    @cached_property
    def requests(self) -> pandas.DataFrame:
        return self._table("requests").to_pandas(use_threads=False)

    @cached_property
    def steps(self) -> pandas.DataFrame:
        return self._steps.to_pandas(use_threads=False)

    def command(self, step: int) -> str:
        """The `npusim run` line that simulates this step's device work kernel by kernel, without padding."""
        if not 0 <= step < self.summary["steps"]:
            raise OptionError(f"There is no step {step}. They are numbered from 0 to {self.summary['steps'] - 1}.")
        table, first = self._steps, step
        while not table["kv_lens"][first].is_valid:
            first -= 1
        row, gain = (
            table.slice(first, 1).to_pylist()[0],
            round((step - first) * (self.settings["acceptance_length"] or 1)),
        )
        lengths = [length + gain for length in row["kv_lens"]]
        return shlex.join(["npusim", "run", *self.run, *step_arguments(self.settings, row, lengths)])

    def save(self, folder: PathLike) -> Path:
        """Write its folder. An earlier serving run there is replaced; any other folder with files in it is refused."""
        return self.as_folder().save(folder)

    def as_folder(self) -> Folder:
        record = {key: getattr(self, key) for key in ("npusim_version", *_KEYS)}
        return Folder("serve", record, {name: self._file(name) for name in FILES})

    @staticmethod
    def load(folder: PathLike) -> ServingResult:
        saved = Folder.open(folder, "serve", FILES)
        if damaged := [key for key, kind in _KEYS.items() if not isinstance(saved.record.get(key), kind)]:
            raise FileError(f"'{Path(folder, 'serve.json')}' lacks '{damaged[0]}'. Run `npusim serve` again.")
        summary = dict.fromkeys(FIGURES) | saved.record["summary"]
        return ServingResult({**saved.record, "summary": summary}, saved.files.__getitem__)

    @cached_property
    def _steps(self) -> pyarrow.Table:
        return self._table("steps")

    def _table(self, name: str) -> pyarrow.Table:
        from npusim.results.parquet import read_table

        return read_table(self._file(f"{name}.parquet"), Path(f"{name}.parquet"))

    def __repr__(self) -> str:
        text = "{model} on {chips} x {soc}, TTFT {mean_ttft_ms:,.1f} ms, TPOT {mean_tpot_ms:,.1f} ms"
        return f"<ServingResult: {text.format(**self.summary)}>"
