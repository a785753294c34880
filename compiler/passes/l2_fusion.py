"""L2 fusion: run a stretch of a convolutional network on one slice of the batch at a time, so that it stays in L2.

The graph is cut into blocks wherever one activation alone is live. Consecutive blocks that outgrow L2 form a run, which
becomes a Split along the batch, a copy of the run for each slice, and a Concat. Neither of those needs a kernel.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from compiler.ir import Format, Node, Tensor
from compiler.ir.dims import symbols_in
from compiler.ops import OPS, Family, Trait, add_node
from compiler.passes.context import Context

L2_SHARE = 1.0
"""Of L2, what one slice's activations and the run's weights may fill."""
MOST_SLICES, MOST_ADDED_NODES = 64, 4000


@dataclass(frozen=True, slots=True)
class _Stretch:
    """Consecutive nodes that make one activation from one other."""

    source: Tensor
    result: Tensor
    nodes: tuple[Node, ...]
    peak_bytes: int
    weight_bytes: int

    def fits(self, samples: int, budget: float) -> bool:
        return self.peak_bytes * samples / self.source.shape[0] + self.weight_bytes <= budget


def slice_batches(context: Context) -> None:
    graph = context.graph
    if not (context.chip.features.l2_fusion and context.chip.l2.size_bytes):
        return
    if not any(OPS[node.op].family is Family.CONV for node in graph.nodes):
        return
    if symbols_in([tensor.shape for tensor in graph.inputs.values()]):
        context.declined("batch_slices", [], "the shapes are dynamic")
        return
    added, replaced = 0, dict[Tensor, Tensor]()
    for run, samples in list(_runs(context)):
        batch = run.source.shape[0]
        sizes = tuple(min(samples, batch - first) for first in range(0, batch, samples))
        slices = len(sizes)
        if sum(_is_stored(context, node.outputs[0]) for node in run.nodes) < 2:
            continue
        if added + (slices - 1) * len(run.nodes) > MOST_ADDED_NODES:
            context.declined("batch_slices", run.nodes, f"slicing would add more than {MOST_ADDED_NODES} nodes")
            continue
        added += (slices - 1) * len(run.nodes)
        context.applied("batch_slices", run.nodes, f"{len(run.nodes)} nodes in {slices} slices")
        replaced[run.result] = _slice(context, run, replaced.get(run.source, run.source), sizes)


def _runs(context: Context) -> Iterator[tuple[_Stretch, int]]:
    """Blocks join a run while they need its slice size or twice that, and all their weights still fit."""
    budget = L2_SHARE * context.chip.l2.size_bytes
    run, fewest, most = None, 0, 0
    for block in _blocks(context):
        if not all(_works_by_sample(context, node, block.source.shape[:1]) for node in block.nodes):
            continue
        if (samples := _slice_size(block, budget)) >= block.source.shape[0]:
            continue
        if run and run.result is block.source:
            low, high = min(fewest, samples), max(most, samples)
            peak, weights = max(run.peak_bytes, block.peak_bytes), run.weight_bytes + block.weight_bytes
            longer = _Stretch(run.source, block.result, run.nodes + block.nodes, peak, weights)
            if high <= 2 * low and longer.fits(low, budget):
                run, fewest, most = longer, low, high
                continue
        if run:
            yield run, fewest
        run, fewest, most = block, samples, samples
    if run:
        yield run, fewest


def _slice_size(block: _Stretch, budget: float) -> int:
    """The most samples that fit, as a power of two. It does not depend on the batch, so no batch is an unlucky one."""
    batch, samples = block.source.shape[0], 1
    if block.weight_bytes > budget:
        return batch  # every slice would fetch the weights again
    while samples < batch and (block.fits(2 * samples, budget) or samples * MOST_SLICES < batch):
        samples *= 2
    return samples


def _blocks(context: Context) -> Iterator[_Stretch]:
    graph, nodes = context.graph, context.sorted_nodes()
    reads_left = Counter(x for node in nodes for x in node.operands)
    reads_left.update(graph.outputs.values())
    live = {x: x.nbytes for x in graph.inputs.values() if reads_left[x]}
    source, first, peak, live_bytes = next(iter(live)) if len(live) == 1 else None, 0, 0, sum(live.values())
    for index, node in enumerate(nodes):
        peak = max(peak, live_bytes + sum(y.nbytes for y in node.outputs))
        reads_left.subtract(node.operands)
        live_bytes -= sum(live.pop(x, 0) for x in node.operands if not reads_left[x])
        for result in filter(reads_left.__getitem__, node.outputs):
            live[result] = result.nbytes * _is_stored(context, result)
            live_bytes += live[result]
        if len(live) == 1 and (result := next(iter(live))).producer is node and _is_stored(context, result):
            members = tuple(nodes[first : index + 1])
            if source is not None:
                weights = {x for member in members for x in member.operands if x.constant}
                yield _Stretch(source, result, members, peak, sum(x.nbytes for x in weights))
            source, first, peak = result, index + 1, 0


def _is_stored(context: Context, result: Tensor) -> bool:
    """Whether it goes to global memory, rather than to an elementwise op that UB fusion puts in the same kernel."""
    reader, producer = context.sole_reader(result), result.producer
    if not reader or not producer or "ub_fusion" not in context.enabled:
        return True
    fusable = OPS[producer.op].family in (Family.CONV, Family.ELEMENTWISE) and reader.outputs[0].shape == result.shape
    return not (fusable and OPS[reader.op].family is Family.ELEMENTWISE)


def _works_by_sample(context: Context, node: Node, batch: tuple[int, ...]) -> bool:
    """Whether the node treats each index of axis 0 on its own, and is free to be copied."""
    op, result = OPS[node.op], node.outputs[0]
    if len(node.outputs) != 1 or not batch or node.stream_label or not context.is_free(node):
        return False
    activations = [result, *(x for x in node.operands if not x.constant)]
    if any(x.shape[:1] != batch or x.layout.format not in (Format.ND, Format.NC1HWC0) for x in activations):
        return False
    if Trait.POINTWISE in op.traits or (node.op == "SwiGlu" and len(node.operands) == 2):
        rank = len(result.shape)
        constants_broadcast = all(len(x.shape) < rank or x.shape[0] == 1 for x in node.operands if x.constant)
        return constants_broadcast and all(len(x.shape) == rank for x in activations)
    if node.input(0).constant or len(activations) != 2:
        return False
    if op.family is Family.REDUCE:
        return 0 not in node.attributes["axes"]
    if node.op in ("Quantize", "Dequantize"):
        return node.input(1).elements == 1
    return op.family is Family.CONV or node.op in ("MaxPool", "AveragePool", "BatchNorm", "Identity")


def _slice(context: Context, run: _Stretch, source: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Replace the run, which now reads `source`, and return what stands for its result."""
    graph = context.graph
    split = context.add("Split", [source], run.nodes[0], axis=0, sizes=sizes)
    results = []
    for index, part in enumerate(split.outputs):
        part.layout, twins = source.layout, {source: part}
        for node in run.nodes:
            inputs = [twins.get(x, x) if x else None for x in node.inputs]
            (twin,) = add_node(graph, node.op, inputs, node.attributes, name=f"{node.name}#{index}", like=node).outputs
            twin.layout, twins[node.outputs[0]] = node.outputs[0].layout, twin
        results.append(twins[run.result])
    (joined,) = context.add("Concat", results, run.nodes[-1], axis=0).outputs
    joined.layout = run.result.layout
    graph.replace_uses(run.result, joined)
    for node in run.nodes:
        graph.remove(node)
    return joined
