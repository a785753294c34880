"""Typed access to the keys of a `config.json`, however it was spelt."""

import math
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from compiler.errors import LimitError, ModelError, UnsupportedError, suggestion

_MAX_SIZE = 2**24
_SPELLINGS = {
    "_sliding_window_pattern": "sliding_window_pattern",
    "activation_function": "hidden_act",
    "kv_channels": "head_dim",
    "layer_norm_epsilon": "rms_norm_eps",
    "moe_k": "num_experts_per_tok",
    "moe_num_experts": "num_experts",
    "moe_num_shared_experts": "n_shared_experts",
    "mtp_num_hidden_layers": "num_nextn_predict_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
    "rotary_emb_base": "rope_theta",
    "torch_dtype": "dtype",
}
# Real keys that resemble others, and so are no sign of a slip.
_LOOK_ALIKES = {"compress_rates", "compress_ratios", "layer_type", "type", "v_head_dim"}


class Config:
    """Keys are read in any letter case, and numbers may be quoted.

    An absent key takes the model family's default. A null does not: it says that the model lacks the feature.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        source: str,
        defaults: Mapping[str, Any] | None = None,
        keys: Mapping[str, str] = {},
    ) -> None:
        """`keys` are those of `Family`."""
        self.source = source
        self.defaults = defaults or {}
        self.values: dict[str, Any] = {}
        self._written_as: dict[str, str] = {}
        self._spelt_well: set[str] = set()
        for written, value in config.items():
            spelling = str(written).strip().lower()
            key = _SPELLINGS.get(spelling, spelling)
            if value is None:
                self._written_as.setdefault(key, spelling)
            elif key in self.values and isinstance(value, int) and str(value) != str(self.values[key]):
                other = f"'{self._written_as[key]}' is {self.values[key]!r:.60}"
                raise ModelError(f"{source} contradicts itself: '{spelling}' is {value}, but {other}.")
            elif key not in self.values or key == spelling:
                self.values[key], self._written_as[key] = value, spelling
        given = dict(self.values)
        for key, others in keys.items():
            if found := next((own for own in others.split() if own in given), None):
                self.values[key], self._written_as[key] = given[found], found

    def section(self, key: str) -> "Config":
        value = self.values.get(key, self.defaults.get(key))
        return Config(value if isinstance(value, Mapping) else {}, self.source)

    def get(self, key: str, default: Any = None) -> Any:
        if key in self.values:
            return self.values[key]
        self._check_spelling(key)
        if key not in self._written_as and self.defaults.get(key) is not None:
            return self.defaults[key]
        if default is None:
            raise self.lacks(key)
        return default

    def require(self, key: str) -> None:
        if key not in self.values:
            self._check_spelling(key)
            raise self.lacks(key)

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.get(key, default)).strip().lower()

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.text(key, default).removeprefix("torch.")
        if value not in choices:
            raise UnsupportedError(f"{self.source}: '{key}' cannot be '{value}'.{suggestion(value, choices)}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        try:
            if not isinstance(value, bool) and math.isfinite(float(value)) and float(value) >= 0:
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.wrong(key, "a number that is not negative")

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self.wrong(key, "above 0")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.number(key, default)
        if value != int(value) or value < least:
            raise self.wrong(key, f"a whole number of {least} or more")
        if value > _MAX_SIZE:
            raise LimitError(f"{self.source}: '{key}' is {value:.0f}, past the limit of {_MAX_SIZE:,}.")
        return int(value)

    def optional(self, key: str) -> int:
        """A count, or 0 if the model has none."""
        return self.count(key, 0, least=0)

    def flag(self, key: str, default: bool = False) -> bool:
        text = self.text(key, str(default))
        if text not in ("true", "false", "1", "0"):
            raise self.wrong(key, "true or false")
        return text in ("true", "1")

    def items(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise self.wrong(key, "a list")
        return [str(item).strip().lower() for item in value]

    def lacks(self, key: str) -> ModelError:
        name = self._written_as.get(key, key)
        return ModelError(f"{self.source} lacks '{name}'. Use the config.json that was published with the model.")

    def wrong(self, key: str, expected: str) -> ModelError:
        value = f"{self.values.get(key, self.defaults.get(key))!r:.60}"
        value += "" if key in self._written_as else ", which this model_type takes when the key is absent"
        return ModelError(f"{self.source}: '{self._written_as.get(key, key)}' must be {expected}, not {value}.")

    def _check_spelling(self, key: str) -> None:
        """A missing key must not fall back on its default if the file has it misspelt."""
        if key in self._spelt_well:
            return
        unknown = self.values.keys() - _LOOK_ALIKES - self.defaults.keys()
        for spelling in (key, *(spelling for spelling, meaning in _SPELLINGS.items() if meaning == key)):
            others = [other for other in unknown if abs(len(other) - len(spelling)) <= 2][:1000]
            if near := get_close_matches(spelling, others, n=1, cutoff=0.88):
                raise ModelError(f"{self.source} has the unknown key '{near[0]}'. Did you mean '{spelling}'?")
        self._spelt_well.add(key)
