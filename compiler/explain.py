"""`compile --explain`: what each pass did, why rules declined, and what became of every node."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from compiler.errors import printable
from compiler.kernels.staging import NEXT_STAGE
from compiler.options import Decision
from compiler.plan.plan import CollectiveTask, KernelTask, Plan, RankPlan

_EXAMPLES = 3


def explain(plan: Plan, simulated_us: Mapping[tuple[int, str], float] | None = None) -> str:
    """`simulated_us` holds each kernel's duration by rank and name, if the plan has been run."""
    heading = f"{plan.graph.name} on {plan.chip.name}" + f", the largest of {len(plan.gears)} gears" * bool(plan.gears)
    return "\n".join(
        _of_rank(own, heading + f", rank {own.rank} of {plan.parallelism}" * bool(plan.system), simulated_us or {})
        for own in plan.ranks
    )


def _of_rank(plan: RankPlan, heading: str, simulated_us: Mapping[tuple[int, str], float]) -> str:
    times = {name: time_us for (rank, name), time_us in simulated_us.items() if rank == plan.rank}
    sections = {
        "Passes": _passes(plan.decisions),
        "Kernels": (line for index, task in enumerate(plan.kernel_tasks) for line in _kernel(index, task, times)),
        "Collectives": (_collective(task, times) for task in plan.collective_tasks),
        "Nodes that need no kernel": _elided(plan),
        "Warnings": plan.warnings,
    }
    lines = [f"{heading}: {len(plan.graph)} nodes in {len(plan.kernel_tasks)} kernels"]
    for title, section in sections.items():
        if body := [f"  {line}" for line in section]:
            lines += ["", title, *body]
    return "\n".join(map(printable, lines)) + "\n"


def _passes(decisions: list[Decision]) -> Iterator[str]:
    """Equal decisions share a line, which names the first few layers."""
    stages: dict[str, dict[tuple[bool, str, str], list[Decision]]] = defaultdict(lambda: defaultdict(list))
    for decision in decisions:
        stages[decision.stage][not decision.applied, decision.rule, decision.detail].append(decision)
    for stage, groups in stages.items():
        counts = Counter(decision.applied for group in groups.values() for decision in group)
        yield f"{stage}: {counts[True]} applied" + (f", {counts[False]} declined" if counts[False] else "")
        for (declined, rule, detail), group in sorted(groups.items(), key=lambda item: item[0][0]):
            where = _examples(decision.layers[0] for decision in group if decision.layers)
            summary = f"  {len(group):>4} x {rule}{' declined' * declined}{': ' * bool(detail)}{detail}"
            yield f"{summary}  [{where}]" if where else summary


def _kernel(index: int, task: KernelTask, simulated_us: Mapping[str, float]) -> Iterator[str]:
    kernel = task.kernel
    blocks = kernel.program.cores
    cores = f", {blocks} core{'s' * (blocks > 1)}" + (f" (at most {task.core_limit})" if task.core_limit else "")
    yield f"{index:>4} {task.name}: {'+'.join(kernel.ops)} on {kernel.engine}, stream {task.stream}{cores}"
    terms = " + ".join(f"{term} {time:.2f}" for term, time in task.estimate_us.items() if time >= 0.005)
    stages = kernel.tiling.split(NEXT_STAGE)
    details = {
        "members": ", ".join(task.nodes) if len(task.nodes) > 1 else "",
        **{f"stage {number}" if stages[1:] else "tiling": text for number, text in enumerate(stages, 1)},
        "estimate (us)": terms and f"{sum(task.estimate_us.values()):.2f} = {terms}",
        "simulated (us)": f"{simulated_us[task.name]:.2f}" if task.name in simulated_us else "",
        "ends because": task.reason,
    }
    yield from (f"       {label}: {text}" for label, text in details.items() if text)


def _collective(task: CollectiveTask, simulated_us: Mapping[str, float]) -> str:
    kind, group, nbytes, *_ = task.collective
    ranks = ", ".join(map(str, group if len(group) <= _EXAMPLES else (*group[:2], "...", group[-1])))
    simulated = f", simulated {simulated_us[task.name]:.2f} us" if task.name in simulated_us else ""
    return (
        f"{task.name}: {kind} of {nbytes:,} bytes among ranks {ranks}, stream {task.stream}; "
        f"estimate {task.estimated_us:.2f} us{simulated}"
    )


def _elided(plan: RankPlan) -> Iterator[str]:
    groups = defaultdict(list)
    for node, op, reason in plan.elided:
        groups[op, reason].append(node)
    for (op, reason), nodes in groups.items():
        yield f"{len(nodes):>4} x {op}: {reason}  [{_examples(nodes)}]"


def _examples(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_EXAMPLES]) + (", ..." if distinct[_EXAMPLES:] else "")
