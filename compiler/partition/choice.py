"""The partitioner that the options ask for."""

from compiler.errors import OptionError
from compiler.ir import Graph
from compiler.kernels import Lowering, Subgraph
from compiler.options import Log, Options
from compiler.partition import rules
from compiler.target import Chip
from compiler.timing.model.estimate import CostModel
from compiler.timing.model.file import coefficients_for


def cost_model(chip: Chip, options: Options, log: Log) -> CostModel:
    """A misfit draws a warning where the user named the file, or where the model will decide the cuts."""
    coefficients, warning = coefficients_for(chip, options.cost_model)
    if warning and (options.cost_model or options.partition == "cost"):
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
