"""Families whose attention reads only some of a long history: DeepSeek-V4 and MiniMax-M3."""

from dataclasses import replace

from workloads.llm.blocks import Attention, BlockChoice, CompressedAttention, Indexer, Layer, Mlp, Model, Streams
from workloads.llm.config import Config
from workloads.llm.families.common import NO_BIAS, Family, attention, experts, listed
from workloads.llm.families.rope import read_rope, rope_section
from workloads.llm.published import sizes

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_STRIDES = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}


def _v4_kind(config: Config, index: int) -> str:
    usual = _SPARSE if index > 2 and index % 2 else _HEAVY
    if ratios := config.items("compress_ratios")[index : index + 1]:
        kinds = {str(stride): kind for kind, stride in _STRIDES.items()}
        if ratios[0] not in kinds:
            raise config.wrong("compress_ratios", "a list of 0, 4 and 128")
        usual = kinds[ratios[0]]
    return listed(config, "layer_types", index, tuple(_STRIDES), usual)


def _v4_mixer(config: Config, index: int) -> CompressedAttention:
    kind, size, heads, groups = (
        _v4_kind(config, index),
        config.count("head_dim"),
        config.count("num_attention_heads"),
        config.count("o_groups"),
    )
    stride = config.section("compress_rates").count(kind, _STRIDES[kind], least=0)
    width = config.count("qk_rope_head_dim", int(size * config.positive("partial_rotary_factor", 0.125)))
    section = config.section("rope_parameters").section("compress" if stride else "main").values
    if not section:
        section = (
            {**rope_section(config).values, "rope_theta": config.positive("compress_rope_theta")} if stride else {}
        )
    keys = {"attention_factor": 1} | section | {"partial_rotary_factor": 1}
    if heads % groups:
        raise config.wrong("o_groups", f"a divisor of num_attention_heads, {heads}")
    if width > min(size, config.count("index_head_dim")) or not (
        rope := read_rope(config, width, True, Config(keys, config.source))
    ):
        raise config.wrong("qk_rope_head_dim", "from 2 to the width of a head")
    sizes = config.count("index_n_heads"), config.count("index_head_dim"), config.count("index_topk")
    indexer = Indexer(*sizes, replace(rope, skipped=sizes[1] - rope.width)) if kind == _SPARSE else None
    rope, window = replace(rope, skipped=size - rope.width), config.count("sliding_window")
    return CompressedAttention(
        heads, size, config.count("q_lora_rank"), groups, config.count("o_lora_rank"), rope, window, stride, indexer
    )


def _deepseek_v4(config: Config, index: int) -> Layer:
    usual = "hash_moe" if index < config.optional("num_hash_layers") else "moe"
    hashed = listed(config, "mlp_layer_types", index, ("hash_moe", "moe"), usual) == "hash_moe"
    each = Mlp(config.count("moe_intermediate_size"), "silu", clamp=(1.0, config.number("swiglu_limit"), 0.0))
    score = config.choice("scoring_func", ("softmax", "sigmoid", "sqrtsoftplus"))
    routed = experts(config, mlp=each, shared=each, score=score, renormalise=True)
    routed = replace(routed, scale=config.number("routed_scaling_factor"), hashed=hashed, choice_bias=not hashed)
    return Layer(_v4_mixer(config, index), routed)


def _v4_ends(config: Config, model: Model) -> Model:
    return replace(
        model, streams=Streams(config.count("hc_mult"), config.count("hc_sinkhorn_iters"), config.number("hc_eps"))
    )


def _listed_flag(config: Config, key: str, index: int, default: bool) -> bool:
    entries = config.items(key) if isinstance(config.values.get(key), list) else []
    return entries[index] not in ("0", "false") if index < len(entries) else default


