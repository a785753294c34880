"""What a sequence takes of a rank's cache, as an engine lays out the pages of unlike layers."""

from collections.abc import Sequence

from compiler.ir import ceil_div, round_up
from npusim.serving.pages import Footprint
from workloads.llm.decoder import LayerCache

_LIKE_COUNTS = 1.5
"""Kinds of layer whose counts differ by less than this factor are padded to the larger, as one group each."""


def exact_footprint(caches: Sequence[LayerCache], page_tokens: int, states: int) -> Footprint:
    """Each layer holds just what it needs, and a sequence so many `states`."""

    def bytes_of(tokens: int) -> int:
        each = (own.token_bytes * min(tokens, own.span or tokens) + states * own.state_bytes for own in caches)
        return sum(own.layers * nbytes for own, nbytes in zip(caches, each))

    return Footprint(page_tokens, bytes_of, has_states=any(own.state_bytes for own in caches))


def padded_footprint(caches: Sequence[LayerCache], page_tokens: int, states: int, step_tokens: int) -> Footprint:
    """With one pool of equal pages. `step_tokens` is the most that a step adds to a window."""
    kinds: dict[tuple[int, bool], list[LayerCache]] = {}
    for own in caches:
        kinds.setdefault((own.span, bool(own.state_bytes)), []).append(own)
    counts = {kind: sum(own.layers for own in alike) for kind, alike in kinds.items()}
    token_bytes = max(own.token_bytes for own in caches)
    is_uneven = len({own.token_bytes for own in caches}) > 1 and not any(own.state_bytes for own in caches)
    if not token_bytes or is_uneven or list(kinds) == [(0, False)]:  # a page of smaller tokens holds more of them
        return exact_footprint(caches, page_tokens, states)
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < _LIKE_COUNTS * fewest else fewest
    page_bytes = page_tokens * token_bytes
    if linear := max((own for own in caches if own.state_bytes), key=lambda own: own.state_bytes, default=None):
        # A page grows until its keys, which are half of it, are as large as a recurrent state.
        page_tokens *= ceil_div(2 * linear.largest_state_bytes, page_bytes)
        page_bytes = page_tokens * token_bytes + linear.state_bytes - linear.largest_state_bytes

    def bytes_of(tokens: int, new: int = 1) -> int:
        pages = 0
        for (span, has_state), count in counts.items():
            own = ceil_div(tokens, page_tokens)
            if span:  # a window seldom starts where a page does
                own = min(own, ceil_div(span - 1 + new, page_tokens) + 1)
            pages += round_up(count, group) * (states if has_state else own)
        return pages * page_bytes

    return Footprint(page_tokens, bytes_of, lambda tokens: bytes_of(tokens, step_tokens), has_states=bool(linear))
