"""Plans as MessagePack. Kernels and constants go in tables, so each is stored once however often it is used."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from compiler.ir import Constant, DType, Graph, Layout, Node
from compiler.ir.constant import Absent, Derived, Dims, FileSlice, Inline, Recipe, Seeded
from compiler.ir.ranks import Parallelism
from compiler.kernels.kernel import Kernel
from compiler.ops import lookup
from compiler.ops.constants import sources
from compiler.options import Decision
from compiler.plan.plan import (
    Address,
    CollectiveTask,
    CopyTask,
    Elided,
    KernelTask,
    Plan,
    RecordTask,
    Region,
    Spread,
    Task,
    WaitTask,
)
from compiler.plan.ranks import can_have_values
from compiler.plan.tags import restored, tagged
from compiler.target.migration import saved_chip
from compiler.target.system import System

_TASKS: dict[str, Any] = {"copy": CopyTask, "collective": CollectiveTask, "record": RecordTask, "wait": WaitTask}


class _Graph(Struct):
    name: str
    tensors: list[tuple[str, DType, Any, Layout, int | None]]
    nodes: list[tuple[str, str, list[int | None], list[int], Any, tuple[str, ...], list[int], str | None, Any, bool]]
    inputs: dict[str, int]
    outputs: dict[str, int]
    metadata: Any


class _Plan(Struct):
    options: Any
    graph: _Graph
    tasks: list[tuple[str, dict[str, Any]]]
    addresses: dict[str, Address]
    region_bytes: dict[Region, int]
    elided: list[Elided]
    decisions: list[Decision]
    warnings: list[str]
    estimated_us: float | None
    gears: list[tuple[dict[str, int], _Plan]]
    host_tiling: bool
    rank: int = 0
    hccl_bytes: int = 0
    spread: _Spread | None = None


class _Spread(Struct):
    """The plans of the other ranks. The first rank's is the one that holds this."""

    parallelism: Parallelism
    first_estimated_us: float | None
    others: list[_Plan]
    one_model: bool
    value_plans: list[_Plan] | None
    """Empty where the model is too large for values."""


class _Document(Struct):
    chip: Any
    kernels: list[Kernel]
    constants: list[tuple[DType, Any, str, Any]]
    plan: _Plan
    system: System | None = None


def encode_plan(plan: Plan, store: Callable[[Inline | FileSlice], Absent | tuple[int, int]]) -> bytes:
    """`store` puts a weight's bytes elsewhere, and returns their offset and length or why there are none."""
    encoder = _Encoder(store)
    body = encoder.plan(plan)
    document = _Document(plan.chip, list(encoder.kernels), encoder.constants, body, plan.system)
    return msgspec.msgpack.encode(
        document, enc_hook=lambda value: int(value) if isinstance(value, int) else value.item()
    )


def decode_plan(data: bytes, fetch: Callable[[int, int, DType, int | None], Recipe]) -> Plan:
    """`fetch(offset, length, dtype, nibbles)` gives back stored bytes; `nibbles` counts values packed two to a byte."""
    document = msgspec.msgpack.decode(data, type=_Document)
    constants: list[Constant] = []
    for dtype, shape, kind, details in document.constants:
        recipe: Recipe
        if kind == "derived":
            op, inputs, attributes, output = restored(details)
            attributes = {**lookup(op).defaults, **attributes}
            recipe = Derived(
                lookup(op).name, tuple(x if x is None else constants[x] for x in inputs), attributes, output
            )
        elif kind in ("inline", "packed"):
            nibbles = math.prod(shape) if kind == "packed" and dtype.bits < 8 else None
            recipe = fetch(details[0], details[1], dtype, nibbles)
        else:
            recipe = {"seeded": Seeded, "dims": Dims, "absent": Absent}[kind](*restored(details))
        constants.append(Constant(dtype, restored(shape), recipe))
    return _decode(document.plan, document, constants)


