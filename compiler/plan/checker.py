"""The plan checker. It works from the plan alone, in time linear in its size, and shares no state with the planner."""

from collections.abc import Iterator
from itertools import islice

from compiler.errors import PlanError
from compiler.ir import Node
from compiler.kernels import checks
from compiler.ops.collectives import is_collective
from compiler.ops.sharing import is_view, mutates
from compiler.plan.actions import state_tensors
from compiler.plan.aliases import needs_stride, whole_and_pieces, why_not_contiguous
from compiler.plan.collectives import collective_of
from compiler.plan.meetings import meetings
from compiler.plan.plan import (
    Address,
    CollectiveTask,
    CopyTask,
    KernelTask,
    Plan,
    RankPlan,
    RecordTask,
    Region,
    WaitTask,
)
from compiler.plan.streams import MAX_STREAMS
from compiler.plan.usage import Usage, Use

_SHOWN = 5


def check_plan(plan: Plan) -> None:
    """Raise `PlanError`, with the first few problems, unless the plan and its gears, stages and ranks are sound."""
    for whole in [gear for _, gear in plan.gears] or [stage.plan for stage in plan.stages] or [plan]:
        for each in whole.ranks:
            check_rank(each)
        if whole.system:
            meetings(whole)


def check_rank(plan: RankPlan) -> None:
    found = list(islice(_structure_problems(plan), _SHOWN)) or list(islice(_Checker(plan).problems(), _SHOWN))
    if found:
        listed = "".join(f"\n  - {problem}" for problem in dict.fromkeys(found))
        raise PlanError(f"The plan fails the plan checker. Compile the model again.{listed}")


def _structure_problems(plan: RankPlan) -> Iterator[str]:
    """What must hold before the tasks can be followed at all."""
    tensors = {tensor.name: tensor for tensor in plan.graph.tensors()}
    pending = {node.name for node in plan.graph.nodes}
    kernels = plan.kernel_tasks
    working: list[KernelTask | CollectiveTask] = [*kernels, *plan.collective_tasks]
    for name in [*(name for task in working for name in task.nodes), *(elided.node for elided in plan.elided)]:
        if name not in pending:
            yield f"The node '{name}' is run twice, or is not in the graph."
        pending.discard(name)
    yield from (f"No task runs the node '{name}'." for name in sorted(pending))
    if len({task.name for task in kernels}) < len(kernels):
        yield "Two kernels have the same name."
    if not all(0 <= task.stream < MAX_STREAMS for task in plan.tasks):
        yield f"A task is on a stream outside 0 to {MAX_STREAMS - 1}."
    needed = [name for task in working for name in (*task.inputs, *task.outputs)]
    needed += [task.tensor for task in plan.tasks if isinstance(task, CopyTask)]
    needed += [tensor.name for tensor in (*plan.graph.inputs.values(), *plan.graph.outputs.values())]
    yield from (f"The tensor '{name}' has no address." for name in needed if name not in plan.addresses)
    for name, address in plan.addresses.items():
        if name not in tensors or address.nbytes != tensors[name].nbytes:
            yield f"The address of '{name}' does not match a tensor of {address.nbytes} bytes."
        if not _inside(plan, address):
            yield f"The tensor '{name}' reaches outside the {address.region} region."
    for task in kernels:
        workspace = task.workspace or Address(Region.WORKSPACE, 0, 0)
        if workspace.nbytes < task.kernel.workspace_bytes or not _inside(plan, workspace):
            yield f"The workspace of '{task.name}' is too small, or reaches outside its region."


def _inside(plan: RankPlan, address: Address) -> bool:
    return 0 <= address.offset <= plan.region_bytes.get(address.region, 0) - address.nbytes


