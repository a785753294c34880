"""Choosing the server for a request, among independent ones."""

from itertools import takewhile

from npusim.serving.request_files import Request

_LEAST_MATCH = 0.3
"""A server that has seen less of a prompt than this share gains nothing over the others."""
_MOST_LEAD, _MOST_RATIO = 32, 1.5
"""A server that has both this many more requests than the idlest, and this many times as many, is passed over."""


class Router:
    def __init__(self, policy: str, servers: int) -> None:
        self._policy, self._sent = policy, 0
        self.loads = [0] * servers
        """The requests that each has not yet answered."""
        self._seen: list[set[tuple[int, int]]] = [set() for _ in range(servers)]

    def choose(self, request: Request) -> int:
        server = self.loads.index(min(self.loads))
        if self._policy == "round-robin":
            server = self._sent % len(self.loads)
        elif self._policy == "prefix" and len(self.loads) > 1:
            server = self._by_prefix(request, server)
        self._sent += 1
        self.loads[server] += 1
        return server

    def _by_prefix(self, request: Request, idlest: int) -> int:
        """A router remembers where it sent each prompt, but not what the servers have forgotten since."""
        blocks = list(enumerate(request.prefix))
        matches = [len(list(takewhile(seen.__contains__, blocks))) for seen in self._seen]
        best = max(range(len(matches)), key=lambda server: (matches[server], -self.loads[server]))
        is_crowded = self.loads[best] > max(self.loads[idlest] + _MOST_LEAD, self.loads[idlest] * _MOST_RATIO)
        if is_crowded or matches[best] * request.block_tokens < _LEAST_MATCH * request.input_tokens:
            best = idlest
        self._seen[best].update(blocks)
        return best
