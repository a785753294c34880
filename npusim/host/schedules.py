"""The order in which each stage of a pipeline takes its turns. A model is cut into chunks, numbered from its start."""

from collections import deque
from itertools import count
from typing import Literal, NamedTuple

TurnKind = Literal["forward", "backward", "inputs", "weights"]
"""A backward pass may be cut in two: the gradient of its `inputs`, and later that of its `weights`."""


class Turn(NamedTuple):
    kind: TurnKind
    chunk: int
    batch: int
    """The micro-batch."""


def forward_only(stage: int, batches: int) -> list[Turn]:
    return [Turn("forward", stage, batch) for batch in range(batches)]


def one_by_one(stage: int, stages: int, batches: int, chunks: int = 1) -> list[Turn]:
    """1F1B: some forward passes, then one of each in turn, then the backward passes that are left.

    With several `chunks` a stage it is interleaved: chunks are dealt to the stages in turn, and a stage takes as many
    micro-batches as there are stages through one before it goes on to the next.
    """

    def turn(kind: TurnKind, number: int) -> Turn:
        round_, place = divmod(number, stages * chunks)
        own = place // stages if kind == "forward" else chunks - 1 - place // stages
        return Turn(kind, own * stages + stage, round_ * stages + place % stages)

    later, total = stages - stage - 1, batches * chunks
    ahead = min(total, later if chunks == 1 else 2 * later + (chunks - 1) * stages)
    turns = [turn("forward", number) for number in range(ahead)]
    for number in range(total - ahead):
        turns += (turn("forward", ahead + number), turn("backward", number))
    return turns + [turn("backward", number) for number in range(total - ahead, total)]


def dual_pipe_v(stage: int, stages: int, batches: int) -> list[Turn]:
    """The model goes down the stages and comes back up. Weights' gradients are put off, to fill the waits."""
    down, up, later = stage, 2 * stages - 1 - stage, stages - 1 - stage
    forward, backward = ({chunk: count() for chunk in (down, up)} for _ in range(2))
    put_off: deque[Turn] = deque()
    steady, draining = batches - 2 * stages + stage + 1, enumerate([up, down] * (stage + 1))
    phases: list[tuple[int, list[tuple[TurnKind, int]]]] = [
        (2 * later, [("forward", down)]),
        (stage + 1, [("forward", down), ("forward", up)]),
        (later, [("inputs", up), ("weights", up), ("forward", up)]),
        (steady, [("forward", down), ("backward", up), ("forward", up), ("backward", down)]),
        (later, [("backward", up), ("forward", up), ("backward", down)]),
        (1, [("backward" if number <= stage else "inputs", chunk) for number, chunk in draining]),
        (later, [("weights", down), ("inputs", down)]),
        (stage + 1, [("weights", down)]),
    ]
    turns = []
    for kind, chunk in (step for times, steps in phases for step in steps * times):
        if kind == "weights":
            turns.append(put_off.popleft()._replace(kind=kind))
            continue
        turns.append(Turn(kind, chunk, next((forward if kind == "forward" else backward)[chunk])))
        if kind == "inputs":
            put_off.append(turns[-1])
    return turns
