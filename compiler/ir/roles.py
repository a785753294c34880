"""What a node or a tensor is for, where a later stage treats it apart. Names are only labels for the user."""

from enum import StrEnum


class NodeRole(StrEnum):
    EMBEDDING = "embedding"
    MIXING = "mixing"
    """Work across the tokens of a sequence, such as attention. It depends on their lengths, not just their count."""
    EXPERTS = "experts"
    """From sorting tokens by their expert to summing the experts' results, with any exchange between ranks."""
    SHARED_EXPERT = "shared_expert"
    LOSS = "loss"
    RECOMPUTED = "recomputed"
    """Forward work that the backward pass does again, in place of keeping its result."""


class TensorRole(StrEnum):
    STATE = "state"
    """An input that stays on the device between runs."""
    KV_CACHE = "kv_cache"
    """State that grows with each token of a sequence."""
    TOKENS = "tokens"
    """A language model's input, whose sequences may also be given back to back."""
    OPTIONAL = "optional"
    """An input that is drawn at random if the user gives only the others."""
    PARAMETER = "parameter"
    """A constant that the model's checkpoint holds, or that is made from one."""
