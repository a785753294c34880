"""What a worker does for the search: bound a set of servers, and simulate it until it holds or cannot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

import numpy as np

from compiler.errors import Error
from npusim.batch.points import Point
from npusim.batch.shipping import Parcel
from npusim.results.schema import Row
from npusim.serving.deployment import Deployment
from npusim.serving.figures import Floats, request_times_ms
from npusim.serving.keywords import split_keywords
from npusim.serving.load import accepted, requests_of
from npusim.serving.options import PREFILL_PREFIX
from npusim.serving.points import unpack_keywords
from npusim.serving.pools import is_overloaded
from npusim.serving.ranges import of_engine
from npusim.serving.request_files import Request
from npusim.serving.room import NoRoom, checked_room
from npusim.serving.search.alone import run_alone
from npusim.serving.search.batches import BUDGETS, Choices, Trial, batch_sizes, best_trial
from npusim.serving.search.bounds import Floor
from npusim.serving.search.limits import Limits
from npusim.serving.search.loads import has_rate, longer_load
from npusim.serving.search.verdicts import must_run_all, slowness_of, strains_of
from npusim.serving.server import Benchmark
from npusim.serving.steps import StepSeries
from npusim.serving.summary import summarise, warnings_of

NO_ROOM, TOO_SLOW, CANNOT_RUN = "memory", "bound", "compiler"
Part = Literal["whole", "prefill", "decode"]
Effort = Literal["glance", "search", "force", "confirm"]
"""Each goes further: the usual batch limits alone; others too; whatever the bounds say; and in a longer run too."""
_FAR, _FULL_CACHE = 1.15, 0.9
_SPARE = 0.8
_PREFILL_BUDGET = 8192
_TRADE, _THRASHING = 1.1, 2
"""How much more efficient a smaller batch may be: by fitting a graph or a tile better, and by fitting the cache."""
_SETTLED_STRAIN, _SETTLED_LIVES = 0.7, 10
"""A run that is this far within its limits, and lasts so many times as long as a request, needs no longer one."""


class Job(TypedDict):
    keywords: dict[str, Any]
    """Those that the search has chosen."""
    part: Part
    """One pool may be tried alone, beside another that takes all the time that the limits leave it."""
    effort: Effort


class Report(TypedDict, total=False):
    """Of a job that was simulated, or else pruned."""

    row: Row
    chosen: dict[str, Any]
    """The keywords of that row."""
    holds: bool
    may_hold: bool
    """It missed at a glance."""
    lasts: bool
    """It needs no longer run, or has had one."""
    strain: float
    is_too_deep: bool
    """Its later tokens are far too slow, and further stages would give it nothing but room that it does not need."""
    by: str
    reason: str
    is_final: bool
    """More replicas would not help."""


class JobsPoint(Point):
    limits: dict[str, Any]
    is_slow: bool
    """To hold is to be `sure`."""
    jobs: list[Job]


def try_jobs(point: JobsPoint, parcel: Parcel) -> list[Report]:
    model, keywords = unpack_keywords(point, parcel)
    serving = Deployment.of(model, *split_keywords(keywords)).serving
    requests, reports = accepted(requests_of(serving), serving), []
    for job in point["jobs"]:
        try:
            reports.append(_Attempt(model, keywords, requests, job, Limits(**point["limits"]), point["is_slow"]).make())
        except Error as error:
            reports.append(Report(by=NO_ROOM if isinstance(error, NoRoom) else CANNOT_RUN, reason=str(error)))
            reports[-1]["is_final"] = True
    return reports


class _Attempt:
    def __init__(
        self, model: str, given: Mapping[str, Any], requests: list[Request], job: Job, limits: Limits, is_slow: bool
    ) -> None:
        self.model, self.requests, self.job, self.limits, self.is_slow = model, requests, job, limits, is_slow
        self.keywords = {**given, **job["keywords"]}
        self.deployment = self._deployed({})
        self.roles = list(self.deployment.pools) if job["part"] == "whole" else [job["part"]]
        self._budget_key = PREFILL_PREFIX * (self.deployment.role == "decode") + "max_num_batched_tokens"
        self._output_tokens = float(np.mean([request.output_tokens for request in requests]))
        self._refusal: Error | None = None
        slowness = max(of_engine(self.deployment).high or 1, 1) if is_slow else 1
        self._least_tight = limits.tightened(slowness, slowness)
        """Its range is at least its engine's."""

    def make(self) -> Report:
        for pool in (self.deployment.pools[role] for role in self.roles):
            room = checked_room(pool, self.requests)
            if self.job["effort"] in ("force", "confirm"):
                continue
            floor = Floor(pool, self.requests, self._least_tight)
            if bound := (final := floor.of_one_request()) or floor.of_the_load(room):
                return Report(by=TOO_SLOW, reason=bound.reason, strain=bound.pressure, is_final=bool(final))
        choices = self._choices()
        glanced = self.job["effort"] == "glance" and self._simulate(choices.first_size, choices.first_budget)
        if not (trial := glanced or best_trial(self._simulate, choices)):
            assert self._refusal
            raise self._refusal
        report = cast(Report, trial.report | {"holds": not trial.misses, "strain": trial.strain})
        if glanced:
            report |= {"is_too_deep": False, "may_hold": bool(trial.misses)}
        return report

    def _deployed(self, changes: Mapping[str, Any]) -> Deployment:
        return Deployment.of(self.model, *split_keywords({**self.keywords, **changes}))

    def _choices(self) -> Choices:
        """The limit on sequences is that of the pool that decodes, and the budget that of the one that prefills."""
        last, entry = self.deployment, next(iter(self.deployment.pools.values()))
        scheduler, width = entry.engine.scheduler, 1 + last.serving.num_speculative_tokens
        first_size, first_budget = last.engine.scheduler.max_num_seqs, scheduler.max_num_batched_tokens
        sizes, budgets = sorted({*batch_sizes(last.engine), first_size}), list(BUDGETS)
        if last.serving.max_num_seqs or self.job["part"] == "prefill":
            sizes = [first_size]
        if entry.serving.max_num_batched_tokens or self.job["part"] == "decode":
            budgets = [first_budget]
        else:
            least = sizes[0] if scheduler.enable_chunked_prefill else entry.serving.max_model_len or 0
            if entry is not last:
                least = max(least, scheduler.max_num_seqs)
            first_budget = max(least, first_budget if entry is last else _PREFILL_BUDGET)
            budgets = [budget for budget in budgets if budget >= least]
        if entry is not last:
            most = last.engine.scheduler.max_num_batched_tokens // width
            return Choices([size for size in sizes if size <= most] or sizes, budgets, first_size, first_budget, 0, 0)
        graphs = entry.engine.graphs
        graph_tokens = max(graphs.sizes, default=0) if graphs.prefill != "eager" else 0
        return Choices(sizes, budgets, first_size, first_budget, graph_tokens, width)

    def _simulate(self, sequences: int, budget: int) -> Trial | None:
        chosen = {} if self.job["part"] == "prefill" else {"max_num_seqs": sequences}
        chosen |= {} if self.job["part"] == "decode" else {self._budget_key: budget}
        if self.job["part"] == "whole" and self.deployment.role == "decode":  # it would follow the decode pool's
            chosen[PREFILL_PREFIX + "max_num_seqs"] = self.deployment.pools["prefill"].engine.scheduler.max_num_seqs
        try:
            deployment = self._deployed(chosen)
            if self.job["part"] == "whole":
                trial = self._whole(deployment.for_load(self.requests))
            else:
                trial = self._alone(deployment.pools[self.job["part"]])
        except Error as error:
            self._refusal = error
            return None
        trial.report["chosen"] = self.job["keywords"] | chosen
        return trial

    def _whole(self, deployment: Deployment) -> Trial:
        benchmark, limits = deployment.run(self.requests), self.limits
        summary, times = summarise(deployment, benchmark), request_times_ms(benchmark)
        strains = strains_of(deployment, benchmark, benchmark.pools, times, limits)
        slowness = slowness_of(summary)
        slow_limits = limits.tightened(*slowness) if slowness else limits
        slow_strains = strains_of(deployment, benchmark, benchmark.pools, times, slow_limits)
        is_sure = bool(slowness) and max(slow_strains.values()) <= 1
        if is_sure and slowness and not self._keeps_up(deployment, slowness[1]):
            is_sure, slow_strains["overloaded"] = False, 1.001
        wanted = slow_strains if self.is_slow else strains
        lasts = not has_rate(deployment.serving) or self._is_settled(times, strains)
        if self.job["effort"] == "confirm" and not lasts and max(wanted.values()) <= 1:
            lasts = (longer := self._longer_strain(deployment)) <= 1
            if not lasts:
                strains["sustained"] = slow_strains["sustained"] = longer
        misses = [name for name, strain in strains.items() if strain > 1]
        row: Row = {**summary, **{f"{metric}_ms": limits.judged(times[metric]) for metric in ("ttft", "tpot")}}
        row |= {"meets": not misses, "misses": misses, "is_sure": is_sure and not misses}
        row["warnings"] = warnings_of(deployment, benchmark, summary)
        return self._trial({"row": row, "lasts": lasts}, wanted, deployment, benchmark, times)

    def _keeps_up(self, deployment: Deployment, slowness: float) -> bool:
        """To be so much slower is to have the requests come so much faster."""
        if not any(request.arrival_us for request in self.requests):
            return True
        sooner = deployment.run([own._replace(arrival_us=own.arrival_us / slowness) for own in self.requests])
        return not any(is_overloaded(pool, sooner) for pool in sooner.pools)

    @staticmethod
    def _is_settled(times: Mapping[str, Floats], strains: Mapping[str, float]) -> bool:
        is_long = times["arrival"].max() > _SETTLED_LIVES * times["e2el"].mean()
        return bool(is_long and max(strains.values()) < _SETTLED_STRAIN)

    def _longer_strain(self, deployment: Deployment) -> float:
        if not (requests := longer_load(deployment.serving, self.requests)):
            return 0.0
        benchmark = deployment.run(requests)
        return max(
            strains_of(deployment, benchmark, benchmark.pools, request_times_ms(benchmark), self.limits).values()
        )

    def _alone(self, pool: Deployment) -> Trial:
        benchmark, limits = run_alone(pool, self.requests, self._least_tight)
        times, own = request_times_ms(benchmark), [each for each in benchmark.pools if each.name == pool.role]
        return self._trial({}, strains_of(pool, benchmark, own, times, limits), pool, benchmark, times)

    def _trial(
        self,
        report: dict[str, Any],
        strains: Mapping[str, float],
        deployment: Deployment,
        benchmark: Benchmark,
        times: Mapping[str, Floats],
    ) -> Trial:
        misses = [name for name, strain in strains.items() if strain > 1]
        graphs = deployment.engine.graphs
        steps = [each for each in benchmark.history.steps if benchmark.replicas[each.replica][0] in self.roles]
        batches = [each.cost.batch for each in steps]
        sequences = max(len(batch.offsets) + len(batch.chunks) for batch in batches) * benchmark.pools[-1].rules.lanes
        if deployment.steps_together:  # a step's batch is that of its slowest rank, which need not have the most
            sequences = max(sequences, *(math.ceil(each.decoding / deployment.layout.dp) for each in steps))
        captured = max(graphs.sizes, default=0) * (graphs.prefill != "eager")
        eager = [each for each in steps if each.cost.mode == "eager" and each.cost.padded_tokens <= captured]
        strain, life_ms = max(strains.values()), self._least_tight.life_ms(self._output_tokens)
        is_thrashing = any(each.preemptions for each in benchmark.sequences)
        e2el_ms, pool = float(times["e2el"].mean()), benchmark.pools[-1]
        running = np.sum(times["end"] - times["first_token"]) / times["end"].max() / (pool.ranks * pool.servers)
        can_trade = e2el_ms < (_THRASHING if is_thrashing else _TRADE) * life_ms
        is_roomy = max(each.kv_share for each in steps) < _FULL_CACHE
        is_serial = pool.rules._replace(stages=2).lanes == 1
        return Trial(
            report | {"is_too_deep": is_serial and is_roomy and strains.get("tpot", 0) > _FAR},
            misses,
            strain,
            least_sequences=_SPARE * float(running) / max(1, strains.get("tpot", 1)) * min(1, e2el_ms / life_ms),
            most_sequences=sequences,
            most_tokens=max(each.cost.padded_tokens for each in steps),
            may_gain_by_fewer=bool(can_trade and (is_thrashing or misses == ["tpot"]) and "waiting" not in misses)
            and not must_run_all(deployment.serving, self.requests, self.limits),
            lacks_graphs=_busy_us(eager) > (1 - 1 / max(1, strain)) / 2 * _busy_us(steps),
        )


def _busy_us(steps: Sequence[StepSeries]) -> float:
    return sum(each.end_us - each.start_us for each in steps)
