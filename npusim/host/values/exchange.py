"""Values through collectives. A rank offers its operands when it arrives, and takes its results when all have."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from compiler.errors import ModelError
from compiler.ir import Graph, Node
from compiler.ops import Array
from compiler.ops.collectives import exchange
from compiler.plan.meetings import Turn, Turns
from npusim.device.jobs import CollectiveJob, Job
from npusim.host.values.evaluation import PlanValues


class Exchange:
    def __init__(self) -> None:
        self._offers: dict[Turn, dict[int, tuple[Node, list[Array]]]] = defaultdict(dict)
        self._served: dict[Turn, int] = defaultdict(int)

    def with_values(
        self, jobs: Iterable[tuple[int, Job]], graph: Graph, rank: int, values: PlanValues
    ) -> list[tuple[int, Job]]:
        """A rank's jobs on their streams, with callbacks on the collectives among them."""
        nodes, turns = {node.name: node for node in graph.nodes}, Turns()
        result = []
        for stream, job in jobs:
            if isinstance(job, CollectiveJob):
                job = self._calling_back(job, turns.take(job.collective), nodes[job.name], rank, values)
            result.append((stream, job))
        return result

    def _calling_back(self, job: CollectiveJob, turn: Turn, node: Node, rank: int, values: PlanValues) -> Job:
        def offer() -> None:
            self._offers[turn][rank] = node, [values.read(x).copy() for x in node.operands]

        def take() -> None:
            nodes, offers = zip(*(self._offers[turn][member] for member in turn.group))
            for y, result in zip(node.outputs, exchange(nodes, offers, turn.group.index(rank))):
                if result.shape != y.shape:
                    raise ModelError(
                        f"Node '{node.name}' ({node.op}) gave the shape {list(result.shape)}, but memory was planned "
                        f"for {list(y.shape)}. A collective cannot take a size that depends on the data."
                    )
                values.write(y, result)
            self._served[turn] += 1
            if self._served[turn] == len(turn.group):
                del self._offers[turn]

        return replace(job, on_start=offer, on_end=take)
