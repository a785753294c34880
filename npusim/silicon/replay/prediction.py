"""Predicting rows. Nothing here is given a measurement."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from compiler.errors import Error
from compiler.ir.program import Pipe
from compiler.target import Chip
from compiler.target.system import System
from compiler.target.systems import load_system
from compiler.timing.collectives import estimate_us
from npusim.results.validated import Work
from npusim.silicon.profiles import Row
from npusim.silicon.replay.bench import Bench, main_work
from npusim.silicon.replay.collectives import collective_of, kind_of
from npusim.silicon.replay.order import MOST_ROWS_IN_ORDER
from npusim.silicon.replay.rebuild import rebuild
from npusim.silicon.replay.residency import measure


@dataclass(frozen=True, slots=True)
class Prediction:
    duration_us: float | None
    """None if the row cannot be modelled."""
    note: str
    """What was assumed, or why there is no prediction."""
    pipe_us: Mapping[Pipe, float] = field(default_factory=dict)
    work: Work | None = None
    """That of the row's main kernel. A collective has none."""


def predict(
    rows: Iterable[Row], chip: Chip, system: System | None = None, ranks: int | None = None, in_order: bool = False
) -> list[Prediction]:
    """Equal rows are simulated once, unless they are `in_order`: each then finds L2 as those before it left it.

    `ranks` is the size of groups that rows do not give.
    """
    links = system or load_system(None, chip)
    bench, rebuilt_on_chip = Bench(chip, in_order), cache(lambda row: rebuild(row, chip))

    def one(row: Row) -> Prediction:
        try:
            if kind := kind_of(row):
                collective, assumed = collective_of(row, kind, links, chip, ranks)
                return Prediction(estimate_us(collective, links, chip), assumed)
            rebuilt = rebuilt_on_chip(row)
            result = measure(bench, rebuilt, row)
        except Error as error:
            return Prediction(None, str(error).rstrip("."))
        except (ArithmeticError, LookupError):  # one row that no compiler would emit must not cost all the others
            return Prediction(None, f"no kernel of the type {row.type} takes these operands")
        main = main_work(rebuilt.subgraphs, result.kernels)
        on_aicpu = "predicted for the AICPU" if main.family == "aicpu" and "AICPU" not in rebuilt.note else ""
        note = "; ".join(filter(None, (rebuilt.note, on_aicpu)))
        return Prediction(result.duration_us, note, result.pipe_us, main)

    latest: dict[Row, Prediction] = {}
    predictions = []
    for position, row in enumerate(rows):
        if row not in latest or (in_order and position < MOST_ROWS_IN_ORDER and latest[row].work):
            latest[row] = one(row)
        predictions.append(latest[row])
    return predictions
