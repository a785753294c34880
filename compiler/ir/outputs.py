"""A graph's results by name, with the way back from a tensor to its names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compiler.ir.graph import Tensor


class Outputs(MutableMapping[str, "Tensor"]):
    """Passes ask of nearly every tensor whether it is a result, and a wide graph has thousands."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._names: dict[Tensor, set[str]] = {}
        self._tensors: dict[str, Tensor] = {}
        self.update(tensors)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        if name in self._tensors:
            self._names[self._tensors[name]].remove(name)
        self._tensors[name] = tensor
        self._names.setdefault(tensor, set()).add(name)

    def __delitem__(self, name: str) -> None:
        self._names[self._tensors.pop(name)].remove(name)

    def holds(self, tensor: Tensor) -> bool:
        return bool(self._names.get(tensor))

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """Every name for `old` now stands for `new`, and keeps its place."""
        for name in list(self._names.get(old, ())):
            self[name] = new
