"""Run the passes that are enabled, verifying the graph after each one that changes it."""

from compiler.ir import Graph
from compiler.options import Log, Options
from compiler.passes.context import Context
from compiler.passes.dump import Dump
from compiler.passes.selection import all_passes, enabled_passes
from compiler.target import Chip


def optimise(graph: Graph, chip: Chip, options: Options, log: Log, until: str | None = None) -> Context:
    """Edit the graph in place into what the chip runs, or up to the pass `until`, and leave it sorted."""
    context = Context(graph, chip, options, log, enabled_passes(options, log))
    context.finish_pass()
    dump = Dump(options.dump_passes, graph) if options.dump_passes is not None else None
    for step in all_passes(options):
        if step.name == until:
            break
        if step.run is None:
            continue
        context.stage = step.name
        if step.name in context.enabled:
            step.run(context)
        changed = context.finish_pass()
        if dump:
            dump.after(step.name, graph, changed, step.name in context.enabled)
    context.sorted_nodes()
    return context