class _Checker:
    def __init__(self, plan: RankPlan) -> None:
        self.plan = plan
        self.usage = {region: Usage() for region in Region}
        self.families: dict[str, str] = {}
        """Tensors that rightly share bytes lead to the same name."""
        self.uses: dict[str, Use] = {}
        """By node, the task that runs it."""

    def problems(self) -> Iterator[str]:
        yield from self._kernel_problems()
        yield from self._collective_problems()
        yield from self._alias_problems()
        yield from self._task_problems()
        yield from self._edge_problems()

    def _kernel_problems(self) -> Iterator[str]:
        checked = set()
        returned = set(self.plan.graph.outputs.values())
        for task, subgraph in zip(self.plan.kernel_tasks, self.plan.subgraphs().values()):
            members, inputs, outputs = set(subgraph.nodes), set(subgraph.inputs), set(subgraph.outputs)
            for node in subgraph.nodes:
                for x in node.operands:
                    if x.producer not in members and x not in inputs:
                        yield f"'{task.name}' needs '{x.name}', but does not read it."
                for y in node.outputs:
                    if y not in outputs and (y in returned or any(user not in members for user, _ in y.uses)):
                        yield f"'{task.name}' does not write '{y.name}', which others need."
            key = id(task.kernel), *((x.dtype, x.shape, x.layout) for x in (*subgraph.inputs, *subgraph.outputs))
            if key not in checked:
                checked.add(key)
                yield from (f"'{task.name}': {text}" for text in checks.problems(task.kernel, subgraph, self.plan.chip))

    def _collective_problems(self) -> Iterator[str]:
        nodes = {node.name: node for node in self.plan.graph.nodes}
        for task in self.plan.collective_tasks:
            node = nodes[task.name]
            if not self.plan.system:
                yield f"'{task.name}' is a collective, but the plan has no system."
            elif not is_collective(node) or task.collective != collective_of(node, self.plan.rank):
                yield f"'{task.name}' does not move what its node asks for."
            elif {x.name for x in (*node.operands, *node.outputs)} != {*task.inputs, *task.outputs}:
                yield f"'{task.name}' does not read all that it sends, or write all that it receives."

    def _alias_problems(self) -> Iterator[str]:
        elided = {entry.node for entry in self.plan.elided}
        addresses, returned = self.plan.addresses, set(self.plan.graph.outputs.values())
        for node in self.plan.graph.nodes:
            if mutates(node) or (is_view(node) and node.name in elided):
                whole, pieces = node.input(0), node.outputs[:1]
                if whole.nbytes != pieces[0].nbytes:
                    yield f"'{node.name}' shares memory with an input of another size or format."
            elif node.name not in elided or not any(y.elements for y in node.outputs):
                continue
            elif node.op in ("Concat", "Split") and not why_not_contiguous(node):
                whole, pieces = whole_and_pieces(node)
                users = [user for user in (whole.producer, *whole.consumers) if user is not node]
                if needs_stride(node) and (
                    whole in returned or any(not user or user.name in elided or mutates(user) for user in users)
                ):
                    yield f"'{node.name}' holds '{whole.name}' in pieces, which only a kernel can use."
            else:
                if any(y.name in addresses and y.elements for y in node.outputs):
                    yield f"'{node.name}' ({node.op}) has work to do, but no task."
                continue
            if whole.name in addresses:
                region, offset, _ = addresses[whole.name]
                for piece in pieces:
                    if piece.nbytes and addresses.get(piece.name, ())[:2] != (region, offset):
                        yield f"'{node.name}' needs '{piece.name}' to lie at its place in '{whole.name}'."
                    self.families[self._family(piece.name)] = self._family(whole.name)
                    offset += piece.nbytes

    def _family(self, name: str) -> str:
        while (parent := self.families.get(name, name)) != name:
            self.families[name] = name = self.families.get(parent, parent)
        return name

    def _task_problems(self) -> Iterator[str]:
        graph, addresses = self.plan.graph, self.plan.addresses
        count = max((task.stream for task in self.plan.tasks), default=0) + 1
        clocks = [[0] * count for _ in range(count)]
        events: dict[int, tuple[int, ...]] = {}
        state = state_tensors(graph)
        resident = [x.name for x in graph.tensors() if (x.constant is not None or x in state) and x.name in addresses]
        loading = Use("loading", 0, 0, (0,) * count)
        for name in resident:
            yield from self._write(loading, name, addresses[name])
        for task in self.plan.tasks:
            clock = clocks[task.stream]
            if isinstance(task, RecordTask):
                events[task.event] = tuple(clock)
            elif isinstance(task, WaitTask):
                if task.event not in events:
                    yield f"Stream {task.stream} waits for event {task.event}, which no earlier task records."
                clock[:] = map(max, clock, events.get(task.event, clock))
            else:
                clock[task.stream] += 1
                yield from self._run(task, Use(task.name, task.stream, clock[task.stream], tuple(clock)))
        copies = {task.tensor for task in self.plan.tasks if isinstance(task, CopyTask) and not task.to_device}
        for name, y in graph.outputs.items():
            if y.nbytes and y.name not in copies and addresses[y.name].region is not Region.STATE:
                yield f"No task copies the output '{name}' to the host."
        ending = Use("the next run", 0, 0, tuple(clocks[stream][stream] for stream in range(count)))
        for name in resident:
            yield from self._read(ending, name)

    def _run(self, task: KernelTask | CollectiveTask | CopyTask, use: Use) -> Iterator[str]:
        if not isinstance(task, CopyTask):
            self.uses |= dict.fromkeys(task.nodes, use)
            reads, writes = task.inputs, task.outputs
            if isinstance(task, KernelTask) and task.workspace:
                yield from self._write(use, f"the workspace of {task.name}", task.workspace)
        else:
            reads, writes = ((), (task.tensor,)) if task.to_device else ((task.tensor,), ())
        for name in reads:
            yield from self._read(use, name)
        for name in writes:
            yield from self._write(use, name, self.plan.addresses[name])

    def _read(self, use: Use, name: str) -> Iterator[str]:
        region, offset, nbytes = self.plan.addresses[name]
        for extent in self.usage[region].read(use, offset, nbytes):
            if extent.writer is None:
                yield f"'{use.name}' reads '{name}' before it is written."
            elif extent.content != name and self._family(extent.content) != self._family(name):
                yield f"'{use.name}' reads '{name}', but its bytes hold '{extent.content}', which overlaps it."
            elif not use.follows(extent.writer):
                yield _race(use, "reads", name, extent.writer, "writes")

    def _write(self, use: Use, name: str, address: Address) -> Iterator[str]:
        for extent in self.usage[address.region].write(use, address.offset, address.nbytes, name):
            if extent.writer is None:
                continue
            own = extent.writer is use or extent.readers.get(use.stream) is use
            if own and self._family(extent.content) != self._family(name):
                yield f"'{use.name}' writes '{name}', which overlaps '{extent.content}' while that is in use."
            for other, verb in ((extent.writer, "writes"), *((reader, "reads") for reader in extent.readers.values())):
                if not use.follows(other):
                    yield _race(use, "writes", name, other, verb)

    def _edge_problems(self) -> Iterator[str]:
        """Data and control edges hold, through nodes that have no task as well."""
        latest: dict[Node, dict[int, Use]] = {}
        for node in self.plan.graph.nodes:
            before: dict[int, Use] = {}
            for other in node.predecessors:
                if other not in latest:
                    yield f"The graph lists '{node.name}' before '{other.name}', which it needs."
                for stream, use in latest.get(other, {}).items():
                    if stream not in before or before[stream].position < use.position:
                        before[stream] = use
            if own := self.uses.get(node.name):
                late = (use for use in before.values() if not own.follows(use))
                yield from (f"'{own.name}' can start before '{use.name}' ends, but must follow it." for use in late)
            latest[node] = {own.stream: own} if own else before


def _race(use: Use, verb: str, name: str, other: Use, other_verb: str) -> str:
    return (
        f"'{use.name}' on stream {use.stream} {verb} '{name}', and '{other.name}' on stream {other.stream} "
        f"{other_verb} the same bytes, with no event between them."
    )
