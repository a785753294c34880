"""What a Hugging Face `config.json` says about the structure of a decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from compiler.errors import LimitError, ModelError, UnsupportedError, suggestion
from workloads.llm.settings import Settings
from workloads.parameters import MAX_LAYERS

_MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gpt2", "phi3")
_SAME_DECODER = {
    "ministral": "mistral",
    "ministral3": "mistral",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "half": "fp16", "float": "fp32", "auto": "fp16"}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# A nested `text_config` leaves out whatever equals the defaults of its class.
_LLAMA_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_NESTED_DEFAULTS = {
    "llama": _LLAMA_DEFAULTS | {"intermediate_size": 11008},
    "mistral": _LLAMA_DEFAULTS | {"intermediate_size": 14336, "num_key_value_heads": 8},
}


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    active: int
    intermediate: int
    shared_intermediate: int
    renormalise: bool
    dense_layers: frozenset[int]


@dataclass(frozen=True, slots=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int
    positions: int
    """The longest sequence that it was made for; 0 if not stated."""
    gpt2_style: bool
    """LayerNorm, learned positions and a plain MLP, in place of RMSNorm, rotary positions and a gated one."""
    activation: str
    epsilon: float
    rope_theta: float
    rotary_dim: int
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    windows: tuple[int, ...]
    """Each layer's sliding window, or 0."""
    experts: Experts | None
    dtype: str
    quant: str
    warnings: tuple[str, ...]


