"""A decoder layer's second half: one MLP, or a mixture of experts."""

import numpy as np

from compiler.frontends.builder import Handle, apply
from workloads.llm.architecture import Architecture, Experts
from workloads.llm.projections import Projections

RESIDUAL_GAIN = 0.5


def mlp(x: Handle, model: Architecture, weights: Projections, width: int) -> Handle:
    """The gate and up projections are one product, as serving engines run them."""
    if model.gpt2_style:
        y = _activation(weights.linear(x, "up_proj", width, model.mlp_bias), model.activation)
    else:
        y = _gate(weights.linear(x, "gate_up_proj", 2 * width, model.mlp_bias), model.activation)
    return weights.linear(y, "down_proj", model.hidden, model.mlp_bias, RESIDUAL_GAIN)


def mixture_of_experts(x: Handle, model: Architecture, experts: Experts, weights: Projections) -> Handle:
    """Each token fills `active` slots. Slots are sorted by expert, multiplied in groups, and put back."""
    builder, tokens = x.builder, x.shape[0]
    slots = tokens * experts.active
    with builder.scope("router"):
        scores = apply("Softmax", weights.linear(x, "gate", experts.count, quantise=False))
        shares, chosen = apply("TopK", scores, k=experts.active, indices_dtype="int32")
        if experts.renormalise:
            shares = shares / apply("ReduceSum", shares, axes=-1, keepdims=True)
        keys = chosen.reshape(slots).to("fp16")  # every chip sorts fp16, which holds 2,048 experts exactly
        _, order = apply("Sort", keys, axis=0, indices_dtype="int32")
        hits = apply("Equal", keys[:, None], np.arange(experts.count, dtype=np.float16))
        group_sizes = apply("ReduceSum", hits.to("int32"), axes=0)
        numbers = builder.const(np.arange(int(slots), dtype=np.int32))[:slots]
        places = apply("ScatterUpdate", builder.const(np.zeros(int(slots), np.int32))[:slots], order, numbers)
        token_of_slot = builder.const(np.arange(int(slots), dtype=np.int32) // experts.active)
        rows = apply("Gather", x, apply("Gather", token_of_slot, order))
    with builder.scope("experts"):
        rows = _gate(weights.grouped(rows, "gate_up_proj", 2 * experts.intermediate, group_sizes), model.activation)
        rows = weights.grouped(rows, "down_proj", model.hidden, group_sizes, RESIDUAL_GAIN)
        rows = apply("Gather", rows, places.reshape(tokens, experts.active))
        y = apply("ReduceSum", rows * shares[..., None], axes=1)
    if experts.shared_intermediate:
        with builder.scope("shared_expert"):
            gate = apply("Sigmoid", weights.linear(x, "gate", 1, quantise=False))
            y = y + gate * mlp(x, model, weights, experts.shared_intermediate)
    return y


def _gate(gate_and_up: Handle, activation: str) -> Handle:
    if activation == "silu":
        return apply("SwiGlu", gate_and_up)
    gate, up = apply("Split", gate_and_up, axis=-1, sizes=[gate_and_up.shape[-1] // 2] * 2)
    return _activation(gate, activation) * up


def _activation(x: Handle, name: str) -> Handle:
    return apply("Gelu", x, approximate="tanh") if name == "gelu_tanh" else apply(name.capitalize(), x)