def _m3_mixer(config: Config, index: int) -> Attention:
    sparse = config.section("sparse_attention_config")
    kinds = ("full_attention", "indexed_attention")
    usual = kinds[_listed_flag(sparse, "sparse_attention_freq", index, False)]
    mixer = attention(config, qk_norm="head", **NO_BIAS)
    if listed(config, "layer_types", index, kinds, usual) == "full_attention":
        return mixer
    if sparse.count("sparse_num_index_heads", config.count("index_n_heads")) != mixer.kv_heads:
        raise config.wrong("index_n_heads", f"the number of KV heads, {mixer.kv_heads}")
    choice = BlockChoice(
        sparse.count("sparse_index_dim", config.count("index_head_dim")),
        sparse.count("sparse_block_size", config.count("index_block_size")),
        sparse.count("sparse_topk_blocks", config.count("index_topk_blocks")),
        sparse.count("sparse_local_block", config.optional("index_local_blocks"), least=0),
    )
    return replace(mixer, blocks=choice)


def _minimax_m3(config: Config, index: int) -> Layer:
    def mlp(key: str) -> Mlp:
        clamp = config.positive("swiglu_alpha"), config.number("swiglu_limit"), 1.0
        return Mlp(config.count(key), "silu", stored_fused=True, clamp=clamp)

    kinds = ("dense", "sparse")
    usual = kinds[_listed_flag(config, "moe_layer_freq", index, True)]
    if listed(config, "mlp_layer_types", index, kinds, usual) == "dense":
        return Layer(_m3_mixer(config, index), mlp("dense_intermediate_size"))
    routed = experts(config, mlp=mlp("intermediate_size"), shared=mlp("shared_intermediate_size"), renormalise=True)
    routed = replace(routed, score="sigmoid", choice_bias=True, scale=config.number("routed_scaling_factor"))
    return Layer(_m3_mixer(config, index), routed)


_V4 = sizes(43, 4096, 64, 1, None, 129280, 1048576, head_dim=512, q_lora_rank=1024, sliding_window=128)
_V4 |= {"num_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "num_hash_layers": 3}
_V4 |= {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10, "compress_rope_theta": 1.6e5}
_V4 |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "o_groups": 8, "o_lora_rank": 1024}
_V4 |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
_V4_NAMES = {
    "lm_head": "head",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.kv_proj": "compressor.wkv",
    "compressor.gate_proj": "compressor.wgate",
    "compressor.kv_norm": "compressor.norm",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "e_score_correction_bias": "bias",
    "shared_expert": "shared_experts",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_proj": "wo_b",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{block}_hc.{name}": f"hc_{block}_{name}" for block in ("attn", "ffn") for name in ("fn", "base", "scale")},
    **{f"hc_head.{name}": f"hc_head.hc_{name}" for name in ("fn", "base", "scale")},
    "kv_norm": "norm",
    "embed_tokens": "embed",
    **{f"hc_head.hc_{name}": f"hc_head_{name}" for name in ("fn", "base", "scale")},
}
_M3 = sizes(60, 6144, 64, 4, 3072, 200064, 524288, head_dim=128, rope_theta=5e6, num_experts=128, num_experts_per_tok=4)
_M3 |= {"dense_intermediate_size": 12288, "shared_intermediate_size": 3072, "routed_scaling_factor": 2}
_M3 |= {"swiglu_alpha": 1.702, "swiglu_limit": 7, "index_n_heads": 4, "index_head_dim": 128}
_M3 |= {"index_block_size": 128, "index_topk_blocks": 16, "index_local_blocks": 1, "partial_rotary_factor": 1}

FAMILIES = {
    "deepseek_v4": Family(_V4, _deepseek_v4, _V4_NAMES, _v4_ends, drafts=False),
    **dict.fromkeys(
        ("minimax_m3", "minimax_m3_vl"),
        Family(
            _M3,
            _minimax_m3,
            {"shared_expert": "shared_experts"},
            lambda _, model: replace(model, norm=replace(model.norm, offset=True)),
            drafts=False,
        ),
    ),
}
