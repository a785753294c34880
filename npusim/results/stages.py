"""The figures and tables of a model that runs in stages, from those of one run of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from compiler.plan.plan import ChipMemory, Plan, Stage, Staging
from compiler.timing.energy import CAUSES as ENERGY_CAUSES
from compiler.timing.overheads import copy_price
from npusim.results.attribution import causes_of
from npusim.results.energy import energy_figures
from npusim.results.evidence import UNMEASURED
from npusim.results.record import Record
from npusim.results.schema import PATH_COLUMNS, Row
from npusim.results.summary import Summary
from npusim.results.tables import StageRow

_AMOUNTS = ("macs", "issued_macs", "dram_bytes", "l2_bytes", "link_bytes", "aicpu_us", *PATH_COLUMNS.values())
_COUNTS = ("kernel_count", "aicpu_kernel_count", "simulation_events")
_SHARES = ("cube_utilisation", "cube_busy_share", "validated_share", "upper_bound_share")
_TIMES = ("start_us", "end_us", "issued_us", "time_us", "first_us", "last_us")
_TASKS = ("task", "released_by", "event_record")
_OF_LAYERS = ("kernel_us", "critical_us", "cube_busy_us", "cube_useful_us", *_AMOUNTS)
_OF_WHOLE_JOBS = 0.86, 1.7
"""Measured over predicted time, for four in five of the few jobs that were measured. No range is narrower."""


class Played(NamedTuple):
    stage: Stage
    run: Record
    loading_us: float

    @property
    def time_us(self) -> float:
        return self.stage.repeats * self.run.latency_us + self.loading_us

    def __call__(self, figure: str) -> Any:
        return cast(Row, self.run.summary)[figure]


def loading_us(stages: Sequence[Stage]) -> list[float]:
    """For each stage, the time to bring its weights from the host, if they cannot all stay on the chip."""
    chip, weights = stages[0].plan.chip, _weights_bytes(stages)
    if sum(weights) + max(_working_bytes(stages)) <= chip.dram.usable_bytes or sum(map(bool, weights)) < 2:
        return [0.0] * len(stages)
    return [nbytes / copy_price("h2d", True, chip).bytes_per_us for nbytes in weights]


def _weights_bytes(stages: Sequence[Stage]) -> list[int]:
    """A stage named `part/more` has the weights of `part`."""
    return [0 if "/" in stage.name else stage.plan.fullest.memory.weights_bytes for stage in stages]


def _working_bytes(stages: Sequence[Stage]) -> list[int]:
    return [stage.plan.peak_memory_bytes - stage.plan.fullest.memory.weights_bytes for stage in stages]


def whole_summary(plan: Plan, staging: Staging, played: Sequence[Played]) -> Summary:
    latency_us, chips = sum(own.time_us for own in played), staging.parallelism.chips
    longest = max(played, key=lambda own: own.time_us)
    summary: Row = dict(longest.run.summary)
    summary |= {key: sum(own.stage.repeats * own(key) for own in played) for key in _AMOUNTS}
    summary |= {key: sum(own(key) for own in played) for key in _COUNTS}
    summary |= {key: sum(own.time_us * (own(key) or 0) for own in played) / latency_us for key in _SHARES}
    summary["cause_pcie_us"] += sum(own.loading_us for own in played)
    summary |= {
        "model": plan.source.name,
        "chips": chips,
        "layout": str(staging.parallelism) if chips > 1 else None,
        "system": next(filter(None, (own("system") for own in played)), None),
        "latency_us": latency_us,
        "end_to_end_us": latency_us + max(own.run.end_to_end_us - own.run.latency_us for own in played),
        "estimated_us": plan.estimated_us,
        "bound": next(iter(causes_of(summary)), None),
        "batch": staging.batch,
        "samples_per_s": 1e6 * staging.batch * staging.parallelism.dp / latency_us,
        "image_tokens": staging.image_tokens,
        "uncounted": list(staging.uncounted),
        "stages": [_row(own, latency_us) for own in played],
    }
    work = {name: sum(own.stage.repeats * (own(f"energy_{name}_j") or 0) for own in played) for name in ENERGY_CAUSES}
    energy = energy_figures(work, latency_us, chips, plan.chip, staging.batch * staging.parallelism.dp, None)
    return cast(Summary, summary | _memory(plan) | _range(played) | _tokens(played) | energy)


def held_memory(stages: Sequence[Stage]) -> ChipMemory:
    """At its fullest: with all stages' weights, unless each loads its own."""
    each = [stage.plan.fullest.memory for stage in stages]
    if any(loading_us(stages)):
        return max(each, key=lambda memory: memory.total_bytes)
    fullest = max(each, key=lambda memory: memory.total_bytes - memory.weights_bytes)
    return fullest._replace(weights_bytes=sum(_weights_bytes(stages)))


