"""Micro-batches through a pipeline. Each stage is a process that takes its turns in order, once their inputs arrive."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import simpy
from simpy.events import ProcessGenerator

from npusim.host.schedules import Turn

MAX_TURNS = 2_000_000
_Message = tuple[bool, int, int]
"""Whether it goes forward, the chunk that it goes to, and its micro-batch."""


class Chunk(NamedTuple):
    stage: int
    forward_us: float
    backward_us: float = 0.0
    weights_us: float = 0.0
    """The part of the backward pass that can be put off."""
    hop_us: float = 0.0
    """To the next chunk, or back from it."""
    earliest_us: float = 0.0
    """It cannot start before its weights are there."""

    def time_us(self, kind: str) -> float:
        if kind == "forward":
            return self.forward_us
        if kind == "backward":
            return self.backward_us
        return self.weights_us if kind == "weights" else self.backward_us - self.weights_us


class Played(NamedTuple):
    stage: int
    turn: Turn
    start_us: float
    end_us: float
    sent_us: float
    """When its result has reached the next stage; `end_us` if it goes to none."""


def play(orders: Sequence[Sequence[Turn]], chunks: Sequence[Chunk], overlap: bool) -> list[list[Played]]:
    """Each stage's turns with their times. With `overlap` a stage goes on while it sends, and otherwise it waits."""
    env = simpy.Environment()
    arrivals_us: dict[_Message, float] = {}
    awaited: dict[_Message, simpy.Event] = {}
    link_free_us: defaultdict[tuple[int, int], float] = defaultdict(float)
    played: list[list[Played]] = [[] for _ in orders]

    def send(turn: Turn, stage: int, now_us: float) -> float:
        is_forward = turn.kind == "forward"
        target = turn.chunk + (1 if is_forward else -1)
        if turn.kind == "weights" or not 0 <= target < len(chunks):
            return now_us
        link, message = (stage, chunks[target].stage), (is_forward, target, turn.batch)
        sent_us = max(link_free_us[link], now_us) + chunks[min(turn.chunk, target)].hop_us
        link_free_us[link] = arrivals_us[message] = sent_us
        if message in awaited:
            awaited.pop(message).succeed()
        return sent_us

    def work(stage: int) -> ProcessGenerator:
        """It keeps a clock of its own, and gives way to the others only where it lacks a message."""
        free_us = 0.0
        for turn in orders[stage]:
            chunk, is_forward = chunks[turn.chunk], turn.kind == "forward"
            start_us = max(free_us, chunk.earliest_us)
            if turn.kind != "weights" and turn.chunk != (0 if is_forward else len(chunks) - 1):
                if (message := (is_forward, turn.chunk, turn.batch)) not in arrivals_us:
                    yield awaited.setdefault(message, env.event())
                start_us = max(start_us, arrivals_us.pop(message))
            end_us = start_us + chunk.time_us(turn.kind)
            played[stage].append(Played(stage, turn, start_us, end_us, sent_us := send(turn, stage, end_us)))
            free_us = end_us if overlap else sent_us

    env.run(env.all_of([env.process(work(stage)) for stage in range(len(orders))]))
    return played
