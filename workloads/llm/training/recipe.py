"""The choices that change a training step's graphs."""

from dataclasses import dataclass
from typing import Literal

from compiler.ir import DType

Kind = Literal["attention", "activation", "norm", "rotary", "merge"]
"""Work that may be one fused kernel or several plain ones, and may be kept or recomputed."""
LORA_TARGETS = {
    "linear_qkv": ("qkv_proj", "q_proj", "qkv_a_proj", "kv_a_proj", "q_b_proj", "kv_b_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_up_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
"""Megatron's names for projections, and ours."""


@dataclass(frozen=True, slots=True)
class Recipe:
    batch: int
    """The sequences of a micro-batch."""
    length: int
    sequence_parallel: bool = False
    unfused: frozenset[Kind] = frozenset()
    recomputed: frozenset[Kind] = frozenset()
    gradient_dtype: DType = DType.FP32
    """In which gradients are added up."""
    fused_accumulation: bool = False
    """A weight's matmul adds to that sum itself."""
    pieces: int = 1
    """Into which a matmul and the collective beside it are cut, so that they overlap."""
    head_slices: int = 1
    square_alibi: bool = False
    duplex_ring: bool = False
    """A ring's ranks send and receive at once."""
    gathers_tokens: bool = False
    """Every rank of experts sees all their tokens, in place of being sent its own."""
    capacity: float = 0.0
    """Each expert's rows are padded or cut to this many times an even share; 0 leaves them as they are."""
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    any_routing: bool = False
    """There is room for all tokens to choose one rank's experts, as real values may."""
