"""A step's tables and its Chrome trace."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import TypedDict

from npusim.export.chrome.lanes import Lane, Lanes, Slice, nanoseconds, spaced, trace_bytes
from npusim.training.framework import Framework
from npusim.training.memory import activation_levels, memory_of
from npusim.training.passes import Direction, factor_of, runs_of
from npusim.training.probes import Launch
from npusim.training.step import Step
from workloads.llm.training.parts import Slot

MOST_TRACED_TURNS = 12_000


class PassRow(TypedDict):
    stage: int
    kind: str
    chunk: int | None
    micro_batch: int | None
    start_ms: float
    duration_ms: float


class StageRow(TypedDict):
    stage: int
    layers: int
    busy_ms: float
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    hccl_bytes: int


class LaunchRow(TypedDict):
    name: str
    direction: str
    type: str
    work: str
    duration_us: float
    count: int
    total_ms: float


def pass_rows(step: Step) -> list[PassRow]:
    """Each stage's passes, and then the work beside them."""
    rows = [
        PassRow(
            stage=own.stage,
            kind=own.turn.kind,
            chunk=own.turn.chunk,
            micro_batch=own.turn.batch,
            start_ms=own.start_us / 1000,
            duration_ms=(own.end_us - own.start_us) / 1000,
        )
        for turns in step.played
        for own in turns
    ]
    for stage, name, start_us, end_us in step.spans:
        times = {"start_ms": start_us / 1000, "duration_ms": (end_us - start_us) / 1000}
        rows.append(PassRow(stage=stage, kind=name, chunk=None, micro_batch=None, **times))  # type: ignore[typeddict-item]
    return rows


def stage_rows(step: Step) -> list[StageRow]:
    return [
        StageRow(
            stage=stage,
            layers=sum(isinstance(slot.place, int) for slot in step.job.slots_of(stage)),
            busy_ms=sum(own.end_us - own.start_us for own in step.played[stage]) / 1000,
            **memory._asdict(),  # type: ignore[typeddict-item]
        )
        for stage, memory in enumerate(memory_of(step.job))
    ]


def launch_rows(step: Step, framework: Framework) -> list[LaunchRow]:
    """One rank of each stage, over the step. The first of equal layers stands for them all."""
    job, counts = step.job, Counter[tuple[str, Launch]]()
    directions: tuple[Direction, ...] = ("forward", "backward")
    slots: list[Slot] = [slot for chunk in job.chunks for slot in chunk.slots]
    for slot in slots:
        for direction in directions:
            for own, is_again in runs_of(job, slot, direction):
                counts.update(("recompute" if is_again else direction, launch) for launch in own.launches)
    rows = []
    for (label, (name, type_, work, time_us)), times in counts.items():
        time_us, times = time_us * factor_of(work, job, framework), times * job.micro_batches
        row = LaunchRow(name=name, direction=label, type=type_, work=work, duration_us=time_us, count=times, total_ms=0)
        rows.append(row | {"total_ms": times * time_us / 1000})
    return sorted(rows, key=lambda row: -row["total_ms"])


def training_trace(step: Step) -> bytes:
    """A long step keeps its start and its end."""
    job, most = step.job, MOST_TRACED_TURNS // len(step.played) // 2
    is_cut = len(step.played[0]) > 2 * most
    about = {"model": job.model.name[:200], "soc": job.chip.name[:200]}
    omitted = [f"all but the first and the last {most:,} passes of each stage"] if is_cut else []
    return trace_bytes({**about, "omitted": omitted}, _events(step, most))


def _events(step: Step, most: int) -> Iterator[str]:
    names = [f"Stage {stage}" for stage in range(len(step.played))]
    lanes = Lanes(names, count(len(names) + 1))
    yield from lanes.process_names()
    for stage, (name, turns) in enumerate(zip(names, step.played)):
        levels = list(zip(turns, activation_levels(step.job, (own.turn for own in turns))))
        passes, sends = [], []
        for own, (turn, nbytes) in [*levels[:most], *levels[most:][-most:]]:
            start_ns, end_ns = nanoseconds(own.start_us), nanoseconds(own.end_us)
            about = {"micro_batch": turn.batch, "chunk": turn.chunk}
            passes.append(Slice(start_ns, end_ns, f"{turn.kind} {turn.batch}", turn.kind, about))
            if own.sent_us > own.end_us:
                sends.append(Slice(end_ns, nanoseconds(own.sent_us), "send", "send"))
            yield lanes.counter(name, "Activations", start_ns, "GiB", round(nbytes / 2**30, 3))
        others = [
            Slice(nanoseconds(span.start_us), nanoseconds(span.end_us), span.name, "step")
            for span in sorted(step.spans, key=lambda span: span.start_us)
            if span.stage == stage
        ]
        for order, (title, slices) in enumerate(
            {"Passes": passes, "Sends": sends, "Replicas and optimiser": others}.items()
        ):
            yield from lanes.slices(Lane(name, title, order), spaced(slices)) if slices else ()
