"""The decoders that turn latents into pixels. Tensors are [batch, channels, ...], with or without an axis of frames."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from compiler.frontends.builder import Handle, apply
from workloads.diffusion.attention import attended
from workloads.diffusion.blocks import QKV
from workloads.diffusion.parts import Grid, layer_count, sizes
from workloads.diffusion.writer import EPSILON, MediaWriter
from workloads.layers import spread
from workloads.llm.config import Config

_GAINS = (0.8, 1.2)


class Tiles(NamedTuple):
    """In latents."""

    size: Grid
    stride: Grid


class Family(NamedTuple):
    write: Callable[[MediaWriter, Config, bool], Handle]
    """Its last argument says whether earlier frames were decoded before."""
    defaults: Mapping[str, Any]
    compression: Callable[[Config], Grid]
    tiles: Callable[[Config], Tiles]
    frame_by_frame: bool = False
    unbuilt: tuple[str, ...] = ()


def _conv(
    writer: MediaWriter, x: Handle, name: str, channels: int, kernel: tuple[int, ...], edges: bool = False
) -> Handle:
    """It keeps the size. Along frames it sees only earlier ones. With `edges`, they are repeated in place of zeros."""
    before, after = [size // 2 for size in kernel], [size // 2 for size in kernel]
    if len(kernel) == 3:
        before[0], after[0] = kernel[0] - 1, 0
    with writer.builder.scope(name):
        weight = writer.tensor("weight", (channels, x.shape[1], *kernel), spread(x.shape[1] * math.prod(kernel)))
        if edges and any(before):
            x = apply("Pad", x, pads=(0, 0, *before, 0, 0, *after), mode="edge")
        return apply("Conv", x, weight, writer.tensor("bias", (channels,)), pads=() if edges else (*before, *after))


def _doubled(x: Handle, axes: int) -> Handle:
    """Along so many of its last axes."""
    return apply(
        "Resize",
        x,
        sizes=(*x.shape[:-axes], *(2 * size for size in x.shape[-axes:])),
        coordinates="asymmetric",
        rounding="floor",
    )


class _Grouped(NamedTuple):
    """The layers of the decoders that have group norms: one for pictures, and HunyuanVideo's for video."""

    writer: MediaWriter
    config: Config
    is_video: bool

    def conv(self, x: Handle, name: str, channels: int, size: int = 3) -> Handle:
        if self.is_video:
            return _conv(self.writer, x, f"{name}.conv", channels, (size,) * 3, edges=True)
        return _conv(self.writer, x, name, channels, (size,) * 2)

    def norm(self, x: Handle, name: str) -> Handle:
        with self.writer.builder.scope(name):
            vectors = self.writer.tensor("weight", x.shape[1:2], _GAINS), self.writer.tensor("bias", x.shape[1:2])
            return apply("GroupNorm", x, *vectors, groups=self.config.count("norm_num_groups"), epsilon=EPSILON)

    def residual(self, x: Handle, name: str, channels: int) -> Handle:
        with self.writer.builder.scope(name):
            y = self.conv(apply("Silu", self.norm(x, "norm1")), "conv1", channels)
            y = self.conv(apply("Silu", self.norm(y, "norm2")), "conv2", channels)
            return y + (x if x.shape[1] == channels else self.conv(x, "conv_shortcut", channels, 1))

    def attention(self, x: Handle) -> Handle:
        """One head over all places. In video, a frame sees no later one."""
        writer, (batch, channels) = self.writer, x.shape[:2]
        rows = self.norm(x, "group_norm").reshape(batch, channels, -1).permute(0, 2, 1)
        operands = [writer.dense(rows, name, channels)[:, :, None] for name in QKV]
        if self.is_video and x.shape[2] > 1:
            frame = writer.builder.const(np.repeat(np.arange(x.shape[2], dtype=np.float32), math.prod(x.shape[3:])))
            operands.append((frame[:, None] >= frame)[None, None])
        y = apply("Attention", *operands, layout="BSND").reshape(batch, -1, channels)
        return x + writer.dense(y, "to_out.0", channels).permute(0, 2, 1).reshape(x.shape)

    def upsampled(self, x: Handle, in_space: bool, in_time: bool) -> Handle:
        """The first frame stays one."""
        if in_time and x.shape[2] > 1:
            first, later = apply("Split", x, axis=2, sizes=[1, x.shape[2] - 1])
            later = apply("Concat", later[:, :, :, None], later[:, :, :, None], axis=3).reshape(
                *x.shape[:2], -1, *x.shape[3:]
            )
            x = apply("Concat", first, later, axis=2)
        return self.conv(_doubled(x, 2) if in_space else x, "upsamplers.0.conv", x.shape[1])

    def decoder(self, x: Handle) -> Handle:
        widths, scope = sizes(self.config, "block_out_channels")[::-1], self.writer.builder.scope
        in_time, in_space, _ = (size.bit_length() - 1 for size in _compression(self.config, self.is_video))
        with scope("decoder"):
            x = self.residual(self.conv(x, "conv_in", widths[0]), "mid_block.resnets.0", widths[0])
            with scope("mid_block.attentions.0"):
                x = self.attention(x) if self.config.flag("mid_block_add_attention", True) else x
            x = self.residual(x, "mid_block.resnets.1", widths[0])
            for index in self.writer.blocks("up_blocks", len(widths)):
                for number in range(1 + layer_count(self.config, "layers_per_block")):
                    x = self.residual(x, f"resnets.{number}", widths[index])
                doubles = index < in_space, len(widths) - 1 - in_time <= index < len(widths) - 1
                x = self.upsampled(x, *doubles) if any(doubles) else x
            return self.conv(
                apply("Silu", self.norm(x, "conv_norm_out")), "conv_out", self.config.count("out_channels")
            )


