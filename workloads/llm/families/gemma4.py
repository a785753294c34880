"""Gemma 4: layers with two widths of head, shared caches, inputs of their own, or experts beside their MLP."""

from dataclasses import replace

from compiler.errors import UnsupportedError
from workloads.llm.blocks import Experts, Layer, LayerInput, Mlp, Model
from workloads.llm.config import Config
from workloads.llm.families.common import Family, activation, attention, experts, slides
from workloads.llm.families.rope import read_rope, rope_section
from workloads.llm.published import sizes


def _layer(config: Config, index: int) -> Layer:
    if config.text("use_bidirectional_attention", "") == "all":
        raise UnsupportedError(f"{config.source} sets 'use_bidirectional_attention', and so is not a causal model.")
    layers, act = config.count("num_hidden_layers"), activation(config, "hidden_activation")
    is_local = index < layers - 1 and slides(config, index, (index + 1) % 6 > 0)
    is_joined, borrows = (
        config.flag("attention_k_eq_v") and not is_local,
        index >= layers - config.optional("num_kv_shared_layers"),
    )
    if borrows and not any(
        slides(config, own, (own + 1) % 6 > 0) == is_local
        for own in range(layers - config.optional("num_kv_shared_layers"))
    ):
        raise config.wrong("num_kv_shared_layers", "few enough that each kind of layer has one with keys")
    own = _sizes_of(config, index, is_local, is_joined)
    section = rope_section(config, "sliding_attention" if is_local else "full_attention")
    rope = read_rope(config, own.count("head_dim"), section=section)
    window = config.count("sliding_window") if is_local else 0
    mixer = attention(
        own,
        rope=rope,
        scale=1.0,
        window=window,
        qk_norm="head",
        value_norm=True,
        keys_as_values=is_joined,
        borrows=borrows,
    )
    dense = Mlp(config.count("intermediate_size") * (2 if borrows and config.flag("use_double_wide_mlp") else 1), act)
    block: Mlp | Experts = dense
    if has_experts := config.flag("enable_moe_block"):
        block = experts(config, mlp=Mlp(config.count("moe_intermediate_size"), act), renormalise=True, beside=dense)
    norms = (
        "input_layernorm",
        "post_attention_layernorm",
        "" if has_experts else "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    )
    width = config.optional("hidden_size_per_layer_input")
    given = LayerInput(width, config.count("vocab_size_per_layer_input"), layers, act) if width else None
    return Layer(mixer, block, norms, own_input=given, scaled=True)


def _sizes_of(config: Config, index: int, is_local: bool, is_joined: bool) -> Config:
    """With the heads of this layer."""
    own = {}
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config")
        own = next((listed.section(key).values for key in listed.values if key.isdecimal() and int(key) == index), {})
    elif not is_local:
        own = {"head_dim": config.count("global_head_dim", 512)}
        if is_joined and (heads := config.optional("num_global_key_value_heads")):
            own["num_key_value_heads"] = heads
    return Config(config.values | own, config.source, config.defaults)


def _ends(config: Config, model: Model) -> Model:
    head = replace(model.head, soft_cap=config.number("final_logit_softcapping", 0))
    return replace(model, head=head, embedding_gain=model.hidden**0.5)


_DEFAULTS = sizes(30, 2304, 8, 4, 9216, 262144, 131072, head_dim=256, tie_word_embeddings=True, sliding_window=512) | {
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_NORMS = (
    "pre_feedforward_layernorm",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)
_NAMES = {f"mlp.{name}": name for name in (*_NORMS, "experts")} | {
    "mlp.gate": "router.proj",
    "mlp.router_scale.weight": "router.scale",
    "mlp.expert_scale.weight": "router.per_expert_scale",
}

FAMILIES = dict.fromkeys(
    ("gemma4", "gemma4_unified"), Family(_DEFAULTS, _layer, _NAMES, _ends, {"num_experts_per_tok": "top_k_experts"})
)
