"""Sizes that a model can make, and layouts that its heads allow."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from compiler.errors import OptionError
from compiler.ir import ceil_div
from compiler.ir.ranks import Parallelism
from workloads.diffusion.parts import Grid, Work
from workloads.llm.config import Config

_SUGGESTIONS = 3


def latent_of(values: Mapping[str, Any], compression: Grid, patch: Grid) -> Grid:
    """A video's first frame has a latent one to itself."""
    frames, height, width = values["frames"], values["height"], values["width"]
    if compression[0] == 1 and frames > 1:
        raise OptionError("This model makes pictures. Leave out frames, or give batch for several.")
    _require("frames", frames, compression[0] * patch[0], 1 + compression[0] * (patch[0] - 1))
    _require("height", height, compression[1] * patch[1], compression[1] * patch[1])
    _require("width", width, compression[2] * patch[2], compression[2] * patch[2])
    return 1 + (frames - 1) // compression[0], height // compression[1], width // compression[2]


def _require(key: str, size: int, step: int, least: int) -> None:
    if size < least or (size - least) % step:
        below = size - (size - least) % step
        nearest = " and ".join(str(own) for own in (below, below + step) if own >= least)
        raise OptionError(f"This model cannot make {key}={size}. The nearest that work: {nearest}.")


def check_heads(config: Config, work: Work, patch: Grid, layout: Parallelism) -> None:
    heads, width = config.count("num_attention_heads"), config.optional("ffn_dim")
    tokens = math.prod(work.latent) // math.prod(patch)

    def obstacle(own: Parallelism) -> str | None:
        ranks = own.tp * (1 if work.pads_heads else own.ulysses)
        if heads % ranks:
            return f"its {heads} heads do not divide among {ranks} chips"
        if width % own.tp:
            return f"its MLP's width of {width} does not divide among {own.tp} chips"
        if ceil_div(tokens, own.size("cp")) * (own.size("cp") - own.ulysses) >= tokens:
            return f"its {tokens} tokens are too few for the ring"
        return None

    def distance(own: Parallelism) -> float:
        sizes = ((own.tp, layout.tp), (own.ulysses, layout.ulysses), (own.ring, layout.ring), (own.chips, layout.chips))
        return sum(abs(math.log2(ours / theirs)) for ours, theirs in sizes)

    if not (reason := obstacle(layout)):
        return
    divisors = [size for size in range(1, min(heads, 64) + 1) if heads % size == 0]
    others = {
        replace(layout, tp=tp, ulysses=ulysses, ring=ring)
        for tp in divisors
        for ulysses in divisors
        for ring in (1, layout.ring, max(1, layout.size("cp") // ulysses))
        if tp * ulysses * ring <= 2 * layout.chips // layout.dp // layout.cfg
    }
    nearest = sorted((own for own in others if not obstacle(own)), key=lambda own: (distance(own), str(own)))
    padding = " --param pad_heads=true pads them for Ulysses." if "heads" in reason and not heads % layout.tp else ""
    listed = "; ".join(map(str, nearest[:_SUGGESTIONS]))
    raise OptionError(f"The denoiser cannot run with {layout}: {reason}. The nearest that work: {listed}.{padding}")
