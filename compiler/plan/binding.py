"""Binding a plan to real input shapes: picking a gear, or re-tiling a plan that was compiled for ranges."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from compiler.errors import ShapeError, suggestion
from compiler.ir import Shape, Symbolic, Tensor
from compiler.ir.dims import bind, bounds, symbols_in
from compiler.kernels import Lowering
from compiler.plan.collectives import collective_of
from compiler.plan.estimates import estimate_again
from compiler.plan.memory import require_fit, with_workspaces
from compiler.plan.plan import CollectiveTask, Elided, KernelTask, Plan, RankPlan, Region, Task
from compiler.plan.ranks import joined
from compiler.plan.sizes import bind_graph, learn_sizes


def bind_plan(plan: Plan, input_shapes: Mapping[str, Shape] | None = None) -> Plan:
    """The plan for these shapes. What they leave open takes its largest size; a static plan only checks them."""
    shapes = {name: tuple(shape) for name, shape in (input_shapes or {}).items()}
    for name, shape in shapes.items():
        if name not in plan.inputs:
            raise ShapeError(f"The model has no input '{name}'.{suggestion(str(name), plan.inputs)}")
        if symbols_in(shape):
            raise ShapeError(f"A run needs real sizes for '{name}', not a range. Ranges are given when compiling.")
    if plan.gears:
        return replace(_pick_gear(plan, shapes), source=plan.source)
    if not (sizes := _sizes(plan.inputs, shapes)):
        return plan
    bound = joined(retiled(plan, sizes))
    bound.warnings = list(plan.warnings)
    if plan.fits:
        require_fit(bound)
    return bound


def retiled(plan: Plan, sizes: Mapping[str, int], on_host: bool = True) -> Plan:
    """With these symbols replaced on every rank. `on_host` says that the host tiles each kernel as it runs."""
    bound = replace(plan, ranks=[_retile(own, sizes, on_host) for own in plan.ranks])
    if unbound := plan.value_plans:
        bound.value_plans = cache(lambda: [_retile(own, sizes, on_host) for own in unbound()])
    return bound


def _shape_text(shape: Shape) -> str:
    return f"[{', '.join('{}~{}'.format(*bounds(dim)) if isinstance(dim, Symbolic) else str(dim) for dim in shape)}]"


def input_elements(plan: Plan) -> int:
    """The measure by which one gear is larger than another."""
    return sum(tensor.elements for tensor in plan.inputs.values())


def _pick_gear(plan: Plan, shapes: Mapping[str, Shape]) -> Plan:
    gears = [gear for _, gear in plan.gears]
    matches = [gear for gear in gears if all(gear.inputs[name].shape == shape for name, shape in shapes.items())]
    if not matches:
        choices = "; ".join(", ".join(_shape_text(gear.inputs[name].shape) for name in shapes) for gear in gears)
        given = ", ".join(f"{name}: {_shape_text(shape)}" for name, shape in shapes.items())
        raise ShapeError(f"No gear matches {given}, and inputs are never padded. The gears are: {choices}.")
    return max(matches, key=input_elements)


def _sizes(inputs: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        learn_sizes(inputs[name].shape, shape, sizes)
    limits = symbols_in([tensor.shape for tensor in inputs.values()])
    sizes = {name: sizes.get(name, upper) for name, (_, upper) in limits.items()}
    for name, shape in shapes.items():
        declared = inputs[name].shape
        if bind(declared, sizes) != shape:
            tied = len(shape) == len(declared) and all(
                bounds(dim)[0] <= size <= bounds(dim)[1] for dim, size in zip(declared, shape)
            )
            remedy = (
                f"Its sizes are tied to others, which make it {_shape_text(bind(declared, sizes))}."
                if tied
                else "Compile it for this shape, or for a range that holds it."
            )
            raise ShapeError(
                f"The input '{name}' has the shape {_shape_text(shape)}, "
                f"but the plan was compiled for {_shape_text(declared)}. {remedy}"
            )
    return sizes


def _retile(plan: RankPlan, sizes: Mapping[str, int], on_host: bool) -> RankPlan:
    """Fusion, streams and offsets stay as they were at the bound."""
    bound = replace(plan, graph=bind_graph(plan.graph, sizes), elided=list(plan.elided), host_tiling=on_host)
    tensors = {tensor.name: tensor for tensor in bound.graph.tensors()}
    nodes, subgraphs = {node.name: node for node in bound.graph.nodes}, bound.subgraphs()
    lowering = Lowering(plan.chip)
    tasks: list[Task] = []
    for task in plan.tasks:
        if isinstance(task, CollectiveTask):
            tasks.append(replace(task, collective=collective_of(nodes[task.name], plan.rank)))
        elif not isinstance(task, KernelTask):
            tasks.append(task)
        elif any(tensors[name].elements for name in task.outputs):
            tasks.append(replace(task, kernel=lowering.lower(subgraphs[task.name])))
        else:
            bound.elided += [Elided(node.name, node.op, "its result is empty") for node in subgraphs[task.name].nodes]
    bound.tasks, workspace_bytes = with_workspaces(tasks)
    bound.region_bytes = {**plan.region_bytes, Region.WORKSPACE: workspace_bytes}
    bound.addresses = {name: at._replace(nbytes=tensors[name].nbytes) for name, at in plan.addresses.items()}
    estimate_again(bound)
    return bound
