"""A pipeline's text encoders, which are language models without a head or a cache."""

from dataclasses import replace
from functools import partial

from compiler.ir.ranks import Parallelism
from workloads.diffusion.parts import Part, Work
from workloads.llm.blocks import Head
from workloads.llm.decoder import Decoder, load_with_weights
from workloads.llm.layouts import beside
from workloads.llm.reading import UnknownFamily
from workloads.llm.stages import step_graph
from workloads.llm.step import Step
from workloads.staged import StageGraphs


def text_stage(part: Part, work: Work, clip_tokens: int, layout: Parallelism) -> StageGraphs | None:
    """None for a family that npusim does not know. CLIP always reads as many tokens as it has positions."""
    try:
        model, checkpoint = load_with_weights(part.file, {"dtype": work.dtype.value})
    except UnknownFamily:
        return None
    body = replace(model.encoder, dtype=model.dtype) if model.encoder else model
    head = Head("none") if body.head.kind == "next_token" else body.head
    encoder = Decoder(**vars(replace(body, head=head, keeps_cache=False, tower=None, warnings=())))
    tokens = encoder.max_positions if encoder.learned_positions else max(1, work.text_len - clip_tokens)
    graph_of = partial(step_graph, encoder, Step((tokens,), (tokens,), 0, work.batch), None, checkpoint, part.name)
    return StageGraphs(part.name, "text", 1, beside(encoder, layout), graph_of)
