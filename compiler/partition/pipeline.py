"""Cutting any graph into pipeline stages, so that the busiest stage has the least to do.

Cuts fall between the kernels of the optimised graph. A stage receives every tensor that is alive at the cut before it,
and sends on all that are alive at the cut after it. It gets graph inputs from its own host.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from compiler.errors import OptionError
from compiler.ir import Graph, Node, Tensor
from compiler.ir.dims import symbols_in
from compiler.kernels import Subgraph
from compiler.ops import Array, add_node
from compiler.ops.sharing import memory_of, mutates

Stage = tuple[Graph, list[Subgraph]]
MAX_STAGES = 256
_FAIR_SHARE = 1.08
_MOST_PLACES = 1000
"""Among many more places for a cut than this, only some are tried."""


class Pipeline:
    def __init__(self, graph: Graph, subgraphs: Sequence[Subgraph]) -> None:
        self.graph, self.subgraphs = graph, subgraphs
        self._lives: dict[Tensor, tuple[int, int]] = {}
        """The positions of the subgraph that makes each result, and of the last one that reads it."""
        for position, subgraph in enumerate(subgraphs):
            self._lives |= {x: (self._lives[x][0], position) for x in subgraph.inputs if x in self._lives}
            self._lives |= dict.fromkeys(subgraph.outputs, (position, position))

    def cuts(self, stages: int, times_us: Sequence[float], link_us: Callable[[int], float]) -> list[int]:
        """Where each stage but the first begins. A stage's time includes receiving and sending its tensors."""
        count = len(self.subgraphs)
        changes = np.zeros(count + 2)
        for tensor, (made, last) in self._lives.items():
            if last > made:
                changes[[made + 1, last + 1]] += (time_us := link_us(tensor.nbytes)), -time_us
        work_us = np.array([0.0, *accumulate(times_us)])
        places = [0]
        open_places = self._open_places()
        for place in open_places:
            if work_us[places[-1]] < work_us[place] < work_us[-1]:
                places.append(place)
            elif places[-1] and work_us[place] < work_us[-1] and changes[places[-1] + 1 : place + 1].sum() < 0:
                places[-1] = place  # between the same two kernels, but with less to send
        if len(places) < stages:
            tied = " No cut may part the users of a tensor that is written in place, or whose size the data decides."
            raise OptionError(
                f"--pp {stages} needs {stages} stages, but the model's kernels can be cut into at most {len(places)}."
                + tied * (len(open_places) < count - 1)
                + (f" Use --pp {len(places)}, or --dp {stages}." if places[1:] else f" Use --dp {stages}.")
            )
        places = [*places[:: max(1, len(places) // _MOST_PLACES)], count]
        chosen = _least_longest(work_us[places], np.cumsum(changes)[places], stages)
        return [places[index] for index in chosen]

    def _open_places(self) -> list[int]:
        """No cut parts the users of memory that is written in place, or follows a size that only the data gives."""
        written = {memory_of(node.input(0)) for node in self.graph.nodes if mutates(node)}
        known = symbols_in([x.shape for x in self.graph.inputs.values()]).keys()
        spans: dict[object, tuple[int, int]] = {}
        for position, subgraph in enumerate(self.subgraphs):
            for tensor in (*subgraph.inputs, *subgraph.outputs):
                for tie in (*written.intersection([memory_of(tensor)]), *symbols_in(tensor.shape).keys() - known):
                    spans[tie] = spans.get(tie, (position,))[0], position
        closed = np.zeros(len(self.subgraphs) + 1, int)
        for first, last in spans.values():
            closed[first + 1] += 1
            closed[last + 1] -= 1
        return [place for place, count in enumerate(np.cumsum(closed)[:-1]) if place and not count]

    def stages(self, cuts: Sequence[int]) -> list[Stage]:
        """Each stage's graph and partition. Its rank is its number."""
        ends = [0, *cuts, len(self.subgraphs)]
        return [self._stage(start, end, rank) for rank, (start, end) in enumerate(pairwise(ends))]

    def _stage(self, start: int, end: int, rank: int) -> Stage:
        whole, graph = self.graph, Graph(self.graph.name)
        twins: dict[Tensor, Tensor] = {}
        nodes: dict[Node, Node] = {}

        def twin(tensor: Tensor) -> Tensor:
            if tensor not in twins:
                twins[tensor] = graph.twin(tensor)
            return twins[tensor]

        transfers = []
        for x in self._alive_at(start):
            attributes = {"peer": rank - 1, "shape": x.shape, "dtype": x.dtype}
            transfers.append(graph.append(Node(f"{x.name}/Receive", "Receive", [], [twin(x)], attributes, _layers(x))))
        subgraphs = [Subgraph.of([node], ()) for node in transfers]
        for subgraph in self.subgraphs[start:end]:
            for old in subgraph.nodes:
                inputs, outputs = [x and twin(x) for x in old.inputs], list(map(twin, old.outputs))
                nodes[old] = graph.append(old.twin(inputs, outputs))
                for other in filter(nodes.__contains__, old.after):
                    graph.order(nodes[other], nodes[old])
            reads, writes = tuple(map(twin, subgraph.inputs)), tuple(map(twin, subgraph.outputs))
            members = tuple(nodes[node] for node in subgraph.nodes)
            subgraphs.append(replace(subgraph, nodes=members, inputs=reads, outputs=writes))
        for x in self._alive_at(end):
            name = f"{x.name}/Send"
            transfers.append(add_node(graph, "Send", [twin(x)], {"peer": rank + 1}, name=name, layers=_layers(x)))
            subgraphs.append(Subgraph.of(transfers[-1:], ()))
        for earlier, later in pairwise(transfers):
            graph.order(earlier, later)
        graph.outputs = {
            name: twin(y) for name, y in whole.outputs.items() if y.producer in nodes or not (y.producer or start)
        }
        graph.inputs = {name: twin(x) for name, x in whole.inputs.items() if x in twins or not (x.uses or start)}
        graph.info = whole.info.copy()
        graph.info.rank = rank
        graph.info.output_order = tuple(whole.outputs)
        return graph, subgraphs

    def _alive_at(self, place: int) -> list[Tensor]:
        return [tensor for tensor, (made, last) in self._lives.items() if made < place <= last]


def _layers(tensor: Tensor) -> tuple[str, ...]:
    return tensor.producer.layers[:1] if tensor.producer else ()


def _least_longest(work_us: Array, link_us: Array, stages: int) -> list[int]:
    """Among places with this much work before them, those that make the longest stage shortest, then the rest even.

    A high power of the stages' times, summed, does both at once. Links may be hidden on a real system, so a stage
    whose kernels alone take well over their share costs more than any but a very long transfer.
    """
    share_us = work_us[-1] / stages
    scale_us = share_us + 2 * np.median(link_us)
    own_us = work_us[None, :] - work_us[:, None]  # by a stage's start and end
    prices = ((own_us + link_us[None, :] + link_us[:, None]) / scale_us) ** 16
    prices += np.where(own_us > 0, 1000 * np.maximum(0, own_us / share_us - _FAIR_SHARE), np.inf)
    costs, starts = prices[0], []
    for _ in range(stages - 1):
        offers = costs[:, None] + prices
        costs = offers.min(0)
        starts.append(offers.argmin(0))
    chosen = [len(work_us) - 1]
    for start in reversed(starts):
        chosen.append(int(start[chosen[-1]]))
    return chosen[:0:-1]
