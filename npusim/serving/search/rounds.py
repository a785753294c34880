"""Trying all that a count of chips allows, for one load on one kind of chip."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from npusim.serving.search.space import Servers, Setup, Space
from npusim.serving.search.trials import NO_ROOM, Effort, Job, Part, Report

OUTDONE = "a better one"
Workers = Callable[[Sequence[Sequence[Job]], str], list[list[Report]]]
"""Runs groups of jobs side by side, under a description."""


class Finding(NamedTuple):
    space: Space
    setup: Setup
    report: Report
    load: Mapping[str, Any]
    """The keywords in which its load differs from the user's."""

    @property
    def chips(self) -> int:
        return sum(servers.chips for servers in self.setup)

    @property
    def is_candidate(self) -> bool:
        return bool(self.report.get("row"))


class Reach(NamedTuple):
    """What a round may try."""

    pools: str
    stages: bool = True


class Round:
    def __init__(
        self, space: Space, reach: Reach, workers: Workers, load: Mapping[str, Any] = {}, dropped: Iterable[Setup] = ()
    ) -> None:
        """`dropped` are known to fail."""
        self.space, self.reach, self.load = space, reach, load
        self.findings: dict[Setup, Finding] = {}
        self._workers, self._dropped = workers, set(dropped)
        self._hopeless: set[Servers] = set()
        self._too_deep: dict[Servers, Servers] = {}
        """Pipelines that cannot be helped by further stages, under what they are without any."""
        self._quickest: dict[str, list[Servers]] = {"prefill": [], "decode": []}
        """The pools that hold alone, and are the quickest of their size."""
        self._tried_chips = {"prefill": 0, "decode": 0}

    @property
    def failed(self) -> set[Setup]:
        """Those that hold with no batch limits."""
        reports = {setup: finding.report for setup, finding in self.findings.items()}
        return self._dropped | {
            setup for setup, own in reports.items() if not (own.get("holds") or own.get("may_hold"))
        }

    def best_on(self, chips: int) -> Finding | None:
        """The simplest kind of setup that holds wins: plain, with drafts, with stages, or in two pools."""
        for setups in self.kinds("server", chips) if self.reach.pools != "split" else ():
            if best := self._best_of(setups):
                return best
        return self._best_of(self._pairs(chips)) if self.reach.pools != "one" else None

    def attempt(self, setups: Iterable[Setup], effort: Effort) -> list[Finding]:
        """Returns those that hold, the furthest within the limits first."""
        groups: dict[Any, list[Setup]] = defaultdict(list)
        for setup in filter(self._is_open, setups) if effort in ("glance", "search") else setups:
            layout = self.space.kind(setup[-1]).layout
            groups[layout.tp, layout.dp, layout.ep].append(setup)  # these have kernels in common
        if not (tried := [setup for group in groups.values() for setup in group]):
            return []
        jobs = [[self._job(setup, effort) for setup in group] for group in groups.values()]
        chips, part = sum(servers.chips for servers in tried[0]), jobs[0][0]["part"]
        what = "layouts" if part == "whole" else f"{part} pools"
        reports = self._workers(jobs, f"Trying {what} of {chips} x {self.space.base.chip.name}")
        for setup, report in zip(tried, (report for group in reports for report in group)):
            self._note(setup, report)
        held = [self.findings[setup] for setup in tried if self.findings[setup].report.get("holds")]
        return sorted(held, key=lambda finding: finding.report["strain"])

    def kinds(self, role: str, chips: int) -> list[list[Setup]]:
        """Those that are plain, those with drafts, and those with stages."""
        kinds: list[list[Setup]] = [[], [], []]
        for servers in self.space.servers(role, chips):
            kinds[2 if servers.layout.pp > 1 else int(servers.drafts > min(self.space.drafts))].append((servers,))
        return kinds if self.reach.stages else kinds[:2]

    def _best_of(self, setups: list[Setup]) -> Finding | None:
        """Other batch limits are searched only if none holds with the usual ones."""
        efforts: tuple[Effort, ...] = ("glance", "search") if len(setups) > 1 else ("search",)
        for effort in efforts:
            for finding in self.attempt(setups, effort):
                if lasting := [finding] if finding.report["lasts"] else self.attempt([finding.setup], "confirm"):
                    return lasting[0]
            setups = [own for own in setups if own in self.findings and self.findings[own].report.get("may_hold")]
        return None

    def _is_open(self, setup: Setup) -> bool:
        servers = setup[0]
        if setup in self._dropped or self.space.kind(servers) in self._hopeless:
            return False
        shallower = self._too_deep.get(_unstaged(servers)) if len(setup) == 1 else None
        if self.space.is_too_small(servers):
            reason = f"With {servers.layout}, the weights of {self.space.base.model.name} alone fill the chips."
            self._note(setup, Report(by=NO_ROOM, reason=reason, is_final=True))
        elif shallower and shallower.layout.pp < servers.layout.pp:
            reason = f"{shallower.layout} has room enough and misses the TPOT by far, which stages do not shorten"
            self._note(setup, Report(by=OUTDONE, reason=reason))
        else:
            return True
        return False

    def _note(self, setup: Setup, report: Report) -> None:
        self.findings[setup] = Finding(self.space, setup, report, self.load)
        if report.get("is_final") and len(setup) == 1:
            self._hopeless.add(self.space.kind(setup[0]))
        if report.get("is_too_deep") and len(setup) == 1:
            self._too_deep.setdefault(_unstaged(setup[0]), setup[0])

    def _job(self, setup: Setup, effort: Effort) -> Job:
        role = setup[0].role if len(setup) == 1 else "server"
        part: Part = "prefill" if role == "prefill" else "decode" if role == "decode" else "whole"
        return Job(keywords=self.space.keywords_of(setup), part=part, effort=effort)

    def _pairs(self, chips: int) -> list[Setup]:
        """The pools meet only through the requests, so the quickest of each size stands for the others."""
        smallest = next((own for own in range(1, chips) if self._fits("prefill", own)), chips)
        self._try_pools("decode", chips - smallest)
        self._try_pools("prefill", chips - min((own.chips for own in self._quickest["decode"]), default=chips))
        pairs = product(self._quickest["prefill"], self._quickest["decode"])
        return [(one._replace(drafts=other.drafts), other) for one, other in pairs if one.chips + other.chips == chips]

    def _fits(self, role: str, chips: int) -> bool:
        return any(not self.space.is_too_small(servers) for servers in self.space.servers(role, chips))

    def _try_pools(self, role: str, most_chips: int) -> None:
        """A prefill pool drafts as the decode pool does, which changes its time little."""
        for chips in range(self._tried_chips[role] + 1, most_chips + 1):
            self._tried_chips[role] = chips
            plain, drafting, staged = (*self.kinds(role, chips), [])[:3]
            held = self.attempt(plain + drafting * (role == "decode"), "search") or self.attempt(staged, "search")
            self._quickest[role] += [finding.setup[0] for finding in held[:1]]
            for finding in held[1:]:
                reason = f"as a {role} pool, {held[0].setup[0].layout} is quicker on as many chips"
                self._note(finding.setup, Report(by=OUTDONE, reason=reason, holds=True))


def _unstaged(servers: Servers) -> Servers:
    return servers._replace(layout=replace(servers.layout, pp=1))
