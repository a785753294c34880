"""Tables of measured collectives: a row names the op, its ranks and its size, and how long it took."""

from dataclasses import dataclass

from compiler.errors import FileError, suggestion
from compiler.files import PathLike
from compiler.ir import ceil_div
from compiler.ir.ranks import MAX_CHIPS
from compiler.target.system import System
from compiler.timing.collectives.program import Collective, Kind
from npusim.silicon.profiles.table import column_key, has_column, is_blank, number, read_table

MAX_ROWS = 5_000
_KINDS: dict[str, Kind] = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "broadcast": "broadcast",
    "send_recv": "send",
}
_MICROSECONDS = {"timeus": 1.0, "timems": 1e3}
_NUMBERS = ("ranks", "nodes", "bytes", *_MICROSECONDS)
_TIMERS = ("profiler", "hostloop")
_EXPECTED = "A table of collectives has the columns op, ranks, bytes and time_us, and maybe soc, nodes and timer."


@dataclass(frozen=True, slots=True)
class MeasuredCollective:
    where: str
    soc: str
    op: str
    ranks: int
    nodes: int | None
    nbytes: int
    host_loop: bool
    """It was timed in a loop on the host, whose own pace is a floor under the figure."""
    time_us: float

    def on(self, system: System) -> Collective:
        """Its ranks fill servers one by one, or are dealt evenly to `nodes` of them."""
        each = ceil_div(self.ranks, self.nodes) if self.nodes else system.chips_per_server
        if each > system.chips_per_server:
            raise FileError(
                f"{self.where}: it has {each} ranks on a server, and {system.name} has {system.chips_per_server} "
                "chips in one. Name the right system with --system."
            )
        group = tuple(rank // each * system.chips_per_server + rank % each for rank in range(self.ranks))
        kind = _KINDS[self.op]
        return Collective(kind, (group[0], group[-1]) if kind == "send" else group, self.nbytes)


def is_collective_table(path: PathLike) -> bool:
    """Whether the file has a column of ranks, as no profile does."""
    return has_column(path, ("ranks",))


def read_collectives(path: PathLike) -> list[MeasuredCollective]:
    table = read_table(path, ("ranks",), _NUMBERS.__contains__, _EXPECTED)
    unit = next((key for key in _MICROSECONDS if table.column(key) is not None), None)
    if unit is None or table.column("op") is None or table.column("bytes") is None or not table.records:
        raise FileError(f"'{path}' lists no collectives. {_EXPECTED}")
    if len(table.records) > MAX_ROWS:
        raise FileError(f"'{path}' has {len(table.records):,} rows; the limit is {MAX_ROWS:,}. Keep fewer sizes.")
    ops = {column_key(name): name for name in _KINDS}
    columns = [table.cells(key) for key in ("soc", "op", "ranks", "nodes", "bytes", "timer", unit)]
    rows = []
    for line, soc, op, ranks, nodes, nbytes, timer, time in zip(table.lines, *columns):
        where = f"'{path}', line {line}"
        if column_key(op) not in ops:
            raise FileError(f"{where}: there is no collective '{op}'.{suggestion(op, _KINDS)}")
        if not is_blank(timer) and column_key(timer) not in _TIMERS:
            raise FileError(f"{where}: the timer must be profiler or host_loop, not '{timer}'.")
        if (duration := number(time)) is None or duration <= 0:
            raise FileError(f"{where}: it needs a time above zero, but has '{time}'.")
        rows.append(
            MeasuredCollective(
                where,
                soc,
                ops[column_key(op)],
                _whole(ranks, "ranks", 2, MAX_CHIPS, where),
                None if is_blank(nodes) else _whole(nodes, "nodes", 1, MAX_CHIPS, where),
                _whole(nbytes, "bytes", 1, 2**48, where),
                column_key(timer) == "hostloop",
                duration * _MICROSECONDS[unit],
            )
        )
    return rows


def _whole(cell: str, column: str, least: int, most: int, where: str) -> int:
    value = number(cell)
    if value is None or value != int(value) or not least <= value <= most:
        raise FileError(f"{where}: {column} must be a whole number from {least} to {most:,}, not '{cell}'.")
    return int(value)
