"""How checkpoints say that they are quantised: MindIE, msModelSlim, compressed-tensors, AWQ, GPTQ and the like."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compiler.errors import ModelError
from compiler.files import read_json
from workloads.llm.config import Config
from workloads.llm.patterns import checked_pattern
from workloads.llm.schemes import SCHEMES, UNQUANTISED, Scheme

DESCRIPTION = "quant_model_description"
_SECTION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
MAX_DESCRIPTION_BYTES = 128 * 2**20
_SAME = {
    "float": "none",
    "w16a16": "none",
    "w4a8_dynamic": "w4a8",
    "w4a4_dynamic": "w4a4",
    "wfp8afp8_dynamic": "fp8_dynamic",
    "w8a8fp8_dynamic": "fp8_dynamic",
}
_NEAREST = {
    "w8a8s": ("w8a8", "its sparsity is ignored"),
    "w8a8sc": ("w8a8", "its weights are not compressed"),
    "w16a16s": ("none", "its sparsity is ignored"),
    "w16a16sc": ("none", "its weights are not compressed"),
    **dict.fromkeys(("w8a8_mix", "w8a8_pdmix"), ("w8a8_dynamic", "decode would scale its inputs by constants")),
    "w4a4_flatquant_dynamic": ("w4a4", "the transform of its inputs is left out"),
    **dict.fromkeys(("mxfp8", "w8a8_mxfp8", "fp8_blocks"), ("fp8_dynamic", "with a scale a channel, not a block")),
    **dict.fromkeys(
        ("mxfp4", "w4a4_mxfp4", "w4a8_mxfp", "w4a8_mxfp4", "w4a16_mxfp4", "nvfp4"),
        ("mxfp4", "it is timed as 4-bit integers with an 8-bit scale for each 32, and 16-bit inputs"),
    ),
    "fp8_weights": ("w8a16", "integers stand for its 8-bit floats"),
    **dict.fromkeys(("nf4", "fp4"), ("w4a16", "integers stand for its 4-bit floats")),
    "llm_int8": ("w8a8_dynamic", "its outliers are not multiplied apart"),
}
"""For a scheme that has no model of its own, the one that stands in for it, and how they differ."""
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules", "exclude_modules")
_PART_NAMES = {
    **dict.fromkeys(("block_sparse_moe", "feed_forward"), "mlp"),
    **dict.fromkeys(("w1", "gate_up_proj"), "gate_proj"),
    "w2": "down_proj",
    "w3": "up_proj",
    "qkv_proj": "q_proj",
}
_UNQUANTISED_CACHES = ("", "none", "auto", "float", "fp16", "float16", "bf16", "bfloat16")
_OTHER_TOWERS = re.compile(r"vision|visual|audio")


def module_key(name: str) -> str:
    """A module's name without what differs between checkpoints: the prefix, an expert's number, and synonyms."""
    parts = re.sub(r"^((language_model|model|llm)\.)+|(?<=experts)\.\d+", "", name.strip()).split(".")
    return ".".join(_PART_NAMES.get(part, part) for part in parts)


@dataclass(slots=True)
class Shipped:
    """What has been read so far. See `Quantisation`."""

    default: Scheme = UNQUANTISED
    named: dict[str, Scheme] = field(default_factory=dict)
    patterns: list[tuple[str, Scheme]] = field(default_factory=list)
    int8_cache: bool = False
    warnings: dict[str, None] = field(default_factory=dict)
    cache_warnings: list[str] = field(default_factory=list)
    unknown: str | None = None
    """The name of a scheme that nothing stands in for. It is refused, unless the user chooses another."""
    unknown_cache: str | None = None
    is_modelslim: bool = False

    def scheme(self, name: str, group_size: int | None = None) -> Scheme:
        """The scheme of this name, or else the nearest, with a warning."""
        key = re.sub(r"^(w4a4_mxfp4)_.*", r"\1", name.strip().lower())
        key = _SAME.get(key, key)
        if key in _NEAREST:
            key, difference = _NEAREST[key]
            nearest = "" if key == name else f", as quant={key}"
            self.warnings[f"The quantisation '{name}' is only approximated{nearest}: {difference}."] = None
        elif key not in SCHEMES:
            self.unknown = self.unknown or name[:40] or "unnamed"
        scheme = SCHEMES.get(key, UNQUANTISED)
        in_groups = scheme.weights and not scheme.scales and (scheme.name == "w4a8" or not scheme.inputs)
        return replace(scheme, group_size=max(0, group_size)) if in_groups and group_size is not None else scheme

    def assign(self, entry: Any, scheme: Scheme, source: str) -> None:
        """`entry` is a module's name, with or without a *, or "re:" and a regular expression."""
        text = str(entry).strip()
        if text.startswith("re:"):
            self.patterns.append((checked_pattern(text[3:], source), scheme))
        elif "*" in text:
            pieces = map(re.escape, re.sub(r"^((language_model|model)\.)+", "", text).split("*"))
            self.patterns.append((rf"(.*\.)?{'.*'.join(pieces)}(\.|$)", scheme))
        elif not _OTHER_TOWERS.search(text):
            self.named.setdefault(module_key(text), scheme)


