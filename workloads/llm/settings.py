"""Typed access to the keys of a `config.json`, however it was spelt."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from compiler.errors import LimitError, ModelError

_MAX_SIZE = 2**24
_SPELLINGS = {
    "activation_function": "hidden_act",
    "kv_channels": "head_dim",
    "layer_norm_epsilon": "rms_norm_eps",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "num_local_experts": "num_experts",
    "rotary_emb_base": "rope_theta",
    "torch_dtype": "dtype",
}
# Real keys that resemble others, and so are no sign of a slip.
_LOOK_ALIKES = {"intermediate_size", "moe_intermediate_size", "sliding_window", "use_sliding_window", "layer_type"}


class Settings:
    """Keys are read in any letter case, and numbers may be quoted. A null counts as absent."""

    def __init__(self, config: Mapping[str, Any], source: str) -> None:
        self.source = source
        cleaned = {str(key).strip().lower(): value for key, value in config.items() if value is not None}
        self.values = {_SPELLINGS.get(key, key): value for key, value in cleaned.items()}

    def section(self, key: str) -> "Settings":
        value = self.values.get(key)
        return Settings(value if isinstance(value, Mapping) else {}, self.source)

    def get(self, key: str, default: Any = None) -> Any:
        """A missing key must not fall back on its default if the file has it misspelt."""
        if key in self.values:
            return self.values[key]
        wanted = [key, *(spelling for spelling, meaning in _SPELLINGS.items() if meaning == key)]
        others = [other for other in self.values.keys() - _LOOK_ALIKES if abs(len(other) - len(key)) < 16][:1000]
        for spelling in wanted:
            if near := get_close_matches(spelling, others, n=1, cutoff=0.88):
                raise ModelError(f"{self.source} has the unknown key '{near[0]}'. Did you mean '{spelling}'?")
        if default is None:
            raise ModelError(f"{self.source} lacks '{key}'. Use the config.json that was published with the model.")
        return default

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.get(key, default)).strip().lower()

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        try:
            if not isinstance(value, bool) and math.isfinite(float(value)) and float(value) >= 0:
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.wrong(key, "a number that is not negative")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.number(key, default)
        if value != int(value) or value < least:
            raise self.wrong(key, f"a whole number of {least} or more")
        if value > _MAX_SIZE:
            raise LimitError(f"{self.source}: '{key}' is {value:.0f}, past the limit of {_MAX_SIZE:,}.")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        text = self.text(key, str(default))
        if text not in ("true", "false", "1", "0"):
            raise self.wrong(key, "true or false")
        return text in ("true", "1")

    def items(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise self.wrong(key, "a list")
        return [str(item).strip().lower() for item in value]

    def wrong(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self.source}: '{key}' must be {expected}, not {self.values.get(key)!r:.60}.")
