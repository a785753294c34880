"""Families that see whole sequences, and decoders that attend to such an encoder."""

from dataclasses import replace
from typing import Any

from compiler.errors import UnsupportedError
from workloads.llm.blocks import Attention, Buckets, Embedding, Head, Layer, Mlp, Model
from workloads.llm.config import Config
from workloads.llm.families.common import NO_BIAS, Family, activation, attention
from workloads.llm.published import sizes

BIASED: dict[str, Any] = {"rope": None, "qkv_bias": True, "output_bias": True}
CLIP_NAMES = {
    "layers": "encoder.layers",
    "o_proj": "out_proj",
    "input_layernorm": "layer_norm1",
    "post_attention_layernorm": "layer_norm2",
    "up_proj": "fc1",
    "down_proj": "fc2",
}


def plain_mlp(config: Config) -> Mlp:
    return Mlp(config.count("intermediate_size"), activation(config), gated=False, bias=True)


def _learned(model: Model, **changes: Any) -> Model:
    return replace(model, norm=replace(model.norm, centred=True), learned_positions=True, **changes)


def _bert(config: Config, index: int) -> Layer:
    config.choice("position_embedding_type", ("absolute",), "absolute")
    norms = ("", "attention.output.LayerNorm", "", "output.LayerNorm")
    return Layer(attention(config, causal=False, **BIASED), plain_mlp(config), norms, norms_sums=True)


def _bert_ends(config: Config, model: Model, first_position: int = 0) -> Model:
    """A head for masked words is not built, since such a model is served for its hidden states."""
    kind, warnings = next(iter(config.items("architectures")), ""), model.warnings
    head = replace(model.head, pooler=model.head.kind != "each_token", tied=False)
    if head.kind == "next_token":
        head = Head("none")
        warnings += (f"{config.source} is simulated up to its last hidden states, without its head.",) * bool(kind)
    if config.flag("is_decoder"):
        raise UnsupportedError(f"{config.source} sets 'is_decoder', and npusim builds this family only as an encoder.")
    pooler = "classifier.dense" if first_position and head.kind == "sequence" else "pooler.dense"
    score = "classifier.out_proj" if pooler == "classifier.dense" else "classifier"
    return _learned(
        model,
        head=head,
        max_positions=model.max_positions - first_position,
        embedding=Embedding(config.count("type_vocab_size", 2), first_position, normed=True),
        final_norm="",
        keeps_cache=False,
        prefixes=("", "bert.", "roberta."),
        spellings=(*model.spellings, ("pooler", pooler), ("score", score)),
        warnings=warnings,
    )


def _roberta_ends(config: Config, model: Model) -> Model:
    return _bert_ends(config, model, 1 + config.count("pad_token_id", 1, least=0))


def _clip_ends(config: Config, model: Model) -> Model:
    projects = "cliptextmodelwithprojection" in config.items("architectures")
    head = Head("sequence", config.count("projection_dim", 512)) if projects else Head("none")
    return _learned(model, head=head, keeps_cache=False, prefixes=("text_model.", ""))


def _t5_attention(config: Config, **changes: Any) -> Attention:
    return attention(config, rope=None, scale=1.0, **NO_BIAS, **changes)


def _t5_encoder(config: Config, index: int, causal: bool = False) -> Layer:
    count, farthest = (
        config.count("relative_attention_num_buckets", least=4),
        config.count("relative_attention_max_distance"),
    )
    if farthest <= count // 2:
        raise config.wrong("relative_attention_max_distance", "more than half of the buckets")
    buckets = Buckets(count, farthest, shared=config.text("model_type") != "umt5")
    kind = config.text("feed_forward_proj")
    gated = config.flag("is_gated_act", kind.startswith("gated-"))
    usual = Config(
        {
            "hidden_act": config.text(
                "dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
            )
        },
        config.source,
    )
    mixer = _t5_attention(config, causal=causal, buckets=buckets)
    return Layer(mixer, Mlp(config.count("intermediate_size"), activation(usual), gated))


def _t5_decoder(config: Config, index: int) -> Layer:
    return replace(_t5_encoder(config, index, causal=True), cross=_t5_attention(config, causal=False))


def _t5_names(model: Model, side: str, last: int) -> tuple[tuple[str, str], ...]:
    """`last` numbers a block's MLP among its parts."""
    block = model.layers[0].feed_forward
    names = {"embed_tokens": "shared", "norm": f"{side}.final_layer_norm", "layers": f"{side}.block"}
    names |= {"self_attn": "layer.0.SelfAttention", "input_layernorm": "layer.0.layer_norm"}
    names |= {"cross_attn": "layer.1.EncDecAttention", "cross_attn_layernorm": "layer.1.layer_norm"}
    names |= {"mlp": f"layer.{last}.DenseReluDense", "post_attention_layernorm": f"layer.{last}.layer_norm"}
    names |= {
        "gate_proj": "wi_0",
        "up_proj": "wi_1" if isinstance(block, Mlp) and block.gated else "wi",
        "down_proj": "wo",
    }
    return tuple((names | {f"{part}_proj": part for part in "qkvo"}).items())


