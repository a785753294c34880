"""What a product asks of the Cube's array, whose shape is the chip's."""

from compiler.ir import ceil_div
from compiler.ir.program import Body, Compute, Pipe, Unit, Work
from compiler.target import Chip


def cube_steps(m: int, n: int, k: int, depth: int, chip: Chip) -> int:
    return ceil_div(m, chip.cube.rows) * ceil_div(n, chip.cube.columns) * ceil_div(k, depth)


def loading_cycles(m: int, n: int, k: int, depth: int, chip: Chip) -> int:
    """The next weights shift in while rows stream past the last ones, so only few rows leave the array waiting."""
    if not chip.cube.weight_stationary:
        return 0
    return ceil_div(n, chip.cube.columns) * ceil_div(k, depth) * max(0, depth - ceil_div(m, chip.cube.rows))


def crossing_cycles(depth: int, chip: Chip) -> int:
    """The first row fills a weight-stationary array, and the last drains from it."""
    return depth + chip.cube.columns if chip.cube.weight_stationary else 0


def multiplying(m: int, n: int, k: int, depth: int, chip: Chip, trips: int = 1) -> Work:
    """One of the `trips` instructions that do this product."""
    steps = (Unit.CUBE_STEP, cube_steps(m, n, k, depth, chip) / trips), (Unit.CUBE_ISSUE, 1.0)
    return _with_waiting(steps, loading_cycles(m, n, k, depth, chip) / trips)


def new_sums(depth: int, chip: Chip) -> Compute:
    """Takes the buffer "c" for a product that cannot follow the last one through the array."""
    return Compute(Pipe.CUBE, _with_waiting(((Unit.CUBE_ISSUE, 1.0),), crossing_cycles(depth, chip)), fills=("c",))


def with_crossing(tiles: Body, depth: int, chip: Chip) -> Body:
    """Independent tiles follow each other through the array, so it fills and drains once for them all."""
    cycles = crossing_cycles(depth, chip)
    return (Compute(Pipe.CUBE, ((Unit.CUBE_WAIT, cycles),), fills=("l1",)), *tiles) if cycles else tiles


def _with_waiting(work: Work, cycles: float) -> Work:
    return (*work, (Unit.CUBE_WAIT, cycles)) if cycles else work
