"""Each kind of vision tower, from a model's `vision_config` to its blocks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler.errors import LimitError
from compiler.files import MAX_SETTINGS_BYTES, read_json
from workloads.llm.blocks import Head, Layer, Mlp, Model, Norm, Rope, Tower
from workloads.llm.config import Config
from workloads.llm.families.common import activation, attention, mlp
from workloads.llm.families.encoders import BIASED, CLIP_NAMES, plain_mlp
from workloads.llm.quantisation import Quantisation
from workloads.parameters import MAX_LAYERS

_KEYS = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads", "hidden_size": "embed_dim"}
_QWEN_NAMES = {
    "layers": "blocks",
    "self_attn.qkv_proj": "attn.qkv",
    "self_attn.o_proj": "attn.proj",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
}
_QWEN_PREFIXES = ("model.visual.", "visual.")
_PREFIXES = tuple(
    f"{outer}{inner}" for outer in ("", "model.") for inner in ("vision_tower.vision_model.", "vision_tower.", "")
)
_INTERN_NAMES = CLIP_NAMES | {
    "layers": "encoder.layer",
    "self_attn": "attention",
    "o_proj": "projection_layer",
    "input_layernorm": "layernorm_before",
    "post_attention_layernorm": "layernorm_after",
}


def read_tower(outer: Config, model: Model, folder: Path | None) -> Tower | None:
    """None for a model without one, or with one of another kind."""
    kind = outer.text("model_type", "").removesuffix("_moe")
    if kind not in _TOWERS or not isinstance(raw := outer.values.get("vision_config"), Mapping):
        return None
    read, defaults = _TOWERS[kind]
    config = Config(raw, outer.source, defaults, _KEYS | {"rms_norm_eps": "layer_norm_eps"})
    if (count := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise LimitError(f"{outer.source}: its vision tower has {count} layers, past the limit of {MAX_LAYERS}.")

    def body(layer: Layer, names: Mapping[str, str], prefixes: tuple[str, ...], centred: bool = True) -> Model:
        norm = Norm(config.number("rms_norm_eps", 1e-6), centred)
        own = Model(
            "vision",
            (layer,) * count,
            config.count("hidden_size"),
            0,
            0,
            norm,
            Head("none"),
            model.dtype,
            Quantisation(),
        )
        return replace(own, spellings=tuple(names.items()), prefixes=prefixes, keeps_cache=False)

    return _as_prepared(read(config, outer, body), folder)


def _as_prepared(tower: Tower, folder: Path | None) -> Tower:
    """With the limits of the model's own preprocessor."""
    if not folder or not (file := folder / "preprocessor_config.json").is_file():
        return tower
    raw = read_json(file, MAX_SETTINGS_BYTES)
    config = Config(raw if isinstance(raw, Mapping) else {}, f"'{file}'")
    if tower.side:
        return replace(tower, most_tiles=config.count("max_patches", tower.most_tiles))
    size = config.section("size")
    least = config.positive("min_pixels", size.positive("shortest_edge", tower.pixels[0]))
    return replace(
        tower, pixels=(int(least), int(config.positive("max_pixels", size.positive("longest_edge", tower.pixels[1]))))
    )


def _numbers(config: Config, key: str) -> tuple[int, ...]:
    if not all(item.isdecimal() for item in config.items(key)):
        raise config.wrong(key, "a list of layers' numbers")
    return tuple(map(int, config.items(key)))


def _qwen(config: Config, body: Any, block: Mlp, names: Mapping[str, str], centred: bool = True) -> Tower:
    mixer = attention(config, causal=False, stored_fused=True, **BIASED)
    layer = Layer(replace(mixer, rope=Rope(mixer.head_dim, 1e4)), block)
    patch, merge = config.count("patch_size"), config.count("spatial_merge_size", 2)
    own = body(layer, _QWEN_NAMES | dict(names), _QWEN_PREFIXES, centred)
    pixels = 4 * (patch * merge) ** 2, 16384 * (patch * merge) ** 2
    return Tower("qwen2", own, patch, merge, pixels=pixels, frames=config.count("temporal_patch_size", 2))


def _qwen2(config: Config, outer: Config, body: Any) -> Tower:
    block = Mlp(int(config.count("hidden_size") * config.positive("mlp_ratio", 4)), activation(config), False, True)
    return _qwen(config, body, block, {"up_proj": "fc1", "down_proj": "fc2"})


