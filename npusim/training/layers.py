"""Dealing layers to the chunks of a pipeline, and choosing what each recomputes."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from compiler.errors import OptionError
from npusim.training.options import Training
from workloads.llm.training.parts import Slot
from workloads.llm.training.recipe import Kind


class Dealt(NamedTuple):
    stage: int
    slots: tuple[Slot, ...]


def numbers_in(text: str | None, flag: str) -> list[int]:
    words = [word.strip() for word in str(text or "").split(",") if word.strip()]
    if not all(word.isdecimal() for word in words):
        raise OptionError(f"{flag} must list whole numbers with commas between, not '{text:.60}'.")
    return list(map(int, words))


def deal(layers: int, training: Training) -> tuple[Dealt, ...]:
    """The chunks, from the model's start."""
    empty, stages = set(numbers_in(training.noop_layers, "--noop-layers")), training.pp
    places = layers + len(empty)
    if max(empty, default=0) >= places:
        raise OptionError(f"--noop-layers counts from 0 among {places} places, so it cannot hold {max(empty)}.")
    sizes = _chunk_sizes(places, training)
    numbers = iter(range(layers))
    chunks = []
    for chunk, (start, end) in enumerate(pairwise([0, *accumulate(sizes)])):
        own, stage = divmod(chunk, stages)
        stage = stages - 1 - stage if own and training.schedules_method == "dualpipev" else stage
        by_stage = training.enable_recompute_layers_per_pp_rank
        turns = [at * (len(sizes) // stages) + own if by_stage else at for at in range(end - start)]
        slots = [
            _slot(next(numbers), turn, training) for place, turn in zip(range(start, end), turns) if place not in empty
        ]
        first, last = [Slot("embedding")] * (chunk == 0), [Slot("head")] * (chunk == len(sizes) - 1)
        chunks.append(Dealt(stage, (*first, *slots, *last)))
    return tuple(chunks)


def _chunk_sizes(places: int, training: Training) -> list[int]:
    stages, each = training.pp, training.num_layers_per_virtual_pipeline_stage
    is_dual = training.schedules_method == "dualpipev"
    if (each or is_dual) and stages == 1:
        raise OptionError("An interleaved or DualPipeV schedule needs --pp 2 or more.")
    if sum(map(bool, (each, is_dual, training.num_layer_list))) > 1:
        raise OptionError("Give only one of --num-layers-per-virtual-pipeline-stage, --num-layer-list and dualpipev.")
    if listed := numbers_in(training.num_layer_list, "--num-layer-list"):
        if len(listed) != stages or sum(listed) != places:
            raise OptionError(
                f"--num-layer-list needs {stages} numbers, one a stage, that add up to the {places} layers."
            )
        return listed
    chunks = stages * (2 if is_dual else 1)
    if places % chunks:
        remedy = (
            "--noop-layers" if each or is_dual else f"--num-layer-list {balanced(places, stages)}, or --noop-layers"
        )
        raise OptionError(f"The {places} layers do not divide into {chunks} equal chunks. Give {remedy}.")
    if each and places // stages % each:
        raise OptionError(
            f"--num-layers-per-virtual-pipeline-stage {each} must divide a stage's {places // stages} layers."
        )
    return [each] * (places // each) if each else [places // chunks] * chunks


def balanced(layers: int, stages: int) -> str:
    """A list of layers that spares the last stage, which has the head, and then the first."""
    each, spare = divmod(layers, stages)
    return ",".join(str(each + (stages - 1 - spare <= stage < stages - 1)) for stage in range(stages))


def _slot(layer: int, turn: int, training: Training) -> Slot:
    """`turn` is its place in the order in which layers are chosen to be recomputed."""
    count = training.recompute_num_layers
    if training.recompute_granularity == "full":
        if training.recompute_method == "uniform":
            return Slot(layer, whole=count or 1)
        if count is None or turn < count:
            return Slot(layer, whole=1)
        turn -= count
    wanted: dict[Kind, tuple[bool, int | None]] = {
        "attention": (training.recompute_granularity == "selective" or training.recompute_activations, None),
        "activation": (training.recompute_activation_function, training.recompute_activation_function_num_layers),
        "norm": (training.recompute_norm, training.recompute_norm_num_layers),
    }
    return Slot(layer, frozenset(kind for kind, (on, most) in wanted.items() if on and (most is None or turn < most)))
