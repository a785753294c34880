"""Attention to a sequence that lies on several ranks. All tensors are [batch, tokens, heads, size]."""

from compiler.frontends.builder import Handle, apply
from compiler.ir.ranks import Shard


def by_heads(x: Handle, shard: Shard) -> Handle:
    """Ulysses' exchange: from this rank's tokens of all heads, to all tokens of its heads."""
    group, (batch, tokens, heads, size) = shard.group("ulysses"), x.shape
    if (ranks := len(group)) == 1:
        return x
    x = apply("AllToAll", x.reshape(batch, tokens, ranks, -1).permute(2, 0, 1, 3), group=group)
    return _ranks_second(x).reshape(batch, ranks * tokens, heads // ranks, size)


def by_tokens(x: Handle, shard: Shard) -> Handle:
    """The way back."""
    group, (batch, tokens, heads, size) = shard.group("ulysses"), x.shape
    if (ranks := len(group)) == 1:
        return x
    x = apply("AllToAll", _ranks_second(x.reshape(batch, ranks, tokens // ranks, -1)), group=group)
    return x.permute(1, 2, 0, 3).reshape(batch, tokens // ranks, heads * ranks, size)


def passed_on(x: Handle, shard: Shard, duplex: bool = True) -> Handle:
    """Sends `x` to the next rank of the ring, and gives what the one before sent."""
    group, place = shard.group("ring"), shard.index("ring")
    following, before = (place + 1) % len(group), (place - 1) % len(group)
    if duplex:
        sent, received = ([x.shape[0] * (at == peer) for at in range(len(group))] for peer in (following, before))
        return apply("AllToAll", x, group=group, sent=sent, received=received)
    if place % 2 == 0:
        apply("Send", x, peer=group[following])
    arrived: Handle = x.builder.op("Receive", peer=group[before], shape=x.shape, dtype=x.dtype)
    if place % 2:
        apply("Send", x, peer=group[following])
    return arrived


def _ranks_second(x: Handle) -> Handle:
    """Its first two axes change places, which moves nothing if either is 1."""
    first, second, *rest = x.shape
    return x.reshape(second, first, *rest) if 1 in (first, second) else x.permute(1, 0, 2, 3)
