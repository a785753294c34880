"""Ops that are priced by their operands as the row lists them, and by at most a few attributes."""

from functools import partial
from typing import Any

from compiler.ir import TensorType
from compiler.ops import OPS, Family
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import padded_view

_USUAL: dict[str, dict[str, Any]] = {
    "LRN": {"size": 5},
    "NonMaxSuppression": {"per_class": 100},
    "Col2Im": {"kernel": (3, 3), "strides": (1, 1)},
}
"""Attributes that the time depends on, and that neither the shapes nor the op's defaults give."""


def as_listed(draft: Draft, op: str, **attributes: Any) -> None:
    for key, usual in _USUAL.get(op, {}).items():
        if key not in attributes:
            given = draft.integers(key)
            attributes[key] = usual if not given else given if isinstance(usual, tuple) else given[0]
            if not given:
                draft.note(f"{key} taken as {usual}")
    if "mode" in OPS[op].defaults:
        attributes.setdefault("mode", str(draft.attribute("mode", default=OPS[op].defaults["mode"])))
    results = [TensorType(draft.dtype(y), padded_view(y).shape) for y in draft.outputs]
    node = draft.declare(op, [draft.take(x) for x in draft.inputs], results, **attributes)
    OPS[op].mix_for(node.attributes)  # an attribute that makes no sense fails here, and not in lowering
    for result, operand in zip(node.outputs, draft.outputs):
        draft.give(result, operand)


def _pool_gradient(draft: Draft) -> None:
    draft.note("modelled as adding up overlapping windows")
    as_listed(draft, "Col2Im", kernel=(3, 3), strides=(2, 2))


def _fourier(draft: Draft) -> None:
    as_listed(draft, "DFT", length=int(draft.attribute("length", default=max(draft.inputs[0].shape))))


def _determinant(draft: Draft) -> None:
    as_listed(draft, "Det", order=draft.inputs[0].shape[-1])


BY_FAMILY = dict.fromkeys((Family.COPY, Family.GATHER, Family.AICPU), as_listed)
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("MaxPoolGrad", "MaxPoolGradWithArgmax", "AvgPoolGrad", "AvgPoolV2Grad"), _pool_gradient),
    "RotaryPositionEmbedding": partial(as_listed, op="Rotary"),
    "RotaryPositionEmbeddingGrad": partial(as_listed, op="RotaryGrad"),
    "RingAttentionUpdate": partial(as_listed, op="AttentionMerge"),
    **dict.fromkeys(("GridSampler2D", "GridSampler3D"), partial(as_listed, op="GridSample")),
    "MaskedSelect": partial(as_listed, op="NonZero"),
    "DFT": _fourier,
    "MatrixDeterminant": _determinant,
    "Det": _determinant,
}
