"""A step's loss and gradients, from every rank's own weights and tokens through the simulated chips."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from compiler.driver import Compiler
from compiler.errors import LimitError, OptionError, ShapeError, UnsupportedError
from compiler.files import PathLike
from compiler.ir import Constant, DType
from compiler.ir.constant import Derived
from compiler.ir.ranks import Parallelism, Shard
from compiler.ops import Array, evaluate
from compiler.options import Options
from compiler.plan.plan import Plan
from compiler.plan.ranks import MAX_VALUE_CHIPS, joined
from npusim.host import run_plan
from npusim.host.values import require_room
from npusim.host.values.arrays import outlines_in, read_npz
from npusim.training.job import Job
from workloads.llm.blocks import LatentAttention
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.step import MAX_TOKENS
from workloads.llm.training.whole import RankGradients, whole_rank
from workloads.llm.training.writer import own_positions

_FP16_LOSS_SCALE = 1024
_BYTES_A_PARAMETER = 32
"""Its weight, its gradient on a rank and whole, and its place in that."""


class Values(NamedTuple):
    loss: float
    gradients: dict[str, Array]
    """Of the whole weights, by Llama's names without `model.`."""

    @property
    def grad_norm(self) -> float:
        return math.sqrt(sum(float(np.square(own, dtype=np.float64).sum()) for own in self.gradients.values()))


def read_tokens(path: PathLike) -> Array:
    outlines = outlines_in(path)
    if list(outlines) not in (["input_ids"], ["arr_0"]):
        raise OptionError(f"'{path}' must hold one array, input_ids, but it holds: {', '.join(outlines)[:200]}.")
    (outline,) = outlines.values()
    if math.prod(outline.shape) > MAX_TOKENS:
        raise LimitError(f"Values are computed for at most {MAX_TOKENS:,} tokens, and '{path}' has more.")
    (tokens,) = read_npz(path).values()
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not len(tokens) or tokens.shape[1] < 2:
        raise ShapeError(f"input_ids in '{path}' must be integers of the shape [global batch, length of 2 or more].")
    return tokens


def compute(job: Job, tokens: Array, checkpoint: Checkpoint | None, dtype: DType) -> Values:
    _check(job, tokens)
    model = replace(job.model, dtype=dtype)
    recipe = replace(job.recipe, any_routing=True, square_alibi=False)
    slots = [(chunk.stage, slot) for chunk in job.chunks for slot in chunk.slots]
    shards = [Shard(job.mesh, rank) for rank in range(job.mesh.chips)]
    ranks = [whole_rank(model, recipe, shard, slots, checkpoint) for shard in shards]
    compiler = Compiler(job.chip, Options(opt_level=1, allow_oversize=True), job.system)
    plans = [compiler.rank(own.graph, rank, estimates=False) for rank, own in enumerate(ranks)]
    plan = joined(Plan(plans, Parallelism(tp=len(ranks)), one_model=False))
    scale, sums = _FP16_LOSS_SCALE if dtype is DType.FP16 else 1, dict[str, Array]()
    for batch in np.split(tokens.astype(np.int32), job.micro_batches):
        weight = scale / (len(tokens) * (tokens.shape[1] - 1))
        inputs = {
            f"{name}@{shard.rank}" if len(shards) > 1 else name: array
            for shard, own in zip(shards, ranks)
            for name, array in _inputs(batch, weight, shard).items()
            if name in own.graph.inputs
        }
        for name, array in run_plan(plan, inputs=inputs, cache="cold").outputs.items():
            sums[name] = sums.get(name, 0) + array.astype(np.float64) / scale
    return Values(float(sums["loss"]), _whole(ranks, sums))


def _check(job: Job, tokens: Array) -> None:
    if job.recipe.lora_rank or job.training.moe_expert_capacity_factor:
        raise UnsupportedError("Values are not computed with LoRA or an expert capacity. Leave out --inputs.")
    firsts = [
        job.model.layers[chunk.slots[0].place].mixer
        for chunk in job.chunks[1:]
        if chunk.slots and isinstance(chunk.slots[0].place, int)
    ]
    if any(isinstance(own, LatentAttention) and own.indexer and own.indexer.borrowed for own in firsts):
        raise UnsupportedError("Values are not computed where a stage starts with another's choice of keys.")
    if job.mesh.chips > MAX_VALUE_CHIPS:
        raise LimitError(
            f"Values are computed on at most {MAX_VALUE_CHIPS} chips, not {job.mesh.chips:,}. Time it only."
        )
    if tokens.min() < 0 or tokens.max() >= job.model.vocabulary:
        raise OptionError(
            f"input_ids must lie from 0 to {job.model.vocabulary - 1}, but reach {tokens.min()} and {tokens.max()}."
        )
    require_room(_BYTES_A_PARAMETER * job.model.parameters * job.mesh.size("data"))


def _inputs(batch: Array, weight: float, shard: Shard) -> dict[str, Array]:
    """A token's label is the next one, so a sequence's last has no weight."""
    rows, places = np.split(batch, shard.parallelism.dp)[shard.index("dp")], own_positions(shard, batch.shape[1])
    weights = np.where(places < batch.shape[1] - 1, weight, 0).astype(np.float32)
    return {
        "input_ids": rows[:, places],
        "labels": np.roll(rows, -1, 1)[:, places].ravel(),
        "weights": np.tile(weights, len(rows)),
    }


def _whole(ranks: list[RankGradients], outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Each rank's gradients are added at the places that its weights were cut from."""
    shapes = {origin.name: origin.shape for own in ranks for origin in own.weights.origins.values()}
    starts = dict(zip(shapes, accumulate(map(math.prod, shapes.values()), initial=1)))
    total = np.zeros(1 + sum(map(math.prod, shapes.values())))
    reached = np.zeros(len(total), bool)
    for own in ranks:
        for name, constant in own.constants.items():
            places = _places(constant, own, starts).ravel()
            np.add.at(total, places, outputs[name].ravel())
            reached[places] = True
    return {
        name: total[start : start + math.prod(shapes[name])].reshape(shapes[name]).astype(np.float32)
        for name, start in starts.items()
        if reached[start]
    }


def _places(constant: Constant, rank: RankGradients, starts: Mapping[str, int]) -> Array:
    """Where each element lies among all the whole weights, laid end to end from 1. Padding lies at 0."""
    if origin := rank.weights.origins.get(constant):
        count = math.prod(constant.shape)
        return (starts[origin.name] + origin.rows.part * count + np.arange(count)).reshape(constant.shape)
    if not isinstance(recipe := constant.recipe, Derived):
        return np.zeros(constant.shape, np.int64)
    inputs = [_places(x, rank, starts) for x in recipe.inputs if x]
    return inputs[0] if recipe.op in ("Add", "Cast") else evaluate(recipe.op, recipe.attributes, inputs)[recipe.output]
