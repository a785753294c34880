"""Each family of diffusion transformers that is built without torch. Inputs have diffusers' names."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from compiler.frontends.builder import Handle, apply
from workloads.diffusion.attention import (
    Heads,
    all_tokens,
    attended,
    grid_places,
    heads_of,
    joint_attention,
    normed_across_heads,
    own_tokens,
    rotated,
    waves_of,
)
from workloads.diffusion.blocks import QKV, Blocks
from workloads.diffusion.parts import Grid, layer_count, sizes
from workloads.diffusion.writer import EPSILON, MediaWriter, modulated, unpatched
from workloads.llm.blocks import Norm
from workloads.llm.config import Config
from workloads.llm.weights import SMALL

_STEP = (0.0, 1000.0)
_SHARE = (0.0, 1.0)


class Family(NamedTuple):
    write: Callable[[MediaWriter, Config], Handle]
    defaults: Mapping[str, Any]
    """Those of its class in diffusers."""
    patch: Callable[[Config], Grid]
    batches_guidance: bool = False
    """Both passes are one batch."""
    clip_tokens: int = 0
    """So many of the text's tokens come from CLIP, and the rest from its main encoder."""
    unbuilt: tuple[str, ...] = ()
    """Keys of variants that are left to diffusers."""


def _hidden(config: Config) -> int:
    return config.count("num_attention_heads") * config.count("attention_head_dim")


def _rope_widths(config: Config, key: str) -> list[int]:
    widths = sizes(config, key, 3)
    if sum(widths) != config.count("attention_head_dim") or any(width % 2 for width in widths):
        raise config.wrong(key, "even sizes that add up to attention_head_dim")
    return widths


def _blocks(writer: MediaWriter, config: Config, condition: Handle, tokens: int, **more: Any) -> Blocks:
    width = int(_hidden(config) * config.positive("mlp_ratio", 4))
    return Blocks(writer, apply("Silu", condition), tokens, config.count("attention_head_dim"), width, **more)


def _condition(writer: MediaWriter, config: Config, time: Handle, guidance_gain: float = 1) -> Handle:
    """From the time, the pooled text, and the strength of guidance if the model has learnt that."""
    hidden, pooled = _hidden(config), writer.given("pooled_projections", (config.count("pooled_projection_dim"),))
    with writer.builder.scope("time_text_embed"):
        y = writer.time_embedding(time, "timestep_embedder", hidden) + writer.embedded(pooled, "text_embedder", hidden)
        if config.flag("guidance_embeds"):
            y = y + writer.time_embedding(
                writer.given("guidance", (), _SHARE) * guidance_gain, "guidance_embedder", hidden
            )
        return y


def _text(writer: MediaWriter, config: Config, key: str) -> Handle:
    return writer.given("encoder_hidden_states", (writer.work.text_len, config.count(key)))


