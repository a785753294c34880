"""Which ways of spreading a decoder over chips can work."""

import math
from collections.abc import Callable, Iterator

from compiler.errors import OptionError
from compiler.ir.ranks import MAX_CHIPS, Parallelism
from workloads.llm.blocks import Attention, CompressedAttention, Experts, Layer, LinearAttention, Mlp, Model

_SUGGESTIONS = 3


def stage_layers(layers: int, stages: int, stage: int) -> range:
    """As vLLM deals them: evenly, with those left over on the stages before the last, which has the head."""
    each, spare = divmod(layers, stages)
    first = stages - 1 - spare
    start = stage * each + min(max(stage - first, 0), spare)
    return range(start, start + each + (first <= stage < stages - 1))


def check_parallelism(model: Model, layout: Parallelism) -> None:
    if reason := _obstacle(model, set(model.layers), layout):
        raise OptionError(f"{model.name} cannot run with {layout}: {reason}.{nearest(model, layout)}")


def beside(model: Model, layout: Parallelism) -> Parallelism:
    """That of a tower or an encoder. Tensor-parallel chips share its layers if they can, or else each has it whole."""
    return Parallelism() if _obstacle(model, set(model.layers), own := Parallelism(layout.tp)) else own


def layouts_of(model: Model, chips: int) -> list[Parallelism]:
    """Every layout of exactly so many chips that the model's shapes allow."""
    return list(_layouts(model, set(model.layers), chips))


def nearest(model: Model, layout: Parallelism, fits: Callable[[Parallelism], bool] = lambda layout: True) -> str:
    """A sentence that names the layouts most like this one that work, among those that `fits` accepts."""

    def distance(other: Parallelism) -> float:
        sizes = ((other.tp, layout.tp), (other.pp, layout.pp), (other.dp, layout.dp), (other.chips, layout.chips))
        return sum(abs(math.log2(ours / theirs)) for ours, theirs in sizes) + (other.ep != layout.ep) / 2

    counts = {layout.chips, *(2**power for power in range(MAX_CHIPS.bit_length()))}
    counts |= {layout.chips // layout.tp * tp for tp in range(1, min(2 * layout.tp, 64))}
    counts |= {layout.tp * layout.dp * min(layout.pp, len(model.layers))}
    kinds, found = set(model.layers), []
    candidates = [other for chips in sorted(counts) if chips <= MAX_CHIPS for other in _layouts(model, kinds, chips)]
    for other in filter(fits, sorted(candidates, key=distance)):
        found.append(str(other))
        if len(found) == _SUGGESTIONS:
            break
    return f" The nearest layouts that work: {'; '.join(found)}." if found else ""


def _layouts(model: Model, kinds: set[Layer], chips: int) -> Iterator[Parallelism]:
    divisors = [size for size in range(1, chips + 1) if chips % size == 0]
    for tp in reversed(divisors):
        for pp in (size for size in divisors if chips // tp % size == 0):
            for ep in (False, True)[: 1 + (chips > pp and model.has_experts)]:
                if not _obstacle(model, kinds, layout := Parallelism(tp, pp, chips // tp // pp, ep)):
                    yield layout


def _obstacle(model: Model, kinds: set[Layer], layout: Parallelism) -> str | None:
    if layout.pp > len(model.layers):
        return f"its {len(model.layers)} layers are too few for {layout.pp} stages"
    if layout.pp > 1 and any(
        own.own_input or (isinstance(own.mixer, Attention) and own.mixer.borrows) for own in kinds
    ):
        return "its layers share caches or inputs, so they must lie in one stage"
    if layout.ep and not model.has_experts:
        return "it has no experts to spread"
    return min((reason for layer in kinds for reason in _uneven(layer, layout)), default=None)


def _uneven(layer: Layer, layout: Parallelism) -> Iterator[str]:
    """The first part of a layer that the ranks cannot share evenly."""
    mixer, block, tp, ranks = layer.mixer, layer.feed_forward, layout.tp, layout.tp * layout.dp
    mlp = block if isinstance(block, Mlp) else block.shared or block.beside
    if isinstance(mixer, LinearAttention) and mixer.key_heads % tp:
        yield f"its {mixer.key_heads} linear-attention key heads do not divide among {tp} ranks"
    elif not isinstance(mixer, LinearAttention) and mixer.heads % tp:
        yield f"its {mixer.heads} attention heads do not divide among {tp} ranks"
    elif isinstance(mixer, Attention) and mixer.kv_heads % tp and tp % mixer.kv_heads:
        yield f"its {mixer.kv_heads} KV heads can be neither divided nor repeated evenly among {tp} ranks"
    elif isinstance(mixer, CompressedAttention) and mixer.groups % tp:
        yield f"the {mixer.groups} groups of its attention's output do not divide among {tp} ranks"
    elif mlp and mlp.width % tp:
        yield f"its MLP's width of {mlp.width} does not divide among {tp} ranks"
    elif isinstance(block, Experts) and layout.ep and block.count % ranks:
        fault = "are too few for" if block.count < ranks else "do not divide among"
        yield f"its {block.count} experts {fault} the {ranks} ranks of tp x dp"
    elif isinstance(block, Experts) and not layout.ep and block.mlp.width % ranks:
        yield f"without --ep each expert is cut over tp x dp, and {ranks} does not divide its width, {block.mlp.width}"
