"""Exporting one pass of a diffusers model. Its inputs follow from its `forward` and config, or are found by trying."""

import inspect
import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any
from warnings import catch_warnings

import diffusers
import torch
from diffusers.utils import logging

from compiler.errors import Error, LimitError, UnsupportedError
from compiler.frontends.torch import load
from compiler.ir import Graph
from workloads.diffusion.parts import Part, Work
from workloads.parameters import MAX_LAYERS

_TEXT_WIDTHS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim"),
    *("context_in_dim", "cross_attention_input_dim", "cross_attention_dim"),
)
_LATENTS = ("sample", "hidden_states", "x")
_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask", "encoder_mask", "text_embedding_mask")
_SIZE_NUMBERS = 6
"""SDXL is told the picture's original size, its crop and its wanted size."""


class _Pass(torch.nn.Module):
    def __init__(self, name: str, model: Any, decodes: bool, constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.name, self.decodes, self.constants = name, decodes, constants
        self.add_module(name, model)

    def forward(self, **inputs: Any) -> dict[str, torch.Tensor]:
        model = getattr(self, self.name)
        result = model.decode(inputs["latents"]) if self.decodes else model(**inputs, **self.constants)
        return {"sample": result if isinstance(result, torch.Tensor) else result[0]}


def trace(part: Part, work: Work, decodes: bool) -> Graph:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with catch_warnings(action="ignore"), torch.no_grad():
            with torch.device("meta"):
                model = _model(part).to(getattr(torch, work.dtype.numpy_name)).eval()
            graph = load(*_fitting(part, model, work, decodes))
    except Error:
        raise
    except Exception as error:  # the model's own code can raise anything
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
        raise UnsupportedError(f"diffusers cannot run '{part.file}' at this size without weights. {reason}") from error
    finally:
        logging.set_verbosity(verbosity)
    graph.name, graph.info.batch, graph.info.auto_precision = part.name, work.batch, "keep"
    graph.info.parameters = sum(weight.numel() for weight in model.parameters())
    return graph


def _model(part: Part) -> Any:
    """Only diffusers' own classes are used."""
    kind = getattr(diffusers, part.kind, None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise UnsupportedError(
            f"'{part.file}' has the class '{part.kind:.60}', which diffusers {diffusers.__version__} lacks."
        )
    for key, value in part.raw.items():
        counts = value if isinstance(value, list) else [value]
        if "layers" in key and any(isinstance(count, int) and count > MAX_LAYERS for count in counts):
            raise LimitError(f"'{part.file}': '{key}' is past the limit of {MAX_LAYERS}.")
    return kind.from_config({key: value for key, value in part.raw.items() if key != "quantization_config"})


def _fitting(part: Part, model: Any, work: Work, decodes: bool) -> tuple[_Pass, dict[str, Any]]:
    """The first inputs with which it runs. The error is that of the likeliest."""
    errors = []
    for inputs in _decoder_inputs(model, work) if decodes else _denoiser_inputs(model, work):
        tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor | dict)}
        module = _Pass(part.name, model, decodes, {name: inputs[name] for name in inputs.keys() - tensors.keys()})
        try:
            with torch.device("meta"):
                module(**tensors)
        except Exception as error:
            errors.append(error)
        else:
            return module, tensors
    raise errors[0]


def _empty(model: Any, *shape: int, dtype: Any = None) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype or model.dtype, device="meta")


def _decoder_inputs(model: Any, work: Work) -> Iterator[dict[str, Any]]:
    channels = model.config.get("latent_channels") or model.config.get("z_dim") or 4
    for extent in [work.latent[1:]] * (work.latent[0] == 1) + [work.latent]:
        yield {"latents": _empty(model, work.batch, channels, *extent)}


def _denoiser_inputs(model: Any, work: Work) -> Iterator[dict[str, Any]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    batch, channels, (frames, height, width) = work.batch, config.get("in_channels") or 4, work.latent
    shapes: list[tuple[int, ...]] = [(channels, height, width)] * (frames == 1) + [
        (channels, *work.latent),
        (frames, channels, height, width),
    ]
    shapes += [(math.prod(work.latent) // packed, channels) for packed in ((4, 1) if frames == 1 else (1,))]
    widths = [own[0] if isinstance(own, list | tuple) else own for key in _TEXT_WIDTHS if (own := config.get(key))]
    latents = next((name for name in _LATENTS if name in accepted), _LATENTS[0])
    for shape, text_width in product(shapes, dict.fromkeys(widths) or [None]):
        wanted = {latents: _empty(model, batch, *shape), **_conditions(model, work, shape[0])}
        if text_width:
            wanted["encoder_hidden_states"] = _empty(model, batch, work.text_len, text_width)
        needed = {name for name, own in accepted.items() if own.default is own.empty}
        wanted |= {name: _empty(model, batch, work.text_len, dtype=torch.bool) for name in _MASKS if name in needed}
        yield {name: value for name, value in wanted.items() if name in accepted}


def _conditions(model: Any, work: Work, tokens: int) -> dict[str, Any]:
    """All that a denoiser may take beside its latents and its text."""
    config, batch, (frames, height, width) = model.config, work.batch, work.latent
    wanted: dict[str, Any] = {
        "timestep": _empty(model, batch, dtype=torch.float32),
        "num_frames": frames,
        "height": height,
        "width": width,
    }
    wanted |= {
        "img_ids": _empty(model, tokens, axes := len(config.get("axes_dims_rope") or "fhw")),
        "txt_ids": _empty(model, work.text_len, axes),
    }
    wanted["img_shapes"] = [(frames, height // 2, width // 2)] * batch
    if config.get("guidance_embeds"):
        wanted["guidance"] = _empty(model, batch, dtype=torch.float32)
    if pooled := config.get("pooled_projection_dim"):
        wanted["pooled_projections"] = _empty(model, batch, pooled)
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        wanted["class_labels"] = _empty(model, batch, dtype=torch.int64)
    if picture := config.get("image_dim"):
        wanted["encoder_hidden_states_image"] = _empty(model, batch, 257, picture)
    if config.get("addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - _SIZE_NUMBERS * config.addition_time_embed_dim
        wanted["added_cond_kwargs"] = {
            "text_embeds": _empty(model, batch, pooled),
            "time_ids": _empty(model, batch, _SIZE_NUMBERS),
        }
    elif getattr(model, "use_additional_conditions", False):
        wanted["added_cond_kwargs"] = {"resolution": _empty(model, batch, 2), "aspect_ratio": _empty(model, batch, 1)}
    return wanted