def _flux(writer: MediaWriter, config: Config) -> Handle:
    hidden, channels, (_, height, width) = _hidden(config), config.count("in_channels"), writer.work.latent
    places = grid_places((1, height // 2, width // 2))
    x = writer.dense(own_tokens(writer, writer.given("hidden_states", (len(places), channels))), "x_embedder", hidden)
    text = writer.dense(_text(writer, config, "joint_attention_dim"), "context_embedder", hidden)
    condition = _condition(writer, config, writer.given("timestep", (), _SHARE) * 1000, 1000)
    waves = waves_of(writer, places, _rope_widths(config, "axes_dims_rope"), 1e4)
    blocks = _blocks(writer, config, condition, len(places), waves=waves)
    x = blocks.double_then_single(x, text, layer_count(config), layer_count(config, "num_single_layers", 0))
    return blocks.result(x, config.count("patch_size") ** 2 * config.count("out_channels", channels))


def _qwen_image(writer: MediaWriter, config: Config) -> Handle:
    """Positions count from the picture's centre, and the text lies on the diagonal past its corner."""
    hidden, extent = _hidden(config), np.array([1, *(size // 2 for size in writer.work.latent[1:])])
    places, widths = (
        grid_places(extent.tolist()) - [0, *(extent - extent // 2)[1:]],
        _rope_widths(config, "axes_dims_rope"),
    )
    words = np.repeat(max(extent[1:] // 2) + np.arange(writer.work.text_len)[:, None], 3, 1)
    x = own_tokens(writer, writer.given("hidden_states", (len(places), config.count("in_channels"))))
    x = writer.dense(x, "img_in", hidden)
    text = writer.dense(writer.norm(_text(writer, config, "joint_attention_dim"), "txt_norm"), "txt_in", hidden)
    time = writer.given("timestep", (), _SHARE) * 1000
    condition = writer.time_embedding(time, "time_text_embed.timestep_embedder", hidden)
    waves = {"waves": waves_of(writer, places, widths, 1e4), "text_waves": waves_of(writer, words, widths, 1e4, False)}
    blocks = _blocks(
        writer, config, condition, len(places), names=("img_mod.1", "txt_mod.1", "img_mlp", "txt_mlp"), **waves
    )
    for _ in writer.blocks("transformer_blocks", count := layer_count(config), range(count - 1)):
        x, text = blocks.double(x, text)
    writer.builder.output(text=text)  # diffusers computes it, though nothing reads it
    return blocks.result(x, config.count("patch_size") ** 2 * config.count("out_channels"))


def _sd3(writer: MediaWriter, config: Config) -> Handle:
    hidden, extent, patch = _hidden(config), writer.work.latent[1:], (config.count("patch_size"),) * 2
    x = writer.patches(
        writer.given("hidden_states", (config.count("in_channels"), *extent)), "pos_embed.proj", hidden, patch
    )
    most, (rows, columns) = config.count("pos_embed_max_size"), (size // patch[0] for size in extent)
    if max(rows, columns) > most:
        raise config.wrong("pos_embed_max_size", f"{max(rows, columns)} or more for a picture of this size")
    table = writer.hold("pos_embed.table", writer.weights.buffer("pos_embed.pos_embed", (most * most, hidden), SMALL))
    table = table.reshape(most, most, hidden)
    x = x + table[(most - rows) // 2 :][:rows, (most - columns) // 2 :][:, :columns].reshape(1, -1, hidden)
    text = writer.dense(_text(writer, config, "joint_attention_dim"), "context_embedder", hidden)
    condition = _condition(writer, config, writer.given("timestep", (), _STEP))
    normalises = bool(config.choice("qk_norm", ("", "rms_norm"), ""))
    blocks, x = _blocks(writer, config, condition, rows * columns, normalises=normalises), own_tokens(writer, x)
    count, twice = (
        layer_count(config),
        {int(item) for item in config.items("dual_attention_layers") if item.isdecimal()},
    )
    for index in writer.blocks("transformer_blocks", count, range(max(twice, default=-1) + 1, count - 1)):
        x, text = blocks.double(x, text, index == count - 1, index in twice)
    return unpatched(blocks.result(x, math.prod(patch) * config.count("out_channels")), extent, patch, True)


def _hunyuan_patch(config: Config) -> Grid:
    return config.count("patch_size_t"), config.count("patch_size"), config.count("patch_size")


def _hunyuan(writer: MediaWriter, config: Config) -> Handle:
    hidden, extent, patch = _hidden(config), writer.work.latent, _hunyuan_patch(config)
    x = writer.given("hidden_states", (config.count("in_channels"), *extent))
    x, time = (
        own_tokens(writer, writer.patches(x, "x_embedder.proj", hidden, patch)),
        writer.given("timestep", (), _STEP),
    )
    with writer.builder.scope("context_embedder"):
        text = _refined(writer, config, _text(writer, config, "text_embed_dim"), time)
    places = grid_places([whole // each for whole, each in zip(extent, patch)])
    waves = waves_of(writer, places, _rope_widths(config, "rope_axes_dim"), config.positive("rope_theta"))
    blocks = _blocks(writer, config, _condition(writer, config, time), len(places), waves=waves)
    x = blocks.double_then_single(x, text, layer_count(config), layer_count(config, "num_single_layers", 0))
    return unpatched(blocks.result(x, math.prod(patch) * config.count("out_channels")), extent, patch, False)


def _refined(writer: MediaWriter, config: Config, text: Handle, time: Handle) -> Handle:
    """The text's tokens attend to each other, gated by their mean and the time."""
    hidden, norm = _hidden(config), Norm(EPSILON, centred=True)
    with writer.builder.scope("time_text_embed"):
        pooled = writer.embedded(apply("ReduceMean", text, axes=1), "text_embedder", hidden)
        condition = apply("Silu", writer.time_embedding(time, "timestep_embedder", hidden) + pooled)
    x = writer.dense(text, "proj_in", hidden)
    for _ in writer.blocks("token_refiner.refiner_blocks", layer_count(config, "num_refiner_layers", 0)):
        gates, rows = writer.modulations(condition, "norm_out.linear", 2), writer.norm(x, "norm1", norm)
        with writer.builder.scope("attn"):
            y = attended(*heads_of(writer, rows, QKV, config.count("attention_head_dim")))
            x = x + gates[0] * writer.joined(y, "to_out.0", hidden)
        x = x + gates[1] * writer.mlp(writer.norm(x, "norm2", norm), "ff", 4 * hidden, "silu")
    return x


def _wan_patch(config: Config) -> Grid:
    frames, height, width = sizes(config, "patch_size", 3)
    return frames, height, width


def _wan(writer: MediaWriter, config: Config) -> Handle:
    hidden, size, extent, patch = (
        _hidden(config),
        config.count("attention_head_dim"),
        writer.work.latent,
        _wan_patch(config),
    )
    epsilon, places = config.positive("eps"), grid_places([whole // each for whole, each in zip(extent, patch)])
    x = writer.given("hidden_states", (config.count("in_channels"), *extent))
    x = own_tokens(writer, writer.patches(x, "patch_embedding", hidden, patch))
    waves = waves_of(writer, places, [size - 4 * (size // 6), *[2 * (size // 6)] * 2], 1e4)
    with writer.builder.scope("condition_embedder"):
        time = writer.time_embedding(
            writer.given("timestep", (), _STEP), "time_embedder", hidden, config.count("freq_dim")
        )
        steering = writer.dense(apply("Silu", time), "time_proj", 6 * hidden).reshape(-1, 6, hidden)
        text = writer.embedded(_text(writer, config, "text_dim"), "text_embedder", hidden, "gelu_tanh")

    def heads(queries: Handle, others: Handle) -> Heads:
        q, k, v = (writer.columns(rows, name, hidden) for rows, name in zip((queries, others, others), QKV))
        q, k = normed_across_heads(writer, q, "norm_q", epsilon), normed_across_heads(writer, k, "norm_k", epsilon)
        return Heads(*(rows.reshape(*rows.shape[:2], -1, size) for rows in (q, k, v)))

    for _ in writer.blocks("blocks", count := layer_count(config), range(count)):
        own = apply("Split", steering + writer.tensor("scale_shift_table", (1, 6, hidden)), axis=1, sizes=[1] * 6)
        with writer.builder.scope("attn1"):
            q, k, v = heads(rows := modulated(x, own[:2], epsilon), rows)
            (y,) = joint_attention(writer, Heads(rotated(q, waves), rotated(k, waves), v), len(places))
            x = x + own[2] * writer.joined(y, "to_out.0", hidden)
        rows = writer.norm(x, "norm2", Norm(epsilon, centred=True)) if config.flag("cross_attn_norm") else x
        with writer.builder.scope("attn2"):
            x = x + writer.joined(attended(*heads(rows, text)), "to_out.0", hidden)
        x = x + own[5] * writer.mlp(modulated(x, own[3:5], epsilon), "ffn", config.count("ffn_dim"))
    last = apply(
        "Split", time[:, None] + writer.tensor("scale_shift_table", (1, 2, hidden), SMALL), axis=1, sizes=[1, 1]
    )
    y = writer.dense(modulated(x, last, epsilon), "proj_out", math.prod(patch) * config.count("out_channels"))
    return unpatched(all_tokens(writer, y, len(places)), extent, patch, True)


_LARGE = {"num_attention_heads": 24, "attention_head_dim": 128}
_PACKED = _LARGE | {"in_channels": 64, "axes_dims_rope": [16, 56, 56]}
_CHANNELS = {"in_channels": 16, "out_channels": 16}
_FLUX = {"num_layers": 19, "num_single_layers": 38, "joint_attention_dim": 4096, "pooled_projection_dim": 768}
_SD3 = {"num_layers": 18, "num_attention_heads": 18, "attention_head_dim": 64, "joint_attention_dim": 4096}
_HUNYUAN = {"num_layers": 20, "num_single_layers": 40, "num_refiner_layers": 2, "patch_size": 2, "patch_size_t": 1}
_HUNYUAN_TEXT = {"guidance_embeds": True, "text_embed_dim": 4096, "pooled_projection_dim": 768}
_WAN = {"num_layers": 40, "num_attention_heads": 40, "attention_head_dim": 128, "ffn_dim": 13824, "text_dim": 4096}

FAMILIES = {
    "FluxTransformer2DModel": Family(
        _flux,
        _PACKED | _FLUX | {"patch_size": 1},
        lambda _: (1, 2, 2),
    ),
    "QwenImageTransformer2DModel": Family(
        _qwen_image,
        _PACKED | {"num_layers": 60, "joint_attention_dim": 3584, "out_channels": 16, "patch_size": 2},
        lambda _: (1, 2, 2),
        unbuilt=("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope"),
    ),
    "SD3Transformer2DModel": Family(
        _sd3,
        _CHANNELS | _SD3 | {"patch_size": 2, "pooled_projection_dim": 2048, "pos_embed_max_size": 96},
        lambda config: (1, config.count("patch_size"), config.count("patch_size")),
        batches_guidance=True,
        clip_tokens=77,
    ),
    "HunyuanVideoTransformer3DModel": Family(
        _hunyuan,
        _LARGE | _CHANNELS | _HUNYUAN | _HUNYUAN_TEXT | {"rope_theta": 256, "rope_axes_dim": [16, 56, 56]},
        _hunyuan_patch,
        unbuilt=("image_condition_type",),
    ),
    "WanTransformer3DModel": Family(
        _wan,
        _CHANNELS | _WAN | {"patch_size": [1, 2, 2], "freq_dim": 256, "cross_attn_norm": True, "eps": 1e-6},
        _wan_patch,
        unbuilt=("image_dim", "added_kv_proj_dim"),
    ),
}
