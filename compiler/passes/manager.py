"""Run the passes that are enabled, verifying the graph after each one that changes it."""

from compiler.ir import Graph
from compiler.options import Log, Options
from compiler.passes.context import Context
from compiler.passes.selection import all_passes, enabled_passes
from compiler.target import Chip


def optimise(graph: Graph, chip: Chip, options: Options, log: Log) -> None:
    """Edit the graph in place into what the chip runs, and leave it sorted."""
    context = Context(graph, chip, options, log, enabled_passes(options))
    context.finish_pass()
    for step in all_passes(options):
        if step.run and step.name in context.enabled:
            context.stage = step.name
            step.run(context)
            context.finish_pass()
    context.sorted_nodes()
