"""Linear attention: ops that carry a state of fixed size from token to token, and update it in place."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.elementwise import sigmoid
from compiler.ops.registry import Array, Family, Op, Trait, register
from compiler.ops.rules import require


def sequence_lengths(attributes: Attributes, sequences: int, tokens: int) -> list[tuple[int, bool]]:
    """The new tokens of each sequence, and whether it starts with them."""
    lengths = attributes["query_lens"] or (tokens // sequences,) * sequences
    starts = [
        attributes["fresh"] or new == held for new, held in zip(lengths, attributes["kv_lens"] or [0] * sequences)
    ]
    return list(zip(lengths, starts))


def _sequences(attributes: Attributes, state: Array, tokens: int) -> Iterator[tuple[int, slice, Array]]:
    lengths = sequence_lengths(attributes, len(state), tokens)
    for index, ((length, starts), end) in enumerate(zip(lengths, accumulate(length for length, _ in lengths))):
        yield index, slice(end - length, end), np.zeros_like(state[index]) if starts else state[index]


def _check_lengths(attributes: Attributes, state: TensorType, x: TensorType) -> None:
    sequences, tokens = int(state.shape[0]), int(x.shape[0])
    require(sequences and {len(attributes[key]) for key in _LENGTHS} <= {0, sequences}, "it needs a state a sequence.")
    total = sum(attributes["query_lens"]) or tokens // sequences * sequences
    require(total == tokens, f"its sequences do not add up to its {tokens} tokens.")


def _infer_conv(
    attributes: Attributes, state: TensorType, x: TensorType, weight: TensorType, bias: object = None
) -> list[TensorType]:
    require(len(x.shape) == len(weight.shape) == 2, "it needs rows [tokens, channels] and weights [channels, width].")
    shape = (weight.shape[1] - 1, x.shape[1])
    require(state.shape[1:] == shape and weight.shape[0] == x.shape[1], f"a sequence's state must be {list(shape)}.")
    require(attributes["activation"] in ("silu", ""), "its activation must be silu or empty.")
    _check_lengths(attributes, state, x)
    return [state, x]


def _conv(attributes: Attributes, state: Array, x: Array, weight: Array, bias: Array | None = None) -> list[Array]:
    after, y = state.copy(), np.empty_like(x)
    for index, tokens, before in _sequences(attributes, state, len(x)):
        line, length = np.concatenate([before, x[tokens]]), len(x[tokens])
        y[tokens] = sum(line[tap : tap + length] * weight[:, tap] for tap in range(weight.shape[1]))
        after[index] = line[length:]
    y = y if bias is None else y + bias
    return [after, y * sigmoid(y) if attributes["activation"] else y]


def _infer_delta(attributes: Attributes, state: TensorType, *operands: TensorType) -> list[TensorType]:
    q, k, v, decay, beta = operands
    require(len(q.shape) == len(v.shape) == 3 and q.shape == k.shape, "it needs heads as [tokens, heads, size].")
    require(v.shape[1] % q.shape[1] == 0, "the key heads must divide the value heads.")
    require(decay.shape[1:] == beta.shape[1:] == v.shape[1:2], "it needs a decay and a beta for each value head.")
    shape = (v.shape[1], k.shape[2], v.shape[2])
    require(state.shape[1:] == shape, f"a sequence's state must be {list(shape)}.")
    _check_lengths(attributes, state, v)
    return [state, v]


def _delta_rule(attributes: Attributes, state: Array, *operands: Array) -> list[Array]:
    q, k, v, decay, beta = operands
    q, k = ((x / np.sqrt((x * x).sum(2, keepdims=True) + 1e-6)).repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    after, y = state.copy(), np.empty_like(v)
    for index, tokens, memory in _sequences(attributes, state, len(v)):
        for t in range(tokens.start, tokens.stop):
            memory = memory * np.exp(decay[t])[:, None, None]
            surprise = (v[t, :, None] - k[t, :, None] @ memory) * beta[t, :, None, None]
            memory = memory + k[t, :, :, None] * surprise
            y[t] = (q[t, :, None] @ memory)[:, 0] * q.shape[2] ** -0.5
        after[index] = memory
    return [after, y]


def _scan(attributes: Attributes, state: Array, *operands: Array) -> list[Array]:
    q, k, v, decay, strength = operands
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    after, y = state.copy(), np.empty_like(v)
    for index, tokens, memory in _sequences(attributes, state, len(v)):
        for t in range(tokens.start, tokens.stop):
            memory = (
                memory * np.exp(decay[t])[:, None, None] + k[t, :, :, None] * (v[t] * strength[t, :, None])[:, None]
            )
            y[t] = (q[t, :, None] @ memory)[:, 0]
        after[index] = memory
    return [after, y]


# All take the states of all sequences first, and give them back first. Sequences follow one another along the tokens,
# with `query_lens` or else equally long. One starts from a zero state if its `kv_lens` entry is its query length,
# and all do with `fresh`.
_LENGTHS = {"query_lens": (), "kv_lens": ()}
_DEFAULTS = {**_LENGTHS, "fresh": False}
# A convolution of each channel over the last few tokens. Its state holds those that came before.
register(
    Op(
        "CausalConv",
        Family.SEQUENCE,
        _infer_conv,
        _conv,
        "CausalConv1d",
        traits=Trait.MUTATES,
        defaults={**_DEFAULTS, "activation": "silu"},
    )
)
# Inputs: state, q, k, v, the logarithm of the decay, and beta. Queries and keys are scaled to unit length first.
register(
    Op(
        "GatedDeltaRule",
        Family.SEQUENCE,
        _infer_delta,
        _delta_rule,
        "RecurrentGatedDeltaRule",
        traits=Trait.MUTATES,
        defaults=_DEFAULTS,
    )
)
# Mamba 2's, with the same inputs. It only adds to its state, and scales nothing.
register(Op("SelectiveScan", Family.SEQUENCE, _infer_delta, _scan, traits=Trait.MUTATES, defaults=_DEFAULTS))
