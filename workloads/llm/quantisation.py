"""Which scheme each projection of a model has, and what its cache holds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compiler.errors import OptionError, UnsupportedError, suggestion
from compiler.ir import DType
from workloads.llm.patterns import Matcher
from workloads.llm.quantisation_formats import Shipped, module_key, read_shipped
from workloads.llm.schemes import SCHEMES, UNQUANTISED, Scheme

QUANT_CHOICES = ("auto", *SCHEMES)
KV_QUANT_CHOICES = ("auto", "none", "int8")
_LEFT_ALONE = {"lm_head", "score", "gate", "router", "shared_expert_gate", "weights_proj", "eh_proj", "in_proj_ba"}
_LEFT_ALONE |= {"in_proj_b", "kv_b_proj"}
"""Heads, routers and other small, sensitive products, which quantisers skip unless they name them."""


@dataclass(frozen=True, slots=True)
class Quantisation:
    default: Scheme = UNQUANTISED
    named: Mapping[str, Scheme] = field(default_factory=dict, hash=False)
    """By `module_key` of a module, of one that holds it, or of the end of its name."""
    patterns: tuple[tuple[str, Scheme], ...] = ()
    """Regular expressions for whole names. The first that matches holds."""
    int8_cache: bool = False
    warnings: tuple[str, ...] = ()
    is_modelslim: bool = False
    """msModelSlim made the checkpoint, which an engine must be told."""
    matcher: Matcher = field(default_factory=Matcher, compare=False)

    def scheme_of(self, module: str) -> Scheme:
        """`module` is its name in the checkpoint, such as model.layers.3.mlp.down_proj."""
        parts = module_key(module).split(".")
        for start in range(len(parts) if self.named else 0):
            for end in range(len(parts), start, -1):
                if scheme := self.named.get(".".join(parts[start:end])):
                    return scheme
        for pattern, scheme in self.patterns:
            spellings = (module, re.sub(r"\.experts\.(?!\d)", ".experts.0.", module))
            if any(self.matcher.matches(pattern, spelling) for spelling in spellings):
                return scheme
        return UNQUANTISED if parts[-1] in _LEFT_ALONE else self.default

    def kv_dtype(self, dtype: DType) -> DType:
        return DType.INT8 if self.int8_cache else dtype

    @property
    def label(self) -> str:
        """Such as "w4a16 in groups of 128 + w8a8, int8 KV cache". Empty if nothing is quantised."""
        schemes = dict.fromkeys((self.default, *self.named.values(), *(scheme for _, scheme in self.patterns)))
        names = [x.name + (f" in groups of {x.group_size}" if x.group_size else "") for x in schemes if x.weights]
        return ", ".join(filter(None, (" + ".join(names), "int8 KV cache" * self.int8_cache)))

    def check(self, dtype: DType) -> None:
        if self.label and dtype.bits != 16:
            raise OptionError(f"Quantising ({self.label}) needs 16-bit activations; add dtype=fp16 or dtype=bf16.")


def unknown_quantisation(cause: str) -> UnsupportedError:
    return UnsupportedError(f"{cause}. Choose the nearest with --param quant=NAME, from: {', '.join(SCHEMES)}.")


def read_quantisation(
    config: Mapping[str, Any], source: str, folder: Path | None = None, quant: str = "auto", kv_quant: str = "auto"
) -> Quantisation:
    """What the config, and the files beside it in `folder`, say. A choice other than auto takes its place."""
    for key, value, choices in (("quant", quant, QUANT_CHOICES), ("kv_quant", kv_quant, KV_QUANT_CHOICES)):
        if value not in choices:
            raise OptionError(f"The parameter {key} cannot be '{value}'.{suggestion(value, choices)}")
    shipped = read_shipped(config, source, folder) if "auto" in (quant, kv_quant) else Shipped()
    if shipped.default.weights and str(config.get("expert_dtype")).lower() == "fp4":
        shipped.patterns.append((r".*\.experts\..*", SCHEMES["mxfp4"]))
    if quant != "auto":
        shipped = replace(shipped, default=SCHEMES[quant], named={}, patterns=[], warnings={})
        shipped.scheme(quant)
    elif shipped.unknown:
        raise unknown_quantisation(f"{source} has the quantisation '{shipped.unknown}', which npusim does not know")
    if kv_quant == "auto" and shipped.unknown_cache:
        raise UnsupportedError(
            f"{source} keeps its cache as '{shipped.unknown_cache}', which npusim does not know. "
            "Choose the nearest with --param kv_quant=int8 or --param kv_quant=none."
        )
    warnings = (*shipped.warnings, *(shipped.cache_warnings if kv_quant == "auto" else ()))
    int8_cache = shipped.int8_cache if kv_quant == "auto" else kv_quant == "int8"
    return Quantisation(
        shipped.default, shipped.named, tuple(shipped.patterns), int8_cache, warnings, shipped.is_modelslim
    )