def read_shipped(config: Mapping[str, Any], source: str, folder: Path | None) -> Shipped:
    outer, shipped = Config(config, source), Shipped()
    levels = [outer, *(outer.section(key) for key in ("text_config", "llm_config", "language_config"))]
    keys = ("quantization_config", "compression_config")
    section = next((x.section(key) for x in levels for key in keys if x.section(key).values), None)
    section = section or _section_beside(folder) or Config({}, source)
    mindie = next((x for x in levels if x.values.get("quantize")), None)
    _read_cache(section, shipped)
    if file := _description_file(folder, str(mindie.values["quantize"]) if mindie else ""):
        _read_description(_settings_in(file), shipped, _group_size(section))
    elif any(key.endswith(".weight") for key in section.values):  # the description, pasted into the config
        _read_description(section, shipped, None)
    elif mindie:
        shipped.default = shipped.scheme(str(mindie.values["quantize"]), _group_size(section))
        for key, module in (("moe_quantize", "experts"), ("mla_quantize", "self_attn")):
            if name := mindie.values.get(key):
                shipped.named[module] = shipped.scheme(str(name), _group_size(section))
    elif section.values.keys() - {"kv_quant_type", "kv_cache_type", "fa_quant_type", "group_size"}:
        _read_hugging_face(section, shipped)
    elif mlx := outer.section("quantization").values:  # it also packs the embedding, which no scheme here does
        shipped.unknown = f"{mlx.get('bits', 'n')}-bit MLX"
    return shipped


def _settings_in(file: Path) -> Config:
    values = read_json(file, MAX_DESCRIPTION_BYTES)
    if not isinstance(values, Mapping):
        raise ModelError(f"'{file}' should hold one JSON object, which describes the model's quantisation.")
    return Config(values, f"'{file}'")


def _section_beside(folder: Path | None) -> Config | None:
    """Older GPTQ and AWQ checkpoints, and ModelOpt's, keep it in a file of its own."""
    for name in _SECTION_FILES:
        if folder and (folder / name).is_file():
            settings = _settings_in(folder / name)
            return settings.section("quantization") if "quantization" in settings.values else settings
    return None


def _description_file(folder: Path | None, quantize: str) -> Path | None:
    """MindIE's has the scheme at the end of its name."""
    files = {file.name.lower(): file for file in folder.glob("*") if DESCRIPTION in file.name.lower()} if folder else {}
    names = (f"{DESCRIPTION}.json", f"{DESCRIPTION}_{quantize.strip().lower()}.json")
    others = [file for name, file in sorted(files.items()) if name.startswith(DESCRIPTION) and name.endswith(".json")]
    named = next((files[name] for name in names if name in files), None)
    if named or quantize or not others:
        return named
    if others[1:]:
        raise ModelError(f"'{others[0]}' and '{others[1].name}' both describe the quantisation. Move one away.")
    return others[0]


def _group_size(section: Config, default: int | None = None) -> int | None:
    """-1, like 0, stands for whole channels."""
    key = next((key for key in ("group_size", "q_group_size") if key in section.values), None)
    return default if key is None else 0 if str(section.values[key]).strip() == "-1" else section.count(key, least=0)


def _read_cache(section: Config, shipped: Shipped) -> None:
    values = section.values
    scheme = section.section("kv_cache_scheme").values
    keys = ("kv_quant_type", "kv_cache_type", "fa_quant_type", "kv_cache_quant_algo")
    name = next((str(values[key]) for key in keys if values.get(key)), "")
    name = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}" if scheme else name
    key = name.strip().lower()
    if key in _UNQUANTISED_CACHES:
        return
    if "8" not in key and key != "faquant":
        shipped.unknown_cache = name[:40]
    shipped.int8_cache = True
    if key not in ("c8", "int8", "kv8"):
        shipped.cache_warnings.append(f"The cache's quantisation '{name[:40]}' is approximated as kv_quant=int8.")


