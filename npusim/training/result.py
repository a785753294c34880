"""A training step's result: its figures and tables, saved as a folder and read back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from compiler.errors import FileError
from compiler.files import PathLike
from compiler.ops import Array
from npusim import __version__
from npusim.results.folders import Folder
from npusim.training.step import CAUSES
from npusim.training.summary import FIGURES, TrainingSummary

if TYPE_CHECKING:
    import pandas

FILES = ("passes.parquet", "stages.parquet", "kernels.parquet", "trace.json")
_KEYS = {"summary": dict, "settings": dict, "train": list, "launch": str, "candidates": list, "warnings": list}


class TrainingResult:
    """`summary` has the figures of `npusim train --json`; `passes`, `stages` and `kernels` are pandas tables."""

    def __init__(self, record: Mapping[str, Any], make_file: Callable[[str], bytes]) -> None:
        self.npusim_version: str = record.get("npusim_version", __version__)
        self.summary: TrainingSummary = record["summary"]
        self.settings: dict[str, Any] = record["settings"]
        self.train: list[str] = record["train"]
        """The arguments of `npusim train` that give it again."""
        self.launch: str = record["launch"]
        self.candidates: list[dict[str, Any]] = record["candidates"]
        """Those of a search, quickest first: each a summary with its `train`. This result is the first."""
        self.advice: dict[str, Any] | None = record.get("advice")
        self.warnings: list[str] = record["warnings"]
        self.gradients: dict[str, Array] = {}
        """With `inputs`, that of each whole weight. They are not saved."""
        self._file = cache(make_file)

    @property
    def best(self) -> dict[str, Any] | None:
        return self.candidates[0] if self.candidates else None

    @property
    def attribution(self) -> dict[str, float]:
        """The step in microseconds, by cause."""
        return {cause: 1000 * self[f"{cause}_ms"] for cause in CAUSES}

    def __getitem__(self, figure: str) -> Any:
        return cast(dict[str, Any], self.summary)[figure]

    @cached_property
    def passes(self) -> pandas.DataFrame:
        return self._table("passes")

    @cached_property
    def stages(self) -> pandas.DataFrame:
        return self._table("stages")

    @cached_property
    def kernels(self) -> pandas.DataFrame:
        return self._table("kernels")

    def save(self, folder: PathLike) -> Path:
        """Write its folder. An earlier training step there is replaced, and any other folder with files is refused."""
        return self.as_folder().save(folder)

    def as_folder(self) -> Folder:
        record = {key: getattr(self, key) for key in ("npusim_version", *_KEYS, "advice")}
        return Folder("train", record, {name: self._file(name) for name in FILES})

    @staticmethod
    def load(folder: PathLike) -> TrainingResult:
        saved = Folder.open(folder, "train", FILES)
        if damaged := [key for key, kind in _KEYS.items() if not isinstance(saved.record.get(key), kind)]:
            raise FileError(f"'{Path(folder, 'train.json')}' lacks '{damaged[0]}'. Run `npusim train` again.")
        summary = dict.fromkeys(FIGURES) | saved.record["summary"]
        return TrainingResult({**saved.record, "summary": summary}, saved.files.__getitem__)

    def _table(self, name: str) -> pandas.DataFrame:
        from npusim.results.parquet import read_table

        return read_table(self._file(f"{name}.parquet"), Path(f"{name}.parquet")).to_pandas(use_threads=False)

    def __repr__(self) -> str:
        return "<TrainingResult: {model} on {chips} x {soc}, {step_ms:,.1f} ms a step>".format(**self.summary)
