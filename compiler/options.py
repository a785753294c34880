"""What a user can ask of the compiler, and the record of what it decided."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Options:
    precision: Literal["auto", "fp16", "bf16", "mixed", "origin"] = "auto"
    """`auto` follows the graph's `auto_precision` metadata: "fp16", or "keep" for its own dtypes."""
    opt_level: Literal[1, 3] = 3
    disable_passes: tuple[str, ...] = ()
    enable_passes: tuple[str, ...] = ()
    custom_passes: tuple[Any, ...] = ()
    fusion_switch_file: str | None = None
    aipp: bool = False
    small_channel: bool = False
    streams: int = 1
    partition: str | Callable[..., Any] = "rules"
    cost_model: str | None = None
    pin_cuts: tuple[str, ...] = ()
    forbid_cuts: tuple[str, ...] = ()
    gears: tuple[Mapping[str, int], ...] = ()
    """Sizes, by symbol name, for which static plans are compiled."""
    reusable_inputs: tuple[str, ...] = ()
    """Inputs whose buffers the plan may overwrite."""
    allow_oversize: bool = False
    dump_passes: str | None = None


class Decision(NamedTuple):
    """One thing that a pass did, or declined to do."""

    stage: str
    rule: str
    applied: bool
    layers: tuple[str, ...]
    detail: str = ""


@dataclass(slots=True)
class Log:
    decisions: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
