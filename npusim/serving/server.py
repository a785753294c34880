"""A benchmark against a server: the client, the front ends, the pools of replicas, and the caches sent between them."""

from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Many
from functools import partial
from typing import NamedTuple

import simpy

from npusim.device import Process
from npusim.serving.engine import HostCosts
from npusim.serving.replica import History, Price, Replica
from npusim.serving.request_files import Request
from npusim.serving.routing import Router
from npusim.serving.scheduler import Rules
from npusim.serving.sequences import Sequence, acceptance_lengths

_WAITING_WEIGHT = 4
"""To a server that balances its ranks, a request that waits counts as this many that run."""


class Pool(NamedTuple):
    """Servers that are alike."""

    name: str
    ranks: int
    """The data-parallel ranks of each."""
    together: bool
    """They share experts, so they step as one."""
    rules: Rules
    price: Price
    servers: int = 1
    router: str = "least-requests"


class Benchmark(NamedTuple):
    sequences: list[Sequence]
    history: History
    replicas: list[tuple[str, int]]
    """The pool and the first data-parallel rank of each. Ranks are numbered on through a pool's servers."""
    transfer_us: float
    """Summed over the requests."""
    pools: Many[Pool]


class _Ranks:
    """A pool at work."""

    def __init__(self, server: "_Server", pool: Pool, on_done: Callable[[int, Sequence], None]) -> None:
        self.pool, self.router = pool, Router(pool.router, pool.servers)
        self.loads = [0] * (pool.ranks * pool.servers)
        self.places: list[tuple[Replica, int]] = []
        size = pool.ranks if pool.together else 1
        for first in range(0, len(self.loads), size):
            done = partial(lambda first, rank, sequence: on_done(first + rank, sequence), first)
            replica = Replica(server.env, len(server.replicas), size, pool.rules, pool.price, server.history, done)
            server.replicas.append((pool.name, first))
            self.places += [(replica, rank) for rank in range(size)]

    def choose(self, sequence: Sequence) -> int:
        """The router picks a server, which picks the rank with the least to do."""

        def work(rank: int) -> int:
            replica, place = self.places[rank]
            running = replica.ranks[place].running
            return running + _WAITING_WEIGHT * (self.loads[rank] - running)

        first = self.router.choose(sequence.request) * self.pool.ranks
        rank = min(range(first, first + self.pool.ranks), key=work)
        self.loads[rank] += 1
        return rank

    def submit(self, rank: int, sequence: Sequence) -> None:
        replica, place = self.places[rank]
        sequence.replica = rank
        replica.submit(place, sequence)

    def release(self, rank: int, sequence: Sequence) -> None:
        replica, place = self.places[rank]
        self.loads[rank] -= 1
        self.router.loads[rank // self.pool.ranks] -= 1
        replica.ranks[place].release(sequence)


class _Server:
    def __init__(
        self, pools: Many[Pool], host: HostCosts, transfer_us: Callable[[int], float], slots: int, pause_us: float
    ) -> None:
        self.env, self.history, self.host = simpy.Environment(), History(), host
        self.replicas: list[tuple[str, int]] = []
        self.entry = _Ranks(self, pools[0], self._hand_over if len(pools) > 1 else self._end)
        self.decode = _Ranks(self, pools[1], self._end) if len(pools) > 1 else self.entry
        self.transfer_us, self.transferred_us = transfer_us, 0.0
        self._front_free_us = [0.0] * len(self.entry.loads)
        self._link_free_us = [0.0] * len(self.entry.loads)
        self._slots, self._pause_us = slots, pause_us
        self._held: deque[Sequence] = deque()

    def client(self, sequences: Many[Sequence]) -> Process:
        for sequence in sequences:
            if sequence.request.arrival_us > self.env.now:
                yield self.env.timeout(sequence.request.arrival_us - self.env.now)
            if self._slots:
                self._slots -= 1
                self._send(sequence)
            else:
                self._held.append(sequence)

    def _send(self, sequence: Sequence) -> None:
        rank, sequence.sent_us = self.entry.choose(sequence), self.env.now
        work_us = self.host.request_us + self.host.prompt_token_us * sequence.request.input_tokens
        self._front_free_us[rank] = max(self.env.now, self._front_free_us[rank]) + work_us
        self._at(self._front_free_us[rank], lambda: self.entry.submit(rank, sequence))

    def _hand_over(self, rank: int, sequence: Sequence) -> None:
        """A rank sends one cache at a time, and keeps its pages till then. The decoder redoes the last token."""

        def arrive() -> None:
            self.entry.release(rank, sequence)
            self.entry.places[rank][0].wake()
            sequence.handed_us, sequence.computed = self.env.now, sequence.computed - 1
            self.decode.submit(self.decode.choose(sequence), sequence)

        sequence.prefilled_us = self.env.now
        self.transferred_us += (duration_us := self.transfer_us(sequence.computed))
        self._link_free_us[rank] = max(self.env.now, self._link_free_us[rank]) + duration_us
        self._at(self._link_free_us[rank], arrive)

    def _end(self, rank: int, sequence: Sequence) -> None:
        self.decode.release(rank, sequence)
        self._at(self.env.now + self._pause_us, self._next)

    def _next(self) -> None:
        if self._held:
            self._send(self._held.popleft())
        else:
            self._slots += 1

    def _at(self, time_us: float, action: Callable[[], None]) -> None:
        if time_us <= self.env.now:
            action()
        else:
            self.env.timeout(time_us - self.env.now).callbacks.append(lambda _: action())


def run_benchmark(
    requests: Many[Request],
    pools: Many[Pool],
    host: HostCosts,
    max_concurrency: int | None = None,
    transfer_us: Callable[[int], float] = lambda tokens: 0.0,
    pause_us: float = 0.0,
) -> Benchmark:
    """With two pools the first only prefills, and `transfer_us` is the time to send a cache of so many tokens.

    In a closed loop, a user pauses for `pause_us` before the next request.
    """
    server = _Server(pools, host, transfer_us, max_concurrency or len(requests), pause_us)
    rules = pools[-1].rules
    accepted = acceptance_lengths(len(requests), rules.acceptance_length, rules.drafts, rules.acceptance_spread)
    sequences = [Sequence(index, request, accepted[index]) for index, request in enumerate(requests)]
    server.env.process(server.client(sequences))
    server.env.run()
    assert all(sequence.is_finished for sequence in sequences), "the server has stopped with requests unfinished"
    return Benchmark(sequences, server.history, server.replicas, server.transferred_us, pools)
