"""Every layout up to so many chips: pruned by memory and by the cost model, and then simulated in waves."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from compiler.errors import Error, OptionError
from compiler.ir.ranks import Parallelism
from npusim.batch.points import Point
from npusim.batch.schedule import Pool, run_all
from npusim.batch.shipping import Parcel
from npusim.results.schema import Row
from npusim.serving.deployment import Deployment
from npusim.serving.request_files import Request
from npusim.serving.room import NoRoom, checked_room
from npusim.serving.search.bounds import Roofline
from npusim.serving.search.limits import Limits
from npusim.serving.search.trials import NO_ROOM, NOT_TRIED, TOO_SLOW, strain, try_layouts
from workloads.llm import layouts_of

MAX_STAGES = 8
_FEW_CHIPS = 4
"""Up to here every kind of layout is simulated, whatever --max-layouts says."""
_ABLE = 0.8
"""The guess leaves much out, so it must lie this far within the limits."""
_WAVE = 4
"""Kinds of layout that run side by side. It is fixed, so that the answer does not depend on the workers."""

Kind = dict[Parallelism, float]
"""Layouts that share their kernels, fewest chips first, each with a guess at its worse latency over the limit."""


class Findings(NamedTuple):
    candidates: list[Row]
    """The best first: those that hold by their chips, and then the others by how near they come."""
    pruned: list[Row]


def search(deployment: Deployment, requests: Sequence[Request], limits: Limits, point: Point, pool: Pool) -> Findings:
    """`point` is the deployment as the workers get it."""
    pruned: list[Row] = []
    kinds = _kinds(deployment, requests, limits, pruned)
    candidates: list[Row] = []
    parcel = Parcel(point["files"] if pool.scheduler else ())
    fewest, left = limits.max_chips, limits.max_layouts
    while left and (wave := _next_wave(kinds, left)):
        if full := _without_room(deployment, requests, wave):
            pruned += [_pruned(layout, NO_ROOM, reason) for layout, reason in full.items()]
            kinds = _only(kinds, lambda layout, full=full: layout not in full)
            continue
        points = [point | {"limits": asdict(limits), "layouts": [asdict(own) for own in kind]} for kind in wave]
        chips = sorted(layout.chips for kind in wave for layout in kind)
        description = f"Simulating layouts of up to {chips[-1]} chips"
        for outcome in run_all(try_layouts, points, pool, shared=parcel, description=description):
            if outcome.error:
                raise Error(outcome.error)
            candidates += outcome.value["candidates"]
            tried = {layout_of(row) for row in candidates}
            for sizes, by, reason in outcome.value["pruned"]:
                if (layout := Parallelism(**sizes)) not in tried:
                    pruned.append(_pruned(layout, by, reason))
        fewest, left = (
            min([fewest, *(row["chips"] for row in candidates if row["meets"])]),
            left - sum(_fewest(kind) > _FEW_CHIPS for kind in wave),
        )
        kinds = _only([kind for kind in kinds if kind not in wave], lambda layout, most=fewest: layout.chips <= most)
        if len(kinds) > left and any(row["meets"] for row in candidates):  # no simulation is left for a tie
            kinds = _only(kinds, lambda layout, most=fewest: layout.chips < most)
    reason = "the cost model ranks others higher, and --max-layouts is reached"
    pruned += [_pruned(layout, NOT_TRIED, reason) for kind in kinds for layout in kind]
    candidates.sort(key=lambda row: (not row["meets"], row["chips"] * row["meets"], strain(row, limits)))
    return Findings(candidates, pruned)


def _kinds(deployment: Deployment, requests: Sequence[Request], limits: Limits, pruned: list[Row]) -> list[Kind]:
    """If the cost model leaves nothing, its likeliest layouts stay, to show the best that can be had."""
    roofline, bounds, likely = Roofline(deployment, requests, limits), {}, {}
    for layout in _layouts(deployment, limits):
        if roofline.free_bytes(layout) <= 0:
            reason = f"With {layout}, the weights of {deployment.decoder.name} alone fill the chips."
            pruned.append(_pruned(layout, NO_ROOM, reason))
        else:
            bounds[layout] = roofline.bound(layout)
            likely[layout] = max(bounds[layout].pressure, roofline.likely(layout))
    kept = [layout for layout, bound in bounds.items() if bound.pressure <= 1]
    kept = kept or sorted(bounds, key=lambda layout: (likely[layout], -layout.chips))[:_WAVE]
    kinds: dict[Parallelism, Kind] = defaultdict(dict)
    for layout, (_, reason) in bounds.items():
        if layout in kept:
            kinds[deployment.probed(deployment.decoder, layout)][layout] = likely[layout]
        else:
            pruned.append(_pruned(layout, TOO_SLOW, reason))
    return list(kinds.values())


def _without_room(deployment: Deployment, requests: Sequence[Request], kinds: Sequence[Kind]) -> dict[Parallelism, str]:
    """The exact check builds graphs, so it is made only for layouts whose turn has come."""
    reasons = {}
    for layout in (layout for kind in kinds for layout in kind):
        try:
            checked_room(
                deployment.changed(layout if deployment.decoder.has_experts else replace(layout, dp=1)), requests
            )
        except NoRoom as error:
            reasons[layout] = str(error)
    return reasons


def _only(kinds: Sequence[Kind], is_kept: Callable[..., bool]) -> list[Kind]:
    return list(filter(None, ({layout: at for layout, at in kind.items() if is_kept(layout)} for kind in kinds)))


def _layouts(deployment: Deployment, limits: Limits) -> list[Parallelism]:
    """A size that the user gave is not searched."""
    keywords = deployment.settings.keywords
    fixed = {name: keywords[name] for name in ("tp", "pp", "dp", "ep") if name in keywords}
    layouts = [
        layout
        for chips in range(1, limits.max_chips + 1)
        for layout in layouts_of(deployment.decoder, chips)
        if all(getattr(layout, name) == size for name, size in fixed.items())
        and (layout.pp <= MAX_STAGES or "pp" in fixed)
    ]
    if not layouts:
        name = deployment.decoder.name
        raise OptionError(f"No layout of {name} has {deployment.layout} and at most {limits.max_chips} chips.")
    return layouts


def _next_wave(kinds: Sequence[Kind], left: int) -> list[Kind]:
    """From the fewest chips up, if all can be simulated. If not, the smallest that look able, and the ablest."""
    ranked = sorted(kinds, key=lambda kind: (_fewest(kind), min(kind.values())))
    if few := [kind for kind in ranked if _fewest(kind) <= _FEW_CHIPS]:
        ranked, left = few, len(few)
    if len(ranked) <= left:
        return [kind for kind in ranked[:_WAVE] if _fewest(kind) <= 2 * _fewest(ranked[0])]
    ablest = sorted(ranked, key=lambda kind: min(kind.values()))
    able = [kind for kind in ranked if next(iter(kind.values())) < _ABLE and kind not in ablest[: _WAVE // 2]]
    wave = [*ablest[: _WAVE // 2], *able[: _WAVE // 2]]
    return [*wave, *(kind for kind in ablest if kind not in wave)][: min(left, _WAVE)]


def _fewest(kind: Kind) -> int:
    return next(iter(kind)).chips


def layout_of(row: Row) -> Parallelism:
    return Parallelism(row["tp"], row["pp"], row["dp"], row["ep"])


def _pruned(layout: Parallelism, by: str, reason: str) -> Row:
    return {"chips": layout.chips, **asdict(layout), "by": by, "reason": reason}
