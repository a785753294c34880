"""One step of a decoder: new tokens in, their keys and values into the cache, the next token out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import LimitError, OptionError
from compiler.frontends.builder import Builder, Handle, apply
from compiler.ir import DType, Symbolic
from compiler.ir.dims import dim_min
from workloads.layers import spread
from workloads.llm.architecture import Architecture, read_architecture
from workloads.llm.feed_forward import RESIDUAL_GAIN, mixture_of_experts, mlp
from workloads.llm.projections import Projections
from workloads.llm.published import CONFIGS

MAX_TOKENS = 2**22


@dataclass(frozen=True, slots=True)
class _Step:
    batch: int
    new: int
    """Tokens of each sequence that this step handles."""
    total: int
    """Tokens of each sequence so far, the new ones included."""
    page_size: int
    positions: Handle
    rotation: tuple[Handle, Handle] | None


def published(builder: Builder, name: str, **parameters: Any) -> None:
    write_step(builder, read_architecture(CONFIGS[name][1], name), **parameters)


def write_step(
    builder: Builder,
    model: Architecture,
    phase: str,
    batch: int,
    seq_len: int,
    kv_len: int,
    quant: str,
    dtype: str,
    layers: int,
    page_size: int,
    top_k: int,
) -> None:
    new, total = seq_len if phase == "prefill" else 1, kv_len or seq_len
    _check(model, batch, new, total, dtype, quant)
    weights = Projections(builder, DType(dtype), quant)
    ids = builder.input("input_ids", (batch, new), "int32", values=(0, model.vocabulary))
    with builder.scope("embed_tokens"):
        table = weights.parameter("weight", (model.vocabulary, model.hidden), spread(model.hidden))
        x = apply("Gather", table, ids)
        if new == 1:
            positions = builder.const(total - 1, "int32").reshape(1)
        else:
            positions = builder.const(np.arange(int(total - new), int(total), dtype=np.int32))[:new]
        if model.gpt2_style:
            x = x + apply(
                "Gather", weights.parameter("positions", (model.positions, model.hidden), (-0.1, 0.1)), positions
            )
    rotation = _rotation(positions, model, weights.dtype) if model.rotary_dim and not model.gpt2_style else None
    # A whole prompt attends to keys that it has only just made; later steps fetch theirs page by page.
    step = _Step(batch, new, total, page_size if total != new else 0, positions, rotation)
    x = x.reshape(batch * new, model.hidden)
    for index in range(layers):
        with builder.scope(f"layers.{index}"):
            x = _layer(x, index, model, weights, step)
    with builder.scope("lm_head"):
        last = _norm(x.reshape(batch, new, model.hidden)[:, -1], "norm", model, weights)
        head = table if model.tied_embeddings else weights.parameter("weight", table.shape, spread(model.hidden))
        logits = apply("MatMul", last, head, transpose_b=True)
    with builder.scope("sampler"):
        builder.output(next_token=_sample(logits, min(top_k, model.vocabulary)), logits=logits)
    warnings = list(model.warnings)
    if 0 < model.positions < total:
        warnings.append(f"{int(total)} tokens is past the {model.positions} that the model was made for.")
    builder.metadata.update(phase=phase, tokens=batch * new, parameters=weights.parameters, warnings=tuple(warnings))


def _check(model: Architecture, batch: int, new: int, total: int, dtype: str, quant: str) -> None:
    if dtype not in ("fp16", "bf16", "fp32"):
        raise OptionError(f"A language model's dtype is fp16, bf16 or fp32, not {dtype}; quantise it with quant=.")
    if dtype == "fp32" and quant != "none":
        raise OptionError(f"quant={quant} needs 16-bit activations; add dtype=fp16 or dtype=bf16.")
    if total < new or (isinstance(new, Symbolic) and total != new):
        raise OptionError(f"kv_len={total} counts the new tokens too, so it needs a fixed seq_len no larger than it.")
    if model.gpt2_style and total > model.positions:
        raise OptionError(f"The model has {model.positions} learned positions; lower seq_len and kv_len to that.")
    if max(batch * new * (model.experts.active if model.experts else 1), total) > MAX_TOKENS:
        raise LimitError(f"A step is limited to {MAX_TOKENS:,} tokens; lower batch, seq_len or kv_len.")


def _rotation(positions: Handle, model: Architecture, dtype: DType) -> tuple[Handle, Handle]:
    """The cosines and sines for these positions. They are constant, so the compiler folds them."""
    frequencies = model.rope_theta ** -(np.arange(0, model.rotary_dim, 2) / model.rotary_dim)
    with positions.builder.scope("rotary_emb"):
        angles = positions.to("fp32")[None, :, None, None] * np.tile(frequencies, 2)
        return apply("Cos", angles).to(dtype), apply("Sin", angles).to(dtype)


def _layer(x: Handle, index: int, model: Architecture, weights: Projections, step: _Step) -> Handle:
    y = _norm(x, "input_layernorm", model, weights)
    with x.builder.scope("self_attn"):
        x = x + _attention(y, index, model, weights, step)
    y = _norm(x, "post_attention_layernorm", model, weights)
    with x.builder.scope("mlp"):
        if model.experts and index % model.layers not in model.experts.dense_layers:
            return x + mixture_of_experts(y, model, model.experts, weights)
        return x + mlp(y, model, weights, model.intermediate)


def _attention(x: Handle, index: int, model: Architecture, weights: Projections, step: _Step) -> Handle:
    widths = [heads * model.head_dim for heads in (model.heads, model.kv_heads, model.kv_heads)]
    parts = apply("Split", weights.linear(x, "qkv_proj", sum(widths), model.qkv_bias), axis=1, sizes=widths)
    q, k, v = (part.reshape(step.batch, step.new, -1, model.head_dim) for part in parts)
    if model.qk_norm:
        q, k = _norm(q, "q_norm", model, weights), _norm(k, "k_norm", model, weights)
    if step.rotation:
        q, k = _rotate(q, *step.rotation), _rotate(k, *step.rotation)
    window, length, places = model.windows[index % model.layers], step.total, step.positions
    if 0 < window < length and step.new == 1:  # the cache is a ring that holds just the window
        window, length = 0, dim_min(window, length)
        places = x.builder.const((step.total - 1) % model.windows[index % model.layers], "int32").reshape(1)
    caches = []
    for name, fresh in (("key", k), ("value", v)):
        shape = (step.batch, length, model.kv_heads, model.head_dim)
        cache = x.builder.input(f"{name}_cache.{index}", shape, weights.dtype, state=True)
        caches.append(apply("ScatterUpdate", cache, places, fresh, axis=1))
    window = window if window < length else 0
    y = apply("Attention", q, *caches, layout="BSND", causal=step.new != 1, paged=step.page_size, window=window)
    return weights.linear(y.reshape(x.shape[0], -1), "o_proj", model.hidden, model.output_bias, RESIDUAL_GAIN)


def _rotate(x: Handle, cos: Handle, sin: Handle) -> Handle:
    size = cos.shape[-1]
    turned = apply("Rotary", x[..., :size], cos, sin)
    return turned if size == x.shape[-1] else apply("Concat", turned, x[..., size:], axis=-1)


def _norm(x: Handle, name: str, model: Architecture, weights: Projections) -> Handle:
    with x.builder.scope(name):
        scale = weights.parameter("weight", x.shape[-1:], (0.8, 1.2))
        if model.gpt2_style:
            return apply(
                "LayerNorm", x, scale, weights.parameter("bias", x.shape[-1:], (-0.1, 0.1)), epsilon=model.epsilon
            )
        return apply("RmsNorm", x, scale, epsilon=model.epsilon)


def _sample(logits: Handle, top_k: int) -> Handle:
    """Greedy if `top_k` is 0. Otherwise the likeliest tokens race: each one's probability is divided by noise."""
    if not top_k:
        return apply("ArgMax", logits, axes=-1, keepdims=True).to("int32")
    scores, tokens = apply("TopK", logits, k=top_k, indices_dtype="int32")
    noise = logits.builder.input("sampling_noise", scores.shape, scores.dtype, values=(0.01, 2))
    winner = apply("ArgMax", apply("Softmax", scores) / noise, axes=-1, keepdims=True)
    return apply("GatherElements", tokens, winner, axis=1)
