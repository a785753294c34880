"""From a profile's row to the kernels that it stands for."""

from dataclasses import dataclass

from compiler.errors import Error, UnsupportedError
from compiler.kernels.kernel import Subgraph
from compiler.ops.registry import MAX_ELEMENTS
from compiler.target import Chip
from npusim.profiles import Row
from npusim.replay.draft import Draft
from npusim.replay.rebuilders import rebuilder_for


@dataclass(frozen=True, slots=True)
class Rebuilt:
    subgraphs: tuple[Subgraph, ...]
    """The row's kernels, in order. A later one reads the very tensors that an earlier one writes."""
    note: str
    """What had to be assumed."""


def rebuild(row: Row, chip: Chip) -> Rebuilt:
    """Raises `UnsupportedError`, with the reason as its message, if the row cannot be modelled."""
    if row.problem:
        raise UnsupportedError(row.problem)
    rebuilder, draft = rebuilder_for(row), Draft(row, chip)
    if not draft.outputs:
        raise UnsupportedError("the profile gives no output shape for it")
    if not draft.outputs[0].elements or any(x.elements > MAX_ELEMENTS for x in (*draft.inputs, *draft.outputs)):
        raise UnsupportedError("a tensor of it is empty, or too large for any chip")
    try:
        rebuilder(draft)
    except UnsupportedError:
        raise
    except Error as error:
        raise UnsupportedError(str(error).rpartition("]: ")[2].rstrip(".")) from None
    except (ArithmeticError, LookupError, TypeError, ValueError):  # rebuilders unpack the operands that they expect
        raise UnsupportedError(f"its operands or attributes are not those of a {row.type}") from None
    return Rebuilt(draft.subgraphs(), "; ".join(draft.notes))
