"""A checked kernel as the attributes of a graph node, and that node's types, values and tile program."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from compiler.errors import PlanError, ShapeError
from compiler.ir import Attributes, TensorType
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.ops import Array
from compiler.ops.registry import TILE_KERNEL, Family, Op, Trait, register
from compiler.target import Chip
from compiler.tile import interpreter
from compiler.tile.analysis.checks import Roles, check
from compiler.tile.analysis.dataflow import Dataflow
from compiler.tile.analysis.unfolding import unfold
from compiler.tile.errors import Place
from compiler.tile.statements import Trace, Write, from_text, to_text, written_variables
from compiler.tile.tasks.schedule import TaskPhases, schedule
from compiler.tile.tasks.traffic import Operands


def checked(trace: Trace, rebound: Mapping[str, Place], blank: Collection[str]) -> tuple[Attributes, Roles]:
    """Raises `KernelError` for any mistake that does not depend on the chip."""
    written = written_variables(trace.body)  # what the kernel writes is no longer what was given
    parameters = tuple(replace(x, table=None) if x.number in written else x for x in trace.parameters)
    text = to_text(replace(trace, parameters=parameters))
    roles = check(*_unfolded(text), rebound, blank)
    inputs, outputs = (tuple(x.number for x in side) for side in roles[:2])
    return {"inputs": inputs, "outputs": outputs, "trace": text}, roles


def with_copies(trace: Trace, roles: Roles) -> Trace:
    """In a graph, inputs are never overwritten, so a parameter that is changed in place starts as a copy of one."""
    changed = [x for x in roles.outputs if x in roles.inputs]
    sources = tuple(replace(x, number=-x.number, in_place=False) for x in changed)
    copies = tuple(Write(trace.place, x.number, -x.number, None) for x in changed)
    return replace(trace, parameters=trace.parameters + sources, body=copies + trace.body)


def result_types(attributes: Attributes, inputs: Sequence[TensorType]) -> list[TensorType]:
    trace, roles = _traced(attributes["trace"]), _roles(attributes)
    if [x.shape for x in inputs] != [x.shape for x in roles.inputs]:
        raise ShapeError(
            f"the tile kernel '{trace.name}' was traced for other shapes. Build the graph again for these."
        )
    return [TensorType(x.dtype, x.shape) for x in roles.outputs]


def values(attributes: Attributes, inputs: Sequence[Array]) -> list[Array]:
    results = interpreter.run(_traced(attributes["trace"]), dict(zip(attributes["inputs"], inputs)))
    return [results[number] for number in attributes["outputs"]]


def lower(subgraph: Subgraph, chip: Chip) -> Kernel:
    return schedule_of(subgraph, chip).kernel


def schedule_of(subgraph: Subgraph, chip: Chip) -> TaskPhases:
    """The program's operands are the node's; the subgraph lists a tensor once, however often the node reads it."""
    (node,) = subgraph.nodes
    cubes, vectors = node.core_limit or (chip.cores.cube, chip.vector_cores)
    cubes, vectors = (
        min(cubes, chip.cores.cube, subgraph.cores or cubes),
        min(vectors, chip.vector_cores, subgraph.cores or vectors),
    )
    tensors = (*subgraph.inputs, *subgraph.outputs)
    spare = len(tensors)  # a result that nobody reads goes to the workspace
    places = tuple(tensors.index(x) if x in tensors else spare for x in (*node.operands, *node.outputs))
    return _scheduled(tuple(node.attributes.items()), chip, cubes, vectors, places, spare)


@lru_cache(maxsize=8)
def _scheduled(
    attributes: tuple[tuple[str, object], ...],
    chip: Chip,
    cubes: int,
    vectors: int,
    places: tuple[int, ...],
    workspace: int,
) -> TaskPhases:
    trace, flow = _unfolded(dict(attributes)["trace"])
    return schedule(trace.name, flow, Operands(_roles(dict(attributes)), places, workspace), chip, cubes, vectors)


def _roles(attributes: Attributes) -> Roles:
    parameters = {x.number: x for x in _traced(attributes["trace"]).parameters}
    if not parameters.keys() >= {*attributes["inputs"], *attributes["outputs"]}:
        raise PlanError("A tile kernel in this plan lacks one of its operands. Compile the model again.")
    inputs, outputs = (tuple(parameters[number] for number in attributes[side]) for side in ("inputs", "outputs"))
    return Roles(inputs, outputs, ())


_traced = lru_cache(maxsize=32)(from_text)


@lru_cache(maxsize=8)
def _unfolded(text: str) -> tuple[Trace, Dataflow]:
    return _traced(text), unfold(_traced(text))


register(
    Op(
        TILE_KERNEL,
        Family.CUSTOM,
        lambda attributes, *inputs: result_types(attributes, inputs),
        lambda attributes, *inputs: values(attributes, inputs),
        traits=Trait.STATEFUL,
        lower=lower,
    )
)
