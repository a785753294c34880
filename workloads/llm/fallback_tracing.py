"""Exporting one step of a transformers model. Attention, the cache and quantised projections become our own ops."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.integrations import moe

from compiler.errors import Error, UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch import load
from compiler.frontends.torch.registry import register
from compiler.ir import DType, Graph
from workloads.llm.projections import project
from workloads.llm.quantisation import Quantisation
from workloads.llm.schemes import SCHEMES

_WARMING_TOKENS = 2
_CACHE_KEYS = ("cache", "past_key_values", "cache_params", "state")
_LIBRARY = torch.library.Library("npusim", "FRAGMENT")
_LIBRARY.define("attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, float[] numbers) -> Tensor")
_LIBRARY.define("project(Tensor x, Tensor weight, Tensor? bias, str scheme, int group_size) -> Tensor")
_LIBRARY.impl("attention", lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]), "Meta")
_LIBRARY.impl("project", lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)), "Meta")


def trace(config: Any, quantisation: Quantisation, dtype: DType, sizes: tuple[int, int, int], page_size: int) -> Graph:
    """`sizes` are the sequences, their new tokens, and their tokens so far with the new ones."""
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # Attention that is written out serves where a model cannot do without its mask; the compiler may still fuse it.
    for attention in ("npusim", "eager") if kind._can_set_attn_implementation() else ("eager",):
        try:
            # torch's own grouped product checks for bf16, even on the meta device. transformers has a stand-in for it.
            with torch.no_grad(), patch.object(moe, "_can_use_grouped_mm", lambda *_: False):
                model = _model(config, getattr(torch, dtype.numpy_name), attention)
                parameters, notes = sum(x.numel() for x in model.parameters()), _quantise(model, quantisation)
                step = _Step(model, *sizes, page_size if sizes[2] > sizes[1] else 0)
                graph = load(step, {"input_ids": _ids(*sizes[:2]), "state": step.state})
            break
        except Error:
            raise
        except Exception as error:  # the model's own code can raise anything
            if attention == "eager":
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
                message = f"transformers cannot run this '{config.model_type}' without weights. {reason}"
                raise UnsupportedError(message) from error
    label = quantisation.label.removesuffix("int8 KV cache").removesuffix(", ")
    graph.info.parameters = parameters
    graph.info.quant = label
    graph.info.warn(*notes)
    return graph


def _ids(batch: int, tokens: int) -> torch.Tensor:
    return torch.empty(batch, tokens, dtype=torch.int32, device="meta")


def _model(config: Any, dtype: torch.dtype, attention: str) -> Any:
    options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


class _Step(torch.nn.Module):
    """The model with a cache whose tensors are inputs. A short run beforehand shows which tensors those are."""

    def __init__(self, model: Any, batch: int, new: int, total: int, page_size: int) -> None:
        super().__init__()
        self.model, model.config.page_size = model, page_size
        accepted = inspect.signature(model.forward).parameters
        self.key = next((key for key in _CACHE_KEYS if key in accepted), "")
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.cache = _warmed_cache(model, self.key, batch) if self.key else None
        if self.cache is None and total > new:
            raise UnsupportedError(
                f"'{model.config.model_type}' keeps no cache that npusim can read, so only whole prompts can be "
                "timed. Use phase=prefill, and leave out kv_len."
            )
        for layer in getattr(self.cache, "layers", ()):
            if getattr(layer, "keys", None) is not None and layer.keys.ndim == 4:
                _hold_in_place(layer, new, total)
        self.state = {name: holder[key] for name, holder, key in _places(self.cache)}

    def forward(self, input_ids: torch.Tensor, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, holder, key in list(_places(self.cache)):
            holder[key] = state[name]
        cache = {} if self.cache is None else {self.key: self.cache}
        logits = self.model(input_ids, use_cache=bool(cache), **cache, **self.options).logits[:, -1]
        return {"next_token": logits.argmax(-1, keepdim=True).int(), "logits": logits}


def _warmed_cache(model: Any, key: str, batch: int) -> Any:
    """Most models return their cache. A few fill only one that they are given, or keep a list of states."""
    cache = model(_ids(batch, _WARMING_TOKENS), use_cache=True).get(key)
    if cache is None:
        cache = transformers.DynamicCache(config=model.config)
        model(_ids(batch, _WARMING_TOKENS), use_cache=True, **{key: cache})
    cache = getattr(cache, "self_attention_cache", cache)

    def other_states() -> dict[str, Any]:
        return {name: holder[at].shape for name, holder, at in _places(cache) if at not in ("keys", "values")}

    if before := other_states():  # one that grows with the tokens would be timed at the wrong length
        model(_ids(batch, 1), use_cache=True, **{key: cache})
    return cache if any(_places(cache)) and other_states() == before else None


def _places(cache: Any) -> Iterator[tuple[str, Any, Any]]:
    """A name for each of a cache's tensors, and the list or dictionary that holds it, with its key there."""
    holders: list[tuple[str, Any]] = [("states", cache)] if isinstance(cache, list) else []
    for index, layer in enumerate(getattr(cache, "layers", ())):
        holders.append((str(index), vars(layer)))
        holders += [(f"{index}_{name}", value) for name, value in vars(layer).items() if isinstance(value, dict)]
    for name, holder in holders:
        for key, value in enumerate(holder) if isinstance(holder, list) else holder.items():
            if isinstance(value, torch.Tensor) and value.ndim > 1:
                yield f"{name}_{key}", holder, key


