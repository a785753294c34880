"""Families with ordinary attention and a mixture of experts."""

from dataclasses import replace
from typing import Any

from workloads.llm.blocks import Experts, Layer, Mlp, Model, Temperature
from workloads.llm.config import Config
from workloads.llm.families.common import NO_BIAS, Family, attention, experts, listed, mlp, rotates, window
from workloads.llm.families.dense import ERNIE, ernie
from workloads.llm.published import sizes


def qwen_feed_forward(config: Config, index: int, **changes: Any) -> Mlp | Experts:
    dense = (index + 1) % config.count("decoder_sparse_step", 1) or str(index) in config.items("mlp_only_layers")
    if dense or not config.optional("num_experts"):
        return mlp(config)
    key = "shared_expert_intermediate_size"
    shared = mlp(config, key) if key in config.defaults and config.optional(key) else None
    return experts(config, shared=shared, shared_gate=True, **changes)


def deepseek_feed_forward(config: Config, index: int, bias: bool = False, **changes: Any) -> Mlp | Experts:
    """Dense first layers, then experts that are chosen among the best groups, and shared ones."""
    sparse = index >= config.optional("first_k_dense_replace") and index % config.count("moe_layer_freq", 1) == 0
    if listed(config, "mlp_layer_types", index, ("dense", "sparse"), "sparse" if sparse else "dense") == "dense":
        return mlp(config, bias=bias)
    usual: dict[str, Any] = {
        "score": "sigmoid",
        "choice_bias": True,
        "scale": config.number("routed_scaling_factor", 1),
        "groups": config.count("n_group", 1),
        "kept_groups": config.count("topk_group", 1),
        "shared": _shared(config, bias),
    }
    block = experts(config, **usual | changes)
    if block.count % block.groups:
        raise config.wrong("n_group", f"a divisor of the {block.count} experts")
    if block.kept_groups > block.groups:
        raise config.wrong("topk_group", f"at most the {block.groups} groups of n_group")
    if block.active > (kept := block.count // block.groups * block.kept_groups):
        raise config.wrong("num_experts_per_tok", f"at most the {kept} experts in the topk_group groups that are kept")
    return replace(block, group_best=min(block.group_best, block.count // block.groups))


def _shared(config: Config, bias: bool) -> Mlp | None:
    count = config.optional("n_shared_experts")
    return mlp(config, "moe_intermediate_size", count, bias=bias) if count else None


def _mixtral(config: Config, index: int) -> Layer:
    mixer = attention(config, window=config.optional("sliding_window"), **NO_BIAS)
    return Layer(mixer, experts(config, "intermediate_size", renormalise=True))


def _qwen2_moe(config: Config, index: int) -> Layer:
    sliding = index % 2 == 0 and index < config.optional("max_window_layers")
    span = config.flag("use_sliding_window") * window(config, index, sliding)
    mixer = attention(config, qkv_bias=config.flag("qkv_bias", True), output_bias=False, window=span)
    return Layer(mixer, qwen_feed_forward(config, index))


def _qwen3_moe(config: Config, index: int) -> Layer:
    mixer = attention(config, qk_norm="head", window=config.flag("use_sliding_window") * window(config, index, True))
    return Layer(mixer, qwen_feed_forward(config, index))


def _qwen3_vl_moe(config: Config, index: int) -> Layer:
    feed_forward = qwen_feed_forward(config, index, renormalise=True)
    return Layer(attention(config, qk_norm="head"), feed_forward)


def _glm4_moe(config: Config, index: int) -> Layer:
    mixer = attention(config, qk_norm="head" if config.flag("use_qk_norm") else "", output_bias=False)
    return Layer(mixer, deepseek_feed_forward(config, index))


def _gpt_oss(config: Config, index: int) -> Layer:
    clamp = config.positive("swiglu_alpha", 1.702), config.number("swiglu_limit", 7), 1.0
    feed_forward = experts(
        config,
        "intermediate_size",
        mlp=Mlp(config.count("intermediate_size"), "silu", bias=True, clamp=clamp),
        renormalise=True,
        router_bias=True,
        stored_alternating=True,
    )
    return Layer(attention(config, window=window(config, index, index % 2 == 0), sinks=True), feed_forward)


def _llama4(config: Config, index: int) -> Layer:
    rotary, kinds = rotates(config, index), ("full_attention", "chunked_attention")
    chunked = listed(config, "layer_types", index, kinds, kinds[rotary]) == kinds[1]
    mixer = attention(config, interleaved=True, chunk=chunked * config.optional("attention_chunk_size"))
    if rotary:
        mixer = replace(mixer, qk_norm="plain" if config.flag("use_qk_norm") else "")
    else:
        tuned = config.text("attn_temperature_tuning", "false") not in ("false", "0")  # early configs hold a 4
        temperature = Temperature(config.number("attn_scale"), config.count("floor_scale"), shift=1)
        mixer = replace(mixer, rope=None, temperature=temperature if tuned else None)
    sparse = (index + 1) % config.count("interleave_moe_layer_step", 1) == 0
    if not (str(index) in config.items("moe_layers") if "moe_layers" in config.values else sparse):
        return Layer(mixer, mlp(config, "intermediate_size_mlp"))
    changes = {"score": "sigmoid", "renormalise": False, "scales_input": True}
    return Layer(mixer, experts(config, "intermediate_size", shared=mlp(config), **changes))


def _minimax_m2(config: Config, index: int) -> Layer:
    feed_forward = experts(config, "intermediate_size", score="sigmoid", choice_bias=True, renormalise=True)
    return Layer(attention(config, qk_norm="whole", **NO_BIAS), feed_forward)


def _ernie_moe(config: Config, index: int) -> Layer:
    layer, layers = ernie(config, index), config.count("num_hidden_layers")
    last = layers - 1 if config.text("moe_layer_end_index", "-1") == "-1" else config.optional("moe_layer_end_index")
    if (index + 1) % config.count("moe_layer_interval", 1) or not config.optional(
        "moe_layer_start_index"
    ) <= index <= last:
        return layer
    shared = _shared(config, config.flag("use_bias"))
    return replace(layer, feed_forward=experts(config, choice_bias=True, renormalise=True, shared=shared))


def _ernie_ends(config: Config, model: Model) -> Model:
    return replace(model, head=replace(model.head, bias=config.flag("use_bias")))


def routed(count: int, active: int | None, width: int | None = None, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width, **others}


_QWEN2_MOE = sizes(24, 2048, 16, 16, 5632, 151936, 32768, sliding_window=4096, max_window_layers=28)
_GPT_OSS = sizes(36, 2880, 64, 8, 2880, 201088, 131072, head_dim=64, rms_norm_eps=1e-5, rope_theta=15e4) | {
    "attention_bias": True,
    "sliding_window": 128,
    "dtype": "bf16",
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}
_LLAMA4 = sizes(48, 5120, 40, 8, 8192, 202048, 131072, head_dim=128, rms_norm_eps=1e-5, rope_theta=5e5) | {
    "intermediate_size_mlp": 16384,
    "use_qk_norm": True,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
DEEPSEEK_NAMES = {"shared_expert": "shared_experts", "head_norm": "shared_head.norm"}
_ERNIE_NAMES = {
    "shared_expert": "shared_experts",
    "e_score_correction_bias": "moe_statics.e_score_correction_bias",
    "gate.moe_statics": "moe_statics",
    "mtp.enorm": "mtp_emb_norm.0",
    "mtp.hnorm": "mtp_hidden_norm.0",
    "mtp.eh_proj": "mtp_linear_proj.0",
    "mtp.head_norm": "norm",
    "mtp": "mtp_block.0",
}

FAMILIES = {
    "mixtral": Family(
        sizes(32, 4096, 32, 8, 14336, 32000, 131072, rope_theta=1e6, rms_norm_eps=1e-5) | routed(8, 2),
        _mixtral,
        _MIXTRAL_NAMES,
    ),
    "qwen2_moe": Family(_QWEN2_MOE | routed(60, 4, 1408, shared_expert_intermediate_size=5632), _qwen2_moe),
    "qwen3_moe": Family(
        sizes(24, 2048, 32, 4, 6144, 151936, 32768, sliding_window=4096) | routed(128, 8, 768), _qwen3_moe
    ),
    "qwen3_vl_moe": Family(
        sizes(24, 2048, 16, 16, 5632, 151936, 128000, rope_theta=5e5) | routed(60, 4, 1408), _qwen3_vl_moe
    ),
    "glm4_moe": Family(
        sizes(46, 4096, 96, 8, 10944, 151552, 131072, rms_norm_eps=1e-5, partial_rotary_factor=0.5)
        | routed(128, 8, 1408, n_shared_experts=1, first_k_dense_replace=1, norm_topk_prob=True)
        | {"num_nextn_predict_layers": 1},
        _glm4_moe,
        DEEPSEEK_NAMES,
    ),
    "gpt_oss": Family(_GPT_OSS | routed(128, 4), _gpt_oss, {"mlp.gate": "mlp.router"}),
    "llama4": Family(_LLAMA4 | routed(16, 1), _llama4, {"mlp.gate": "mlp.router", "mlp": "feed_forward"}),
    "minimax_m2": Family(
        sizes(62, 3072, 48, 8, 1536, 200064, 196608, head_dim=128, rope_theta=5e6) | routed(256, 8),
        _minimax_m2,
        {"gate.e_score_correction_bias": "e_score_correction_bias"} | _MIXTRAL_NAMES,
    ),
    "ernie4_5_moe": Family(
        sizes(28, 2560, 20, 4, 12288, 103424, 131072, **ERNIE)
        | routed(64, 6, 1536, n_shared_experts=2, moe_layer_start_index=1),
        _ernie_moe,
        _ERNIE_NAMES,
        _ernie_ends,
    ),
}