def _qwen2_5(config: Config, outer: Config, body: Any) -> Tower:
    tower = _qwen(config, body, mlp(config, bias=True), {}, centred=False)
    if (window := config.count("window_size")) < tower.patch * tower.merge:
        raise config.wrong("window_size", "at least one token wide")
    return replace(tower, window=window, whole_layers=_numbers(config, "fullatt_block_indexes"))


def _qwen3(config: Config, outer: Config, body: Any) -> Tower:
    tower = _qwen(config, body, plain_mlp(config), {"up_proj": "linear_fc1", "down_proj": "linear_fc2"})
    return replace(
        tower,
        kind="qwen3",
        pixels=(16 * tower.pixels[0], tower.pixels[1]),
        tapped_layers=_numbers(config, "deepstack_visual_indexes"),
        learned_side=math.isqrt(config.count("num_position_embeddings")),
    )


def _side(config: Config, key: str) -> int:
    """One number, or two equal ones."""
    value = config.get(key)
    return Config({key: value[0]}, config.source).count(key) if isinstance(value, list) and value else config.count(key)


def _gemma3(config: Config, outer: Config, body: Any) -> Tower:
    layer = Layer(attention(config, causal=False, **BIASED), plain_mlp(config))
    patch, side = config.count("patch_size"), config.count("image_size")
    merge = max(1, side // patch // math.isqrt(outer.count("mm_tokens_per_image", 256)))
    return Tower("gemma3", replace(body(layer, CLIP_NAMES, _PREFIXES), final_norm="post_layernorm"), patch, merge, side)


def _internvl(config: Config, outer: Config, body: Any) -> Tower:
    is_normed, bias = (
        config.flag("use_qk_norm") or config.flag("qk_normalization"),
        config.flag("attention_bias", config.flag("qkv_bias")),
    )
    mixer = attention(config, causal=False, qk_norm="whole" if is_normed else "", **BIASED | {"qkv_bias": bias})
    own = body(
        Layer(mixer, plain_mlp(config), gains=("lambda_1", "lambda_2")),
        _INTERN_NAMES,
        _PREFIXES,
        config.text("norm_type", "layer_norm") == "layer_norm",
    )
    merge = max(1, round(1 / outer.positive("downsample_ratio", 0.5)))
    own = replace(own, final_norm="" if config.flag("use_mean_pooling", True) else "layernorm")
    return Tower(
        "internvl",
        own,
        _side(config, "patch_size"),
        merge,
        _side(config, "image_size"),
        outer.count("max_dynamic_patch", 12),
    )


def _sizes(layers: int, hidden: int, heads: int, width: int, patch: int, act: str, **others: Any) -> dict[str, Any]:
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "patch_size", "hidden_act")
    return dict(zip(keys, (layers, hidden, heads, width, patch, act))) | others


_QWEN3 = _sizes(27, 1152, 16, 4304, 16, "gelu_pytorch_tanh", num_position_embeddings=2304)
_INTERN = _sizes(24, 1024, 16, 4096, 14, "gelu", image_size=448)
_TOWERS: dict[str, tuple[Callable[[Config, Config, Any], Tower], dict[str, Any]]] = {
    "qwen2_vl": (_qwen2, _sizes(32, 1280, 16, 5120, 14, "quick_gelu")),
    "qwen2_5_vl": (
        _qwen2_5,
        _sizes(32, 3584, 16, 3420, 14, "silu", window_size=112, fullatt_block_indexes=[7, 15, 23, 31]),
    ),
    "qwen3_vl": (_qwen3, _QWEN3 | {"deepstack_visual_indexes": [8, 16, 24]}),
    "qwen3_5": (_qwen3, _QWEN3),
    "gemma3": (_gemma3, _sizes(12, 768, 12, 3072, 16, "gelu_pytorch_tanh", image_size=224)),
    "internvl": (_internvl, _INTERN),
    "internvl_chat": (_internvl, _INTERN),
}


def parameters_of_any_tower(tower: object) -> int:
    """Those of its blocks, which are nearly all."""
    if not isinstance(tower, Mapping):
        return 0

    def size(*keys: str) -> int:
        return next((tower[key] for key in keys if type(tower.get(key)) is int), 0)

    hidden = size("embed_dim", "hidden_size")
    return size("depth", "num_hidden_layers") * hidden * (4 * hidden + 2 * (size("intermediate_size") or 4 * hidden))
