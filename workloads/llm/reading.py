"""From a Hugging Face `config.json` to the fields of a model, as transformers reads it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler.errors import LimitError, ModelError, UnsupportedError
from compiler.ir import DType
from workloads.llm.blocks import Head, Model, Norm
from workloads.llm.config import Config
from workloads.llm.families import FAMILIES
from workloads.llm.families.towers import parameters_of_any_tower, read_tower
from workloads.llm.quantisation import Quantisation
from workloads.parameters import MAX_LAYERS

_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "half": "fp16", "float": "fp32", "auto": "fp16"}
_DTYPES |= {dtype: dtype for dtype in _DTYPES.values()}
_NESTS = ("text_config", "llm_config", "language_config")
_USUAL_DECODER = {"llava": "llama", "llava_next": "llama", "mistral3": "mistral"}


class UnknownFamily(UnsupportedError):
    """The config is of a `model_type` that has no mapping to blocks."""


def read_model(raw: Any, name: str, source: str, folder: Path | None = None) -> Model:
    """Its quantisation is read apart, because parameters may override it. `folder` may say how pictures are scaled."""
    if not isinstance(raw, Mapping):
        raise ModelError(f"{source} is not a Hugging Face config.json: it should hold one JSON object.")
    outer = Config(raw, source)
    raw, named, is_nested = _decoder_keys(outer, raw)
    family = FAMILIES[named]
    encoder = _model(outer, raw, family.encoder, name, False) if family.encoder else None
    if encoder and next(iter(outer.items("architectures")), "").endswith("encodermodel"):
        return encoder
    model = _model(outer, raw, named, name, is_nested)
    tower = read_tower(outer, model, folder)
    warnings = []
    if not tower and (is_nested or "vision_config" in outer.values):
        warnings.append(f"Only the language model of {source} is simulated.")
        model = replace(model, unbuilt_parameters=parameters_of_any_tower(outer.values.get("vision_config")))
    return replace(model, encoder=encoder, tower=tower, warnings=(*warnings, *model.warnings))


def _model(outer: Config, raw: Mapping[str, Any], named: str, name: str, is_nested: bool) -> Model:
    family, source = FAMILIES[named], outer.source
    config, warnings = Config(raw, source, family.defaults, family.keys), list[str]()
    if not is_nested:
        for key in (
            "hidden_size",
            "num_attention_heads",
            *["num_hidden_layers"] * bool(family.defaults["num_hidden_layers"]),
        ):
            config.require(key)
        for key in ("vocab_size", "intermediate_size"):
            if key not in config.values and family.defaults[key]:
                warnings.append(f"{source} lacks '{key}', so it is {named}'s default of {config.count(key)}.")
    count = family.count(config)
    if count > MAX_LAYERS:
        raise LimitError(f"{source}: 'num_hidden_layers' is {count}, past the limit of {MAX_LAYERS}.")

    def deciding(key: str) -> Config:
        return outer if key in outer.values else config

    spellings = dict(family.spellings)
    spellings.setdefault("mtp", f"layers.{count}")
    model = Model(
        name,
        tuple(family.layer(config, index) for index in range(count)),
        config.count("hidden_size"),
        config.count("vocab_size"),
        config.optional("max_position_embeddings"),
        Norm(config.number("rms_norm_eps", 1e-6)),
        _head(outer, deciding("tie_word_embeddings").flag("tie_word_embeddings"), warnings),
        DType(_DTYPES[deciding("dtype").choice("dtype", _DTYPES, "fp16")]),
        Quantisation(),
        predictor=family.layer(config, count)
        if family.drafts and config.optional("num_nextn_predict_layers")
        else None,
        spellings=tuple(spellings.items()),
        warnings=tuple(warnings),
    )
    return family.finish(config, model)


def _decoder_keys(outer: Config, raw: Mapping[str, Any]) -> tuple[Mapping[str, Any], str, bool]:
    """With its family, and whether they are nested. A multimodal model there leaves out those at their defaults."""
    nest = next((key for key in _NESTS if isinstance(outer.values.get(key), Mapping)), None)
    if nest and not outer.values[nest] and "hidden_size" in outer.values:
        nest = None
    if "_class_name" in raw and "model_type" not in raw:
        raise ModelError(f"{outer.source} describes a diffusion model, and no language model. Use `npusim run`.")
    named = outer.text("model_type", "" if nest else None)
    if nest:
        raw, named = outer.values[nest], outer.section(nest).text("model_type", _USUAL_DECODER.get(named, named))
    if named.removesuffix("_text") not in FAMILIES:
        raise UnknownFamily(
            f"{outer.source} has the model_type '{named}', which npusim cannot build from a configuration alone; it "
            f"knows {', '.join(sorted(own for own in FAMILIES if ' ' not in own))}."
        )
    return raw, named.removesuffix("_text"), nest is not None


def _head(outer: Config, tied: bool, warnings: list[str]) -> Head:
    """The class that the checkpoint was saved from says what follows the last layer."""
    kind = next(iter(outer.items("architectures")), "")
    if kind.endswith(("forsequenceclassification", "fortokenclassification", "rewardmodel")):
        labels = len(outer.section("id2label").values) or outer.count("num_labels", 1 if "reward" in kind else 2)
        if "reward" in kind:
            warnings.append(f"The reward head of {outer.source} is simulated as one linear layer.")
        return Head("each_token" if "fortoken" in kind else "sequence", labels)
    bare = kind.endswith("model") and not any(word in kind for word in ("lmhead", "chat", "for"))
    return Head("none") if bare and not any(key in outer.values for key in _NESTS) else Head(tied=tied)