def read_architecture(config: Any, source: str) -> Architecture:
    if not isinstance(config, Mapping):
        raise ModelError(f"{source} is not a Hugging Face config.json: it should hold one JSON object.")
    settings, kind, warnings = _decoder_settings(Settings(config, source))
    gpt2, layers = kind == "gpt2", settings.count("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise LimitError(f"{source} has {layers} layers, past the limit of {MAX_LAYERS}.")
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.wrong("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = settings.count("head_dim", 0 if hidden % heads else hidden // heads, least=0)
    if not head_dim:
        raise settings.wrong("num_attention_heads", f"a divisor of the hidden size, {hidden}, unless head_dim is given")
    rope = settings.section("rope_parameters")
    rotary_share = settings.number("partial_rotary_factor", rope.number("partial_rotary_factor", 1))
    attention_bias = settings.flag("attention_bias", gpt2)
    return Architecture(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        # The first Qwen counts the gate and the up projection together.
        intermediate=settings.count("intermediate_size", 4 * hidden if gpt2 else None) // (2 if kind == "qwen" else 1),
        vocabulary=settings.count("vocab_size"),
        positions=settings.count("max_position_embeddings", 1024 if gpt2 else 0, least=int(gpt2)),
        gpt2_style=gpt2,
        activation=_choice(settings, "hidden_act", "gelu_new" if gpt2 else "silu", _ACTIVATIONS),
        epsilon=settings.number("rms_norm_eps", 1e-5),
        rope_theta=settings.number("rope_theta", rope.number("rope_theta", 1e4)) or 1e4,
        rotary_dim=int(head_dim * min(rotary_share, 1)) // 2 * 2,
        qkv_bias=settings.flag("qkv_bias", attention_bias or kind in ("qwen", "qwen2", "qwen2_moe")),
        output_bias=attention_bias and not kind.startswith("qwen2"),
        mlp_bias=settings.flag("mlp_bias", gpt2),
        qk_norm=kind.startswith("qwen3"),
        tied_embeddings=settings.flag("tie_word_embeddings", gpt2),
        windows=_windows(settings, kind, layers),
        experts=_experts(settings, kind, layers),
        dtype=_choice(settings, "dtype", "fp16", _DTYPES | {dtype: dtype for dtype in _DTYPES.values()}),
        quant=_quantisation(settings.section("quantization_config"), warnings),
        warnings=tuple(warnings),
    )


def _decoder_settings(outer: Settings) -> tuple[Settings, str, list[str]]:
    """A multimodal model nests its language model's keys."""
    nested = next((key for key in ("text_config", "llm_config", "language_config") if outer.section(key).values), None)
    settings = outer.section(nested) if nested else outer
    named = settings.text("model_type", outer.text("model_type", "") if nested else None)
    kind = _SAME_DECODER.get(named.removesuffix("_text"), named)
    if kind not in _MODEL_TYPES:
        raise UnsupportedError(
            f"{outer.source} has the model_type '{named}', which npusim cannot build from a configuration alone; it "
            f"knows {', '.join(_MODEL_TYPES)}. Export other models with torch.export or to ONNX."
        )
    if nested:
        inherited = {"dtype", "quantization_config", "tie_word_embeddings"} & outer.values.keys()
        settings.values = (
            _NESTED_DEFAULTS.get(kind, {}) | {key: outer.values[key] for key in inherited} | settings.values
        )
    multimodal = nested or "vision_config" in outer.values
    return settings, kind, [f"Only the language model of {outer.source} is simulated."] if multimodal else []


def _choice(settings: Settings, key: str, default: str, choices: Mapping[str, str]) -> str:
    value = settings.text(key, default).removeprefix("torch.")
    if value not in choices:
        raise UnsupportedError(f"{settings.source}: '{key}' cannot be '{value}'.{suggestion(value, choices)}")
    return choices[value]


def _windows(settings: Settings, kind: str, layers: int) -> tuple[int, ...]:
    qwen = kind.startswith("qwen")
    if kind in ("llama", "gpt2") or not settings.flag("use_sliding_window", not qwen):
        return (0,) * layers
    window, types = settings.count("sliding_window", 0, least=0), settings.items("layer_types")
    if types and (len(types) != layers or set(types) - {"sliding_attention", "full_attention"}):
        raise settings.wrong("layer_types", f"{layers} entries, each sliding_attention or full_attention")
    first = settings.count("max_window_layers", 0, least=0) if qwen else 0
    return tuple(window * (types[i] == "sliding_attention" if types else i >= first) for i in range(layers))


def _experts(settings: Settings, kind: str, layers: int) -> Experts | None:
    if kind != "mixtral" and not kind.endswith("_moe"):
        return None
    count, active = settings.count("num_experts"), settings.count("num_experts_per_tok")
    if count > 2048:
        raise LimitError(f"{settings.source} has {count} experts a layer, past the limit of 2,048.")
    if active > count:
        raise settings.wrong("num_experts_per_tok", f"at most the {count} experts")
    step, listed = settings.count("decoder_sparse_step", 1), settings.items("mlp_only_layers")
    return Experts(
        count,
        active,
        settings.count("intermediate_size" if kind == "mixtral" else "moe_intermediate_size"),
        settings.count("shared_expert_intermediate_size", 0, least=0) if kind == "qwen2_moe" else 0,
        settings.flag("norm_topk_prob", kind == "mixtral"),
        frozenset(index for index in range(layers) if (index + 1) % step or str(index) in listed),
    )


def _quantisation(section: Settings, warnings: list[str]) -> str:
    """The nearest of our schemes to the one that the checkpoint was published in."""
    values = section.values
    if not values:
        return "none"
    groups = section.section("config_groups")
    group = groups.section(next(iter(groups.values), ""))
    weights, method = group.section("weights").values, section.text("quant_method", "")
    flagged = next((bits for bits in (4, 8) if values.get(f"load_in_{bits}bit") is True), None)
    bits = str(values.get("bits") or values.get("w_bit") or weights.get("num_bits") or flagged)
    if "fp8" in method or (bits == "8" and weights.get("type") == "float"):
        return "fp8"
    if bits in ("4", "8"):
        return "w4a16" if bits == "4" else "w8a8" if group.values.get("input_activations") else "w8a16"
    warnings.append(f"The quantisation '{method}' is not known, so weights stay unquantised; choose with quant=.")
    return "none"