def _compression(config: Config, is_video: bool) -> Grid:
    if is_video:
        space = config.count("spatial_compression_ratio")
        return config.count("temporal_compression_ratio"), space, space
    space = 2 ** (len(sizes(config, "block_out_channels")) - 1)
    return 1, space, space


def _of_pictures(writer: MediaWriter, config: Config, _: bool) -> Handle:
    x = writer.given("latents", (config.count("latent_channels"), *writer.work.latent[1:]))
    x = _conv(writer, x, "post_quant_conv", x.shape[1], (1, 1)) if config.flag("use_post_quant_conv", True) else x
    return _Grouped(writer, config, False).decoder(x)


def _hunyuan(writer: MediaWriter, config: Config, _: bool) -> Handle:
    x = writer.given("latents", (config.count("latent_channels"), *writer.work.latent))
    return _Grouped(writer, config, True).decoder(_conv(writer, x, "post_quant_conv", x.shape[1], (1, 1, 1)))


def _by_frame(x: Handle, function: Callable[[Handle], Handle]) -> Handle:
    batch, channels, frames, *plane = x.shape
    y = function(
        x.permute(0, 2, 1, 3, 4).reshape(-1, channels, *plane) if frames > 1 else x.reshape(batch, channels, *plane)
    )
    return y.reshape(batch, frames, *y.shape[1:]).permute(0, 2, 1, 3, 4) if frames > 1 else y[:, :, None]


def _wan_norm(writer: MediaWriter, x: Handle, name: str) -> Handle:
    """An RMS norm along the channels."""
    with writer.builder.scope(name):
        squares = apply("ReduceMean", apply("Square", x.to("fp32")), axes=1, keepdims=True)
        gain = writer.tensor("gamma", (x.shape[1], *[1] * (x.rank - 2)), _GAINS)
        return (x.to("fp32") * apply("Rsqrt", squares + 1e-24)).to(x.dtype) * gain


def _wan_residual(writer: MediaWriter, x: Handle, name: str, channels: int) -> Handle:
    with writer.builder.scope(name):
        y = _conv(writer, apply("Silu", _wan_norm(writer, x, "norm1")), "conv1", channels, (3, 3, 3))
        y = _conv(writer, apply("Silu", _wan_norm(writer, y, "norm2")), "conv2", channels, (3, 3, 3))
        return y + (x if x.shape[1] == channels else _conv(writer, x, "conv_shortcut", channels, (1, 1, 1)))


