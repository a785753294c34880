"""A step of any causal model that transformers knows, traced on the meta device, so that it has no weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from compiler.errors import LimitError, ModelError, OptionError, UnsupportedError
from compiler.ir import DType, Graph, Symbolic
from workloads.llm.quantisation import read_quantisation
from workloads.parameters import MAX_LAYERS

_DROPPED_KEYS = ("auto_map", "quantization_config", "compression_config", "_implementation", "_implementation_internal")
"""Ends of keys with which a config could ask for code or kernels from elsewhere, and those that are read apart."""


def decoder_config(config: Mapping[str, Any], source: str) -> Any:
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
    return _configured({**values, "model_type": str(chosen["model_type"]).strip().lower()}, source)


def default_sizes(config: Any) -> tuple[int, str, int]:
    """Its layers, its dtype, and the most positions that it was made for, or 0."""
    text = config.get_text_config(decoder=True)
    dtype = {"bfloat16": "bf16", "float32": "fp32"}.get(str(config.dtype).removeprefix("torch."), "fp16")
    return text.num_hidden_layers, dtype, max(0, getattr(text, "max_position_embeddings", 0) or 0)


def traced_step(config: Any, shipped: Mapping[str, Any], file: Path, parameters: Mapping[str, Any]) -> Graph:
    """`config` is from `decoder_config`, and `shipped` is what the file holds."""
    from workloads.llm.fallback_tracing import trace

    source, phase, batch = f"'{file}'", parameters["phase"], parameters["batch"]
    new = parameters["seq_len"] if phase == "prefill" else 1
    total, dtype = parameters["kv_len"] or parameters["seq_len"], DType(parameters["dtype"])
    if any(isinstance(size, Symbolic) for size in (batch, new, total)):
        raise OptionError(f"{source} is built through transformers, which needs fixed sizes, not ranges.")
    if total < new:
        raise OptionError(f"kv_len={total} counts the new tokens too, so it cannot be less than seq_len.")
    quantisation = read_quantisation(shipped, source, file.parent, parameters["quant"], parameters["kv_quant"])
    quantisation.check(dtype)
    if parameters["layers"] != default_sizes(config)[0]:
        config = _with_layers(config, parameters["layers"], source)
    with _quietly():
        graph = trace(config, quantisation, dtype, (batch, new, total), parameters["page_size"])
    warnings = [
        f"npusim has no decoder of its own for '{config.model_type}', so it times transformers' code. Serving "
        "engines fuse more kernels, and may be faster.",
        *quantisation.warnings,
        *graph.metadata.get("warnings", ()),
    ]
    if config.model_type != str(shipped.get("model_type")).strip().lower():
        warnings.append(f"Only the language model of {source} is simulated.")
    graph.metadata.update(phase=phase, tokens=batch * new, batch=batch, warnings=tuple(warnings))
    return graph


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
    before, values = config.num_hidden_layers, _without_code(config.to_dict())
    for key, value in values.items():
        if isinstance(value, list) and len(value) == before and key != "architectures" and "token" not in key:
            values[key] = [value[index % before] for index in range(layers)]
    values[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    changed = _configured(values, source)
    if changed.num_hidden_layers != layers:
        raise OptionError(f"The layers of {source} follow from other keys, so layers= cannot change them.")
    return changed
