"""A step of any causal model that transformers knows, traced on the meta device, so that it has no weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from compiler.errors import LimitError, ModelError, OptionError, UnsupportedError
from compiler.files import MAX_SETTINGS_BYTES, read_json
from compiler.ir import DType, Graph, Symbolic, TensorRole
from compiler.ir.ranks import Shard
from workloads.llm.published import default_parameters
from workloads.llm.quantisation import read_quantisation
from workloads.llm.step import Step
from workloads.parameters import MAX_LAYERS, resolve, spelt

_GENERATORS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_DROPPED_KEYS = ("auto_map", "quantization_config", "compression_config", "_implementation", "_implementation_internal")
"""Ends of keys with which a config could ask for code or kernels from elsewhere, and those that are read apart."""


def build_traced(file: Path, params: Mapping[str, Any], shard: Shard | None = None) -> Graph:
    """The step that `params` describes, of the model whose config.json this is."""
    source, shipped = f"'{file}'", read_json(file, MAX_SETTINGS_BYTES)
    config = _decoder_config(shipped, source)
    text = config.get_text_config(decoder=True)
    dtype = {"bfloat16": "bf16", "float32": "fp32"}.get(str(config.dtype).removeprefix("torch."), "fp16")
    positions = max(0, getattr(text, "max_position_embeddings", 0) or 0)
    defaults = default_parameters(getattr(text, "num_hidden_layers", 1), dtype, positions)
    values, given = resolve(source, defaults, params), {spelt(key) for key in params}
    step = Step.from_parameters(values, given)
    sizes = step.batch, step.query_lens[0], step.kv_lens[0]
    lacking = {
        "several chips": shard and shard.parallelism.chips > 1,
        "sequences of different lengths": len(set(step.sequences)) > 1,
        "ranges of sizes": any(isinstance(size, Symbolic) for size in sizes),
        **{key: values[key] != defaults[key] for key in ("draft_tokens", "expert_skew")},
        "top_k, since it takes the likeliest token": "top_k" in given and values["top_k"],
        "kv_quant=int8": values["kv_quant"] == "int8",
        f"dtype={values['dtype']}": values["dtype"] not in ("fp16", "bf16", "fp32"),
    }
    if feature := next((feature for feature, wanted in lacking.items() if wanted), None):
        raise OptionError(f"npusim builds '{config.model_type}' through transformers, and so without {feature}.")
    quantisation = read_quantisation(shipped, source, file.parent, values["quant"], values["kv_quant"])
    quantisation.check(DType(values["dtype"]))
    if values["layers"] != defaults["layers"]:
        config = _with_layers(config, values["layers"], source)
    with _quietly():
        from workloads.llm.fallback_tracing import trace

        graph = trace(config, quantisation, DType(values["dtype"]), sizes, values["page_size"])
    warnings = [
        f"npusim has no decoder of its own for '{config.model_type}', so it times the code of transformers. Serving "
        "engines fuse more kernels, and may be faster.",
        *quantisation.warnings,
        *graph.info.warnings,
    ]
    if config.model_type != str(shipped.get("model_type")).strip().lower():
        warnings.append(f"Only the language model of {source} is simulated.")
    if 0 < positions < sizes[2]:
        warnings.append(f"{sizes[2]} tokens is past the {positions} that the model was made for.")
    graph.name = file.absolute().parent.name or "llm" if file.stem.lower() == "config" else file.stem
    step.describe(graph.info)
    graph.info.phase = "decode" if sizes[1] == 1 < sizes[2] else values["phase"]
    graph.info.warnings = tuple(warnings)
    graph.inputs["input_ids"].role = TensorRole.TOKENS
    return graph


def _decoder_config(config: Mapping[str, Any], source: str) -> Any:
    """The language model's configuration, as transformers reads it. Only its own classes are used."""
    kind = str(config.get("model_type")).strip().lower()
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        raise UnsupportedError(
            f"{source} has the model_type '{kind}', which npusim builds through transformers, but "
            f"{' and '.join(missing)} {'are' if len(missing) > 1 else 'is'} not installed. "
            f"Run: pip install {' '.join(missing)}"
        )
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    nested = config.get("text_config")
    levels = [level for level in (nested, config) if isinstance(level, Mapping)]
    chosen = next((level for level in levels if str(level.get("model_type")).strip().lower() in CAUSAL), None)
    if chosen is None:
        remote = " Its own code, which auto_map names, is never run." if "auto_map" in config else ""
        raise UnsupportedError(
            f"{source} has the model_type '{kind}', which is not a causal language model that npusim or transformers "
            f"{transformers.__version__} knows.{remote} Export the model with torch.export or to ONNX."
        )
    outer = {key: config[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if config.get(key) is not None}
    values = _without_code({**chosen, **outer})
    _check_layers(values, source)
    read = _configured({**values, "model_type": str(chosen["model_type"]).strip().lower()}, source)
    classes = [str(name) for name in read.architectures or ()] if chosen is config else []
    masked = read.model_type in MASKED and not getattr(read, "is_decoder", False)
    causal = any(name.endswith(_GENERATORS) for name in classes) if classes else not masked
    if read.is_encoder_decoder or not causal:
        raise UnsupportedError(
            f"{source} describes {classes[0][:60] if classes else kind}, which is not a causal language model. "
            "Export it with torch.export or to ONNX."
        )
    text = read.get_text_config(decoder=True)
    text.dtype = read.dtype or text.dtype
    return text if text.model_type in CAUSAL else read


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' advice is about running a model, and this one never runs."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def _without_code(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {key: _without_code(value) for key, value in values.items() if not str(key).endswith(_DROPPED_KEYS)}


def _check_layers(values: Mapping[str, Any], source: str) -> None:
    for key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers"):
        if isinstance(layers := values.get(key), int) and layers > MAX_LAYERS:
            raise LimitError(f"{source} has {layers} layers, past the limit of {MAX_LAYERS}.")


def _configured(values: Mapping[str, Any], source: str) -> Any:
    from transformers import CONFIG_MAPPING

    try:
        with _quietly():
            return CONFIG_MAPPING[values["model_type"]](**{k: v for k, v in values.items() if k != "model_type"})
    except Exception as error:  # each class checks its keys in its own way
        raise ModelError(f"transformers cannot read {source}: {' '.join(str(error).split()):.400}") from error


def _with_layers(config: Any, layers: int, source: str) -> Any:
    """Lists with an entry for each layer are cut short, or repeated."""
    before, values = getattr(config, "num_hidden_layers", 0), _without_code(config.to_dict())
    for key, value in values.items():
        if isinstance(value, list) and len(value) == before > 0 and key != "architectures" and "token" not in key:
            values[key] = [value[index % before] for index in range(layers)]
        elif key == "per_layer_config" and value:
            values[key] = {index: own for index, own in value.items() if int(index) < layers}
    values[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    changed = _configured(values, source)
    if not before or changed.num_hidden_layers != layers:
        raise OptionError(f"The layers of {source} follow from other keys, so layers= cannot change them.")
    return changed