def _memory(plan: Plan) -> Row:
    memory = held_memory(plan.stages)
    fits = memory.total_bytes <= plan.chip.dram.usable_bytes
    return memory._asdict() | {"peak_memory_bytes": memory.total_bytes, "fits": fits}


def _range(played: Sequence[Played]) -> Row:
    """A stage without one takes that of unmeasured work, unless it is most of the time."""
    if reason := max(played, key=lambda own: own.time_us)("no_range_reason"):
        return {"latency_low_us": None, "latency_high_us": None, "no_range_reason": reason}
    low_us, high_us = (
        sum(own.loading_us + own.stage.repeats * (own(key) or usual * own.run.latency_us) for own in played)
        for key, usual in zip(("latency_low_us", "latency_high_us"), UNMEASURED)
    )
    whole_us = sum(own.time_us for own in played)
    return {
        "latency_low_us": min(low_us, _OF_WHOLE_JOBS[0] * whole_us),
        "latency_high_us": max(high_us, _OF_WHOLE_JOBS[1] * whole_us),
    }


def _tokens(played: Sequence[Played]) -> Row:
    """All that comes before a decoder's first token counts towards it."""
    speaking = (at for at, own in enumerate(played) if "next_token" in own.stage.plan.ranks[-1].graph.outputs)
    first = next((at for at in speaking if played[at]("ttft_us")), None)
    ttft_us = None if first is None else sum(own.time_us for own in played[: first + 1])
    rate = played[-1]("tokens_per_s") if played[-1]("tpot_us") or ttft_us else None
    if rate and ttft_us and not played[-1]("tpot_us"):
        rate *= played[-1].run.latency_us / ttft_us
    return {"ttft_us": ttft_us, "tpot_us": played[-1]("tpot_us"), "tokens_per_s": rate}


def _row(own: Played, whole_us: float) -> StageRow:
    return {
        "stage": own.stage.kind,
        "name": own.stage.name,
        "repeats": own.stage.repeats,
        "each_us": own.run.latency_us,
        "latency_us": own.time_us,
        "share": own.time_us / whole_us,
        "chips": own("chips"),
        "bound": own("bound"),
        "parameters": own.stage.plan.graph.info.parameters,
        "macs": own.stage.repeats * own("macs"),
        "peak_memory_bytes": own("peak_memory_bytes"),
    }


def joined_rows(played: Sequence[Played], table: str) -> list[Row]:
    """Times, tasks and the host's calls are numbered on from stage to stage."""
    rows: list[Row] = []
    start_us, tasks, calls = 0.0, 0, 0
    for stage, run, _ in played:
        shifts = dict.fromkeys(_TIMES, start_us) | dict.fromkeys(_TASKS, tasks) | {"host_call": calls}
        for row in run.rows(table):
            row = row | {key: row[key] + shift for key, shift in shifts.items() if row.get(key) is not None}
            if table == "layers":
                row |= {key: stage.repeats * row[key] for key in _OF_LAYERS if key in row}
            rows.append(row | {"repeats": stage.repeats} if table == "kernels" else row)
        start_us, tasks, calls = (
            start_us + run.end_to_end_us,
            tasks + len(run.rows("tasks")),
            calls + len(run.rows("host")),
        )
    return rows
