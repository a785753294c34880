"""Plans as MessagePack. Kernels and constants go in tables, so each is stored once however often it is used."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import msgspec
from msgspec import Struct

from compiler.ir import Constant, DType, Graph, Layout, Node, NodeRole, TensorRole
from compiler.ir.constant import Absent, Derived, Dims, FileSlice, Inline, Recipe, Seeded
from compiler.ir.info import GraphInfo, Part
from compiler.ir.ranks import Parallelism
from compiler.kernels.kernel import Kernel
from compiler.ops import lookup
from compiler.ops.constants import sources
from compiler.ops.registry import TILE_KERNEL
from compiler.options import Decision
from compiler.plan.migration import from_version_2
from compiler.plan.plan import (
    Address,
    CollectiveTask,
    CopyTask,
    Elided,
    KernelTask,
    Plan,
    RankPlan,
    RecordTask,
    Region,
    Source,
    Stage,
    Staging,
    Task,
    WaitTask,
)
from compiler.plan.ranks import can_have_values
from compiler.plan.tags import restored, tagged
from compiler.target import Chip
from compiler.target.migration import saved_chip
from compiler.target.system import System

_TASKS: dict[str, Any] = {"copy": CopyTask, "collective": CollectiveTask, "record": RecordTask, "wait": WaitTask}


class _Tensor(Struct, array_like=True):
    name: str
    dtype: DType
    shape: Any
    layout: Layout
    constant: int | None
    role: TensorRole | None = None


class _Node(Struct, array_like=True):
    """Tensors and other nodes go by their numbers in the graph."""

    name: str
    op: str
    inputs: list[int | None]
    outputs: list[int]
    attributes: Any
    layers: tuple[str, ...]
    after: list[int]
    stream_label: str | None
    core_limit: Any
    keep: bool
    role: NodeRole | None = None


class _Graph(Struct):
    name: str
    tensors: list[_Tensor]
    nodes: list[_Node]
    inputs: dict[str, int]
    outputs: dict[str, int]
    info: Any


class _RankPlan(Struct):
    options: Any
    graph: _Graph
    tasks: list[tuple[str, dict[str, Any]]]
    addresses: dict[str, Address]
    region_bytes: dict[Region, int]
    elided: list[Elided]
    decisions: list[Decision]
    warnings: list[str]
    estimated_us: float | None
    host_tiling: bool
    rank: int = 0
    hccl_bytes: int = 0


class _Plan(Struct):
    ranks: list[_RankPlan]
    parallelism: Parallelism
    one_model: bool
    value_plans: list[_RankPlan] | None
    """Empty where the model is too large for values."""
    estimated_us: float | None
    warnings: list[str]
    gears: list[tuple[dict[str, int], _Plan]]
    source: Any
    stages: list[tuple[str, str, float, _Plan]] = []
    staging: Staging | None = None
    unsliced_ratio: float | None = None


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


def decode_plan(data: bytes, version: int, fetch: Callable[[int, int, DType, int | None], Recipe]) -> Plan:
    """`fetch(offset, length, dtype, nibbles)` gives back stored bytes; `nibbles` counts values packed two to a byte."""
    if version < 3:
        data = msgspec.msgpack.encode(from_version_2(msgspec.msgpack.decode(data)))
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
        ranks, value_plans = plan.ranks, None
        if plan.value_plans and not plan.system:
            ranks = plan.value_plans()  # one chip's takes the same time, so it serves for both
        elif plan.value_plans:
            value_plans = list(map(self.rank, plan.value_plans())) if can_have_values(plan) else []
        return _Plan(
            list(map(self.rank, ranks)),
            plan.parallelism,
            plan.one_model,
            value_plans,
            plan.estimated_us,
            plan.warnings,
            [(sizes, self.plan(gear)) for sizes, gear in plan.gears],
            tagged(tuple(plan.source)),
            [(*stage[:3], self.plan(stage.plan)) for stage in plan.stages],
            plan.staging,
            plan.unsliced_ratio,
        )

    def rank(self, plan: RankPlan) -> _RankPlan:
        return _RankPlan(
            tagged(plan.options),
            self.graph(plan.graph),
            list(map(self.task, plan.tasks)),
            plan.addresses,
            plan.region_bytes,
            plan.elided,
            plan.decisions,
            plan.warnings,
            plan.estimated_us,
            plan.host_tiling,
            plan.rank,
            plan.hccl_bytes,
        )

    def task(self, task: Task) -> tuple[str, dict[str, Any]]:
        members = {name: getattr(task, name) for name in task.__slots__}
        if isinstance(task, KernelTask):
            return "kernel", {**members, "kernel": self.kernels.setdefault(task.kernel, len(self.kernels))}
        return next(kind for kind, cls in _TASKS.items() if isinstance(task, cls)), members

    def graph(self, graph: Graph) -> _Graph:
        tensors = {tensor: number for number, tensor in enumerate(graph.tensors())}
        nodes = {node: number for number, node in enumerate(graph.nodes)}
        return _Graph(
            graph.name,
            [
                _Tensor(
                    x.name,
                    x.dtype,
                    tagged(x.shape),
                    x.layout,
                    self.constant(x.constant) if x.constant else None,
                    x.role,
                )
                for x in tensors
            ],
            [
                _Node(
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
                    node.role,
                )
                for node in nodes
            ],
            {name: tensors[x] for name, x in graph.inputs.items()},
            {name: tensors[y] for name, y in graph.outputs.items()},
            tagged({field.name: getattr(graph.info, field.name) for field in fields(GraphInfo)}),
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


def _decode(saved: _Plan, document: _Document, constants: list[Constant]) -> Plan:
    chip = saved_chip(document.chip)

    def ranks(plans: list[_RankPlan]) -> list[RankPlan]:
        return [_decode_rank(own, chip, document, constants) for own in plans]

    return Plan(
        ranks(saved.ranks),
        saved.parallelism,
        saved.one_model,
        None if saved.value_plans is None else ranks(saved.value_plans).copy,
        saved.estimated_us,
        saved.warnings,
        [(sizes, _decode(gear, document, constants)) for sizes, gear in saved.gears],
        Source(*restored(saved.source)),
        stages=[
            Stage(name, kind, repeats, _decode(own, document, constants)) for name, kind, repeats, own in saved.stages
        ],
        staging=saved.staging,
        unsliced_ratio=saved.unsliced_ratio,
    )


def _decode_rank(saved: _RankPlan, chip: Chip, document: _Document, constants: list[Constant]) -> RankPlan:
    tasks: list[Task] = []
    for kind, members in saved.tasks:
        if kind == "kernel":
            tasks.append(msgspec.convert({**members, "kernel": document.kernels[members["kernel"]]}, KernelTask))
        else:
            tasks.append(msgspec.convert(members, _TASKS[kind]))
    return RankPlan(
        chip,
        restored(saved.options),
        _decode_graph(saved.graph, constants),
        tasks,
        saved.addresses,
        saved.region_bytes,
        saved.elided,
        saved.decisions,
        saved.warnings,
        saved.estimated_us,
        saved.host_tiling,
        document.system,
        saved.rank,
        saved.hccl_bytes,
    )


def _decode_graph(saved: _Graph, constants: list[Constant]) -> Graph:
    graph = Graph(saved.name)
    tensors = []
    for x in saved.tensors:
        tensor = graph.new_tensor(x.name, x.dtype, restored(x.shape), x.layout)
        tensor.constant = None if x.constant is None else constants[x.constant]
        tensor.role = x.role
        tensors.append(tensor)
    nodes: list[Node] = []
    for own in saved.nodes:
        if own.op == TILE_KERNEL:
            import compiler.tile.custom  # noqa: F401
        op = lookup(own.op)
        node = Node(
            own.name,
            op.name,
            [None if x is None else tensors[x] for x in own.inputs],
            [tensors[y] for y in own.outputs],
            {**op.defaults, **restored(own.attributes)},  # an op may have gained some since it was saved
            own.layers,
            stream_label=own.stream_label,
            core_limit=restored(own.core_limit),
            keep=own.keep,
            role=own.role,
        )
        nodes.append(graph.append(node))
        for other in own.after:
            graph.order(nodes[other], node)
    graph.inputs = {name: tensors[x] for name, x in saved.inputs.items()}
    graph.outputs = {name: tensors[y] for name, y in saved.outputs.items()}
    graph.info = GraphInfo(**restored(saved.info))
    graph.info.input_parts = {name: Part(*part) for name, part in graph.info.input_parts.items()}
    return graph