def _wan_attention(writer: MediaWriter, x: Handle) -> Handle:
    frames, channels = x.shape[:2]
    rows = _conv(writer, _wan_norm(writer, x, "norm"), "to_qkv", 3 * channels, (1, 1)).reshape(frames, 3 * channels, -1)
    y = attended(*apply("Split", rows.permute(0, 2, 1)[:, :, None], axis=3, sizes=[channels] * 3))
    return x + _conv(writer, y.permute(0, 2, 1).reshape(x.shape), "proj", channels, (1, 1))


def _wan_twice_the_frames(writer: MediaWriter, x: Handle, continues: bool) -> Handle:
    """A video's first frame stays one."""
    batch, channels, frames, *plane = x.shape
    if frames == 1 and not continues:
        return x
    y = _conv(writer, x if continues else x[:, :, 1:], "time_conv", 2 * channels, (3, 1, 1))
    y = y.reshape(batch, 2, channels, -1, math.prod(plane)).permute(0, 2, 3, 1, 4).reshape(batch, channels, -1, *plane)
    return y if continues else apply("Concat", x[:, :, :1], y, axis=2)


def _wan(writer: MediaWriter, config: Config, continues: bool) -> Handle:
    base, scope = config.count("decoder_base_dim", config.count("base_dim")), writer.builder.scope
    widths, in_time = (
        [base * times for times in sizes(config, "dim_mult")[::-1]],
        config.items("temperal_downsample")[::-1],
    )
    x = writer.given("latents", (config.count("z_dim"), *writer.work.latent))
    x = _conv(writer, x, "post_quant_conv", x.shape[1], (1, 1, 1))
    with scope("decoder"):
        x = _wan_residual(writer, _conv(writer, x, "conv_in", widths[0], (3, 3, 3)), "mid_block.resnets.0", widths[0])
        with scope("mid_block.attentions.0"):
            x = _by_frame(x, lambda frames: _wan_attention(writer, frames))
        x = _wan_residual(writer, x, "mid_block.resnets.1", widths[0])
        for index in writer.blocks("up_blocks", len(widths)):
            for number in range(1 + layer_count(config, "num_res_blocks")):
                x = _wan_residual(writer, x, f"resnets.{number}", widths[index])
            if index < len(widths) - 1:
                with scope("upsamplers.0"):
                    x = _wan_twice_the_frames(writer, x, continues) if in_time[index : index + 1] == ["true"] else x
                    x = _by_frame(
                        x, lambda own: _conv(writer, _doubled(own, 2), "resample.1", own.shape[1] // 2, (3, 3))
                    )
        x = _conv(
            writer, apply("Silu", _wan_norm(writer, x, "norm_out")), "conv_out", config.count("out_channels"), (3, 3, 3)
        )
        return apply("Clip", x, min=-1.0, max=1.0)


def _wan_compression(config: Config) -> Grid:
    space = 2 ** (len(sizes(config, "dim_mult")) - 1) * config.count("patch_size", 1)
    return 2 ** config.items("temperal_downsample").count("true"), space, space


def _picture_tiles(config: Config) -> Tiles:
    size = max(4, config.count("sample_size", 512) // _compression(config, False)[1])
    return Tiles((1, size, size), (1, 3 * size // 4, 3 * size // 4))


_GROUPED = {"out_channels": 3, "norm_num_groups": 32}
_HUNYUAN = {"latent_channels": 16, "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
_WAN = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "out_channels": 3}
_OF_WAN = Family(
    _wan,
    _WAN | {"temperal_downsample": [False, True, True]},
    _wan_compression,
    lambda _: Tiles((2**20, 32, 32), (2**20, 24, 24)),
    frame_by_frame=True,
    unbuilt=("is_residual", "patch_size", "attn_scales"),
)
FAMILIES = {
    "AutoencoderKL": Family(
        _of_pictures,
        _GROUPED | {"latent_channels": 4, "block_out_channels": [64], "layers_per_block": 1},
        lambda config: _compression(config, False),
        _picture_tiles,
    ),
    "AutoencoderKLHunyuanVideo": Family(
        _hunyuan,
        _GROUPED | _HUNYUAN | {"spatial_compression_ratio": 8, "temporal_compression_ratio": 4},
        lambda config: _compression(config, True),
        lambda _: Tiles((17, 32, 32), (12, 24, 24)),
    ),
    "AutoencoderKLWan": _OF_WAN,
    "AutoencoderKLQwenImage": _OF_WAN,
}
