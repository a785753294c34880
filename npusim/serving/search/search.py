"""The two searches: the cheapest servers for a load, and the highest load on given chips."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from npusim.serving.ranges import of_engine
from npusim.serving.search.limits import Limits
from npusim.serving.search.loads import is_closed, keywords_at
from npusim.serving.search.rounds import Finding, Reach, Round, Workers
from npusim.serving.search.space import Setup, Space
from npusim.serving.search.trials import TOO_SLOW

_NEAREST = 2
"""If the bounds leave nothing, so many are simulated all the same, to show the best that can be had."""
_CLOSE = 1.02
_LEAP = 4
_LEAST_RATE, _MOST_RATE, _MOST_USERS = 1e-3, 1e6, 2**15

Hire = Callable[[Space, Mapping[str, Any], bool], Workers]
"""For a chip, the keywords of a load, and whether to judge at the slow end of the range."""


class Found(NamedTuple):
    best: Finding | None
    sure: Finding | None
    findings: list[Finding]


def cheapest(spaces: Sequence[Space], limits: Limits, hire: Hire) -> Found:
    """Counts of chips are tried in the order of their cost, so the first that holds is the answer."""
    usual = [Round(space, Reach(limits.pools), hire(space, {}, False)) for space in spaces]
    best, sure, slow = _first(usual, limits, 0), None, []
    if not best:
        _simulate_nearest(usual)
    elif not (sure := _sure_among(usual, best)):
        ranged = [own for own in usual if _has_range(own.space)]
        slow = [Round(own.space, _like(best, limits), hire(own.space, {}, True), dropped=own.failed) for own in ranged]
        sure = _first(slow, limits, best.space.cost(best.chips))
    if best and any(servers.layout.pp > 1 for servers in best.setup):
        _simulate_unstaged(usual[spaces.index(best.space)], best.chips, limits)
    findings = [finding for own in usual for finding in own.findings.values()]
    known = {(finding.space, finding.setup) for finding in findings}
    for finding in (finding for own in slow for finding in own.findings.values()):
        if finding is sure or (finding.is_candidate and (finding.space, finding.setup) not in known):
            findings.append(finding)
    return Found(best, sure, findings)


def highest(spaces: Sequence[Space], limits: Limits, hire: Hire, count: int) -> Found:
    """`count` is the number of requests in the user's load. With prices, the best has the cheapest tokens."""
    bests, sures, findings = [], [], []
    for space in spaces:
        best, rounds = _climb(space, limits, hire, count, None)
        if not best:
            _simulate_nearest(rounds[-1:])
        else:
            bests.append(best)
        if best and _has_range(space) and (sure := _climb(space, limits, hire, count, best)[0]):
            sures.append(sure)
        findings += _at_their_highest(rounds)

    def merit(finding: Finding) -> float:
        price = finding.space.price
        return finding.report["row"]["output_throughput"] / price if price else level_of(finding)

    return Found(max(bests, key=merit, default=None), max(sures, key=merit, default=None), findings + bests + sures)


def level_of(finding: Finding) -> float:
    """Its rate or its users, where those were searched."""
    return float(finding.load.get("request_rate") or finding.load.get("max_concurrency") or 0)


def _first(rounds: Sequence[Round], limits: Limits, least_cost: float) -> Finding | None:
    counts = range(1, limits.max_chips + 1)
    levels = [(own.space.cost(chips), own, chips) for own in rounds for chips in counts if own.space.allows(chips)]
    levels = sorted((level for level in levels if level[0] >= least_cost), key=lambda level: level[0])
    for _, equals in groupby(levels, key=lambda level: level[0]):
        if held := [finding for _, own, chips in equals if (finding := own.best_on(chips))]:
            return min(held, key=lambda finding: finding.report["strain"])
    return None


def _sure_among(rounds: Sequence[Round], best: Finding) -> Finding | None:
    """One that has been simulated already, and so costs no more than the best."""
    findings = [best, *(finding for own in rounds for finding in own.findings.values() if finding.is_candidate)]
    return next((own for own in findings if own.report["row"]["is_sure"] and own.report["lasts"]), None)


def _climb(
    space: Space, limits: Limits, hire: Hire, count: int, ceiling: Finding | None
) -> tuple[Finding | None, list[Round]]:
    """Halves the span between a load that some servers hold and one that none do. Those that fall behind drop out.

    With a `ceiling`, it looks below that for the load that is sure.
    """
    assert limits.chips
    serving = space.base.serving
    least, most = (1, count if serving.requests else _MOST_USERS) if is_closed(serving) else (_LEAST_RATE, _MOST_RATE)
    level: float = min(most, serving.max_concurrency or 1) if is_closed(serving) else serving.request_rate or 1
    if ceiling:
        level = most = level_of(ceiling)
    level = level if level < math.inf else 1
    best, rounds, low, high = None, [], 0.0, math.inf
    dropped: set[Setup] = set()
    while low < level < high:
        load = keywords_at(level, serving, count)
        reach = _like(ceiling, limits) if ceiling else Reach(limits.pools)
        rounds.append(Round(space, reach, hire(space, load, bool(ceiling)), load, dropped))
        if held := rounds[-1].best_on(limits.chips):
            best, low, dropped = held, level, rounds[-1].failed
        else:
            high = level
        if high <= low * _CLOSE:
            break
        level = level * _LEAP if high == math.inf else math.sqrt(low * high) if low else level / _LEAP
        level = min(most, max(least, round(level) if is_closed(serving) else float(f"{level:.3g}")))
    return best, rounds


def _at_their_highest(rounds: Iterable[Round]) -> list[Finding]:
    """Each setup at the highest load that it held, or else at the lowest that it missed."""

    def standing(finding: Finding) -> tuple[bool, float]:
        holds = finding.report.get("holds")
        return finding.is_candidate, level_of(finding) if holds else -level_of(finding)

    findings = sorted((finding for own in rounds for finding in own.findings.values()), key=standing)
    return list({finding.setup: finding for finding in findings}.values())


def _like(best: Finding, limits: Limits) -> Reach:
    """A sure answer has stages or two pools only if the best one does, since no benchmark covers their range."""
    return Reach(limits.pools if len(best.setup) > 1 else "one", any(own.layout.pp > 1 for own in best.setup))


def _has_range(space: Space) -> bool:
    return not of_engine(space.base).reason


def _simulate_nearest(rounds: Sequence[Round]) -> None:
    for own in rounds:
        bounded = [
            finding
            for finding in own.findings.values()
            if finding.report.get("by") == TOO_SLOW and finding.setup[0].role == "server"
        ]
        if not any(finding.is_candidate for finding in own.findings.values()):
            nearest = sorted(bounded, key=lambda finding: finding.report["strain"])[:_NEAREST]
            own.attempt([finding.setup for finding in nearest], "force")


def _simulate_unstaged(own: Round, least_chips: int, limits: Limits) -> None:
    """Beside an answer with a pipeline go the smallest servers without one, which is what most people run."""
    for chips in range(least_chips, min(2 * least_chips, limits.max_chips + 1)) if own.reach.pools != "split" else ():
        setups = own.kinds("server", chips)[0]
        own.attempt([setup for setup in setups if setup not in own.findings and own.space.allows(chips)], "glance")
        if any(setup in own.findings and own.findings[setup].is_candidate for setup in setups):
            return
