"""Templates take all the cores and buffers that they find, as CANN's do. That suits the chips they were made for.

On a chip that has more of either than the preset it comes from, a kernel is also written for halves of them, down to
the preset's own, and the estimate picks one. Otherwise small kernels would start cores that have nothing to do, and
fill buffers so large that nothing overlaps.
"""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from msgspec import structs

from compiler.errors import ChipError
from compiler.ir.program import Engine
from compiler.kernels.fusion import main_node
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.templates import from_template
from compiler.ops import OPS, Family
from compiler.target import Chip
from compiler.target.names import nearest_preset, preset
from compiler.target.values import values_of
from compiler.timing.estimate import CostModel

_AS_QUICK = 1.005
"""Of kernels this close, the one with the least workspace wins, since that takes room in L2 from the others."""
_BUFFERS = ("l0a_bytes", "l0b_bytes", "l0c_bytes", "l1_bytes", "ub_bytes")


def quickest_within(subgraph: Subgraph, chip: Chip) -> Kernel:
    """For static shapes. Raises `ChipError` if no tile fits."""
    kernel = from_template(subgraph, chip)
    if not any(key.startswith(("core.", "cores.")) for key in chip.overridden):
        return kernel
    if kernel.engine is Engine.AI_CPU or OPS[main_node(subgraph).op].family is Family.CUSTOM:
        return kernel
    usual, on_vectors = _preset_of(chip), kernel.engine is Engine.AI_VECTOR_CORE
    most, least = (each.vector_cores if on_vectors else each.cores.cube for each in (chip, usual))
    limits = [limit for limit in _halves(most, least)[1:] if limit < (subgraph.cores or most)]
    kernels = [kernel]
    for smaller, cores in [(each, cores) for each in _with_less(chip) for cores in (subgraph.cores, *limits)][1:]:
        with suppress(ChipError):
            kernels.append(from_template(replace(subgraph, cores=cores), smaller))
    times_us = [CostModel(chip).unplaced_us(each.program) for each in kernels]
    quickest = (each for each, time_us in zip(kernels, times_us) if time_us <= _AS_QUICK * min(times_us))
    return min(quickest, key=lambda each: (each.workspace_bytes, each.program.cores))


@lru_cache(maxsize=64)
def _preset_of(chip: Chip) -> Chip:
    return preset(nearest_preset(values_of(chip)))


@lru_cache(maxsize=64)
def _with_less(chip: Chip) -> list[Chip]:
    """The chip itself, then with its buffers halved again and again."""
    ladders = {key: _halves(getattr(chip.core, key), getattr(_preset_of(chip).core, key)) for key in _BUFFERS}
    rungs = range(max(map(len, ladders.values())))
    sizes = ({key: ladder[min(rung, len(ladder) - 1)] for key, ladder in ladders.items()} for rung in rungs)
    return [structs.replace(chip, core=structs.replace(chip.core, **each)) for each in sizes]


def _halves(amount: int, least: int) -> list[int]:
    return [amount, *_halves(max(least, amount // 2), least)] if amount > least else [amount]
