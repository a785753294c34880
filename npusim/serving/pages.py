"""The KV cache of one rank, counted in bytes of whole pages, and the pages of prompts that it remembers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from npusim.serving.request_files import MAX_LENGTH, Request

PageKey = tuple[int, int]


class Footprint:
    """What a sequence holds. That grows ever more slowly with its length, since windows fill up."""

    def __init__(self, page_tokens: int, bytes_of: Callable[[int], int]) -> None:
        self.page_tokens = page_tokens
        self._of_pages = cache(lambda pages: bytes_of(pages * page_tokens))
        self.first_page_bytes = self._of_pages(1)
        self.page_bytes = self._of_pages(2) - self._of_pages(1)
        last = MAX_LENGTH // page_tokens
        self.lasting_page_bytes = self._of_pages(last + 1) - self._of_pages(last)
        """A page of the layers that never forget, which is what prompts can share."""

    def of(self, tokens: int) -> int:
        return self._of_pages(-(-tokens // self.page_tokens))

    def tokens_in(self, nbytes: int) -> int:
        """Of sequences that are shorter than any window."""
        return nbytes // (self.page_bytes or self.first_page_bytes) * self.page_tokens

    def total(self, lengths: Iterable[int], more: int) -> int:
        of_pages, size, more = self._of_pages, self.page_tokens, more + self.page_tokens - 1
        return sum([of_pages((length + more) // size) for length in lengths])

    def at_most(self, sequences: int, tokens: int) -> int:
        """For sequences with so many tokens in all, without looking at each."""
        return sequences * self.first_page_bytes + tokens // self.page_tokens * self.page_bytes


class PrefixCache:
    """Full pages of prompts. Those that no sequence holds stay until their room is needed, oldest out first."""

    def __init__(self, footprint: Footprint) -> None:
        self._page_tokens, self._page_bytes = footprint.page_tokens, footprint.lasting_page_bytes
        self._holders: dict[PageKey, int] = {}
        self.idle: OrderedDict[PageKey, None] = OrderedDict()
        self.saved_bytes = 0
        """What the sequences would hold beyond this cache's pages if each had copies of its own."""

    def find(self, request: Request) -> tuple[int, int]:
        """The tokens that need no computing, which the last never is, and the bytes of them that others hold."""
        pages = held = 0
        for key in self._keys(request, 0, request.input_tokens - 1):
            if key not in self._holders and key not in self.idle:
                break
            pages, held = pages + 1, held + (key in self._holders)
        return pages * self._page_tokens, held * self._page_bytes

    def hold(self, request: Request, start: int, end: int) -> None:
        """The pages that its tokens from `start` to `end` complete."""
        for key in self._keys(request, start, end):
            self.idle.pop(key, None)
            self.saved_bytes += self._page_bytes * (key in self._holders)
            self._holders[key] = self._holders.get(key, 0) + 1

    def release(self, request: Request, end: int) -> None:
        """The prompt's end is forgotten first, since its start serves more prompts."""
        for key in reversed(list(self._keys(request, 0, end))):
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
                self.saved_bytes -= self._page_bytes
            else:
                self.idle[key] = None

    def trim(self, free_bytes: int) -> None:
        for _ in range(len(self.idle) - max(0, free_bytes) // self._page_bytes):
            self.idle.popitem(last=False)

    def _keys(self, request: Request, start: int, end: int) -> Iterator[PageKey]:
        size, block = self._page_tokens, request.block_tokens
        for page in range(start // size, min(end, request.input_tokens, len(request.prefix) * block) // size):
            yield request.prefix[((page + 1) * size - 1) // block], page
