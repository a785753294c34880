"""A trained model's two ends: the embedding, and the head with its loss. Ranks share both by the vocabulary."""

import numpy as np

from compiler.frontends.builder import Handle, apply
from compiler.ir import NodeRole
from workloads.llm.training.writer import TrainingWriter
from workloads.llm.vocabulary import capped, held_rows, input_ids, own_places, position_rows, scores_of


def embedding(writer: TrainingWriter) -> Handle:
    model = writer.model
    with writer.builder.scope("embed_tokens", NodeRole.EMBEDDING):
        term = held_rows(writer, input_ids(writer))
        if model.learned_positions:
            term = term + position_rows(writer) / writer.tp.parts
        x = writer.summed(term)
        return x if model.embedding_gain == 1 else x * model.embedding_gain


def head(writer: TrainingWriter, x: Handle) -> Handle:
    """The sum over this rank's tokens of their cross entropy with the input `labels`, times the input `weights`."""
    rows, slices = writer.all_rows(writer.norm(x, "norm")), writer.recipe.head_slices
    with writer.builder.scope("lm_head"):
        if slices == 1:
            scores = scores_of(writer, rows, writer.tp)
        else:
            parts = apply(
                "Split", rows, axis=0, sizes=[len(own) for own in np.array_split(range(rows.shape[0]), slices)]
            )
            scores = apply("Concat", *(scores_of(writer, part, writer.tp) for part in parts), axis=0)
        scores = capped(scores, writer.model.head)
    with writer.builder.scope("loss", NodeRole.LOSS):
        return _cross_entropy(writer, scores)


def _cross_entropy(writer: TrainingWriter, scores: Handle) -> Handle:
    """In fp32 and one kernel a step, as in Megatron. All that it keeps is the weighed probabilities."""
    builder, (tokens, count) = writer.builder, scores.shape
    labels = builder.input("labels", (tokens,), "int32", values=(0, writer.model.vocabulary))
    weights = builder.input("weights", (tokens,), "fp32")
    z = scores.to("fp32")
    if (padding := np.arange(count) + writer.tp.part * count >= writer.model.vocabulary).any():
        z = z + np.where(padding, -np.inf, 0).astype(np.float32)
    z = z - writer.collective("AllReduce", apply("ReduceMax", z, axes=1, keepdims=True), reduction="max")
    columns, held = own_places(writer, labels, count)
    places, held = apply("Concat", writer.counting(((0, tokens),))[:, None], columns[:, None], axis=1), held.to("fp32")
    picked = writer.collective("AllReduce", apply("GatherND", z, places) * held)
    powers = apply("Exp", z)
    total = writer.collective("AllReduce", apply("ReduceSum", powers, axes=1))
    weighed, taken = powers * (weights / total)[:, None], -(weights * held)
    loss = apply("ReduceSum", (apply("Log", total) - picked) * weights)

    def gradient(_: Handle) -> list[Handle]:
        return [apply("ScatterND", weighed, places, taken, reduction="add").to(scores.dtype)]

    return builder.with_rule(loss, [scores], gradient)
