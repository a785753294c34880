"""Families with ordinary attention and one MLP a layer."""

from dataclasses import replace
from typing import Any

from compiler.errors import UnsupportedError
from workloads.llm.blocks import Layer, Mlp, Model, Temperature
from workloads.llm.config import Config
from workloads.llm.families.common import NO_BIAS, Family, activation, attention, mlp, rotates, slides, window
from workloads.llm.families.rope import read_rope, rope_section
from workloads.llm.published import sizes

_AFTER_ATTENTION, _AFTER_MLP = "post_attention_layernorm", "post_feedforward_layernorm"


def _llama(config: Config, index: int) -> Layer:
    return Layer(attention(config), mlp(config, bias=config.flag("mlp_bias")))


def _mistral(config: Config, index: int) -> Layer:
    rope = rope_section(config)
    gain = rope.number("llama_4_scaling_beta", 0)
    temperature = Temperature(gain, rope.count("original_max_position_embeddings")) if gain else None
    return Layer(attention(config, window=window(config, index, True), temperature=temperature, **NO_BIAS), mlp(config))


def _qwen_window(config: Config, index: int) -> int:
    return config.flag("use_sliding_window") * window(config, index, index >= config.optional("max_window_layers"))


def _qwen(config: Config, index: int) -> Layer:
    """Its config counts the gate and the up projection together."""
    mixer = attention(config, qkv_bias=True, stored_fused=True)
    return Layer(mixer, Mlp(max(config.count("intermediate_size") // 2, 1), "silu"))


def _qwen2(config: Config, index: int) -> Layer:
    return Layer(attention(config, qkv_bias=True, output_bias=False, window=_qwen_window(config, index)), mlp(config))


def _qwen3(config: Config, index: int) -> Layer:
    return Layer(attention(config, qk_norm="head", window=_qwen_window(config, index)), mlp(config))


def _internlm2(config: Config, index: int) -> Layer:
    bias = config.flag("bias", True)
    return Layer(
        attention(config, qkv_bias=bias, output_bias=bias, stored_fused=True, stored_by_group=True), mlp(config)
    )


def _phi3(config: Config, index: int) -> Layer:
    mixer = attention(config, window=config.optional("sliding_window"), stored_fused=True, **NO_BIAS)
    return Layer(mixer, mlp(config, stored_fused=True))


def _gpt2(config: Config, index: int) -> Layer:
    mixer = attention(config, rope=None, qkv_bias=True, output_bias=True, stored_fused=True)
    scale = mixer.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1
    scale /= index + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
    width = config.count("intermediate_size", 4 * config.count("hidden_size"))
    return Layer(replace(mixer, scale=scale), Mlp(width, activation(config), gated=False, bias=True))


def _gpt2_ends(config: Config, model: Model) -> Model:
    norm, positions = replace(model.norm, centred=True), config.count("max_position_embeddings", 1024)
    return replace(model, norm=norm, max_positions=positions, learned_positions=True, stored_transposed=True)


def _glm4(config: Config, index: int) -> Layer:
    norms = ("input_layernorm", "post_self_attn_layernorm", _AFTER_ATTENTION, "post_mlp_layernorm")
    return Layer(attention(config, interleaved=True, output_bias=False), mlp(config, stored_fused=True), norms)


def _gemma(config: Config, index: int, **changes: Any) -> Layer:
    if config.flag("use_bidirectional_attention"):
        raise UnsupportedError(f"{config.source} sets 'use_bidirectional_attention', and so is not a causal model.")
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    mixer = attention(config, scale=scale, window=window(config, index, _gemma_slides(config, index)), **changes)
    feed_forward = Mlp(config.count("intermediate_size"), activation(config, "hidden_activation"))
    return Layer(mixer, feed_forward, ("input_layernorm", _AFTER_ATTENTION, "pre_feedforward_layernorm", _AFTER_MLP))


def _gemma1(config: Config, index: int) -> Layer:
    key = "hidden_activation" if "hidden_activation" in config.values else "hidden_act"
    return Layer(attention(config), Mlp(config.count("intermediate_size"), activation(config, key)))


def _gemma_slides(config: Config, index: int) -> bool:
    return slides(config, index, (index + 1) % config.count("sliding_window_pattern") > 0)


def _gemma2(config: Config, index: int) -> Layer:
    return _gemma(config, index, soft_cap=config.number("attn_logit_softcapping", 0))


def _gemma3(config: Config, index: int) -> Layer:
    """Sliding layers have a RoPE of their own, which `rope_scaling` leaves alone."""
    mixer = attention(config)
    section = config.section("rope_parameters").section("sliding_attention")
    local = read_rope(config, mixer.head_dim, section=section, theta="rope_local_base_freq")
    return _gemma(config, index, qk_norm="head", rope=local if _gemma_slides(config, index) else mixer.rope)


def _gemma_ends(config: Config, model: Model) -> Model:
    head = replace(model.head, soft_cap=config.number("final_logit_softcapping", 0))
    return replace(model, norm=replace(model.norm, offset=True), head=head, embedding_gain=model.hidden**0.5)


def ernie(config: Config, index: int) -> Layer:
    bias = config.flag("use_bias")
    return Layer(attention(config, interleaved=True, qkv_bias=bias, output_bias=bias), mlp(config, bias=bias))


def _hunyuan(config: Config, index: int) -> Layer:
    return Layer(attention(config, qk_norm="rotated"), mlp(config))


def _seed_oss(config: Config, index: int) -> Layer:
    return replace(_llama(config, index), mixer=attention(config, output_bias=config.flag("attention_out_bias")))


def _olmo2(config: Config, index: int) -> Layer:
    return Layer(attention(config, qk_norm="whole"), mlp(config), ("", _AFTER_ATTENTION, "", _AFTER_MLP))


def _granite(config: Config, index: int) -> Layer:
    mixer = attention(config, scale=config.number("attention_multiplier", 1))
    return replace(_llama(config, index), mixer=mixer, residual_gain=config.number("residual_multiplier", 1))


def _granite_ends(config: Config, model: Model) -> Model:
    head = replace(model.head, gain=1 / config.positive("logits_scaling", 1))
    return replace(model, head=head, embedding_gain=config.number("embedding_multiplier", 1))


def _smollm3(config: Config, index: int) -> Layer:
    rotary = rotates(config, index)
    mixer = attention(config, window=config.flag("use_sliding_window") * window(config, index, not rotary))
    return replace(_llama(config, index), mixer=mixer if rotary else replace(mixer, rope=None))


_LLAMA = sizes(32, 4096, 32, None, 11008, 32000, 2048)
_MISTRAL = sizes(32, 4096, 32, 8, 14336, 32000, 131072, sliding_window=4096)
_MINISTRAL3 = sizes(34, 4096, 32, 8, 14336, 131072, 262144, head_dim=128, rms_norm_eps=1e-5) | {
    "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
    | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
}
_QWEN = sizes(32, 4096, 32, 32, 22016, 151936, 32768, sliding_window=4096, max_window_layers=28)
_QWEN_VL = _QWEN | sizes(80, 8192, 64, 8, 29568, 152064, 32768, rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80)
_GPT2 = sizes(12, 768, 12, None, None, 50257, 1024, hidden_act="gelu_new", rms_norm_eps=1e-5, tie_word_embeddings=True)
_GLM4 = sizes(40, 4096, 32, 2, 13696, 151552, 131072, head_dim=128, rms_norm_eps=1.5625e-7, attention_bias=True)
_GEMMA = sizes(26, 2304, 8, 4, 9216, 256000, 8192, head_dim=256, tie_word_embeddings=True) | {
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA1 = sizes(28, 3072, 16, 16, 24576, 256000, 8192, head_dim=256, tie_word_embeddings=True, hidden_act="gelu_new")
_GEMMA2 = _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 6, "vocab_size": 262208, "max_position_embeddings": 131072}
ERNIE = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
_GPT_NAMES = {
    "embed_tokens": "wte",
    "layers": "h",
    "input_layernorm": "ln_1",
    "self_attn.qkv_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    _AFTER_ATTENTION: "ln_2",
    "down_proj": "c_proj",
    "norm": "ln_f",
}
_INTERN_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn.qkv_proj": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    _AFTER_ATTENTION: "ffn_norm",
}

FAMILIES = {
    "llama": Family(_LLAMA, _llama),
    "mistral": Family(_MISTRAL, _mistral),
    "ministral": Family(_MISTRAL, _mistral),
    "ministral3": Family(_MINISTRAL3, _mistral),
    "qwen": Family(
        sizes(32, 4096, 32, None, 22016, 151936, 8192), _qwen, _GPT_NAMES | {"gate_proj": "w2", "up_proj": "w1"}
    ),
    "qwen2": Family(_QWEN, _qwen2),
    "qwen2_vl": Family(_QWEN_VL, _qwen2),
    "qwen2_5_vl": Family(_QWEN_VL, _qwen2),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _qwen3),
    "qwen3_vl": Family(_QWEN | {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 128000}, _qwen3),
    "phi3": Family(
        sizes(32, 3072, 32, None, 8192, 32064, 4096, rms_norm_eps=1e-5, original_max_position_embeddings=4096), _phi3
    ),
    "gpt2": Family(_GPT2, _gpt2, _GPT_NAMES | {"embed_positions": "wpe", "up_proj": "c_fc"}, _gpt2_ends),
    "glm4": Family(_GLM4 | {"partial_rotary_factor": 0.5}, _glm4),
    "gemma": Family(_GEMMA1, _gemma1, finish=_gemma_ends),
    "gemma2": Family(_GEMMA2, _gemma2, finish=_gemma_ends),
    "gemma3": Family(_GEMMA3 | {"rope_theta": 1e6}, _gemma3, finish=_gemma_ends),
    "ernie4_5": Family(sizes(18, 1024, 16, 2, 3072, 103424, 131072, head_dim=128, **ERNIE), ernie),
    "hunyuan_v1_dense": Family(
        _LLAMA | {"vocab_size": 290943, "rms_norm_eps": 1e-5},
        _hunyuan,
        {"q_norm": "query_layernorm", "k_norm": "key_layernorm"},
    ),
    "seed_oss": Family(sizes(64, 4096, 80, 8, 27648, 155136, 524288, head_dim=128, attention_bias=True), _seed_oss),
    "internlm2": Family(_LLAMA | {"vocab_size": 103168}, _internlm2, _INTERN_NAMES),
    "olmo2": Family(_LLAMA | {"vocab_size": 50304, "rms_norm_eps": 1e-5}, _olmo2),
    "granite": Family(_LLAMA, _granite, finish=_granite_ends),
    "smollm3": Family(sizes(36, 2048, 16, 4, 11008, 128256, 32768, rope_theta=2e6, tie_word_embeddings=True), _smollm3),
}
