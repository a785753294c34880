"""From a Hugging Face `config.json` to the fields of a model, as transformers reads it."""

from collections.abc import Mapping
from typing import Any

from compiler.errors import LimitError, ModelError, UnsupportedError
from compiler.ir import DType
from workloads.llm.blocks import Head, Model, Norm
from workloads.llm.config import Config
from workloads.llm.families import FAMILIES
from workloads.llm.families.common import Family
from workloads.llm.quantisation import Quantisation
from workloads.parameters import MAX_LAYERS

_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "half": "fp16", "float": "fp32", "auto": "fp16"}
_DTYPES |= {dtype: dtype for dtype in _DTYPES.values()}
_NESTS = ("text_config", "llm_config", "language_config")
_USUAL_DECODER = {"llava": "llama", "llava_next": "llama", "mistral3": "mistral"}


class UnknownFamily(UnsupportedError):
    """The config is of a `model_type` that has no mapping to blocks."""


def read_model(raw: Any, name: str, source: str) -> Model:
    """Its quantisation is read apart, because parameters may override it."""
    if not isinstance(raw, Mapping):
        raise ModelError(f"{source} is not a Hugging Face config.json: it should hold one JSON object.")
    outer = Config(raw, source)
    config, family, warnings = _decoder_settings(outer, raw)
    count = config.count("num_hidden_layers")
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
        predictor=family.layer(config, count) if config.optional("num_nextn_predict_layers") else None,
        spellings=tuple(spellings.items()),
        tower_parameters=_tower_parameters(outer.values.get("vision_config")),
        warnings=tuple(warnings),
    )
    return family.finish(config, model)


def _decoder_settings(outer: Config, raw: Mapping[str, Any]) -> tuple[Config, Family, list[str]]:
    """A multimodal model nests its language model's keys, and there leaves out those that equal the defaults."""
    source, nest = outer.source, next((key for key in _NESTS if isinstance(outer.values.get(key), Mapping)), None)
    if nest and not outer.values[nest] and "hidden_size" in outer.values:
        nest = None
    named = outer.text("model_type", "" if nest else None)
    if nest:
        raw, named = outer.values[nest], outer.section(nest).text("model_type", _USUAL_DECODER.get(named, named))
    if not (family := FAMILIES.get(named.removesuffix("_text"))):
        raise UnknownFamily(
            f"{source} has the model_type '{named}', which npusim cannot build from a configuration alone; it "
            f"knows {', '.join(sorted(FAMILIES))}."
        )
    config = Config(raw, source, family.defaults)
    warnings = [f"Only the language model of {source} is simulated."] if nest or "vision_config" in outer.values else []
    if not nest:
        for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"):
            config.require(key)
        for key in ("vocab_size", "intermediate_size"):
            if key not in config.values and family.defaults[key]:
                warnings.append(f"{source} lacks '{key}', so it is {named}'s default of {config.count(key)}.")
    return config, family, warnings


def _tower_parameters(tower: Any) -> int:
    """Those of its blocks, which are nearly all."""

    def size(*keys: str) -> int:
        return next((tower[key] for key in keys if type(tower.get(key)) is int), 0)

    if not isinstance(tower, Mapping):
        return 0
    hidden = size("embed_dim", "hidden_size")
    return size("depth", "num_hidden_layers") * hidden * (4 * hidden + 2 * (size("intermediate_size") or 4 * hidden))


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
