"""A language model that has a vision tower or an encoder before its decoder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from compiler.errors import OptionError
from compiler.ir import Graph
from compiler.ir.ranks import Parallelism, Shard
from compiler.target.system import System
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.decoder import Decoder, build_step, load_with_values
from workloads.llm.layouts import beside
from workloads.llm.pictures import USUAL_SIZE, picture_of
from workloads.llm.published import STAGE_PARAMETERS
from workloads.llm.reading import UnknownFamily
from workloads.llm.step import Step
from workloads.llm.tower import build_tower
from workloads.parameters import resolve, spelt
from workloads.staged import Staged, StageGraphs, chosen_kinds

_USUAL_OUTPUT = 128


def language_stages(file: Path, params: Mapping[str, Any], layout: Parallelism, system: System) -> Staged | None:
    """None for a model that is one step of a decoder, as a vision-language model is without pictures."""
    own = {spelt(key): value for key, value in params.items() if spelt(key) in STAGE_PARAMETERS}
    others = {key: value for key, value in params.items() if spelt(key) not in own}
    try:
        decoder, values, checkpoint = load_with_values(file, others)
    except UnknownFamily:
        return None
    taken = {"stages", *(("images", "image_size") if decoder.tower else ()), *["output_len"] * bool(decoder.encoder)}
    if foreign := [key for key in own if key not in taken or len(taken) == 1]:
        part = "encoder" if foreign[0] == "output_len" else "vision tower that npusim builds"
        raise OptionError(f"{decoder.name} has no {part}. Leave out {foreign[0]}.")
    if not (decoder.encoder or own):
        return None
    values |= resolve(decoder.name, STAGE_PARAMETERS, own)
    staged = Staged(decoder.name, values["batch"])
    add = _add_encoding if decoder.encoder else _add_seeing
    add(staged, decoder, values, {spelt(key) for key in params}, layout, system, checkpoint)
    if not staged.stages:
        raise OptionError(f"This step has no stage among stages={values['stages']}.")
    return staged


def step_graph(
    decoder: Decoder,
    step: Step,
    system: System | None,
    checkpoint: Checkpoint | None,
    scope: str,
    shard: Shard,
    folded: bool,
) -> Graph:
    return build_step(
        decoder, step, shard, system, checkpoint=checkpoint, folded=folded and not checkpoint, scope=scope
    )


def _add_seeing(
    staged: Staged,
    decoder: Decoder,
    values: dict[str, Any],
    given: set[str],
    layout: Parallelism,
    system: System,
    checkpoint: Checkpoint | None,
) -> None:
    """Each sequence starts with its pictures, so a step that has a history has seen them already."""
    assert decoder.tower
    count, picture = (
        values["images"] if "images" in given else 1,
        picture_of(decoder.tower, values["image_size"] or USUAL_SIZE),
    )
    step, tokens = Step.from_parameters(values, given), count * picture.tokens
    fresh = [new == total and values["phase"] == "prefill" for new, total in step.sequences]
    news = tuple(new + tokens * is_fresh for new, is_fresh in zip(step.query_lens, fresh))
    step = replace(step, query_lens=news, kv_lens=tuple(total + tokens for total in step.kv_lens))
    staged.batch, staged.image_tokens, pictures = step.batch, tokens, count * sum(fresh) * step.repeats
    kinds = chosen_kinds(values["stages"], ("vision", "text"))
    if "vision" in kinds and pictures:
        own = beside(decoder.tower.body, layout)
        staged.stages.append(
            StageGraphs(
                "vision", "vision", 1, own, lambda shard, _: build_tower(decoder, picture, pictures, shard, checkpoint)
            )
        )
    if "text" in kinds:
        staged.stages.append(
            StageGraphs("text", "text", 1, layout, partial(step_graph, decoder, step, system, checkpoint, ""))
        )


def _add_encoding(
    staged: Staged,
    decoder: Decoder,
    values: dict[str, Any],
    given: set[str],
    layout: Parallelism,
    system: System,
    checkpoint: Checkpoint | None,
) -> None:
    """`seq_len` is the encoder's. The decoder starts from one token. Later steps are timed at their mean length."""
    assert decoder.encoder
    if clash := given & {"phase", "kv_len", "query_lens", "kv_lens", "draft_tokens"}:
        raise OptionError(f"{decoder.name} takes seq_len, output_len and stages. Leave out {min(clash)}.")
    if decoder.encoder.embedding.mels and "seq_len" in given:
        raise OptionError(f"{decoder.name} always hears {decoder.encoded_tokens} tokens of sound. Leave out seq_len.")
    tokens, batch = values["seq_len"] if "seq_len" in given else decoder.encoded_tokens, values["batch"]
    outputs = values["output_len"] or min(_USUAL_OUTPUT, decoder.max_positions or _USUAL_OUTPUT)
    if outputs > (decoder.max_positions or outputs):
        raise OptionError(f"{decoder.name} writes at most {decoder.max_positions} tokens. Lower output_len.")
    encoder = Decoder(**vars(replace(decoder.encoder, dtype=decoder.dtype, quantisation=decoder.quantisation)))
    decoder = replace(decoder, encoded_tokens=tokens)
    wanted = [
        ("encoder", "encoder", 1, encoder, Step((tokens,), (tokens,), 0, batch)),
        ("decoder", "decoder", 1, decoder, Step((1,), (1,), 0, batch)),
        ("decoder/later", "decoder", outputs - 1, decoder, Step((1,), (max(2, 1 + outputs // 2),), 0, batch)),
    ]
    for name, kind, repeats, model, step in wanted:
        if repeats and kind in chosen_kinds(values["stages"], ("encoder", "decoder")):
            own = layout if model is decoder else beside(model, layout)
            staged.stages.append(
                StageGraphs(name, kind, repeats, own, partial(step_graph, model, step, system, checkpoint, name))
            )
