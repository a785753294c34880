"""The model that is trained: from a name or a config, or else from the sizes among Megatron's flags."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from compiler.declared import flag_of
from compiler.errors import LimitError, OptionError, UnsupportedError
from compiler.files import PathLike
from compiler.ir import DType, round_up
from npusim.runs.models import model_file, workload_name
from npusim.serving.launch.hub import downloaded, is_hub_name
from workloads.llm.blocks import Attention, Experts, Head, LatentAttention, Layer, Mixer, Mlp, Norm, Rope
from workloads.llm.decoder import Decoder, load_decoder
from workloads.llm.published import CONFIGS
from workloads.llm.quantisation import Quantisation
from workloads.parameters import MAX_LAYERS

_AROUND = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")


def located(model: PathLike) -> PathLike:
    """A built-in name, or the path of a config."""
    path = model_file(downloaded(str(model)) if is_hub_name(model) else model)
    if (path.suffix.lower() != ".json") if path else workload_name(model) not in CONFIGS:
        raise UnsupportedError(f"`train` takes a language model, built in or as a config.json, and '{model}' is none.")
    return path or model


def trained_model(model: PathLike, sizes: Mapping[str, Any], params: Mapping[str, Any], empty: int) -> Decoder:
    """Quantised weights are trained as floats. Megatron counts the `empty` places among its layers."""
    if not model:
        if not sizes:
            raise OptionError("Name a MODEL, or give its sizes as Megatron's flags, from --num-layers on.")
        if others := sorted(params.keys() - {"dtype"}):
            raise OptionError(f"--param {others[0]} goes with a MODEL. Here flags give the sizes.")
        return _of_flags(_Sizes(sizes), empty)
    if quantised := params.keys() & {"quant", "kv_quant"}:
        raise UnsupportedError(f"Quantised training is not simulated. Leave out --param {min(quantised)}.")
    decoder = load_decoder(located(model), {**params, "quant": "none"})
    if decoder.head.kind != "next_token":
        raise UnsupportedError(
            f"{decoder.name} has no head that predicts the next token, which is the loss that is simulated."
        )
    if decoder.encoder or decoder.streams or decoder.layers[0].own_input:
        part = "an encoder" if decoder.encoder else "several residual streams" if decoder.streams else "inputs by layer"
        raise UnsupportedError(f"Training is not simulated for a model with {part}, as {decoder.name} has.")
    if decoder.tower:
        decoder = replace(decoder, warnings=(*decoder.warnings, "Only its language model is trained, on text alone."))
    stated = {"num_layers": len(decoder.layers) + empty, "hidden_size": decoder.hidden}
    if unlike := [name for name, size in stated.items() if str(sizes.get(name, size)) != str(size)]:
        warning = f"{flag_of(unlike[0])} is {sizes[unlike[0]]}, but the sizes are those of {decoder.name}."
        return replace(decoder, warnings=(*decoder.warnings, warning))
    return decoder


@lru_cache(64)
def as_launched(model: Decoder, dtype: DType, multiple: int) -> Decoder:
    """With its vocabulary padded. Equal arguments give the same object, so that its parts are found again."""
    return replace(model, dtype=dtype, vocabulary=round_up(model.vocabulary, multiple))


class _Sizes(dict[str, Any]):
    def count(self, *names: str, default: int | None = None) -> int:
        if (name := next((name for name in names if name in self), None)) is None:
            if default is None:
                raise OptionError(f"The flags do not give the model's {flag_of(names[0])}. Add it, or name a MODEL.")
            return default
        if not str(self[name]).isdecimal() or not int(self[name]) < 2**24 or not (int(self[name]) or default == 0):
            raise OptionError(f"{flag_of(name)} must be a size, not {self[name]!r:.40}.")
        return int(self[name])


def _of_flags(sizes: _Sizes, empty: int) -> Decoder:
    hidden, count = sizes.count("hidden_size"), sizes.count("num_layers") - empty
    if not 0 < count <= MAX_LAYERS:
        raise LimitError(f"A model has from 1 to {MAX_LAYERS} layers, not {count}.")
    positions = (
        "rope"
        if "use_rotary_position_embeddings" in sizes
        else sizes.get("position_embedding_type", "learned_absolute")
    )
    mixer, dense, sparse = _mixer(sizes, hidden, positions), *_feed_forwards(sizes, hidden)
    layer = Layer(mixer, dense, _AROUND) if "post_norm" in sizes else Layer(mixer, dense)
    stated = _Sizes({name: value for name, value in sizes.items() if str(value) != "-1"})  # MindSpeed's word for none
    first, every = stated.count("first_k_dense_replace", default=0), stated.count("moe_layer_freq", default=1)
    layers = [replace(layer, feed_forward=sparse) if at >= first and at % every == 0 else layer for at in range(count)]
    return Decoder(
        "model",
        tuple(layers),
        hidden,
        sizes.count("padded_vocab_size", "vocab_size"),
        sizes.count("max_position_embeddings", default=None if positions == "learned_absolute" else 0),
        Norm(1e-5, centred=str(sizes.get("normalization")).lower() != "rmsnorm"),
        Head(tied="untie_embeddings_and_output_weights" not in sizes),
        DType.BF16,
        Quantisation(),
        learned_positions=positions == "learned_absolute",
    )


def _mixer(sizes: _Sizes, hidden: int, positions: str) -> Mixer:
    heads, bias = sizes.count("num_attention_heads"), "disable_bias_linear" not in sizes
    if sizes.keys() & {"multi_latent_attention", "multi_head_latent_attention"}:
        ranks = sizes.count("q_lora_rank", default=0), sizes.count("kv_lora_rank")
        plain, rotary = (
            sizes.count("qk_head_dim", "qk_nope_head_dim"),
            sizes.count("qk_pos_emb_head_dim", "qk_rope_head_dim"),
        )
        return LatentAttention(heads, *ranks, plain, sizes.count("v_head_dim"), Rope(rotary, 1e4), plain**-0.5)
    size = sizes.count("kv_channels", default=max(1, hidden // heads))
    kv_heads = sizes.count("num_query_groups", default=1) if "group_query_attention" in sizes else heads
    if heads % kv_heads:
        raise OptionError(f"--num-query-groups {kv_heads} must divide the {heads} attention heads.")
    try:
        rotary = int(size * min(1.0, float(sizes.get("rotary_percent", 1)))) // 2 * 2
    except (TypeError, ValueError):
        raise OptionError("--rotary-percent must be a share, such as 0.5.") from None
    return Attention(
        heads,
        kv_heads,
        size,
        Rope(rotary, 1e4) if positions == "rope" and rotary > 0 else None,
        window=sizes.count("sliding_window", default=0),
        qk_norm="head" if "qk_layernorm" in sizes else "",
        qkv_bias=bias or "add_qkv_bias" in sizes,
        output_bias=bias,
        alibi=positions == "alibi",
    )


def _feed_forwards(sizes: _Sizes, hidden: int) -> tuple[Mlp, Mlp | Experts]:
    """That of a dense layer, and that of the others."""
    is_swiglu, bias = "swiglu" in sizes, "disable_bias_linear" not in sizes
    width = sizes.count("ffn_hidden_size", default=8 * hidden // 3 // 64 * 64 if is_swiglu else 4 * hidden)
    dense = Mlp(width, "silu" if is_swiglu else "gelu", is_swiglu or "geglu" in sizes, bias)
    if not (count := sizes.count("num_experts", default=0)):
        return dense, dense
    expert = replace(
        dense, width=sizes.count("moe_ffn_hidden_size", "moe_intermediate_size", default=width), bias=False
    )
    shared = sizes.count(
        "moe_shared_expert_intermediate_size", default=expert.width * sizes.count("n_shared_experts", default=0)
    )
    active = min(count, sizes.count("moe_router_topk", default=2))
    return dense, Experts(count, active, expert, shared=replace(expert, width=shared) if shared else None)
