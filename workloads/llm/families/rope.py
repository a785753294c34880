"""Reading a config's rotary positions, in the old spelling (`rope_scaling`) or the new (`rope_parameters`)."""

import math
from dataclasses import replace

from workloads.llm.blocks import Rope
from workloads.llm.config import Config

_SCALINGS = ("default", "mrope", "linear", "dynamic", "yarn", "longrope", "su", "llama3")


def rope_section(config: Config, layer_type: str = "full_attention") -> Config:
    """The keys that hold for one type of layer."""
    new = config.section("rope_parameters")
    for section in (config.section("rope_scaling"), new):
        if section.section(layer_type).values:
            return section.section(layer_type)
    return old if (old := config.section("rope_scaling")).values else new


def read_rope(
    config: Config,
    head_dim: int,
    interleaved: bool = False,
    section: Config | None = None,
    theta: str = "rope_theta",
) -> Rope | None:
    section = section or rope_section(config)
    share = config.number("partial_rotary_factor", config.optional("rotary_dim") / head_dim or 1)
    width = int(head_dim * min(section.number("partial_rotary_factor", share), 1) + 1e-9) // 2 * 2
    base = section.number("rope_theta", config.number(theta, 1e4)) or 1e4
    if section.text("rope_type", "") == "proportional":
        return (
            Rope(head_dim, base, interleaved, "linear", section.positive("factor", 1), turning=width // 2)
            if width
            else None
        )
    return _scaled(Rope(width, base, interleaved), config, section) if width else None


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _scaled(rope: Rope, config: Config, section: Config) -> Rope:
    kind = section.choice("rope_type" if "rope_type" in section.values else "type", _SCALINGS, "default")
    if kind in ("default", "mrope"):  # text has one position on all three of M-RoPE's axes
        return rope
    if kind == "dynamic" and (alpha := section.number("alpha", 0)):
        return replace(rope, theta=rope.theta * alpha ** (rope.width / max(rope.width - 2, 1)))
    longest = config.optional("max_position_embeddings") or 2048
    if kind in ("linear", "dynamic"):
        return replace(rope, scaling=kind, factor=section.positive("factor"), trained_length=longest)
    key = "original_max_position_embeddings"
    trained = config.optional(key) or section.count(key, longest, least=2)
    factor = section.positive("factor", None if kind == "llama3" else longest / trained)
    rope = replace(rope, scaling=kind, factor=factor, trained_length=trained)
    if kind == "llama3":
        return replace(rope, turns=(section.positive("low_freq_factor"), section.positive("high_freq_factor")))
    if kind == "yarn" and "long_factor" not in section.values:
        weights = section.number("mscale", 0), section.number("mscale_all_dim", 0)
        gain = yarn_gain(factor, weights[0]) / yarn_gain(factor, weights[1]) if all(weights) else yarn_gain(factor)
        turns = section.number("beta_slow", 0) or 1, section.number("beta_fast", 0) or 32
        amplitude = section.number("attention_factor", gain)
        return replace(rope, turns=turns, truncate=section.flag("truncate", True), amplitude=amplitude)
    stretches = tuple(_stretches(section, key, rope.width // 2) for key in ("short_factor", "long_factor"))
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return replace(rope, scaling="longrope", stretches=stretches, amplitude=section.number("attention_factor", gain))


def _stretches(section: Config, key: str, count: int) -> tuple[float, ...]:
    if len(items := section.items(key)) != count:
        raise section.wrong(key, f"a list of {count} numbers, one for each pair of rotary features")
    return tuple(Config({key: item}, section.source).positive(key) for item in items)
