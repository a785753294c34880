"""Compiling a model's stages, and one result from theirs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from compiler.driver import compile_graph
from compiler.errors import LimitError
from compiler.ir import Graph
from compiler.ir.ranks import RankGraphs, Shard
from compiler.options import Options
from compiler.plan.memory import TooLarge
from compiler.plan.plan import Plan, Stage, Staging
from compiler.target import Chip
from compiler.target.system import System
from npusim.results.stages import Played, joined_rows, loading_us, whole_summary
from npusim.runs.result import Result
from workloads.staged import Staged, StageGraphs


def compile_stages(staged: Staged, chip: Chip, options: Options, system: System) -> Plan:
    stages = []
    for own in staged.stages:
        try:
            plan = compile_graph(_ranks(own), chip, _options_for(own, options), system)
        except TooLarge as error:
            raise LimitError(f"The stage {own.name} is too large. {error}") from None
        stages.append(Stage(own.name, own.kind, own.repeats, plan))
    warnings = [*staged.warnings, *(warning for stage in stages for warning in stage.plan.warnings)]
    if any(loading_us(stages)):
        warnings.append("The stages' weights do not fit together, so each stage first loads its own from the host.")
    longest = max(stages, key=lambda stage: stage.repeats * (stage.plan.estimated_us or 0))
    staging = Staging(options.parallelism, staged.batch, tuple(staged.uncounted), staged.image_tokens)
    estimated_us = sum(stage.repeats * (stage.plan.estimated_us or 0) for stage in stages)
    return replace(
        longest.plan, stages=stages, staging=staging, estimated_us=estimated_us, warnings=list(dict.fromkeys(warnings))
    )


def _ranks(stage: StageGraphs) -> RankGraphs:
    def graph_of(rank: int, folded: bool = False) -> Graph:
        return stage.graph_of(Shard(stage.layout, rank), folded)

    return RankGraphs(stage.layout, graph_of, folded_of=partial(graph_of, folded=True))


def _options_for(stage: StageGraphs, options: Options) -> Options:
    dump = options.dump_passes and f"{options.dump_passes}/{stage.name}"
    return replace(options, dump_passes=dump, **stage.layout.options)


def whole_result(plan: Plan, staging: Staging, results: Sequence[Result], source: dict[str, Any]) -> Result:
    """Its figures and layers count every repeat. Its other tables have each stage once, one after the other."""
    played = list(map(Played, plan.stages, results, loading_us(plan.stages)))
    widest = max(results, key=lambda result: result.summary["chips"])
    record = {
        "summary": whole_summary(plan, staging, played),
        "system": widest.system,
        "planned_ranks": widest.planned_ranks,
        "ranks": widest.ranks,
        "source": source,
        "options": widest.options | staging.parallelism.options | {"dump_passes": None},
        "chip": widest.chip,
        "warnings": list(dict.fromkeys([*plan.warnings, *(text for own in results for text in own.warnings)])),
        "decisions": [row for own in results for row in own.decisions],
        "elided": [row for own in results for row in own.elided],
    }
    return Result(record, lambda table: joined_rows(played, table), results[0].outputs)
