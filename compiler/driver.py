"""The compiler from end to end: optimise, partition, build the plan, check it."""

from dataclasses import replace
from pathlib import Path

from compiler.errors import OptionError, suggestion
from compiler.ir import Graph
from compiler.ir.dims import symbols_in
from compiler.kernels import Lowering
from compiler.options import Log, Options
from compiler.partition.choice import cost_model, partition
from compiler.passes import optimise
from compiler.plan.binding import input_elements
from compiler.plan.build import build_plan
from compiler.plan.checker import check_plan
from compiler.plan.estimates import add_estimates
from compiler.plan.plan import Plan
from compiler.plan.sizes import bind_graph
from compiler.target import Chip


def compile_graph(graph: Graph, chip: Chip, options: Options | None = None) -> Plan:
    """A checked plan; the graph is left as it was. With gears, it is the largest gear's plan and lists them all."""
    options = options or Options()
    for name in options.reusable_inputs:
        if name not in graph.inputs:
            raise OptionError(f"The model has no input '{name}' to reuse.{suggestion(name, graph.inputs)}")
    lowering = Lowering(chip)
    if not options.gears:
        return _compile(graph.copy(), lowering, options)
    symbols = symbols_in([tensor.shape for tensor in graph.inputs.values()])
    if not symbols:
        raise OptionError("Gears need an input with a dynamic axis. Write -1 for it in --input-shape.")
    gears = []
    for number, sizes in enumerate(options.gears):
        for name, (lower, upper) in symbols.items():
            if not lower <= sizes.get(name, -1) <= upper:
                hint = "" if name in sizes else suggestion(name, sizes)
                raise OptionError(f"The gear {dict(sizes)} needs a size from {lower} to {upper} for '{name}'.{hint}")
        folder = options.dump_passes and str(Path(options.dump_passes, f"gear_{number}"))
        gears.append((dict(sizes), _compile(bind_graph(graph, sizes), lowering, replace(options, dump_passes=folder))))
    return replace(max((plan for _, plan in gears), key=input_elements), gears=gears)


def _compile(graph: Graph, lowering: Lowering, options: Options) -> Plan:
    log = Log()
    optimise(graph, lowering.chip, options, log)
    model = cost_model(lowering.chip, options, log)
    subgraphs = partition(graph, lowering, model, options, log)
    plan = build_plan(graph, subgraphs, lowering, options, log)
    check_plan(plan)
    add_estimates(plan, model)
    return plan
