"""The partitioner that the options ask for."""

from compiler.errors import OptionError
from compiler.ir import Graph
from compiler.kernels import Lowering, Subgraph
from compiler.options import Log, Options
from compiler.partition import rules
from compiler.target import Chip
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel


def cost_model(chip: Chip, options: Options, log: Log) -> CostModel:
    coefficients, warning = coefficients_for(chip, options.cost_model)
    if warning:
        log.warnings.append(warning)
    return CostModel(chip, coefficients)


def partition(graph: Graph, lowering: Lowering, model: CostModel, options: Options, log: Log) -> list[Subgraph]:
    """Subgraphs in topological order that cover the graph."""
    steered = options.pin_cuts or options.forbid_cuts
    if options.partition == "rules" and not steered:
        return rules.partition(graph, lowering, options, log)
    from compiler.partition import cost, custom
    from compiler.partition.flow import Flow

    flow = Flow(graph, lowering, options, log if options.partition == "rules" else Log())
    if not callable(options.partition):
        return cost.partition(
            flow, model, options, log, cost.Moves.ALL if options.partition == "cost" else cost.Moves.NONE
        )
    if steered:
        raise OptionError("A partitioner of your own decides every cut. Leave out pin_cuts and forbid_cuts.")
    return custom.partition(flow, model, options.partition)
