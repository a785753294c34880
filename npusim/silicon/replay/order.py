"""Taking a profile's kernels through L2 in the order in which they ran, as a simulated run does."""

from collections import defaultdict, deque
from collections.abc import Sequence

from compiler.ir import Tensor
from compiler.ir.program import TileProgram
from compiler.kernels import Kernel, Subgraph
from compiler.target import Chip
from compiler.timing.l2 import L2Cache, Residency, Span

Launch = tuple[TileProgram, Residency]

MOST_ROWS_IN_ORDER = 20_000
"""A longer profile repeats itself, so a later row takes the time of the last equal one."""
LIVE_OF_A_SIZE = 3
"""An allocator gives a new result the memory of the one of its size that came this many before."""


class Trail:
    """A profile has no addresses. An input is taken to be the latest result of its size, and a weight to be new."""

    def __init__(self, chip: Chip) -> None:
        self._l2, self._end = L2Cache(chip), 0
        self._results: dict[int, deque[Span]] = defaultdict(deque)

    def launches(self, subgraphs: Sequence[Subgraph], kernels: Sequence[Kernel]) -> list[Launch]:
        """Of the next row's kernels."""
        spans: dict[Tensor, Span] = {}
        found = []
        for subgraph, kernel in zip(subgraphs, kernels):
            for x in subgraph.inputs:
                unread = (span for span in self._results.get(x.nbytes, ()) if span not in spans.values())
                spans[x] = spans.get(x) or (None if x.constant else next(unread, None)) or self._new(x.nbytes)
            for y in subgraph.outputs:
                results = self._results[y.nbytes]
                is_free = len(results) >= LIVE_OF_A_SIZE and results[-1] not in spans.values()
                spans[y] = results.pop() if is_free else self._new(y.nbytes)
                results.appendleft(spans[y])
            accesses = kernel.program.accesses
            workspace = Span(-accesses[-1].written_bytes, accesses[-1].written_bytes)
            operands = [*(spans[x] for x in (*subgraph.inputs, *subgraph.outputs)), workspace]
            found.append((kernel.program, self._l2.run(accesses, operands)))
        return found

    def _new(self, nbytes: int) -> Span:
        self._end += nbytes
        return Span(self._end - nbytes, nbytes)
