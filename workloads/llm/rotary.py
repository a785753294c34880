"""The frequencies of rotary positions, with each way of stretching them past the trained length."""

import math

import numpy as np

from compiler.ops import Array
from workloads.llm.blocks import Rope


def frequencies(rope: Rope, longest: int) -> Array:
    """In radians a token, one for each feature that turns. Some scalings depend on the `longest` sequence."""
    theta, past = rope.theta, longest > rope.trained_length
    if rope.scaling == "dynamic" and past:
        theta *= (rope.factor * (longest / rope.trained_length - 1) + 1) ** (rope.width / max(rope.width - 2, 1))
    pairs = np.arange(rope.width // 2)
    rates = theta ** (-2 * pairs / rope.width)
    if rope.scaling == "longrope":
        rates /= rope.stretches[past]
    elif rope.scaling == "linear":
        rates /= rope.factor
    elif rope.scaling in ("llama3", "yarn"):
        if rope.scaling == "yarn":
            kept = 1 - _ramp(pairs, *_yarn_band(rope))
        else:
            kept = _ramp(rates * rope.trained_length / math.tau, *rope.turns)
        rates *= kept + (1 - kept) / rope.factor
    rates[rope.turning or len(rates) :] = 0
    return np.pad(np.repeat(rates, 2) if rope.interleaved else np.tile(rates, 2), (rope.skipped, 0))


def _yarn_band(rope: Rope) -> tuple[float, float]:
    """The pair where scaling starts, and the one where it is complete."""
    decay = 2 * math.log(rope.theta) / rope.width or 1e-9
    last, first = (math.log(rope.trained_length / (math.tau * turns)) / decay for turns in rope.turns)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, rope.width - 1)


def _ramp(x: Array, start: float, end: float) -> Array:
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)
