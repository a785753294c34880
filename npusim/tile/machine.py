"""`platform`: the architecture that kernels are written for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from compiler.errors import ChipError
from compiler.target import DEFAULT_CHIP, Chip, load_chip
from compiler.target.names import preset_names

_CHIP: ContextVar[Chip | None] = ContextVar("chip", default=None)


class Platform:
    @property
    def npuarch(self) -> str:
        """Such as "DAV_2201": that of the running kernel's chip. Setting it picks a chip for kernels that name none."""
        return f"DAV_{default_chip().architecture}"

    @npuarch.setter
    def npuarch(self, name: str) -> None:
        chips = {f"DAV_{chip.architecture}": chip for chip in map(load_chip, (*preset_names()[::-1], DEFAULT_CHIP))}
        if name not in chips:
            raise ChipError(f"There is no architecture '{name}'. Choose from: {', '.join(sorted(chips))}.")
        _CHIP.set(chips[name])


def default_chip() -> Chip:
    return _CHIP.get() or load_chip()


@contextmanager
def running_on(chip: Chip) -> Iterator[None]:
    token = _CHIP.set(chip)
    try:
        yield
    finally:
        _CHIP.reset(token)
