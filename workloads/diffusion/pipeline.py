"""A diffusers folder, or one of its parts, as stages: the text's encoders, the denoiser and the decoder."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from compiler.errors import LimitError, OptionError
from compiler.frontends.builder import Handle
from compiler.ir import DType, Graph, ceil_div
from compiler.ir.ranks import Parallelism, Shard
from workloads.diffusion import DIFFUSION_PARAMETERS, USUAL_JOBS, transformers, vae
from workloads.diffusion.checks import check_heads, latent_of
from workloads.diffusion.fallback import traced_decoder, traced_denoiser
from workloads.diffusion.parts import Grid, Part, Work
from workloads.diffusion.text import text_stage
from workloads.diffusion.writer import MediaWriter
from workloads.llm.config import Config
from workloads.llm.decoder import folder_name
from workloads.llm.quantisation import read_quantisation
from workloads.llm.step import MAX_TOKENS
from workloads.parameters import resolve
from workloads.staged import Staged, StageGraphs, chosen_kinds

_KINDS = {"text": ("text_encoder",), "denoiser": ("transformer", "unet"), "vae": ("vae",)}
"""By how the names of their parts start."""
_FIRST_FRAMES = 3
"""Of a video that is decoded frame by frame, so many latent ones are simulated together."""
_USUAL_COMPRESSION = 8
_READS_A_PICTURE = re.compile("ImageToVideo|VideoToVideo|Img2Img|Inpaint|Edit|Kontext|Fill")


@dataclass
class _Pipeline:
    """Its parts by kind; None for one that the index lists and the folder lacks."""

    parts: dict[str, dict[str, Part | None]]
    index: Mapping[str, Any]

    def first(self, kind: str) -> Part | None:
        return next(filter(None, self.parts[kind].values()), None)


def diffusion_stages(file: Path, params: Mapping[str, Any], layout: Parallelism) -> Staged:
    pipeline = _read(file)
    denoiser = pipeline.first("denoiser")
    family = _built(denoiser, transformers.FAMILIES)
    compression = _compression(pipeline)
    values = resolve(f"'{file}'", _defaults(denoiser, family, compression), params)
    _check(values, layout)
    patch = family.patch(denoiser.config(family.defaults)) if denoiser and family else (1, 1, 1)
    work = Work(values["batch"], latent_of(values, compression, patch), values["text_len"], DType(values["dtype"]))
    if work.batch * math.prod(work.latent) > MAX_TOKENS * math.prod(patch):
        raise LimitError(f"A pass is limited to {MAX_TOKENS:,} tokens. Lower the size, the frames or the batch.")
    staged = Staged(folder_name(file.absolute().parent), work.batch, diffuses=True)
    for kind in chosen_kinds(values["stages"], _KINDS):
        staged.uncounted += [name for name, part in pipeline.parts[kind].items() if not part]
        if kind == "vae" and _READS_A_PICTURE.search(str(pipeline.index.get("_class_name"))):
            staged.uncounted.append("the encoding of the given picture")
        for part in filter(None, pipeline.parts[kind].values()):
            if kind == "denoiser":
                staged.stages.append(_denoising(part, pipeline, work, values, layout))
            elif kind == "vae":
                staged.stages += _decoding(part, work, values, layout)
            elif stage := text_stage(part, work, family.clip_tokens if family else 0, layout):
                staged.stages.append(stage._replace(repeats=2 / layout.cfg if values["guidance"] else 1))
            else:
                staged.uncounted.append(part.name)
    if not staged.stages:
        raise OptionError(f"'{file}' has no config for stages={values['stages']}.")
    return staged


def _read(file: Path) -> _Pipeline:
    given = Part.read(file.absolute().parent.name, file)
    if not given.kind.endswith("Pipeline"):
        kind = "vae" if given.kind.startswith(("Autoencoder", "VQ")) else "denoiser"
        part = replace(given, name="vae" if kind == "vae" else "unet" if "UNet" in given.kind else "transformer")
        return _Pipeline({own: {part.name: part} if own == kind else {} for own in _KINDS}, {})
    listed = sorted(
        name for name, own in given.raw.items() if isinstance(own, list) and any(own) and name.isidentifier()
    )

    def part_of(name: str) -> Part | None:
        return Part.read(name, path) if (path := file.parent / name / "config.json").is_file() else None

    parts = {
        kind: {name: part_of(name) for name in listed if name.startswith(starts)} for kind, starts in _KINDS.items()
    }
    parts["denoiser"] |= {name: None for name in listed if name.startswith(("controlnet", "image_encoder", "prior"))}
    return _Pipeline(parts, given.raw)


def _built(part: Part | None, families: Mapping[str, Any]) -> Any:
    """Its family, unless only diffusers can build it."""
    family = families.get(part.kind) if part else None
    return None if not part or not family or any(part.raw.get(key) for key in family.unbuilt) else family


def _compression(pipeline: _Pipeline) -> Grid:
    """From pixels to latents."""
    part, denoiser = pipeline.first("vae"), pipeline.first("denoiser")
    if part and (known := vae.FAMILIES.get(part.kind)):
        return known.compression(part.config(known.defaults))
    is_video = denoiser is not None and "3D" in denoiser.kind
    if not part:
        return 4 if is_video else 1, _USUAL_COMPRESSION, _USUAL_COMPRESSION
    config = part.config()
    blocks = config.items("block_out_channels") or config.items("decoder_block_out_channels")
    space = 2 ** (len(blocks) - 1) * config.count("patch_size", 1) if blocks else _USUAL_COMPRESSION
    space = config.count("spatial_compression_ratio", space)
    return config.count("temporal_compression_ratio", 4 if is_video else 1), space, space


def _defaults(denoiser: Part | None, family: transformers.Family | None, compression: Grid) -> dict[str, Any]:
    if denoiser and family:
        return DIFFUSION_PARAMETERS | USUAL_JOBS[denoiser.kind]
    config = denoiser.config() if denoiser else Config({}, "")
    side = config.values.get("sample_size")
    side = side if type(side) is int and side > 0 else 64
    height, width = (config.count(key, side) * compression[1] for key in ("sample_height", "sample_width"))
    frames = config.count("sample_frames", 1 + 12 * compression[0]) if compression[0] > 1 else 1
    return DIFFUSION_PARAMETERS | {"height": height, "width": width, "frames": frames, "dtype": "fp16"}


def _check(values: Mapping[str, Any], layout: Parallelism) -> None:
    if values["dtype"] not in ("fp16", "bf16", "fp32"):
        raise OptionError(f"dtype is fp16, bf16 or fp32, not {values['dtype']}; quantise the denoiser with quant=.")
    if values["skipped_share"] >= 1:
        raise OptionError("skipped_share is the share of the steps that a cache skips, so it must be below 1.")
    if layout.pp > 1 or layout.ep:
        raise OptionError("A diffusion model takes --tp, --ulysses-degree, --ring-degree, --cfg-parallel and --dp.")
    if layout.cfg > 1 and not values["guidance"]:
        raise OptionError("--cfg-parallel needs two passes a step. Add --param guidance=true, or leave it out.")


def _written(part: Part, work: Work, write: Callable[[MediaWriter], Handle], shard: Shard, folded: bool) -> Graph:
    writer = MediaWriter.of(part, work, shard, folded)
    with writer.builder, writer.builder.scope(part.name):
        writer.builder.output(sample=write(writer))
    return writer.finish()


def _denoising(
    part: Part, pipeline: _Pipeline, work: Work, values: Mapping[str, Any], layout: Parallelism
) -> StageGraphs:
    """Of two denoisers, each is taken to do half of the steps. They are equal, so that only moves the labels."""
    family, config = _built(part, transformers.FAMILIES), part.config()
    passes = 1 + values["guidance"]
    together = passes if layout.cfg > 1 or not family or family.batches_guidance else 1
    denoisers = sum(map(bool, pipeline.parts["denoiser"].values()))
    repeats = values["steps"] * (1 - values["skipped_share"]) * passes / together / denoisers
    quantisation = read_quantisation(part.raw, config.source, part.file.parent, values["quant"], "none")
    quantisation.check(work.dtype)
    work = work._replace(batch=together * work.batch, quantisation=quantisation, pads_heads=values["pad_heads"])
    if not family:
        return StageGraphs(part.name, "denoiser", repeats, layout, traced_denoiser(part, work, layout))
    config = part.config(family.defaults)
    check_heads(config, work, family.patch(config), layout)
    graph_of = partial(_written, part, work, lambda writer: family.write(writer, config))
    return StageGraphs(part.name, "denoiser", repeats, layout, graph_of)


def _decoding(part: Part, work: Work, values: Mapping[str, Any], layout: Parallelism) -> Iterator[StageGraphs]:
    """One whole tile is simulated. Smaller ones at the edges count by their share of its latents."""
    family, alone = _built(part, vae.FAMILIES), Parallelism()
    if not family:
        if values["tiled_vae"] or values["parallel_vae"]:
            raise OptionError(f"npusim builds {part.kind} through diffusers, and so without tiles.")
        yield StageGraphs(part.name, "vae", 1, alone, traced_decoder(part, work))
        return
    config, tile, repeats = part.config(family.defaults), work.latent, 1.0
    if values["tiled_vae"] or values["parallel_vae"]:
        extents = list(map(_extents, work.latent, *family.tiles(config)))
        tile, count = (extents[0][0], extents[1][0], extents[2][0]), math.prod(map(len, extents))
        repeats = math.prod(map(sum, extents)) / math.prod(tile)
        repeats = min(repeats, ceil_div(count, layout.chips // layout.dp)) if values["parallel_vae"] else repeats

    def stage(name: str, frames: int, times: float, continues: bool) -> StageGraphs:
        own = work._replace(latent=(frames, *tile[1:]))
        graph_of = partial(
            _written, replace(part, name=name), own, lambda writer: family.write(writer, config, continues)
        )
        return StageGraphs(name, "vae", times, alone, graph_of)

    first = min(tile[0], _FIRST_FRAMES) if family.frame_by_frame else tile[0]
    yield stage(part.name, first, repeats, False)
    if first < tile[0]:
        yield stage(f"{part.name}/later", 1, repeats * (tile[0] - first), True)


def _extents(whole: int, size: int, stride: int) -> list[int]:
    """Those of the tiles along one axis."""
    return [whole] if whole <= size else [min(size, whole - start) for start in range(0, whole, stride)]
