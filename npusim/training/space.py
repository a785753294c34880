"""The layouts, micro-batches and recomputation among which a search picks, and the nearest that fit."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from itertools import islice, product
from typing import Any

from compiler.errors import Error
from npusim.options.spelling import words_of
from npusim.results.units import size
from npusim.training.job import Job
from npusim.training.layers import balanced
from npusim.training.memory import fits, memory_of
from npusim.training.options import TRAINING_OPTIONS, Training

Changes = dict[str, Any]
_LEAST_TOKENS = 2048
"""Of a sequence, on each chip of context parallelism."""
_MOST_TOKENS = 32_768
"""Of a micro-batch of several sequences. More would keep the cores no busier."""
_MOST_CHUNKS = 8
_DEALING = ("num_layers_per_virtual_pipeline_stage", "num_layer_list", "noop_layers", "schedules_method")
_SUGGESTIONS = 3
_MOST_TRIED = 60
_LEAST_BYTES = 12
"""For each parameter, however it is spread."""


class Space:
    """What the user gave stays as it is."""

    def __init__(self, first: Job, training: Training, given: Collection[str]) -> None:
        """`first` is any job of this model on this hardware."""
        self.first, self.training, self.given = first, training, set(given)
        self.reason = ""
        """Why the first choice that cannot run could not."""

    def shapes(self) -> Iterator[Changes]:
        """The choices that decide a rank's graphs."""
        training, model = self.training, self.first.model
        chips, length = training.chips or 1, training.seq_length or 1
        experts = max(getattr(layer.feed_forward, "count", 1) for layer in model.layers)
        choices = {
            "tp": [count for count in _divisors(chips) if count <= self.first.system.chips_per_server],
            "cp": [count for count in _divisors(chips) if count == 1 or length // count >= _LEAST_TOKENS],
            "expert_model_parallel_size": _divisors(math.gcd(chips, experts)),
            "micro_batch_size": [1, 2, 4, 8, 16],
        }
        for values in product(
            *([getattr(training, key)] if key in self.given else own for key, own in choices.items())
        ):
            changes = dict(zip(choices, values))
            tp, cp, _, batch = values
            if chips % (tp * cp) or (
                batch > 1 and batch * length > _MOST_TOKENS and "micro_batch_size" not in self.given
            ):
                continue
            if cp > 1 and batch > 1 and not self.given & {"cp", "micro_batch_size"}:
                continue  # the same tokens on a chip, with more to exchange
            yield changes
            if cp > 1 and "context_parallel_algo" not in self.given:
                yield changes | {"context_parallel_algo": "megatron_cp_algo", "use_cp_send_recv_overlap": True}

    def pipelines(self, shape: Changes) -> Iterator[Changes]:
        layers, chips = len(self.first.model.layers), (self.training.chips or 1) // (shape["tp"] * shape["cp"])
        for stages in [self.training.pp] if "pp" in self.given else _divisors(chips):
            changes = shape | {"pp": stages}
            if stages == 1 or self.given.intersection(_DEALING):
                yield changes
            elif layers % stages == 0:
                yield changes
                for chunks in _divisors(layers // stages)[1:]:
                    if chunks <= _MOST_CHUNKS:
                        yield changes | {_DEALING[0]: layers // stages // chunks}
            elif stages < layers:
                yield changes | {"num_layer_list": balanced(layers, stages)}

    def job(self, changes: Changes) -> Job | None:
        try:
            return Job.of(self.first.model, self.first.chip, self.first.system, replace(self.training, **changes))
        except Error as error:
            self.reason = self.reason or str(error)
            return None

    def fitting(self, changes: Changes) -> Job | None:
        """With the least recomputation that fits."""
        if not (job := self.job(changes)):
            return None
        ladder: list[Changes] = [{}]
        if not any(name.startswith("recompute") for name in self.given):
            light = {"recompute_activation_function": True, "recompute_norm": True}
            longest = max(len(chunk.slots) for chunk in job.chunks)
            block = {"recompute_granularity": "full", "recompute_method": "block"}
            ladder += [light, *(light | block | {"recompute_num_layers": count} for count in range(1, longest))]
            ladder.append({"recompute_granularity": "full"})

        def step(number: int) -> Job | None:
            own = self.job(changes | ladder[number]) if number else job
            return own if own and fits(own) else None

        if found := step(0):
            return found
        if not step(len(ladder) - 1):
            return None
        return step(bisect_left(range(len(ladder)), True, 1, key=lambda number: bool(step(number))))


def too_large(job: Job) -> str:
    """Why a job does not fit, and the most similar ones that do."""
    stage, memory = max(enumerate(memory_of(job)), key=lambda own: sum(own[1]))
    parts = ", ".join(f"{name.removesuffix('_bytes')} {size(nbytes)}" for name, nbytes in memory._asdict().items())
    where = f"a chip of stage {stage}" if job.mesh.pp > 1 else "a chip"
    fault = (
        f"{job.model.name} does not fit with {job.mesh}: {where} needs {size(sum(memory))} ({parts}), and each "
        f"{job.chip.name} has {size(job.chip.dram.usable_bytes)}."
    )
    for times in (1, 2, 4, 8, 16, 64):
        if found := _nearest(job, times):
            return f"{fault} The nearest that fit: {'; '.join(found)}. --search finds the quickest."
    return f"{fault} Give far more --chips, or time it with --allow-oversize."


def _nearest(job: Job, times: int) -> list[str]:
    """On so many times the chips."""
    usual = {
        name: own.default for name, own in TRAINING_OPTIONS.items() if name.startswith("recompute") or name in _DEALING
    }
    chips = times * job.mesh.chips
    space = Space(job, replace(job.training, **usual, chips=chips, use_distributed_optimizer=True), ())
    if _LEAST_BYTES * job.model.parameters > chips * job.chip.dram.usable_bytes and not job.recipe.lora_rank:
        return []

    def distance(changes: Changes) -> float:
        sizes = ("tp", "pp", "cp", "expert_model_parallel_size", "micro_batch_size")
        return sum(abs(math.log2(changes[key] / getattr(job.training, key))) for key in sizes) + len(changes)

    choices = [own for shape in space.shapes() for own in space.pipelines(shape) if _DEALING[0] not in own]
    valid = (own for own in sorted(choices, key=distance) if space.job(own))
    found = filter(None, map(space.fitting, islice(valid, _MOST_TRIED)))
    return [changed_words(job.training, other.training) for other in islice(found, _SUGGESTIONS)]


def changed_words(before: Training, after: Training) -> str:
    """The flags to give, and those to drop."""
    changed = {name: value for name, value in asdict(after).items() if value != getattr(before, name)}
    if changed.keys() & {"tp", "pp", "cp", "expert_model_parallel_size"}:  # the default for the chips follows them
        changed = {"chips": after.chips} | changed
    words, dropped = [], []
    for name, value in changed.items():
        option = TRAINING_OPTIONS[name]
        if value is None:
            dropped.append(option.spellings[0])
        else:
            words += words_of({name: value}, {name: replace(option, default=None)})
    return " ".join(words) + (f" without {', '.join(dropped)}" if dropped else "")


def _divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]
