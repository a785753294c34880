"""A few layers that, kept in the model's own dtype, bring its outputs close to those of fp32.

The first guess is the layers that make or read a value which fp16 cannot hold. If that is not enough, the layers in
which the error grows most join them, with their neighbours. What proves needless is then dropped.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from compiler.ir import DType, Node, Tensor
from compiler.ops.elementwise import LARGEST
from compiler.ops.sharing import is_view, source_of
from compiler.passes.context import views_of
from npusim.runs.numerics.bench import Bench, Comparison

TOLERANCE = 0.01
MOST_WALKS = 13
"""Of the graph, the check's own two included."""
_SMALLEST = 1e-5
"""Where a tensor's largest value is below this, fp16 has under 1% of it to spare."""
_MASK = -1e8
_NEAR_THE_BEST = 2
"""Where even keeping every layer misses the tolerance, the goal is this many times the error that is then left."""


class Cure(NamedTuple):
    layers: list[str] | None
    """None if keeping every layer does not help."""
    error: float


def find_cure(bench: Bench, comparison: Comparison) -> Cure:
    everything, layers = _layers(bench.graph.nodes), _layers(_out_of_range(bench, comparison))
    error = bench.error(layers) if layers else comparison.error
    best = bench.error(everything) if error > TOLERANCE else error
    goal = TOLERANCE if best <= TOLERANCE else _NEAR_THE_BEST * best
    if best > TOLERANCE and not goal < min(comparison.error, 1) / _NEAR_THE_BEST:
        return Cure(None, best)
    if error <= goal:
        return _pruned(bench, layers, error, goal)
    by_growth = _layers(_by_growth(bench.compare(layers) if layers else comparison))
    suspects = [name for name in by_growth if name not in layers]
    for count in (3, 9, 27):
        if count < len(suspects) and (error := bench.error(layers + suspects[:count])) <= goal:
            return _pruned(bench, layers + suspects[:count], error, goal)
    return _pruned(bench, list(dict.fromkeys(layers + suspects + everything)), best, goal)


def _layers(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(node.layers[0] for node in nodes if node.layers and not is_view(node)))


def _readers(x: Tensor) -> list[Node]:
    return [node for view in views_of(x) for node in view.consumers]


def _makers(node: Node) -> list[Node]:
    return [maker for x in node.operands if (maker := source_of(x).producer)]


def _out_of_range(bench: Bench, comparison: Comparison) -> Iterator[Node]:
    made = {y: reading.closeness for y, reading in comparison.readings.items()}
    for x, found in (bench.given | made).items():
        largest = max(found.highest, -found.lowest if found.lowest > _MASK else 0)
        if largest > LARGEST[DType.FP16] or (0 < largest < _SMALLEST and not x.constant):
            yield from [x.producer] if x.producer else []
            yield from _readers(x)


def _by_growth(comparison: Comparison) -> Iterator[Node]:
    """A layer that cancels or divides magnifies the rounding of its operands, so those come with it."""
    errors: dict[Node, float] = {}
    for node, _, found in comparison.readings.values():
        errors[node] = max(errors.get(node, 0), min(found.error, 1))

    def growth(node: Node) -> float:
        before = max((errors.get(maker, 0) for maker in _makers(node)), default=0)
        return errors[node] - before

    for node in sorted(errors, key=growth, reverse=True):
        nearest = _makers(node)
        yield from (node, *nearest, *(maker for other in nearest for maker in _makers(other)))
        yield from (reader for y in node.outputs for reader in _readers(y))


def _pruned(bench: Bench, layers: list[str], error: float, goal: float) -> Cure:
    """Drop runs of layers, long runs before short ones and the last suspects first, while the outputs stay close."""
    size = len(layers) // 2 if len(layers) > 4 else 1
    while size:
        for start in reversed(range(0, len(layers), size)):
            fewer = layers[:start] + layers[start + size :]
            if fewer and bench.walks < MOST_WALKS and (tried := bench.error(fewer)) <= goal:
                layers, error = fewer, tried
        size = min(size, len(layers)) // 2
    order = {name: position for position, name in enumerate(_layers(bench.graph.nodes))}
    return Cure(sorted(layers, key=order.__getitem__), error)
