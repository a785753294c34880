"""The two-phase executor: record launches and report their workspace, then run them on a stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compiler.plan.memory import block_bytes
from compiler.plan.plan import Region
from compiler.timing.l2 import Span
from npusim.device.jobs import Job
from npusim.runtime.errors import ArgumentError, InternalError, NullError
from npusim.runtime.resident import Binding, Resident, describe, raw_bytes
from npusim.runtime.single_op import load_op
from npusim.runtime.state import SessionState
from npusim.runtime.streams import Stream
from npusim.runtime.tensors import Description, DeviceTensor, HostTensor, Tensor, copy

_SCRATCH = (Region.ACTIVATIONS, Region.WORKSPACE)
_NOT_REPEATABLE = (
    "An executor with a copy cannot be repeatable. Give the copy an executor of its own, or use Stream.copy."
)


class Executor:
    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.launches: list[Callable[[int], None]] = []
        self._calls: list[Resident] = []
        self._tensors: set[DeviceTensor] = set()
        self._substitutes: dict[DeviceTensor, DeviceTensor] = {}
        self._workspace = DeviceTensor(state, raw_bytes(0), "workspace")
        self._workspace_bytes = 0
        self._tiled_calls = 0
        self._has_copy = self._repeatable = self._destroyed = self._cache_hit = False

    def op(self, op: str, /, *inputs: Any, out: Any = None, **attributes: Any) -> Any:
        """Record an op, by its IR or CANN name, over device tensors and numbers. Returns its result, or a tuple.

        Results go into `out`, a device tensor or one for each. Without it they are intermediates in the workspace.
        """
        self.require_open()
        operands = [x for group in inputs for x in (group if _holds_tensors(group) else [group])]
        for x in operands:
            if isinstance(x, HostTensor) or getattr(x, "ndim", 0) > 0:
                raise ArgumentError(f"An input of {op} is on the host. Bring it over with copy_to_npu first.")
        sources = [self._use(x, f"An input of {op}", op) for x in operands if isinstance(x, Tensor)]
        resident = load_op(self.state, str(op), operands, attributes)
        targets = self._targets(resident, sources, out)
        sizes = resident.plan.region_bytes
        scratch = {region: self.carve(raw_bytes(0), "workspace", sizes[region]) for region in _SCRATCH}
        self._calls.append(resident)
        self.launches.append(lambda stream: self._launch_op(stream, resident, sources, targets, scratch))
        return targets[0] if len(targets) == 1 else tuple(targets)

    @property
    def workspace_size(self) -> int:
        """The bytes that `run` needs. Reading it ends phase one: the host tiles the kernels, or finds them cached."""
        if untiled := self._calls[self._tiled_calls :]:
            name = ", ".join(dict.fromkeys(call.plan.graph.name for call in untiled))
            kernels = sum(len(call.plan.kernel_tasks) for call in untiled)
            key = None if self._has_copy else tuple(self._calls)
            self._cache_hit = self.state.call(self.state.host.prepare(name, key, kernels))
            self._tiled_calls = len(self._calls)
        return self._workspace_bytes

    @property
    def cache_hit(self) -> bool:
        """Whether phase one found these ops, with these shapes, dtypes and attributes, in the launch cache."""
        _ = self.workspace_size
        return self._cache_hit and not self._has_copy

    def set_repeatable(self) -> None:
        """Keep the executor after it runs, so that later runs skip phase one."""
        self.require_open()
        if self._has_copy:
            raise InternalError(_NOT_REPEATABLE)
        self._repeatable = True

    def rebind(self, recorded: DeviceTensor, replacement: DeviceTensor) -> None:
        """Make later runs of a repeatable executor use `replacement` where `recorded` was recorded."""
        self.require_open()
        self.state.own(replacement, DeviceTensor, "The replacement")
        if not self._repeatable or recorded not in self._tensors:
            raise ArgumentError("Only a repeatable executor can be rebound, and only a tensor that its ops were given.")
        if replacement.description != recorded.description:
            raise ArgumentError(f"{replacement} cannot replace {recorded}. Give the same dtype, shape and format.")
        self._substitutes[recorded] = replacement

    def run(self, stream: Stream, workspace: DeviceTensor | None = None) -> None:
        """Phase two: launch in order, up to the first failure. That destroys the executor, unless it is repeatable."""
        self.require_open()
        self.state.own(stream, Stream, "The stream")
        if needed := self.workspace_size:
            if workspace is None:
                raise NullError(f"The executor needs a workspace. Give it session.workspace({needed}).")
            self.state.own(workspace, DeviceTensor, "The workspace").locate("run()")
            if workspace.nbytes < needed:
                raise ArgumentError(f"The workspace has {workspace.nbytes:,} bytes, and the executor needs {needed:,}.")
            if not isinstance(workspace.base, Span):
                raise ArgumentError("The workspace needs an allocation of its own. Make it with session.workspace.")
            self._workspace.base = workspace
        self._destroyed = not self._repeatable
        try:
            for launch in self.launches:
                launch(stream.number)
                self.state.hazards.raise_found()
        finally:
            self.launches = [] if self._destroyed else self.launches

    def require_open(self) -> None:
        if self._destroyed:
            raise NullError("The executor was destroyed when it ran. Record a new one, or call set_repeatable first.")

    def note_copy(self) -> None:
        if self._repeatable:
            raise InternalError(_NOT_REPEATABLE)
        self._has_copy = True

    def _use(self, tensor: Any, role: str, user: str) -> DeviceTensor:
        checked = self.state.own(tensor, DeviceTensor, role)
        checked.require_live(user)
        self._tensors.add(checked)
        return checked

    def carve(self, description: Description, name: str | None, nbytes: int | None = None) -> DeviceTensor:
        tensor = DeviceTensor(self.state, description, name, self._workspace, self._workspace_bytes)
        self._workspace_bytes += block_bytes(description.nbytes) if nbytes is None else nbytes
        return tensor

    def _targets(self, resident: Resident, sources: Sequence[DeviceTensor], out: Any) -> list[DeviceTensor]:
        plan, op = resident.plan, resident.plan.graph.name
        results = list(plan.graph.outputs.values())
        if out is None:  # the result of a view or a reference op is its input's memory
            owners = {plan.addresses[x.name]: source for x, source in zip(plan.graph.inputs.values(), sources)}
            return [
                DeviceTensor(self.state, describe(y), owner.name, owner)
                if (owner := owners.get(plan.addresses[y.name]))
                else self.carve(describe(y), f"result of {op}")
                for y in results
            ]
        targets = [self._use(y, f"The output of {op}", op) for y in (out if isinstance(out, list | tuple) else [out])]
        if [target.description for target in targets] != list(map(describe, results)):
            wanted = ", ".join(f"{y.dtype}{list(y.shape)} {y.layout.format}" for y in results)
            raise ArgumentError(f"{op} gives {wanted}, but `out` is {', '.join(map(repr, targets))}.")
        return targets

    def _launch_op(
        self,
        stream: int,
        resident: Resident,
        sources: Sequence[DeviceTensor],
        targets: Sequence[DeviceTensor],
        scratch: dict[Region, DeviceTensor],
    ) -> None:
        state, graph = self.state, resident.plan.graph
        bases = dict.fromkeys(Region, resident.weights.address)
        bases |= {region: area.locate(graph.name).address for region, area in scratch.items()}
        binding = Binding(state, resident.plan, bases)
        for x, source in zip(graph.inputs.values(), sources):
            binding.place(x, source.locate(graph.name, self._substitutes), self._substitutes.get(source, source).name)
        spans = [target.locate(graph.name, self._substitutes) for target in targets]
        for y, target, span in zip(graph.outputs.values(), targets, spans):
            if binding.can_place(y):
                binding.place(y, span, self._substitutes.get(target, target).name)

        def issue(jobs: Sequence[tuple[int, Job]]) -> None:
            for number, job in jobs:
                state.call(state.host.launch(number, job))

        resident.enqueue(stream, binding, issue)
        for y, target, span in zip(graph.outputs.values(), targets, spans):
            if binding.spans[y.name] != span:
                copy(self._substitutes.get(target, target), binding.view(y, graph.name), stream)


def _holds_tensors(group: Any) -> bool:
    return isinstance(group, list | tuple) and any(isinstance(item, Tensor) for item in group)
