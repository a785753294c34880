"""What a simulation found, fresh from the device or read back from its folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from compiler.errors import FileError, OptionError, suggestion
from compiler.files import PathLike
from npusim import __version__
from npusim.host.values.arrays import read_npz
from npusim.results.attribution import causes_of
from npusim.results.folders import Folder
from npusim.results.ranks import counted
from npusim.results.schema import ALL_TABLES, OF_OLDER_RUNS, TABLES, Row, columns_of
from npusim.results.summary import FIGURES, Summary
from npusim.results.tables import (
    BandwidthRow,
    HostRow,
    InstructionRow,
    KernelRow,
    LayerRow,
    MemoryRow,
    NumericsRow,
    PathRow,
    PipeRow,
    StageRow,
    TaskRow,
    TensorRow,
)

if TYPE_CHECKING:
    import numpy as np
    import pandas

OUTPUTS_FILE = "outputs.npz"
RECORD_KEYS = {
    "summary": dict,
    "source": dict,
    "options": dict,
    "chip": dict,
    "warnings": list,
    "decisions": list,
    "elided": list,
}


class _Table:
    """A table of the run, as a new DataFrame each time."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: Record, owner: type | None = None) -> pandas.DataFrame:
        from npusim.results.parquet import data_frame

        return self if result is None else data_frame(result.rows(self.name), ALL_TABLES[self.name])


class Record:
    """Figures, tables and values of one run."""

    kernels = _Table()
    layers = _Table()
    critical_path = _Table()
    tasks = _Table()
    host = _Table()
    pipes = _Table()
    instructions = _Table()
    bandwidth = _Table()
    memory = _Table()
    tensors = _Table()
    numerics = _Table()

    def __init__(
        self,
        record: Mapping[str, Any],
        make_rows: Callable[[str], list[Row]],
        outputs: Mapping[str, np.ndarray[Any, Any]] | None = None,
    ) -> None:
        self.npusim_version: str = record.get("npusim_version", __version__)
        """That of the release which simulated it."""
        self.summary: Summary = record["summary"]
        self.source: dict[str, Any] = record["source"]
        self.options: dict[str, Any] = record["options"]
        self.chip: dict[str, Any] = record["chip"]
        self.system: dict[str, Any] | None = record.get("system")
        """None for a chip on its own."""
        self.ranks: list[list[int]] = record.get("ranks") or [[0]]
        """For each rank that was simulated, that rank and then those that it stands for."""
        self.planned_ranks: list[int] = record.get("planned_ranks") or [0]
        """The first rank of each distinct plan."""
        self.warnings: list[str] = record["warnings"]
        self.decisions: list[Row] = record["decisions"]
        self.elided: list[Row] = record["elided"]
        self.advice: dict[str, Any] | None = record.get("advice")
        self.outputs: dict[str, np.ndarray[Any, Any]] = _Outputs(outputs or {})
        self._make_rows = make_rows
        self._rows: dict[str, list[Row]] = {}

    @property
    def stages(self) -> pandas.DataFrame:
        """Empty unless the model runs in stages."""
        from npusim.results.parquet import data_frame

        return data_frame(self.summary["stages"] or [], columns_of(StageRow))

    @property
    def latency_us(self) -> float:
        """From the first kernel's start to the last kernel's end."""
        return self.summary["latency_us"]

    @property
    def end_to_end_us(self) -> float:
        """With the host's work and the copies in and out."""
        return self.summary["end_to_end_us"]

    @property
    def attribution(self) -> dict[str, float]:
        """The latency in microseconds by cause, the largest first."""
        return causes_of(self.summary)

    @overload
    def rows(self, table: Literal["kernels"]) -> list[KernelRow]: ...
    @overload
    def rows(self, table: Literal["layers"]) -> list[LayerRow]: ...
    @overload
    def rows(self, table: Literal["critical_path"]) -> list[PathRow]: ...
    @overload
    def rows(self, table: Literal["tasks"]) -> list[TaskRow]: ...
    @overload
    def rows(self, table: Literal["host"]) -> list[HostRow]: ...
    @overload
    def rows(self, table: Literal["pipes"]) -> list[PipeRow]: ...
    @overload
    def rows(self, table: Literal["instructions"]) -> list[InstructionRow]: ...
    @overload
    def rows(self, table: Literal["bandwidth"]) -> list[BandwidthRow]: ...
    @overload
    def rows(self, table: Literal["memory"]) -> list[MemoryRow]: ...
    @overload
    def rows(self, table: Literal["tensors"]) -> list[TensorRow]: ...
    @overload
    def rows(self, table: Literal["numerics"]) -> list[NumericsRow]: ...
    @overload
    def rows(self, table: str) -> list[Any]: ...
    def rows(self, table: str) -> list[Any]:
        """A table as dicts, which needs no pandas."""
        if table not in ALL_TABLES:
            raise OptionError(f"A run has no table '{table}'.{suggestion(table, ALL_TABLES)}")
        if table not in self._rows:
            self._rows[table] = self._make_rows(table)
        return self._rows[table]

    @property
    def counted_kernels(self) -> list[KernelRow]:
        """Those of one rank for each distinct plan, which are the same however many ranks were simulated."""
        return counted(self.rows("kernels"), self.planned_ranks)

    def of_rank(self, rank: int) -> Self:
        """The same run with only one simulated rank's rows in its tables."""
        if rank not in (simulated := [ranks[0] for ranks in self.ranks]):
            raise OptionError(f"Rank {rank} was not simulated. Choose from {simulated[:16]}, or use --fidelity exact.")
        if len(simulated) == 1:
            return self
        own = copy(self)
        own.ranks, own._rows = [self.ranks[simulated.index(rank)]], {}
        own._make_rows = lambda table: [row for row in self.rows(table) if row.get("rank", rank) == rank]
        return own

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read a folder that `npusim run` or `Result.save` wrote."""
        from npusim.results.parquet import read_rows

        path = Path(os.path.expanduser(folder))
        if path.name == "run.json" and path.is_file():
            path = path.parent
        saved = Folder.open(path, "run", [f"{name}.parquet" for name in TABLES], ["numerics.parquet", OUTPUTS_FILE])
        record = dict(saved.record)
        damaged = [key for key, kind in RECORD_KEYS.items() if not isinstance(record.get(key), kind)]
        if damaged := damaged or [key for key in ("model", "soc", "latency_us") if key not in record["summary"]]:
            raise FileError(f"'{path / 'run.json'}' lacks '{damaged[0]}'. Run the model again.")
        if record.get("npusim_version") == "0.1.0" and "chips" not in record["summary"]:
            record["npusim_version"] = "0.1.0, early"  # two releases had this number
        record["summary"] = {key: OF_OLDER_RUNS.get(key) for key in FIGURES} | record["summary"]
        tables: dict[str, list[Row]] = {"numerics": []}
        for name, columns in ALL_TABLES.items():
            if (data := saved.files.get(f"{name}.parquet")) is not None:
                tables[name] = read_rows(data, columns, path / f"{name}.parquet")
        outputs = read_npz(path / OUTPUTS_FILE, saved.files[OUTPUTS_FILE]) if OUTPUTS_FILE in saved.files else None
        return cls(record, tables.__getitem__, outputs)

    def __repr__(self) -> str:
        return "<Result: {model} on {soc}, {latency_us:,.1f} us, {kernel_count} kernels>".format(**self.summary)


class _Outputs(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if not self:
            raise KeyError(f"This run has no values, so no '{name}'. Pass inputs= or values=True to simulate.")
        raise KeyError(f"The model has no output '{name}'.{suggestion(str(name), self)}")
