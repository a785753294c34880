"""Ops that only CANN has: torch_npu's attention and rotary embedding, and the NMS of the detectors ported to it."""

import math

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters.attention import merge_heads, split_heads
from compiler.ir import DType, Tensor

_CAUSAL_MODES = (2, 3)
"""Values of `sparse_mode` that align the first query with the first key, and the last with the last."""


def _with_domains(domain: str, *names: str) -> list[str]:
    """Scripts that prepare a model for atc often strip the domain."""
    return [*names, *(f"{domain}.{name}" for name in names)]


def _mask(call: Call, queries: int, keys: int, scale: float) -> tuple[Tensor | None, bool]:
    """Exporters leave absent inputs out or empty, so the dtype tells a shift, a mask and the lengths apart."""
    mode, shift, allowed = call.get("sparse_mode", 0), None, []
    if mode not in (0, 1, *_CAUSAL_MODES) or (mode == 2 and queries != keys):
        call.refuse(f"its sparse_mode is {mode}")
    for x in (x for x in call.inputs[3:] if x and x.elements):
        if x.dtype.is_float:
            shift = call.scale(x, scale if call.op == "NPUFlashAttention" else 1)
        elif x.dtype.bits == 8 and mode not in _CAUSAL_MODES:  # it marks what is hidden
            by_batch = len(x.shape) == 3 or (len(x.shape) == 2 and x.shape[0] != queries)
            x = call.reshape(x, (x.shape[0], 1, -1, x.shape[-1])) if by_batch else x
            allowed.append(call.emit("Not", call.cast(call.narrow(x, len(x.shape) - 1, 0, keys), DType.BOOL)))
        elif x.dtype.bits > 8:
            if call.op != "NPUIncreFlashAttention":
                call.refuse("it has actual_seq_lengths. Give the padding as a mask")
            allowed.append(call.emit("Less", call.arange(keys, x.dtype), call.reshape(x, (-1, 1, 1, 1))))
    visible = call.emit("And", *allowed) if len(allowed) > 1 else next(iter(allowed), None)
    return call.emit("Where", visible, shift, -math.inf) if shift and visible else shift or visible, mode > 1


@converts(*_with_domains("npu", "NPUPromptFlashAttention", "NPUIncreFlashAttention", "NPUFlashAttention"))
def flash_attention(call: Call) -> Tensor:
    q, k, v, layout = call[0], call[1], call[2], call.get("input_layout", "BSH")
    if layout not in ("BSH", "BSND", "BNSD") or call.get("keep_prob", 1.0) != 1:
        call.refuse("it must have no dropout, and the input_layout BSH, BSND or BNSD")
    if layout == "BSH":
        heads = call.get("num_heads", None) or call.get("head_num")
        key_heads = k.shape[2] * heads // q.shape[2]
        q, k, v = split_heads(call, q, heads), split_heads(call, k, key_heads), split_heads(call, v, key_heads)
    scale, tokens = call.get("scale_value", call.get("scale", 1.0)), layout.index("S")
    mask, causal = _mask(call, q.shape[tokens], k.shape[tokens], scale)
    y = call.emit("Attention", q, k, v, mask, layout=layout.replace("H", "ND"), scale=scale, causal=causal)
    return merge_heads(call, y) if layout == "BSH" else y


@converts(*_with_domains("npu", "NPURotaryMul"))
def rotary_mul(call: Call) -> Tensor:
    return call.emit("Rotary", call[0], call[1], call[2])


@converts(*_with_domains("mmdeploy", "BatchMultiClassNMS"))
def batch_multi_class_nms(call: Call) -> tuple[Tensor, ...]:
    """The best boxes of all classes, their scores and classes, padded with zeros, and how many there are."""
    if len(call.inputs) > 2:
        call.refuse("it has a clip window or a count of valid boxes")
    boxes, scores = call.transpose(call[0], (0, 2, 1, 3)), call.transpose(call[1], (0, 2, 1))
    images, classes, count = scores.shape[0], *(call.fixed(size, "number of scores") for size in scores.shape[1:])
    wanted, lowest = call.get("max_total_size"), call.get("score_threshold", 0.0)
    limits = {"per_class": min(call.get("max_size_per_class"), count), "overlap": call.get("iou_threshold")}
    kept = call.reshape(call.emit("SuppressScores", scores, boxes, axes=(2,), lowest=lowest, **limits), (images, -1))
    if wanted > classes * count:
        kept = call.emit("Pad", kept, -math.inf, pads=(0, 0, 0, wanted - classes * count))
    best, places = call.emit_all("TopK", kept, axis=1, k=wanted, indices_dtype=DType.INT32)
    valid = call.emit("Greater", best, -math.inf)
    rows = call.emit("Mod", places, boxes.shape[1] * count)
    flat = call.reshape(boxes, (images, -1, 4))
    chosen = call.emit("GatherND", flat, call.reshape(rows, (images, wanted, 1)), batch_dims=1)
    return (
        call.emit("Where", call.reshape(valid, (images, wanted, 1)), chosen, 0),
        call.emit("Where", valid, best, 0),
        call.cast(call.emit("Where", valid, call.emit("Div", places, count), 0), scores.dtype),
        call.emit("ReduceSum", call.cast(valid, DType.INT32), axes=(1,), keepdims=False),
    )
