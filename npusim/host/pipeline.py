"""Micro-batches through a pipeline. Each stage is a process that takes its turns in order, once their inputs arrive."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import simpy
from simpy.events import ProcessGenerator

from npusim.host.schedules import Turn

MAX_TURNS = 2_000_000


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
        if kind == "inputs":
            return self.backward_us - self.weights_us
        return {"forward": self.forward_us, "backward": self.backward_us, "weights": self.weights_us}[kind]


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
    arrivals: defaultdict[tuple[bool, int, int], simpy.Event] = defaultdict(env.event)
    link_free_us: defaultdict[tuple[int, int], float] = defaultdict(float)
    played: list[list[Played]] = [[] for _ in orders]

    def send(turn: Turn, stage: int) -> float:
        is_forward = turn.kind == "forward"
        target = turn.chunk + (1 if is_forward else -1)
        if turn.kind == "weights" or not 0 <= target < len(chunks):
            return env.now
        link = stage, chunks[target].stage
        link_free_us[link] = max(link_free_us[link], env.now) + chunks[min(turn.chunk, target)].hop_us
        arrivals[is_forward, target, turn.batch].succeed(link_free_us[link])
        return link_free_us[link]

    def work(stage: int) -> ProcessGenerator:
        for turn in orders[stage]:
            chunk, is_forward = chunks[turn.chunk], turn.kind == "forward"
            start_us = chunk.earliest_us
            if turn.kind != "weights" and turn.chunk != (0 if is_forward else len(chunks) - 1):
                arrival = arrivals[key := (is_forward, turn.chunk, turn.batch)]
                if not arrival.triggered:
                    yield arrival
                start_us = max(start_us, arrivals.pop(key).value or 0.0)
            start_us = max(start_us, env.now)
            yield env.timeout(start_us - env.now + chunk.time_us(turn.kind))
            played[stage].append(Played(stage, turn, start_us, env.now, sent_us := send(turn, stage)))
            if not overlap and sent_us > env.now:
                yield env.timeout(sent_us - env.now)

    env.run(env.all_of([env.process(work(stage)) for stage in range(len(orders))]))
    return played