def _read_description(description: Config, shipped: Shipped, group_size: int | None) -> None:
    """msModelSlim names a scheme for every tensor. A module that it does not name gets that of its kind."""
    shipped.is_modelslim = True
    _read_cache(description, shipped)
    group_size = _group_size(description, group_size)
    names = {
        module_key(re.sub(r"\.weight(_packed)?$", "", key)): str(name)
        for key, name in description.values.items()
        if key.endswith((".weight", ".weight_packed", "_proj")) and not _OTHER_TOWERS.search(key)
    }
    if not names and not description.values.get("model_quant_type"):
        raise ModelError(f"{description.source} names no weight's scheme, and has no 'model_quant_type'.")
    schemes = {name: shipped.scheme(name, group_size) for name in dict.fromkeys(names.values())}
    shipped.named = {module: schemes[name] for module, name in names.items()}
    for module, name in names.items():
        shipped.named.setdefault(re.sub(r"^layers\.\d+\.", "", module), schemes[name])
    if commonest := Counter(schemes[name] for name in names.values() if schemes[name].weights).most_common(1):
        shipped.default = commonest[0][0]
    elif not names:
        shipped.default = shipped.scheme(str(description.values["model_quant_type"]), group_size)


def _read_hugging_face(section: Config, shipped: Shipped) -> None:
    excluded = [key[2:] for key in section.section("dynamic").values if key.startswith("-:")]  # GPTQ's
    listed = [entry for key in _IGNORE_LISTS for entry in _names(section, key)]
    for entry in (*listed, *(f"re:{pattern}" for pattern in excluded)):
        shipped.assign(entry, UNQUANTISED, section.source)
    groups = section.section("config_groups")
    method = _method_name(section)
    only_the_cache = shipped.int8_cache and method in ("", "compressed-tensors", "modelopt")
    if not groups.values and not only_the_cache:
        shipped.default = shipped.scheme(method, _group_size(section))
    for group in map(groups.section, groups.values):
        scheme = shipped.scheme(_group_name(group), _group_size(group.section("weights"), 0))
        for target in _names(group, "targets") or ["Linear"]:
            if target.lower() == "linear":
                shipped.default = scheme
            else:
                shipped.assign(target, scheme, section.source)


def _names(section: Config, key: str) -> list[str]:
    """A regular expression keeps its capitals, which mean something else than small letters."""
    lowered = section.items(key) if key in section.values else []
    return [str(entry) if low.startswith("re:") else low for entry, low in zip(section.values.get(key, ()), lowered)]


def _method_name(section: Config) -> str:
    values = section.values
    method = str(values.get("quant_algo") or values.get("quant_method") or "").strip().lower()
    if str(values.get("load_in_4bit")).lower() == "true":
        return str(values.get("bnb_4bit_quant_type", "fp4"))
    if str(values.get("load_in_8bit")).lower() == "true":
        return "llm_int8"
    if "fp8" in method and method not in _NEAREST:
        dynamic = str(values.get("activation_scheme")).lower() == "dynamic"
        return "fp8_blocks" if values.get("weight_block_size") else "fp8_dynamic" if dynamic else "fp8"
    bits = str(values.get("bits") or values.get("w_bit") or "").strip()
    return f"w{bits}a16" if bits in ("4", "8") else f"{bits}-bit {method}" if bits else method


def _group_name(group: Config) -> str:
    """A group of compressed-tensors describes its weights and its inputs."""
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        return "none"
    bits, dynamic = weights.count("num_bits", 8), str(inputs.values.get("dynamic")).lower() == "true"
    if weights.text("type", "int") == "float":
        if bits == 4:
            return "nvfp4" if _group_size(weights) == 16 else "mxfp4"
        in_blocks = weights.text("strategy", "") == "block"
        return "fp8_weights" if not inputs.values else "fp8_blocks" if in_blocks else "fp8" + "_dynamic" * dynamic
    name = f"w{bits}a{inputs.count('num_bits', 8) if inputs.values else 16}"
    return "w8a8_dynamic" if name == "w8a8" and dynamic else name
