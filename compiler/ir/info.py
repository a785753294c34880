"""What is known of a model beside its nodes and tensors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

Phase = Literal["prefill", "decode", "mixed"]
MODEL_COPY = 2
"""The copy of a repeated block that stands for those left out.

The first may hold what all share, and the last may fuse with what follows. The one before this shows what changes from
copy to copy.
"""


class Part(NamedTuple):
    """One rank's share of an input that a single chip would hold whole."""

    axis: int
    runs: tuple[tuple[int, int], ...]
    """Starts and sizes along the axis."""


@dataclass(slots=True)
class GraphInfo:
    """Counts may be symbolic. None stands for one that the model does not state."""

    auto_precision: Literal["fp16", "keep"] = "fp16"
    """What `--precision auto` does: compute in fp16, or keep the model's own dtypes."""
    rank: int = 0
    """That of the chip which runs this graph."""
    batch: int | None = None
    tokens: int | None = None
    """Those that one run works on."""
    context_tokens: int | None = None
    """Of the longest sequence, with its history."""
    phase: Phase | None = None
    quant: str = ""
    parameters: int | None = None
    warnings: tuple[str, ...] = ()
    copies: int = 0
    """Of a repeated block, in a folded graph. That holds the copies up to `MODEL_COPY`, and the last."""
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By input, where its random values lie."""
    input_parts: dict[str, Part] = field(default_factory=dict)
    output_order: tuple[str, ...] = ()
    """The whole model's outputs, in a graph that is one stage of it."""
    gradients: tuple[str, ...] = ()
    """The outputs that data-parallel ranks must average, until the graph is placed on chips."""
    process_groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """A PyTorch program's groups by name, with their ranks if known, until they are placed on chips."""
    group_of_node: dict[str, str] = field(default_factory=dict)
    """The name of the process group of each such collective."""

    def copy(self) -> GraphInfo:
        return replace(
            self,
            input_ranges=dict(self.input_ranges),
            input_parts=dict(self.input_parts),
            process_groups=dict(self.process_groups),
            group_of_node=dict(self.group_of_node),
        )

    def warn(self, *messages: str) -> None:
        """Have every run of the graph say these, once each."""
        self.warnings = tuple(dict.fromkeys((*self.warnings, *messages)))
