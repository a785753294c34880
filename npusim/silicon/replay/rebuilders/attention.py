"""Fused attention, from any of CANN's layouts to the IR's two."""

from itertools import pairwise

from compiler.errors import ShapeError, UnsupportedError
from compiler.ir import Shape, Tensor
from compiler.ops import Family
from compiler.ops.flash_attention import RESULT_GRADIENT
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View

_USUAL_HEAD_SIZES = (128, 64, 80, 96, 32)
_PAGE_TOKENS = 128
_MAX_HEADS = 128
_MAX_HEAD_SIZE = 256
_UNKNOWN_KEYS = (
    "its keys lie in a paged cache, and the profile does not hold their number; "
    'give key and value the shape [batch, tokens, heads, size] and the attribute "paged": true'
)


def _layout_and_shapes(draft: Draft) -> tuple[str, list[Shape], bool | None]:
    """Those of query, key and value in one of the IR's layouts; and whether it is causal."""
    operands = draft.inputs[:3]
    draft.on_cube(operands[0])
    layout = str(draft.attribute("input_layout", "layout", default="")).upper().partition("_")[0]
    if not layout:
        layout = _plain_layout(draft, operands[0].shape, operands[1].shape)
        draft.note(f"the layout {layout} inferred")
    shapes = _with_heads(draft, layout, [x.shape for x in operands])
    if shapes[0][0] != shapes[1][0]:
        raise UnsupportedError(_UNKNOWN_KEYS)
    layout = layout if layout == "BNSD" else "BSND"
    queries, keys = (shape[layout.index("S")] for shape in shapes[:2])
    causal = draft.flag("is_causal", "causal")
    if causal is None and (mode := draft.attribute("sparse_mode")) is not None:
        causal = int(mode) in (2, 3)
    if causal is None:
        causal = queries > 1 and any(len(x.shape) > 1 and x.shape[-1] == x.shape[-2] > 1 for x in draft.inputs[3:])
        if queries > 1 and keys > 1:
            draft.note("its square mask taken as causal" if causal else "taken as not causal")
    return layout, shapes, causal


def _attention(draft: Draft, op: str = "Attention") -> None:
    operands, (layout, shapes, causal) = draft.inputs[:3], _layout_and_shapes(draft)
    pages = draft.attribute("paged", "block_size")
    paged = pages if type(pages) is int and pages > 1 else _PAGE_TOKENS * bool(draft.flag("paged"))
    q, k, v = (draft.take(operand, View(shape)) for operand, shape in zip(operands, shapes))
    optional: list[Tensor | None] = [*map(draft.take, _rotary_parts(draft))]
    scales = [] if k.dtype.is_float else [draft.take(Operand((), "FLOAT", "ND"), weight=True)] * 2
    optional = [None, None, *(optional or (None, None)), *scales] if optional or scales else []
    limits = {key: max(0, int(draft.attribute(key, default=0))) for key in ("window", "chunk", "soft_cap")}
    lengths = {key: draft.integers(key) for key in ("query_lens", "kv_lens")}
    inputs = (q, k, k if draft.flag("v_is_k") else v, *optional)
    value = draft.apply(op, *inputs, layout=layout, causal=causal, paged=paged, **limits, **lengths)
    output = next((y for y in draft.outputs if y.elements == value.elements and y.dtype == operands[0].dtype), None)
    draft.give(value, output or draft.outputs[0], View(value.shape))


def _gradient(draft: Draft) -> None:
    layout, shapes, causal = _layout_and_shapes(draft)
    shapes = [tuple(shape[layout.index(axis)] for axis in "BSND") for shape in shapes]
    q, k, v = (draft.take(operand, View(shape)) for operand, shape in zip(draft.inputs, shapes))
    dy, y = (draft.take(draft.inputs[3], View((*q.shape[:3], v.shape[3]))) for _ in range(2))
    statistics = draft.take(Operand((*q.shape[:3], 1), "FLOAT", "ND"))
    absent = [None] * (RESULT_GRADIENT - 3)
    node = draft.node("FlashAttentionGrad", [q, k, v, *absent, dy, y, statistics], causal=causal)
    for result, operand in zip(node.outputs, draft.outputs):
        draft.give(result, operand, View(result.shape))


def _rotary_parts(draft: Draft) -> list[Operand]:
    """MLA's: a later input shaped like the query but for its head size, and after it one for the key."""
    query = draft.inputs[0].shape
    for q_rope, k_rope in pairwise(draft.inputs[3:]):
        if q_rope.shape[:-1] == query[:-1] and k_rope.shape[-1:] == q_rope.shape[-1:] and len(query) == 4:
            return [q_rope, k_rope]
    return []


