"""A part of a pipeline, as its config describes it, and what its stage is asked to work on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import LimitError, ModelError
from compiler.files import MAX_SETTINGS_BYTES, read_json
from compiler.ir import DType
from workloads.llm.config import Config
from workloads.llm.quantisation import Quantisation
from workloads.parameters import MAX_LAYERS

Grid = tuple[int, int, int]
"""Frames, height and width."""


@dataclass(frozen=True)
class Part:
    name: str
    file: Path
    raw: Mapping[str, Any]

    @staticmethod
    def read(name: str, file: Path) -> "Part":
        if not isinstance(raw := read_json(file, MAX_SETTINGS_BYTES), Mapping):
            raise ModelError(f"'{file}' should hold one JSON object.")
        return Part(name, file, raw)

    @property
    def kind(self) -> str:
        """Its class in diffusers."""
        return str(self.raw.get("_class_name", "")).strip()

    def config(self, defaults: Mapping[str, Any] | None = None) -> Config:
        return Config(self.raw, f"'{self.file}'", defaults)


class Work(NamedTuple):
    """One pass of a denoiser or a decoder."""

    batch: int
    latent: Grid
    text_len: int
    dtype: DType
    quantisation: Quantisation = Quantisation()
    pads_heads: bool = False


def sizes(config: Config, key: str, count: int = 0) -> list[int]:
    """A list of sizes; if `count` is given, of so many."""
    items = config.items(key)
    if (
        not items
        or count not in (0, len(items))
        or not all(item.isdecimal() and 0 < int(item) < 2**20 for item in items)
    ):
        raise config.wrong(key, f"a list of {count or 'some'} sizes")
    return list(map(int, items))


def layer_count(config: Config, key: str = "num_layers", least: int = 1) -> int:
    if (count := config.count(key, least=least)) > MAX_LAYERS:
        raise LimitError(f"{config.source}: '{key}' is {count}, past the limit of {MAX_LAYERS}.")
    return count
