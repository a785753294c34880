"""Speculative decoding: the model that drafts, and how many of its drafts are accepted."""

from dataclasses import replace
from functools import lru_cache

from compiler.errors import OptionError
from npusim.serving.options import DraftMethod, Serving
from workloads.llm import Decoder
from workloads.llm.blocks import Layer, LinearAttention, Mlp
from workloads.llm.quantisation import Quantisation

ACCEPTANCE: dict[DraftMethod, float] = {"mtp": 0.7, "eagle3": 0.55, "draft_model": 0.7, "ngram": 0.2}
"""The chance that a draft is accepted if those before it were. docs/reference/serving.md has the sources."""
_EAGLE_VOCABULARY = 32_000


def method_of(serving: Serving, decoder: Decoder) -> DraftMethod | None:
    if not serving.num_speculative_tokens:
        return None
    usual: DraftMethod = "draft_model" if serving.draft_model else "mtp" if decoder.predictor else "eagle3"
    return serving.speculative_method or usual


def acceptance_length(serving: Serving, decoder: Decoder) -> float:
    if not (method := method_of(serving, decoder)):
        return 1.0
    usual = sum(ACCEPTANCE[method] ** drafts for drafts in range(serving.num_speculative_tokens + 1))
    return serving.acceptance_length or round(usual, 3)


@lru_cache(16)
def own_drafter(decoder: Decoder, method: DraftMethod) -> Decoder:
    """One layer and a head: a layer like the model's for `mtp`, and for `eagle3` a dense one with a small head."""
    layer = decoder.predictor or decoder.layers[-1]
    if method == "mtp":
        return replace(decoder, layers=(layer,), predictor=None, top_k=0)
    mixers = [own.mixer for own in decoder.layers if not isinstance(own.mixer, LinearAttention)]
    if not mixers:
        raise OptionError(
            f"{decoder.name} has no attention whose sizes an EAGLE drafter could take. Use --draft-model."
        )
    mlp = layer.feed_forward if isinstance(layer.feed_forward, Mlp) else Mlp(3 * decoder.hidden, "silu")
    return replace(
        decoder,
        layers=(Layer(mixers[0], mlp),),
        vocabulary=min(decoder.vocabulary, _EAGLE_VOCABULARY),
        quantisation=Quantisation(),
        predictor=None,
        top_k=0,
    )
