"""A run's inputs dealt out to its ranks, and their outputs put together.

The ranks of one model take the arrays that one chip would. Each gets the runs of them that its graph's `input_parts`
names, and where the first axis holds a batch for each replica, its own. Ranks with graphs of their own take `x`, or
`x@3` for rank 3 alone, and give `y`, `y@1`, ... back.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from compiler.errors import OptionError, ShapeError
from compiler.ir import Graph, Shape, Symbolic, Tensor
from compiler.ir.info import Part
from compiler.ir.ranks import Shard
from compiler.ops import Array
from compiler.ops.rules import with_dim
from compiler.plan.plan import Plan, RankPlan
from npusim.host.values.inputs import complete_inputs, read_input_file, read_inputs

Arrays = dict[str, Array]
_OF_RANK = re.compile(r"(.+)@(\d+)")


class Shares:
    def __init__(self, whole: Plan, inputs: Mapping[str, Any] | str | PathLike[str] | None) -> None:
        self._whole, self._one_model = whole.parallelism, whole.one_model
        self._order: Sequence[str] = whole.ranks[0].graph.info.output_order
        self._given: list[Arrays] = [{} for _ in range(self._whole.chips)]
        self._split = False
        """Each replica has a batch of its own."""
        self.shapes: dict[str, Shape] = {}
        """Those of the given inputs, as a rank holds them."""
        if inputs is not None:
            (self._deal_to_replicas if whole.one_model else self._deal_by_name)(whole, inputs)

    def _deal_to_replicas(self, whole: Plan, inputs: Any) -> None:
        graph, replicas = _interface(whole.ranks), self._whole.dp
        for name, array in read_inputs(inputs, graph, self._whole.chips).items():
            plan = next(plan for plan in whole.ranks if name in plan.graph.inputs)
            planned, batches = plan.graph.inputs[name].shape, [array] * replicas
            fixed = replicas > 1 and planned and planned[0] and not isinstance(planned[0], Symbolic)
            if fixed and array.shape[:1] == (replicas * planned[0],):
                batches, self._split = np.split(array, replicas), True
            for rank, given in enumerate(self._given):
                given[name] = batches[Shard(self._whole, rank).index("dp")]
            axis, runs = _parts(plan, name)
            shape = batches[0].shape
            self.shapes[name] = with_dim(shape, axis, planned[axis]) if runs and axis < len(shape) else shape

    def _deal_by_name(self, whole: Plan, inputs: Any) -> None:
        graphs = [plan.graph for plan in whole.ranks]
        arrays = read_input_file(inputs, graphs, self._whole.chips) if isinstance(inputs, str | PathLike) else inputs
        if not isinstance(arrays, Mapping):
            raise OptionError(f"Inputs must be arrays by name or a file, not a {type(arrays).__name__}.")
        known = {name for plan in whole.ranks for name in plan.graph.inputs}
        own: list[dict[str, Any]] = [{} for _ in self._given]
        common = {}
        for name, array in arrays.items():
            if name in known or not (match := _OF_RANK.fullmatch(str(name))):
                common[name] = array
            elif int(match[2]) >= len(own):
                raise OptionError(f"The input '{name}' is for rank {match[2]}, but the last rank is {len(own) - 1}.")
            else:
                own[int(match[2])][match[1]] = array
        for rank, graph in enumerate(whole.plan_of(rank).graph for rank in range(len(own))):
            shared = {name: array for name, array in common.items() if name in graph.inputs or name not in known}
            self._given[rank] = read_inputs(shared | own[rank], graph)
        self.shapes = {name: array.shape for name, array in self._given[0].items() if len(whole.ranks) == 1}

    def inputs(self, plans: Sequence[RankPlan], seed: int) -> list[Arrays]:
        """For each rank's plan, its part of what was given, and of what one chip would draw for the rest."""
        graph = _interface(plans)
        drawn: dict[int, Arrays] = {}
        shares = []
        for rank, (plan, given) in enumerate(zip(plans, self._given)):
            replica = Shard(self._whole, rank).index("dp") if self._one_model else rank
            if replica not in drawn:
                drawn = {replica: complete_inputs(graph if self._one_model else plan.graph, given, seed)}
            shares.append({name: _share(drawn[replica][name], name, plan, graph) for name in plan.graph.inputs})
        return shares

    def outputs(self, of_ranks: Sequence[Arrays]) -> Arrays:
        found: dict[str, dict[int, Array]] = {name: {} for name in self._order}
        for rank, arrays in enumerate(of_ranks):
            for name, array in arrays.items():
                place = Shard(self._whole, rank).index("dp") if self._one_model else rank
                found.setdefault(name, {}).setdefault(place, array)
        if not self._one_model:
            return {
                f"{name}@{rank}" if rank != min(arrays) else name: array
                for name, arrays in found.items()
                for rank, array in arrays.items()
            }
        return {
            name: np.concatenate([np.atleast_1d(array) for array in arrays.values()]) if self._split else arrays[0]
            for name, arrays in found.items()
        }


def _parts(plan: RankPlan, name: str) -> Part:
    """What the rank holds of this input. With no runs, it holds all."""
    return plan.graph.info.input_parts.get(name, Part(0, ()))


def _interface(plans: Sequence[RankPlan]) -> Graph:
    """The inputs of all these ranks, each as long as their parts reach, with the ranges of their random values."""
    graph = Graph()
    for plan in plans:
        graph.info.input_ranges |= plan.graph.info.input_ranges
        for name, x in plan.graph.inputs.items():
            whole: Tensor = graph.inputs.setdefault(name, x)
            axis, runs = _parts(plan, name)
            if runs and (end := max(start + size for start, size in runs)) > whole.shape[axis]:
                graph.inputs[name] = replace(whole, shape=with_dim(whole.shape, axis, end))
    return graph


def _share(array: Array, name: str, plan: RankPlan, interface: Graph) -> Array:
    axis, runs = _parts(plan, name)
    expected = interface.inputs[name].shape if runs else plan.graph.inputs[name].shape
    if array.shape != expected:
        raise ShapeError(f"The input '{name}' has the shape {list(array.shape)}, but the plan needs {list(expected)}.")
    if not runs:
        return array
    return np.concatenate([array.take(range(start, start + size), axis) for start, size in runs], axis)
