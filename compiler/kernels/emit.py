"""Small tools for writing tile programs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from compiler.errors import ChipError
from compiler.ir import Tensor
from compiler.ir.program import Access, Blocks, Body, Loop, Statement, Unit, Work
from compiler.kernels.kernel import Subgraph
from compiler.target import Chip

Item = TypeVar("Item")


def loop(count: int, body: Iterable[Statement]) -> Body:
    statements = tuple(body)
    return () if count <= 0 or not statements else statements if count == 1 else (Loop(count, statements),)


def pieces(total: int, size: int) -> list[tuple[int, int]]:
    """(count, size) of the full pieces, then of the tail."""
    return [(count, part) for count, part in ((total // size, size), (1, total % size)) if count and part]


def even_size(total: int, largest: int, multiple: int = 1) -> int:
    """The smallest multiple that cuts `total` into no more pieces than `largest` does."""
    count = -(-total // largest)
    return min(largest, -(-total // (count * multiple)) * multiple)


def work(amounts: Mapping[Unit, float]) -> Work:
    return tuple((unit, amount) for unit, amount in amounts.items() if amount)


def deal(
    items: Sequence[tuple[int, Item]], cores: int, run: Callable[[list[tuple[int, Item]]], Body]
) -> tuple[Blocks, ...]:
    """Hand (count, item) pairs to cores in turn, and group the cores that get the same share.

    List the largest items first. `run` makes a core's body from its (count, item) pairs.
    """
    edges = sorted({0, cores, *(dealt % cores for dealt in accumulate(count for count, _ in items))})
    shares = ((end - first, share_of(first, items, cores)) for first, end in pairwise(edges))
    return tuple(Blocks(count, run(share)) for count, share in shares if share)


def share_of(core: int, items: Sequence[tuple[int, Item]], cores: int) -> list[tuple[int, Item]]:
    """What `deal` hands to one core."""
    share, dealt = [], 0
    for count, item in items:
        if own := count // cores + ((core - dealt) % cores < count % cores):
            share.append((own, item))
        dealt += count
    return share


def in_sequence(share: list[tuple[int, Body]]) -> Body:
    return tuple(statement for count, body in share for statement in loop(count, body))


def too_small(chip: Chip, key: str, needed: int) -> ChipError:
    size = getattr(chip.core, key)
    return ChipError(f"no tile fits {chip.name}: the smallest needs {needed} bytes, and core.{key} is {size}.")


class Operands:
    """Numbers a subgraph's operands, and collects how the kernel touches them."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.index = {tensor: index for index, tensor in enumerate((*subgraph.inputs, *subgraph.outputs))}
        self.workspace = len(self.index)
        self.workspace_bytes = 0
        self._accesses = [Access(read_bytes=tensor.nbytes) for tensor in subgraph.inputs]
        self._accesses += [Access(written_bytes=tensor.nbytes) for tensor in subgraph.outputs]

    def __getitem__(self, tensor: Tensor) -> int:
        return self.index[tensor]

    def touch(self, tensor: Tensor, access: Access) -> None:
        """Replace the default, which is that an input is read once and an output written once, whole."""
        self._accesses[self.index[tensor]] = access

    def reserve(self, nbytes: int) -> None:
        """Add to the workspace."""
        self.workspace_bytes += nbytes

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (*self._accesses, Access(written_bytes=self.workspace_bytes))
