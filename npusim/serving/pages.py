"""The KV cache of one rank, counted in bytes of whole pages, and the pages of prompts that it remembers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from compiler.ir import round_up
from npusim.serving.request_files import MAX_LENGTH, Request

PageKey = tuple[int, int]


class Footprint:
    """What a sequence holds. That grows ever more slowly with its length, since windows fill up."""

    def __init__(
        self,
        page_tokens: int,
        bytes_of: Callable[[int], int],
        prefill_bytes_of: Callable[[int], int] | None = None,
        has_states: bool = False,
    ) -> None:
        """A prefill may hold more. With states, a prompt can go on only from where a chunk ended."""
        self.page_tokens, self.has_states = page_tokens, has_states
        self._of_pages = cache(lambda pages: bytes_of(pages * page_tokens))
        self._prefill_bytes_of = prefill_bytes_of or bytes_of
        self.first_page_bytes = self._of_pages(1)
        self.page_bytes = self._of_pages(2) - self._of_pages(1)
        last = MAX_LENGTH // page_tokens
        self.lasting_page_bytes = self._of_pages(last + 1) - self._of_pages(last)
        """A page of the layers that never forget, which is what running sequences can share."""

    def of(self, tokens: int) -> int:
        return self._of_pages(-(-tokens // self.page_tokens))

    def while_prefilling(self, tokens: int) -> int:
        return self._prefill_bytes_of(round_up(tokens, self.page_tokens))

    def tokens_in(self, nbytes: int) -> int:
        """Of sequences that are shorter than any window."""
        return self.first_page_bytes and nbytes // (self.page_bytes or self.first_page_bytes) * self.page_tokens

    def total(self, lengths: Iterable[int], more: int) -> int:
        of_pages, size, more = self._of_pages, self.page_tokens, more + self.page_tokens - 1
        return sum([of_pages((length + more) // size) for length in lengths])

    def at_most(self, sequences: int, tokens: int) -> int:
        """For sequences with so many tokens in all, without looking at each."""
        return sequences * self.first_page_bytes + tokens // self.page_tokens * self.page_bytes


class Found(NamedTuple):
    """What a cache has of a prompt."""

    tokens: int = 0
    held_bytes: int = 0
    """In pages that running sequences hold."""
    offloaded_bytes: int = 0
    """In the host's memory."""


class PrefixCache:
    """Full pages of prompts. Those that no sequence holds stay until their room is needed, oldest out first.

    They then move to the host, which has room for `offload_bytes` of them.
    """

    def __init__(self, footprint: Footprint, offload_bytes: int = 0) -> None:
        self._footprint = footprint
        self._page_tokens, self._shared_bytes = footprint.page_tokens, footprint.lasting_page_bytes
        self._page_bytes = footprint.page_bytes or footprint.first_page_bytes or 1
        self._holders: dict[PageKey, int] = {}
        self.idle: OrderedDict[PageKey, None] = OrderedDict()
        self._offloaded: OrderedDict[PageKey, None] = OrderedDict()
        self._most_offloaded = offload_bytes // self._page_bytes
        self._with_state: set[PageKey] = set()
        self.saved_bytes = 0
        """What the sequences would hold beyond this cache's pages if each had copies of its own."""

    def find(self, request: Request, spare_pages: int = 0) -> Found:
        """The last token is always computed, and so are the last `spare_pages` of those that match."""
        keys = list(takewhile(self._has, self._keys(request, 0, request.input_tokens - 1)))
        del keys[max(0, len(keys) - spare_pages) :]
        while keys and self._footprint.has_states and keys[-1] not in self._with_state:
            keys.pop()
        held = sum(key in self._holders for key in keys)
        offloaded = sum(key in self._offloaded for key in keys) if self._offloaded else 0
        return Found(len(keys) * self._page_tokens, held * self._shared_bytes, offloaded * self._page_bytes)

    def hold(self, request: Request, start: int, end: int) -> None:
        """The pages that its tokens from `start` to `end` complete."""
        for key in self._keys(request, start, end):
            self.idle.pop(key, None)
            self._offloaded.pop(key, None)
            self.saved_bytes += self._shared_bytes * (key in self._holders)
            self._holders[key] = self._holders.get(key, 0) + 1
            if self._footprint.has_states and (key[1] + 1) * self._page_tokens == end:
                self._with_state.add(key)

    def release(self, request: Request, end: int) -> None:
        """The prompt's end is forgotten first, since its start serves more prompts."""
        for key in reversed(list(self._keys(request, 0, end))):
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
                self.saved_bytes -= self._shared_bytes
            else:
                self.idle[key] = None

    def trim(self, free_bytes: int) -> None:
        for _ in range(len(self.idle) - max(0, free_bytes) // self._page_bytes):
            self._offloaded[self.idle.popitem(last=False)[0]] = None
        for _ in range(len(self._offloaded) - self._most_offloaded):
            self._with_state.discard(self._offloaded.popitem(last=False)[0])

    def _has(self, key: PageKey) -> bool:
        return key in self._holders or key in self.idle or key in self._offloaded

    def _keys(self, request: Request, start: int, end: int) -> Iterator[PageKey]:
        size, block = self._page_tokens, request.block_tokens
        for page in range(start // size, min(end, request.input_tokens, len(request.prefix) * block) // size):
            yield request.prefix[((page + 1) * size - 1) // block], page
