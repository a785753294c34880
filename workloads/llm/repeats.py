"""Finding the block of layers that a decoder repeats, so that only a few of its copies need be built."""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.ir.info import MODEL_COPY
from workloads.llm.blocks import Layer

_LONGEST_BLOCK = 12


class Repeats(NamedTuple):
    start: int
    """The first layer of the first copy."""
    period: int
    """The layers in a copy."""
    copies: int

    def copy_of(self, layer: int) -> int | None:
        copy = (layer - self.start) // self.period
        return copy if 0 <= copy < self.copies else None

    def is_built(self, layer: int) -> bool:
        copy = self.copy_of(layer)
        return copy is None or copy <= MODEL_COPY or copy == self.copies - 1

    @property
    def spared_layers(self) -> int:
        return self.period * (self.copies - MODEL_COPY - 2)


def find_repeats(layers: Sequence[Layer], stage: range) -> Repeats | None:
    """The block within a stage that spares the most layers, if any does."""
    kinds: dict[Layer, int] = {}
    numbers = [kinds.setdefault(layer, len(kinds)) for layer in layers]
    found = []
    for period in range(1, _LONGEST_BLOCK + 1):
        start = stage.start
        for index in range(stage.start + period, stage.stop + 1):
            if index == stage.stop or numbers[index] != numbers[index - period]:
                found.append(Repeats(start, period, (index - start) // period))
                start = index - period + 1
    return max((own for own in found if own.spared_layers > 0), key=lambda own: own.spared_layers, default=None)
