"""Sizes that the data decides. Memory is planned for their bounds, but a run can be timed at other sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from compiler.errors import OptionError, suggestion
from compiler.ir.dims import is_data_size, symbols_in
from compiler.plan.binding import retiled
from compiler.plan.plan import Plan, RankPlan
from compiler.plan.ranks import joined


def data_sizes(plan: RankPlan) -> dict[str, int]:
    """Those that are still open, with their upper bounds."""
    limits = symbols_in([y.shape for node in plan.graph.nodes for y in node.outputs])
    return {name: upper for name, (_, upper) in limits.items() if is_data_size(name)}


def typical_sizes(plan: RankPlan, counts: Sequence[str]) -> dict[str, int]:
    """From the user's `N`, for all of them, and `LAYER=N`."""
    bounds, sizes = data_sizes(plan), dict[str, int]()
    owners = {name: name.partition(":")[2] for name in bounds}
    for entry in sorted(counts, key=lambda entry: "=" in entry):
        layer, _, text = (part.strip() for part in entry.rpartition("="))
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise OptionError(f"The typical count '{entry:.80}' is not N or LAYER=N, with a whole number.")
        if not (names := [name for name in bounds if layer in ("", name, owners[name])]):
            subject = f"No size in '{layer}'" if layer else "No size in this model"
            raise OptionError(
                f"{subject} depends on the data, so it takes no count.{suggestion(layer, owners.values())}"
            )
        if layer and int(text) > (most := max(bounds[name] for name in names)):
            raise OptionError(f"The typical count of '{layer}' is {text}, but it never exceeds {most:,}.")
        sizes |= {name: min(int(text), bounds[name]) for name in names}
    return sizes


def kept_boxes(plan: RankPlan, found: Mapping[str, int]) -> dict[str, int]:
    """Of the sizes that values gave, those of NMS. Its bound alone lies so far off that it would say nothing."""
    counts = symbols_in([node.outputs[0].shape for node in plan.graph.nodes if node.op == "NonMaxSuppression"])
    return {name: size for name, size in found.items() if name in counts and is_data_size(name)}


def at_sizes(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    """For timing only. An op that finds nothing has still looked, so no size is less than 1."""
    (own,) = plan.ranks
    bounds = data_sizes(own)
    within = {name: min(max(size, 1), bounds[name]) for name, size in sizes.items()}
    return replace(joined(retiled(plan, within, own.host_tiling)), warnings=plan.warnings)


def kernels_at_bound(plan: RankPlan) -> set[str]:
    """The names of the kernels that work on a size which is still open."""
    if not (names := data_sizes(plan).keys()):
        return set()
    return {
        name
        for name, subgraph in plan.subgraphs().items()
        if names & symbols_in([x.shape for x in (*subgraph.inputs, *subgraph.outputs)]).keys()
    }
