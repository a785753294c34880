"""A compiled plan, loaded on the device, that launches on any stream."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from compiler import ir
from compiler.errors import suggestion
from compiler.ir.dims import symbols_in
from compiler.options import require_choice
from compiler.plan.actions import state_tensors
from compiler.plan.binding import bind_plan
from compiler.plan.plan import Plan, RankPlan, Region
from compiler.plan.ranks import for_values
from compiler.timing.l2 import Span
from npusim.device.jobs import CopyJob
from npusim.host.jobs import issue
from npusim.host.values import PlanValues, pack
from npusim.host.values.inputs import as_dtype, random_input
from npusim.runtime.errors import ArgumentError, UseAfterFreeError
from npusim.runtime.hazards import Touch
from npusim.runtime.resident import Binding, Resident, describe
from npusim.runtime.state import SessionState
from npusim.runtime.streams import Stream
from npusim.runtime.tensors import DeviceTensor, HostTensor, Tensor, copy


class Model:
    """It has one set of activations, so two launches on different streams race. Load a plan twice for that."""

    def __init__(self, context: SessionState, plan: Plan) -> None:
        if plan.system:
            raise ArgumentError("A session is one chip, and this plan is for several. Run it with npusim.simulate.")
        if len(plan.stages) > 1:
            raise ArgumentError(
                "A session loads one graph, and this plan has several stages. Compile one with stages=."
            )
        self.name = plan.graph.name
        self.state = context
        self._plan = plan = for_values(plan) if context.memory else plan
        self._bound: dict[Hashable, RankPlan] = {}
        self._residents: dict[int, Resident] = {}
        self._regions: dict[Region, Span] = {}
        self._spans: list[Span] = []
        self._views: list[DeviceTensor] = []
        self.freed = False
        try:
            self._prepare(plan.ranks[0])
        except BaseException:
            self.free()
            raise

    def launch(
        self,
        stream: Stream,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Tensor] | None = None,
        *,
        launch: str = "graph",
    ) -> dict[str, Tensor]:
        """Queue one run, and return its outputs by name; read them once the stream is synchronised.

        An input is a device tensor, used in place, or a host tensor or an array, copied in. Without `inputs`, they are
        seeded random values. An output that `outputs` does not name arrives in a new pinned host tensor.
        """
        context = self.state
        context.own(stream, Stream, "The stream")
        require_choice("launch mode", launch, ("graph", "eager"))
        if self.freed:
            raise UseAfterFreeError(f"The model '{self.name}' was freed. Load its plan again.", [self.name])
        sources = self._sources(inputs)
        key = tuple((name, tensor.shape) for name, tensor in sources.items())
        if key not in self._bound:
            self._bound[key] = bind_plan(self._plan, dict(key)).ranks[0]
        plan = self._bound[key]
        targets = dict(self._named(outputs or {}, plan.graph.outputs, "output"))
        for name, tensor in sources.items():
            self._check(tensor, plan.graph.inputs[name], f"The input '{name}'")
        for name, tensor in targets.items():
            self._check(tensor, plan.graph.outputs[name], f"The output '{name}'")
            if symbols_in(plan.graph.outputs[name].shape):
                raise ArgumentError(f"The size of the output '{name}' depends on data. Leave it out of `outputs`.")

        resident = self._prepare(plan)
        bases = {region: span.address for region, span in self._regions.items()}
        binding = Binding(context, plan, {**bases, Region.WEIGHTS: resident.weights.address})
        for name, x in plan.graph.inputs.items():
            binding.keep(x)
            if isinstance(source := sources.get(name), DeviceTensor):
                binding.place(x, source.locate(self.name), source.name)
            elif source is not None:
                copy(binding.view(x, name), source, stream.number)
        for name, target in targets.items():
            if isinstance(target, DeviceTensor) and binding.can_place(plan.graph.outputs[name]):
                binding.place(plan.graph.outputs[name], target.locate(self.name), target.name)
        values = resident.enqueue(
            stream.number, binding, lambda jobs: context.call(issue(context.host, plan, jobs, launch == "eager"))
        )
        results = {
            name: self._deliver(name, y, targets.get(name), binding, values, stream)
            for name, y in plan.graph.outputs.items()
        }
        context.hazards.raise_found()
        return results

    def free(self) -> None:
        """Give back its weights, state and activations."""
        if self.freed:
            raise UseAfterFreeError(f"The model '{self.name}' was freed already.", ["free()"])
        for span in self._spans:
            self.state.hazards.host_touches(Touch(span, self.name, True), freeing=True)
        for span in self._spans:
            self.state.free(span, self.name)
        self.freed = True
        for view in self._views:
            view.freed = True

    def __repr__(self) -> str:
        return f"<Model {self.name}>"

    def _prepare(self, plan: RankPlan) -> Resident:
        """Each gear brings its own weights when it is first used. All share the other regions."""
        compiled = plan if self._plan.gears else self._plan.ranks[0]
        if id(compiled.graph) not in self._residents:
            self._residents[id(compiled.graph)] = Resident(self.state, compiled)
            self._spans.append(self._residents[id(compiled.graph)].weights)
        resident = self._residents[id(compiled.graph)]
        for region in Region:
            nbytes = max(each.region_bytes[region] for each in [plan, *(gear.ranks[0] for _, gear in self._plan.gears)])
            if region is not Region.WEIGHTS and (region not in self._regions or self._regions[region].nbytes < nbytes):
                self._regions[region] = resident.allocate(region, nbytes)
                self._spans.append(self._regions[region])
        return resident

    def _named(self, given: Mapping[str, Any], known: Mapping[str, ir.Tensor], role: str) -> Mapping[str, Any]:
        if not isinstance(given, Mapping):
            raise ArgumentError(f"The {role}s must be given by name ({', '.join(known)}), in a dict.")
        for name in given:
            if name not in known:
                raise ArgumentError(f"The model '{self.name}' has no {role} '{name}'.{suggestion(str(name), known)}")
        return given

    def _sources(self, inputs: Mapping[str, Any] | None) -> dict[str, Tensor]:
        """State that is not given stays as the last run left it."""
        context, graph = self.state, self._plan.graph
        state = state_tensors(graph)
        needed = [name for name, x in graph.inputs.items() if x not in state]
        if inputs is None and context.memory is None:
            return {name: HostTensor(context, describe(graph.inputs[name]), True, name) for name in needed}
        if inputs is None:
            inputs = {name: random_input(graph, name) for name in needed}
        sources = {}
        for name, value in self._named(inputs, graph.inputs, "input").items():
            if not isinstance(value, Tensor):
                array = as_dtype(value, graph.inputs[name].dtype, f"The input '{name}'")
                value = HostTensor(context, describe(graph.inputs[name])._replace(shape=array.shape), True, name)
                value.write(array)
            sources[name] = value
        for name in needed:
            if name not in sources:
                raise ArgumentError(f"The input '{name}' of '{self.name}' is missing. Give every input, or none.")
        return sources

    def _check(self, tensor: Tensor, declared: ir.Tensor, role: str) -> None:
        self.state.own(tensor, Tensor, role).touch(self.name, False)
        if tensor.description != describe(declared):
            wanted = f"{declared.dtype}{list(declared.shape)} {declared.layout.format}"
            raise ArgumentError(f"{role} of '{self.name}' must be {wanted}, but is {tensor}.")

    def _deliver(
        self,
        name: str,
        y: ir.Tensor,
        target: Tensor | None,
        binding: Binding,
        values: PlanValues | None,
        stream: Stream,
    ) -> Tensor:
        result = binding.view(y, name)
        if target is None and binding.plan.addresses[y.name].region is Region.STATE:
            self._views.append(result)
            return result
        target = target or HostTensor(self.state, describe(y), True, name)
        if values and symbols_in(y.shape) and isinstance(host := target, HostTensor):

            def arrive() -> None:
                array = values.read(y)
                host.description = host.description._replace(shape=array.shape)
                host.storage[: host.nbytes] = pack(array, y.layout)

            job = CopyJob(name, binding.spans[y.name], None, on_start=arrive)
            self.state.launch(stream.number, job, [result.touch(name, False), host.touch(name, True)])
        elif target.touch(name, True).span != binding.spans[y.name]:
            copy(target, result, stream.number)
        return target
