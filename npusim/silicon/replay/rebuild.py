"""From a profile's row to the kernels that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.errors import Error, UnsupportedError
from compiler.ir import Tensor
from compiler.kernels.kernel import Subgraph
from compiler.ops.registry import MAX_ELEMENTS
from compiler.target import Chip
from npusim.results.structure import subgraph_of
from npusim.silicon.profiles import Row
from npusim.silicon.replay.draft import Draft
from npusim.silicon.replay.rebuilders import rebuilder_for


@dataclass(frozen=True, slots=True)
class Rebuilt:
    subgraphs: tuple[Subgraph, ...]
    """The row's kernels, in order. A later one reads the very tensors that an earlier one writes."""
    note: str
    """What had to be assumed."""
    positions: Mapping[Tensor, int]
    """Where the row lists each of the subgraphs' inputs."""


def rebuild(row: Row, chip: Chip) -> Rebuilt:
    """Raises `UnsupportedError`, with the reason as its message, if the row cannot be modelled."""
    if row.problem:
        raise UnsupportedError(row.problem)
    if "structure" in row.attributes:
        return _as_described(row)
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
    return Rebuilt(draft.subgraphs(), "; ".join(draft.notes), draft.positions)


def _as_described(row: Row) -> Rebuilt:
    """An exported kernel of several ops lists its nodes."""
    try:
        subgraph = subgraph_of(row.attributes["structure"])
        described = [[x.storage_shape for x in side] for side in (subgraph.inputs, subgraph.outputs)]
    except (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise UnsupportedError("its attribute 'structure' is damaged: export the run again") from None
    if described != [[x and x.shape for x in side] for side in (row.inputs, row.outputs)]:
        raise UnsupportedError("its shapes are not those of its attribute 'structure'")
    return Rebuilt((subgraph,), "", {x: position for position, x in enumerate(subgraph.inputs)})
