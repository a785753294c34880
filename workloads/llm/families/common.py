"""What a family is, and the blocks that most of them read from the same keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from compiler.errors import LimitError
from workloads.llm.blocks import Attention, Experts, Layer, Mlp, Model
from workloads.llm.config import Config
from workloads.llm.families.rope import read_rope

MAX_EXPERTS = 2048
NO_BIAS: dict[str, Any] = {"qkv_bias": False, "output_bias": False}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "relu2": "relu2",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, slots=True)
class Family:
    defaults: Mapping[str, Any]
    """Those of its class in transformers, for the keys that a config leaves out."""
    layer: Callable[[Config, int], Layer]
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The checkpoint's names for modules, where they are not Llama's."""
    finish: Callable[[Config, Model], Model] = lambda config, model: model
    """Changes what lies outside the layers."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """By Llama's key, its own for the same; or several, of which the first that is there holds."""
    encoder: str = ""
    """The family of its encoder, which the same config describes."""
    count: Callable[[Config], int] = lambda config: config.count("num_hidden_layers")
    """Of its layers."""
    drafts: bool = True
    """Its multi-token predictor, if it has one, is built as DeepSeek-V3's."""


def attention(config: Config, interleaved: bool = False, **changes: Any) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_dim = config.count("head_dim", 0 if hidden % heads else hidden // heads, least=0)
    if not head_dim:
        raise config.wrong("num_attention_heads", f"a divisor of hidden_size, {hidden}, unless head_dim is given")
    bias = config.flag("attention_bias")
    usual: dict[str, Any] = {"qkv_bias": bias, "output_bias": bias}
    if config.text("position_embedding_type", "") == "alibi":
        usual |= {"rope": None, "alibi": True}
    elif "rope" not in changes:
        usual["rope"] = read_rope(config, head_dim, interleaved)
    return Attention(heads, kv_heads, head_dim, **usual | changes)


def activation(config: Config, key: str = "hidden_act") -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, config.defaults.get(key, "silu"))]


def mlp(config: Config, key: str = "intermediate_size", times: int = 1, **changes: Any) -> Mlp:
    return Mlp(config.count(key) * times, activation(config), config.flag("gated_mlp", True), **changes)


def experts(config: Config, key: str = "moe_intermediate_size", **changes: Any) -> Experts:
    count, active = config.count("num_experts"), config.count("num_experts_per_tok")
    if count > MAX_EXPERTS:
        raise LimitError(f"{config.source} has {count} experts a layer, past the limit of {MAX_EXPERTS:,}.")
    if active > count:
        raise config.wrong("num_experts_per_tok", f"at most the {count} experts")
    usual: dict[str, Any] = {
        "mlp": changes.get("mlp") or mlp(config, key),
        "renormalise": config.flag("norm_topk_prob"),
    }
    return Experts(count, active, **usual | changes)


def listed(config: Config, key: str, index: int, choices: tuple[str, ...], default: str) -> str:
    """A layer's entry in a list that has one for each layer. A multi-token predictor may have one more."""
    entries, layers = config.items(key), config.count("num_hidden_layers")
    if not entries:
        return default
    if not 0 <= len(entries) - layers <= config.optional("num_nextn_predict_layers") or set(entries) - set(choices):
        raise config.wrong(key, f"{layers} entries, one for each layer, each {' or '.join(choices)}")
    return entries[index] if index < len(entries) else default


def slides(config: Config, index: int, default: bool) -> bool:
    kinds = ("full_attention", "sliding_attention")
    return listed(config, "layer_types", index, kinds, kinds[default]) == kinds[1]


def window(config: Config, index: int, default: bool) -> int:
    """`default` says whether the family makes this layer slide when the config has no `layer_types`."""
    return config.optional("sliding_window") if slides(config, index, default) else 0


def rotates(config: Config, index: int) -> bool:
    """Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE."""
    usual = "1" if (index + 1) % config.count("no_rope_layer_interval", 4) else "0"
    return listed(config, "no_rope_layers", index, ("0", "1"), usual) == "1"