def _indexer(draft: Draft) -> None:
    q, k, weights = (
        draft.take(x, View((1,) * (rank - len(x.shape)) + x.shape)) for x, rank in zip(draft.inputs, (4, 4, 3))
    )
    if q.shape[0] != k.shape[0]:
        raise UnsupportedError(_UNKNOWN_KEYS)
    lengths = {key: draft.integers(key) for key in ("query_lens", "kv_lens")}
    draft.give(
        draft.apply("SparseIndexer", q, k, weights, count=draft.outputs[0].shape[-1], **lengths), draft.outputs[0]
    )


def _sparse(draft: Draft) -> None:
    """Each token has a list of chosen keys, which stands for the lengths that a profile lacks."""
    query, cache, _, chosen = draft.inputs[:4]
    (heads, size), count = query.shape[-2:], chosen.shape[-1]
    tokens = query.elements // (heads * size)
    rope = next((x.shape[-1] for x in draft.inputs[4:] if x.shape[:-1] == query.shape[:-1]), 0)
    draft.note(f"every token taken to see {count} keys")
    q, q_rope = (draft.take(query, View((1, tokens, heads, width))) for width in (size, rope))
    held = max(count, cache.elements // size)
    latent, k_rope = (draft.take(cache, View((1, held, 1, width))) for width in (size, rope))
    optional = (None, None, *((q_rope, k_rope) if rope else (None, None)), None, None)
    inputs = (q, latent, latent, *optional, draft.take(chosen, View((1, tokens, count))))
    draft.give(draft.apply("Attention", *inputs, layout="BSND"), draft.outputs[0])


def _statistics(draft: Draft) -> Operand | None:
    """The row maxima that training keeps, of shape [batch, heads, queries, 8]."""
    listed = draft.inputs[4:] if "grad" in draft.row.type.lower() else draft.outputs[:-1][:1]
    return next((x for x in listed if len(x.shape) == 4 and x.shape[3] == 8), None)


def _plain_layout(draft: Draft, query: Shape, key: Shape) -> str:
    if statistics := _statistics(draft):
        batch, heads, queries, _ = statistics.shape
        if len(query) == 4:
            return "BNSD" if query[1:3] == (heads, queries) else "BSND"
        return "BSH" if query[:2] == (batch, queries) else "SBH"
    if len(query) == 3:
        if query[0] > query[1] and query[1] <= _MAX_HEADS and query[2] <= _MAX_HEAD_SIZE:
            return "TND"
        return "SBH" if key[0] > key[1] == query[1] else "BSH"
    fitting = [axis for axis in (1, 2) if query[axis] % key[axis] == 0]
    if not fitting:
        raise ShapeError(f"the heads of the key {list(key)} do not divide those of the query {list(query)}")
    return "BNSD" if min(fitting, key=lambda axis: (key[axis], -query[axis])) == 1 else "BSND"


def _with_heads(draft: Draft, layout: str, shapes: list[Shape]) -> list[Shape]:
    if layout in ("BNSD", "BSND"):
        return shapes
    if layout == "TND":
        if shapes[1][2:] != shapes[0][2:] or shapes[0][1] % shapes[1][1]:
            raise UnsupportedError(_UNKNOWN_KEYS)
        draft.note("its tokens taken as one sequence")
        return [(1, *shape) for shape in shapes]
    if layout not in ("BSH", "SBH"):
        raise UnsupportedError(f"the layout {layout[:20]} is not modelled")
    statistics, hidden = _statistics(draft), shapes[0][2]
    if heads := int(draft.attribute("num_heads", "head_num", default=statistics.shape[1] if statistics else 0)):
        size = hidden // heads
    else:
        size = next((size for size in _USUAL_HEAD_SIZES if all(shape[2] % size == 0 for shape in shapes)), hidden)
        draft.note(f"the shapes do not tell the head size: took {size}")
    if any(shape[2] % size for shape in shapes):
        raise ShapeError(f"heads of {size} do not divide query, key and value")
    return [(shape[layout.index("B")], shape[layout.index("S")], shape[2] // size, size) for shape in shapes]


BY_FAMILY = {Family.ATTENTION: _attention}
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("FlashAttentionScore", "PromptFlashAttention", "IncreFlashAttention"), _attention),
    "FlashAttentionScoreGrad": _gradient,
    "LightningIndexer": _indexer,
    "SparseFlashAttention": _sparse,
}
