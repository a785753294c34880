"""A plan of several ranks: joining their plans, and the ranks that one plan stands for."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from compiler.ir.ranks import AXES, Group, Parallelism, Shard
from compiler.plan.collectives import is_pair
from compiler.plan.meetings import estimate_ranks
from compiler.plan.plan import Plan
from compiler.timing.collectives import Collective

MAX_VALUE_CHIPS = 64
MAX_VALUE_BYTES = 8 * 2**30
"""The device memory, of all chips together, that a run with values may hold on this computer."""


def value_bytes(plan: Plan) -> int:
    return sum(sum(plan.plan_of(rank).region_bytes.values()) for rank in range(plan.parallelism.chips))


def can_have_values(plan: Plan) -> bool:
    return plan.parallelism.chips <= MAX_VALUE_CHIPS and value_bytes(plan) <= MAX_VALUE_BYTES


def for_values(plan: Plan) -> Plan:
    """The same plan, with each rank's own weights in it."""
    return replace(plan, ranks=plan.value_plans(), value_plans=None) if plan.value_plans else plan


def joined(plan: Plan) -> Plan:
    """With the warnings and the estimate of all its ranks. Raises `PlanError` if their collectives do not fit."""
    warnings = dict.fromkeys(warning for own in plan.ranks for warning in own.warnings)
    estimated_us = estimate_ranks(plan) if plan.system else plan.ranks[0].estimated_us
    return replace(plan, warnings=list(warnings), estimated_us=estimated_us)


def as_seen_by(rank: int, collective: Collective, owner: int, parallelism: Parallelism) -> Collective:
    """A collective in the plan of rank `owner`, for another rank of its class."""
    if rank == owner:
        return collective
    moved = _moved(collective.group, parallelism, owner, rank)
    if is_pair(collective):
        return collective._replace(group=moved)
    order = sorted(range(len(moved)), key=moved.__getitem__)
    shares = (
        tuple(side[at] for at in order) if side else () for side in (collective.sent_bytes, collective.received_bytes)
    )
    return Collective(collective.kind, tuple(sorted(moved)), collective.nbytes, *shares)


@lru_cache(maxsize=4096)
def _moved(group: Group, whole: Parallelism, owner: int, rank: int) -> Group:
    """Each member goes as far round each axis as `rank` lies from `owner`. It stays in its pipeline stage."""
    source, target = Shard(whole, owner), Shard(whole, rank)
    steps = {axis: 0 if axis == "pp" else target.index(axis) - source.index(axis) for axis in AXES}
    return tuple(
        sum(
            (Shard(whole, member).index(axis) + step) % whole.size(axis) * whole.stride(axis)
            for axis, step in steps.items()
        )
        for member in group
    )


def classes_of(plan: Plan) -> list[list[int]]:
    """Ranks that share a plan and take the same time. A replica that straddles two servers differs from the rest."""
    system, whole = plan.system, plan.parallelism
    if not system or len(plan.ranks) == whole.chips:
        return [[rank] for rank in range(whole.chips)]
    inner = [
        group
        for each in plan.ranks
        for group in dict.fromkeys(task.collective.group for task in each.collective_tasks)
        if max(group) < whole.stride("dp")
    ]
    classes: dict[Hashable, list[int]] = {}
    replicas: dict[Hashable, int] = {}
    for dp in range(whole.dp):
        columns = [
            tuple(
                system.distance(*(end + _offset(whole, group, tp, dp) for end in (group[0], group[-1])))
                for group in inner
            )
            for tp in range(whole.stride("pp"))
        ]
        replica = replicas.setdefault(tuple(columns), dp)
        for pp in range(whole.pp):
            for tp, column in enumerate(columns):
                classes.setdefault((pp, replica, column), []).append(whole.rank(tp, pp, dp))
    return list(classes.values())


def _offset(whole: Parallelism, group: Group, tp: int, dp: int) -> int:
    """How far a group of the first replica's first column moves, for another column and replica."""
    across_stages = group[-1] // whole.stride("pp") != group[0] // whole.stride("pp")
    return whole.rank(tp * across_stages, 0, dp)
