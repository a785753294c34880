"""`frontend.jit`: a Python function as a kernel that compiles to a plan, runs on the device, or joins a graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from compiler.declared import checked, options_of
from compiler.driver import compile_graph
from compiler.errors import OptionError, suggestion
from compiler.frontends.builder import Handle
from compiler.ir import Attributes, Graph, Shape
from compiler.ops import add_node
from compiler.ops.registry import TILE_KERNEL
from compiler.options import Decision, Options
from compiler.plan.plan import Plan, Source
from compiler.target import Chip, load_chip
from compiler.tile import custom
from compiler.tile.analysis.checks import Roles
from compiler.tile.language.options import GROUPS, options
from compiler.tile.language.tracer import Site, tracing
from compiler.tile.statements import Trace
from compiler.tile.tasks.schedule import task_count
from compiler.tile.tracing import rebound_names, trace
from npusim.options.settings import Simulation
from npusim.runs.api import simulate
from npusim.runs.result import Result
from npusim.tile.arguments import Call
from npusim.tile.machine import default_chip, running_on

_COMPILE_SETTINGS = ("soc", "overrides", "allow_oversize")
MOST_DECISIONS = 200


class Kernel:
    """Call it with arrays for values and times, with shapes for times alone, or with a graph's tensors."""

    def __init__(self, function: Callable[..., Any], in_place: Iterable[str], settings: Mapping[str, Any]) -> None:
        if not inspect.isfunction(function):
            raise OptionError(f"jit takes a Python function, not {function!r:.60}. Give options by keyword.")
        functools.update_wrapper(self, function)
        self._function, self._settings = function, dict(settings)
        self._in_place = (in_place,) if isinstance(in_place, str) else tuple(in_place)
        self._tiles: dict[Site, Shape] = {}
        """Tile shapes that `tune` puts in place of the source's."""
        self._simulation = checked(Simulation, settings, others=_COMPILE_SETTINGS)
        for name in set(self._in_place) - set(names := inspect.signature(function).parameters):
            raise OptionError(f"in_place names '{name}', which is no parameter.{suggestion(str(name), names)}")

    def with_options(self, **settings: Any) -> Kernel:
        """The same kernel with some of `jit`'s `settings` changed, such as `soc`."""
        kernel = Kernel(self._function, self._in_place, self._settings | settings)
        kernel._tiles = self._tiles
        return kernel

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Returns the `Result`; in a graph, the tensor or tensors that the kernel writes."""
        if tracing():
            return self._function(*positional, **named)
        call = Call(self._function, positional, named)
        if any(isinstance(value, Handle) for value in call.given.values()):
            return self._add_to_graph(call)
        plan, roles = self._compile(call)
        if not call.has_values:
            return self._simulate(plan, None)
        for x in roles.outputs:
            call.require_writable(x.name)
        arrays = {x.name: x.array for x in call.arguments}
        result = self._simulate(plan, {x.name: arrays[x.name] for x in roles.inputs})
        for x in roles.outputs:
            call.write_back(x.name, result.outputs[x.name])
        return result

    def compile(self, /, *positional: Any, **named: Any) -> Plan:
        """The plan for these arguments, for `npusim.simulate`, `npusim.save_plan` or a runtime stream."""
        return self._compile(Call(self._function, positional, named))[0]

    def time(self, /, *positional: Any, **named: Any) -> Result:
        """Times the kernel without computing values, even when it is given arrays."""
        return self._simulate(self.compile(*positional, **named), None)

    def _simulate(self, plan: Plan, inputs: Mapping[str, Any] | None) -> Result:
        return simulate(plan, inputs, **{name: getattr(self._simulation, name) for name in options_of(Simulation)})

    def _trace(self, call: Call, tiles: dict[Site, Shape]) -> Trace:
        in_place = [x.name for x in call.arguments if x.name.partition("[")[0] in self._in_place]
        with running_on(self._chip()):
            return trace(self._function, call.run, call.arguments, in_place, tiles)

    def _chip(self) -> Chip:
        return load_chip(self._settings.get("soc") or default_chip(), self._settings.get("overrides"))

    def _decorated(self, decorator: options) -> Kernel:
        return Kernel(decorator(self._function), self._in_place, self._settings)

    def _checked(self, call: Call) -> tuple[Trace, Attributes, Roles]:
        traced = self._trace(call, dict(self._tiles))
        return traced, *custom.checked(traced, rebound_names(self._function), call.blank)

    def _compile(self, call: Call) -> tuple[Plan, Roles]:
        chip = self._chip()
        traced, attributes, roles = self._checked(call)
        graph = Graph(traced.name)
        graph.info.auto_precision = "keep"
        graph.info.warn(*roles.warnings)
        inputs = [graph.add_input(x.name, x.dtype, x.shape) for x in roles.inputs]
        node = add_node(graph, TILE_KERNEL, inputs, attributes, name=traced.name)
        graph.outputs = {x.name: tensor for x, tensor in zip(roles.outputs, node.outputs)}
        oversize = bool(self._settings.get("allow_oversize"))
        plan = compile_graph(graph, chip, Options(precision="origin", allow_oversize=oversize))
        (subgraph,) = plan.ranks[0].subgraphs().values()
        schedule = custom.schedule_of(subgraph, chip)
        plan.ranks[0].decisions += _decisions(schedule)
        tasks = sum(task_count(group) for phase in schedule.phases for group in phase)
        plan.source = Source(traced.name, keywords={"tasks": tasks})
        return plan, roles

    def _add_to_graph(self, call: Call) -> Any:
        builder = next(value.builder for value in call.given.values() if isinstance(value, Handle))
        traced, _, roles = self._checked(call)
        builder.info.warn(*roles.warnings)
        attributes, roles = custom.checked(custom.with_copies(traced, roles), {}, call.blank)
        arrays, inputs = {x.name: x.array for x in call.arguments}, []
        for x in roles.inputs:
            if not isinstance(value := call.given[x.name], Handle) and arrays[x.name] is None:
                raise OptionError(f"The kernel reads '{x.name}', so in a graph it must be a tensor or an array.")
            inputs.append(value if isinstance(value, Handle) else builder.const(arrays[x.name], x.dtype))
        with builder.scope(traced.name):
            return builder.op(TILE_KERNEL, *inputs, **attributes)


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    in_place: Iterable[str] = (),
    use_cache: bool = True,
    new_ir: bool = False,
    **settings: Any,
) -> Any:
    """Makes a kernel of a function, bare or with options. PyPTO's own, such as `pass_options`, are hints.

    `in_place` names outputs of which the kernel means to leave a part unwritten. `settings` are `soc`, `overrides`,
    `allow_oversize`, `fidelity`, `cache`, `launch` and `detail`, as for `npusim.compile` and `npusim.simulate`.
    """
    hints = {key: value for key in GROUPS if isinstance(value := settings.pop(key, None), Mapping)}

    def make(function: Callable[..., Any]) -> Kernel:
        kernel = Kernel(function, in_place, settings)
        return kernel._decorated(options("jit", **hints)) if hints else kernel

    return make if function is None else make(function)


def _decisions(schedule: custom.TaskPhases) -> list[Decision]:
    """A line for each group of ops: where it comes from, and the tasks that it makes."""
    rows: dict[tuple[int, str, tuple[str, ...], str], list[int]] = {}
    for phase, groups in enumerate(schedule.phases, 1):
        for group in groups:
            operations = [node.operation for node in group.nodes]
            lines = tuple(dict.fromkeys(x.label or str(x.place) for x in operations))
            key = phase, "cube" if group.nodes[0].is_product else "vector", lines, ", ".join(x.op for x in operations)
            count, chain = rows.get(key, (0, 1))
            rows[key] = [count + task_count(group), max(chain, group.chain)]
    return [
        Decision(
            "tile",
            f"{kind} tasks",
            True,
            lines,
            f"phase {phase}: {count:,} x ({ops})" + f", in chains of {chain:,}" * (chain > 1),
        )
        for (phase, kind, lines, ops), (count, chain) in list(rows.items())[:MOST_DECISIONS]
    ]