def _hold_in_place(layer: Any, new: int, total: int) -> None:
    """Engines write new keys into a cache of fixed size, where transformers would copy the whole of it."""
    held = min(total, layer.sliding_window + new - 1) if layer.is_sliding else total
    layer.keys, layer.values = (x.new_empty(*x.shape[:2], held, x.shape[3]) for x in (layer.keys, layer.values))

    def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.arange(held - new, held, device="meta")
        return layer.keys.index_copy_(2, places, keys), layer.values.index_copy_(2, places, values)

    layer.update, layer.get_seq_length = update, lambda *_: total - new
    layer.get_mask_sizes = lambda *_: (held, total - held)


def _attend(module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **given: Any) -> tuple[Any, None]:
    """What transformers calls for attention. With no mask function of this name, it makes no causal mask."""
    scale, page_size = given.get("scaling") or q.shape[3] ** -0.5, getattr(module.config, "page_size", 0)
    numbers = [float(x or 0) for x in (scale, given.get("sliding_window"), given.get("softcap"), page_size)]
    heads_first = torch.ops.npusim.attention(q, k, v, attention_mask, given.get("s_aux"), numbers)
    return heads_first.transpose(1, 2).contiguous(), None


def _attention(q: Handle, k: Handle, v: Handle, mask: Handle | None, sinks: Handle | None, numbers: list[float]) -> Any:
    scale, window, soft_cap, paged = numbers
    operands = [
        q,
        k.to(q.dtype),
        v.to(q.dtype),
        *([mask, sinks] if sinks is not None else [] if mask is None else [mask]),
    ]
    return apply(
        "Attention", *operands, causal=True, scale=scale, window=int(window), soft_cap=soft_cap, paged=int(paged)
    )


def _quantise(model: Any, quantisation: Quantisation) -> list[str]:
    """Only plain Linear layers can be told apart. Returns a warning for what else should have been quantised."""
    skipped = []
    for name, module in model.named_modules():
        scheme = quantisation.scheme_of(name)
        if scheme.weights and type(module) is torch.nn.Linear and module is not model.get_output_embeddings():
            module.scheme, module.forward = scheme, MethodType(_quantised_forward, module)  # type: ignore[method-assign]
        elif scheme.weights and not isinstance(module, torch.nn.Embedding | torch.nn.Conv1d | torch.nn.Linear):
            skipped += [name for x in module.parameters(recurse=False) if x.ndim > 1][:1]
    notes = (
        [f"{len(skipped)} modules, such as '{skipped[0]}', are not Linear layers and stay unquantised."]
        if skipped
        else []
    )
    return notes + ["Through transformers, the KV cache stays unquantised."] * quantisation.int8_cache


def _quantised_forward(module: Any, x: torch.Tensor) -> Any:
    return torch.ops.npusim.project(x, module.weight, module.bias, module.scheme.name, module.scheme.group_size)


def _project(x: Handle, weight: Handle, bias: Handle | None, name: str, group_size: int) -> Handle:
    scheme = replace(SCHEMES[name], group_size=group_size)
    assert weight.tensor.constant
    with x.builder.scope("quantised"):
        y = project(
            x.reshape(-1, x.shape[-1]), weight.tensor.constant, scheme, None if bias is None else bias.tensor.constant
        )
    return y.reshape(*x.shape[:-1], -1)


transformers.AttentionInterface.register("npusim", _attend)
register("npusim.attention", _attention)
register("npusim.project", _project)