class _Encoder:
    def __init__(self, store: Callable[[Inline | FileSlice], Absent | tuple[int, int]]) -> None:
        self.store = store
        self.kernels: dict[Kernel, int] = {}
        self.constants: list[tuple[DType, Any, str, Any]] = []
        self.numbers: dict[int, int] = {}

    def plan(self, plan: Plan) -> _Plan:
        return _Plan(
            tagged(plan.options),
            self.graph(plan.graph),
            list(map(self.task, plan.tasks)),
            plan.addresses,
            plan.region_bytes,
            plan.elided,
            plan.decisions,
            plan.warnings,
            plan.estimated_us,
            [(sizes, self.plan(gear)) for sizes, gear in plan.gears],
            plan.host_tiling,
            plan.rank,
            plan.hccl_bytes,
            self.spread(plan.spread) if plan.spread else None,
        )

    def spread(self, spread: Spread) -> _Spread:
        first, *others = spread.plans
        own = None
        if spread.value_plans:
            own = list(map(self.plan, spread.value_plans())) if can_have_values(spread) else []
        return _Spread(spread.parallelism, first.estimated_us, list(map(self.plan, others)), spread.one_model, own)

    def task(self, task: Task) -> tuple[str, dict[str, Any]]:
        fields = {name: getattr(task, name) for name in task.__slots__}
        if isinstance(task, KernelTask):
            return "kernel", {**fields, "kernel": self.kernels.setdefault(task.kernel, len(self.kernels))}
        return next(kind for kind, cls in _TASKS.items() if isinstance(task, cls)), fields

    def graph(self, graph: Graph) -> _Graph:
        tensors = {tensor: number for number, tensor in enumerate(graph.tensors())}
        nodes = {node: number for number, node in enumerate(graph.nodes)}
        return _Graph(
            graph.name,
            [
                (x.name, x.dtype, tagged(x.shape), x.layout, self.constant(x.constant) if x.constant else None)
                for x in tensors
            ],
            [
                (
                    node.name,
                    node.op,
                    [tensors[x] if x else None for x in node.inputs],
                    [tensors[y] for y in node.outputs],
                    tagged(node.attributes),
                    node.layers,
                    [nodes[other] for other in node.after],
                    node.stream_label,
                    node.core_limit,
                    node.keep,
                )
                for node in nodes
            ],
            {name: tensors[x] for name, x in graph.inputs.items()},
            {name: tensors[y] for name, y in graph.outputs.items()},
            tagged(graph.metadata),
        )

    def constant(self, constant: Constant) -> int:
        for source in () if id(constant) in self.numbers else sources(constant):
            if id(source) not in self.numbers:
                kind, details = self.recipe(source.recipe)
                self.numbers[id(source)] = len(self.constants)
                self.constants.append((source.dtype, tagged(source.shape), kind, tagged(details)))
        return self.numbers[id(constant)]

    def recipe(self, recipe: Recipe) -> tuple[str, tuple[Any, ...]]:
        match recipe:
            case Derived(op, inputs, attributes, output):
                return "derived", (op, tuple(x and self.numbers[id(x)] for x in inputs), attributes, output)
            case Seeded(seed, low, high):
                return "seeded", (seed, low, high)
            case Dims(values):
                return "dims", (values,)
            case Absent(reason):
                return "absent", (reason,)
        stored = self.store(recipe)
        if isinstance(stored, Absent):
            return self.recipe(stored)
        return "inline" if isinstance(recipe, Inline) else "packed", stored


def _decode(plan: _Plan, document: _Document, constants: list[Constant]) -> Plan:
    tasks: list[Task] = []
    for kind, fields in plan.tasks:
        if kind == "kernel":
            tasks.append(msgspec.convert({**fields, "kernel": document.kernels[fields["kernel"]]}, KernelTask))
        else:
            tasks.append(msgspec.convert(fields, _TASKS[kind]))
    decoded = Plan(
        saved_chip(document.chip),
        restored(plan.options),
        _decode_graph(plan.graph, constants),
        tasks,
        plan.addresses,
        plan.region_bytes,
        plan.elided,
        plan.decisions,
        plan.warnings,
        plan.estimated_us,
        [(sizes, _decode(gear, document, constants)) for sizes, gear in plan.gears],
        plan.host_tiling,
        document.system,
        plan.rank,
        plan.hccl_bytes,
    )
    if saved := plan.spread:
        first = replace(decoded, estimated_us=saved.first_estimated_us, gears=[])
        others = [_decode(each, document, constants) for each in saved.others]
        decoded.spread = Spread(saved.parallelism, [first, *others], saved.one_model)
        if saved.value_plans is not None:
            decoded.spread.value_plans = [_decode(each, document, constants) for each in saved.value_plans].copy
    return decoded


def _decode_graph(saved: _Graph, constants: list[Constant]) -> Graph:
    graph = Graph(saved.name)
    tensors = []
    for name, dtype, shape, layout, constant in saved.tensors:
        tensors.append(graph.new_tensor(name, dtype, restored(shape), layout))
        tensors[-1].constant = None if constant is None else constants[constant]
    nodes: list[Node] = []
    for name, op, inputs, outputs, attributes, layers, after, label, core_limit, keep in saved.nodes:
        operands = [None if x is None else tensors[x] for x in inputs]
        attributes = {**lookup(op).defaults, **restored(attributes)}  # an op may have gained some since it was saved
        node = Node(name, lookup(op).name, operands, [tensors[y] for y in outputs], attributes, layers)
        node.stream_label, node.core_limit, node.keep = label, restored(core_limit), keep
        nodes.append(graph.append(node))
        for other in after:
            graph.order(nodes[other], node)
    graph.inputs = {name: tensors[x] for name, x in saved.inputs.items()}
    graph.outputs = {name: tensors[y] for name, y in saved.outputs.items()}
    graph.metadata = restored(saved.metadata)
    return graph
