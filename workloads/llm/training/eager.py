"""Ops as PyTorch launches them: where a fused kernel is switched off, the plain ones that it stands for."""

from collections.abc import Callable
from typing import Any

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.frontends.builder.tape import Tape
from compiler.ir import Constant, NodeRole, Tensor
from compiler.ops.attention import SINKS
from compiler.ops.constants import derive
from workloads.llm.training.recipe import Kind, Recipe

_KINDS: dict[str, Kind] = {
    "FlashAttention": "attention",
    **dict.fromkeys(("SwiGlu", "Gelu", "Silu", "Relu"), "activation"),
    **dict.fromkeys(("RmsNorm", "LayerNorm"), "norm"),
    "Rotary": "rotary",
    "AttentionMerge": "merge",
}


class EagerTape(Tape):
    def __init__(self, name: str, recipe: Recipe) -> None:
        super().__init__(name)
        self.recipe = recipe
        self.of_experts: set[Tensor] = set()
        """The weights that are spread over ranks with their experts."""

    def parameter(self, constant: Constant, name: str) -> Handle:
        handle = super().parameter(constant, name)
        if self._placement.role is NodeRole.EXPERTS:
            self.of_experts.add(handle.tensor)
        return handle

    def op(self, op: str, /, *inputs: Any, **given: Any) -> Any:
        first, kind = len(self.nodes), _KINDS.get(op)
        if op in _PLAIN and self._is_plain(op, inputs, given):
            result = _PLAIN[op](*inputs, **given)
        else:
            result = super().op(op, *inputs, **given)
        if kind in self.recipe.recomputed:
            self.forgotten.update(self.nodes[first:])
        return result

    def _is_plain(self, op: str, inputs: tuple[Any, ...], given: dict[str, Any]) -> bool:
        if op == "SwiGlu":  # only SiLU has a fused kernel; a clamped gate has no other
            is_usual = len(inputs) == 1 and not given.get("limit")
            return is_usual and (given["activation"] != "silu" or "activation" in self.recipe.unfused)
        return op == "SplitNormRotary" or _KINDS[op] in self.recipe.unfused


def _split_heads(
    qkv: Handle, cos: Handle, sin: Handle, *gains: Handle, heads: int, kv_heads: int, epsilon: float, interleaved: bool
) -> tuple[Handle, ...]:
    all_heads = qkv.reshape(qkv.shape[0], heads + 2 * kv_heads, -1)
    *turning, v = apply("Split", all_heads, axis=1, sizes=[heads, kv_heads, kv_heads])
    if gains:
        turning = [apply("RmsNorm", x, gain, epsilon=epsilon) for x, gain in zip(turning, gains)]
    return *(apply("Rotary", x, cos[:, None], sin[:, None], interleaved=interleaved) for x in turning), v


def _rms_norm(x: Handle, gain: Handle | None = None, *, epsilon: float) -> Handle:
    wide = x.to("fp32")
    mean = apply("ReduceMean", apply("Square", wide), axes=-1, keepdims=True)
    y = (wide * apply("Rsqrt", mean + epsilon)).to(x.dtype)
    return y if gain is None else y * gain


def _gated(x: Handle, *, activation: str) -> Handle:
    gate, up = apply("Split", x, axis=-1, sizes=[x.shape[-1] // 2] * 2)
    if activation == "silu":
        return apply("Silu", gate) * up
    return apply("Gelu", gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def _rotary(x: Handle, cos: Handle, sin: Handle, *, interleaved: bool) -> Handle:
    if (width := cos.shape[-1]) < x.shape[-1]:
        turning, rest = apply("Split", x, axis=-1, sizes=[width, x.shape[-1] - width])
        return apply("Concat", _rotary(turning, cos, sin, interleaved=interleaved), rest, axis=-1)
    pairs = x.reshape(*x.shape[:-1], -1, 2) if interleaved else x
    first, second = apply("Split", pairs, axis=-1, sizes=[pairs.shape[-1] // 2] * 2)
    return x * cos + apply("Concat", -second, first, axis=-1).reshape(x.shape) * sin


def _attention(q: Handle, k: Handle, v: Handle, *others: Handle | None, **given: Any) -> tuple[Handle, None]:
    if given.get("chunk") or any(x is not None for x in others[SINKS - 3 :]):
        raise UnsupportedError("Attention with sinks, chunks or chosen keys needs --use-flash-attn.")
    (_, length, heads, size), cap = q.shape, given.get("soft_cap")
    q, k, v = (repeated_heads(x, heads).permute(0, 2, 1, 3) for x in (q, k, v))
    scores = apply("MatMul", q * (given.get("scale") or size**-0.5), k, transpose_b=True)
    scores = apply("Tanh", scores / cap) * cap if cap else scores
    sizes = {"shape": (length, length), "repeats": 1, "dtype": q.dtype, "window": given.get("window", 0)}
    mask = q.builder.const(derive("CausalMask", [], sizes)[0])
    bias = others[0] if others else None
    scores = scores + mask if bias is None else scores + bias.to(q.dtype) + mask
    return apply("MatMul", apply("Softmax", scores), v).permute(0, 2, 1, 3), None


def _merged(y: Handle, statistics: Handle, other: Handle, its_statistics: Handle) -> tuple[Handle, Handle]:
    peak = apply("Max", statistics, its_statistics)
    first, second = apply("Exp", statistics - peak), apply("Exp", its_statistics - peak)
    both = first + second
    return (y.to("fp32") * (first / both) + other.to("fp32") * (second / both)).to(y.dtype), peak + apply("Log", both)


def repeated_heads(x: Handle, heads: int) -> Handle:
    """[batch, tokens, heads, size], from fewer heads."""
    batch, tokens, own, size = x.shape
    if own == heads:
        return x
    return apply("Expand", x[:, :, :, None], shape=(batch, tokens, own, heads // own, size)).reshape(
        batch, tokens, heads, size
    )


_PLAIN: dict[str, Callable[..., Any]] = {
    "SplitNormRotary": _split_heads,
    "RmsNorm": _rms_norm,
    "SwiGlu": _gated,
    "Rotary": _rotary,
    "FlashAttention": _attention,
    "AttentionMerge": _merged,
}