def _t5_encoder_ends(config: Config, model: Model) -> Model:
    return replace(model, head=Head("none"), keeps_cache=False, spellings=_t5_names(model, "encoder", 1))


def _t5_ends(config: Config, model: Model) -> Model:
    scales = config.flag("scale_decoder_outputs", model.head.tied and config.text("model_type") != "mt5")
    head = replace(model.head, gain=model.hidden**-0.5 if scales else 1.0)
    return replace(model, head=head, spellings=_t5_names(model, "decoder", 2), encoded_tokens=512)


def _whisper_encoder(config: Config, index: int) -> Layer:
    return Layer(attention(config, causal=False, key_bias=False, **BIASED), plain_mlp(config))


def _whisper(config: Config, index: int) -> Layer:
    mixer = attention(config, key_bias=False, **BIASED)
    return Layer(mixer, plain_mlp(config), cross=replace(mixer, causal=False))


def _whisper_encoder_ends(config: Config, model: Model) -> Model:
    embedding, prefixes = Embedding(mels=config.count("num_mel_bins")), ("model.encoder.", "encoder.")
    return _learned(model, head=Head("none"), embedding=embedding, keeps_cache=False, prefixes=prefixes)


def _whisper_ends(config: Config, model: Model) -> Model:
    tokens = config.count("max_source_positions")
    return _learned(model, head=Head(tied=True), encoded_tokens=tokens, prefixes=("model.decoder.", "decoder."))


def _whisper_keys(side: str, positions: str) -> dict[str, str]:
    own = {"num_hidden_layers": "layers", "num_attention_heads": "attention_heads", "intermediate_size": "ffn_dim"}
    return {key: f"{side}_{name}" for key, name in own.items()} | {
        "hidden_size": "d_model",
        "max_position_embeddings": positions,
    }


_EPSILON = {"rms_norm_eps": "layer_norm_eps"}
_BERT = sizes(12, 768, 12, None, 3072, 30522, 512, rms_norm_eps=1e-12, hidden_act="gelu")
_BERT_NAMES = {
    "layers": "encoder.layer",
    "self_attn.o_proj": "attention.output.dense",
    "self_attn": "attention.self",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "embed_tokens": "embeddings.word_embeddings",
    "embed_positions": "embeddings.position_embeddings",
    "embed_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
}
_CLIP_TEXT_NAMES = CLIP_NAMES | {
    "embed_tokens": "embeddings.token_embedding",
    "embed_positions": "embeddings.position_embedding",
    "norm": "final_layer_norm",
    "score": "text_projection",
}
_T5_KEYS = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "head_dim": "d_kv",
    "intermediate_size": "d_ff",
}
_T5 = sizes(6, 512, 8, None, 2048, 32128, None, head_dim=64, feed_forward_proj="relu", tie_word_embeddings=True)
_T5 |= {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}
_MT5 = _T5 | sizes(8, 512, 6, None, 1024, 250112, None, feed_forward_proj="gated-gelu")
_WHISPER = sizes(
    4, 384, 6, None, 1536, 51865, 448, rms_norm_eps=1e-5, hidden_act="gelu", num_mel_bins=80, max_source_positions=1500
)
_WHISPER_NAMES = {
    "input_layernorm": "self_attn_layer_norm",
    "cross_attn_layernorm": "encoder_attn_layer_norm",
    "cross_attn": "encoder_attn",
    "post_attention_layernorm": "final_layer_norm",
    "o_proj": "out_proj",
    "mlp.up_proj": "fc1",
    "mlp.down_proj": "fc2",
    "norm": "layer_norm",
}

FAMILIES = {
    "bert": Family(_BERT, _bert, _BERT_NAMES, _bert_ends, _EPSILON),
    **dict.fromkeys(
        ("roberta", "xlm-roberta", "camembert"), Family(_BERT, _bert, _BERT_NAMES, _roberta_ends, _EPSILON)
    ),
    "clip_text_model": Family(
        sizes(12, 512, 8, None, 2048, 49408, 77, rms_norm_eps=1e-5, hidden_act="quick_gelu"),
        lambda config, _: Layer(attention(config, **BIASED), plain_mlp(config)),
        _CLIP_TEXT_NAMES,
        _clip_ends,
        _EPSILON,
    ),
    "whisper": Family(
        _WHISPER,
        _whisper,
        _WHISPER_NAMES,
        _whisper_ends,
        _whisper_keys("decoder", "max_target_positions"),
        "whisper encoder",
    ),
    "whisper encoder": Family(
        _WHISPER | {"max_position_embeddings": 1500},
        _whisper_encoder,
        _WHISPER_NAMES,
        _whisper_encoder_ends,
        _whisper_keys("encoder", "max_source_positions"),
    ),
}
for _name, _defaults in {"t5": _T5, "mt5": _MT5, "umt5": _MT5}.items():
    _layers = {"num_hidden_layers": "num_decoder_layers num_layers"}
    FAMILIES[_name] = Family(_defaults, _t5_decoder, {}, _t5_ends, _T5_KEYS | _layers, f"{_name} encoder")
    FAMILIES[f"{_name} encoder"] = Family(
        _defaults, _t5_encoder, {}, _t5_encoder_ends, _T5_KEYS | {"num_hidden_layers": "num_layers"}
    )
