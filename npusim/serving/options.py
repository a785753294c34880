"""What a user can ask of a serving run, beside the settings of the model and its chips. Names are vLLM's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from compiler.declared import Flag, Use, checked, flag_of, options_of
from compiler.errors import OptionError, suggestion
from compiler.ir.ranks import Parallelism
from compiler.target.values import flattened
from npusim.options.settings import Settings, options_for
from workloads.llm.step import MAX_DRAFT_TOKENS

MAX_REQUESTS = 1_000_000
MAX_STEP_TOKENS = 2**20
MAX_SEQUENCES = 16_384
ENGINE_PREFIX = "engine."
_RANDOM = ("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len")
_ENGINES = "the engine's"


@dataclass(frozen=True)
class Load:
    """The requests of a benchmark."""

    random_input_len: Annotated[int, Flag("Tokens in a prompt.", least=1)] = 1024
    random_output_len: Annotated[int, Flag("Tokens in an answer.", least=1)] = 128
    random_range_ratio: Annotated[float, Flag("Lengths are drawn from within this share on either side.", least=0)] = (
        0.0
    )
    random_prefix_len: Annotated[int, Flag("Further tokens with which every prompt starts.", least=0)] = 0
    requests: Annotated[
        str | None, Flag("A Mooncake, Azure or Vidur trace, in place of random requests.", "FILE", reads_file=True)
    ] = None
    num_prompts: Annotated[
        int | None, Flag("Requests to send.", least=1, most=MAX_REQUESTS, shown_default="1000, or the whole file")
    ] = None
    request_rate: Annotated[
        float | None, Flag("Requests a second.", least=1e-6, shown_default="all at once, or the file's times")
    ] = None
    burstiness: Annotated[float, Flag("1 is a Poisson process; less is burstier.", least=1e-3)] = 1.0
    max_concurrency: Annotated[int | None, Flag("The most requests that are sent and not yet answered.", least=1)] = (
        None
    )
    seed: Annotated[int, Flag("For lengths and arrivals.", least=0)] = 0


@dataclass(frozen=True)
class Server:
    """The engine and its limits. None leaves a value to the engine."""

    engine: Annotated[str, Flag("vllm-ascend, ideal, or an engine file.", "NAME|FILE", reads_file=True)] = "vllm-ascend"
    engine_overrides: Annotated[Mapping[str, Any], Flag()] = field(default_factory=dict)
    """The `overrides` whose keys start with `ENGINE_PREFIX`, without it."""
    max_num_batched_tokens: Annotated[
        int | None, Flag("Tokens in a step.", least=1, most=MAX_STEP_TOKENS, shown_default=_ENGINES)
    ] = None
    max_num_seqs: Annotated[
        int | None,
        Flag(
            "Sequences that run at once on a data-parallel rank.", least=1, most=MAX_SEQUENCES, shown_default=_ENGINES
        ),
    ] = None
    enforce_eager: Annotated[bool, Flag("Use no graphs: the host launches every kernel.")] = False
    enable_chunked_prefill: Annotated[bool | None, Flag("Let a prompt take several steps.", shown_default=_ENGINES)] = (
        None
    )
    enable_prefix_caching: Annotated[
        bool | None, Flag("Compute the start that prompts share only once.", shown_default=_ENGINES)
    ] = None
    async_scheduling: Annotated[
        bool | None, Flag("Prepare a step while the one before runs.", shown_default=_ENGINES)
    ] = None
    gpu_memory_utilization: Annotated[
        float | None, Flag("The share of a chip's memory that the engine uses.", shown_default=_ENGINES)
    ] = None
    kv_cache_tokens: Annotated[
        int | None,
        Flag("The KV cache of a data-parallel rank.", least=1, most=2**40, shown_default="all memory that is left"),
    ] = None
    num_speculative_tokens: Annotated[
        int, Flag("Tokens drafted for each sequence and step.", least=0, most=MAX_DRAFT_TOKENS)
    ] = 0
    acceptance_length: Annotated[float | None, Flag("Tokens that a sequence then gains in a step, on average.")] = None
    """The one that needs no draft is included."""


@dataclass(frozen=True)
class PrefillPool:
    """Chips that only prefill. With no size given there are none."""

    prefill_tp: Annotated[
        int | None, Flag("Prefill on a pool of its own with this --tp, and send caches over the links.")
    ] = None
    prefill_pp: Annotated[int | None, Flag("That pool's --pp.", shown_default="1")] = None
    prefill_dp: Annotated[int | None, Flag("That pool's --dp.", shown_default="1")] = None


@dataclass(frozen=True)
class Serving(PrefillPool, Server, Load):
    """All of a serving run's own options."""

    def __post_init__(self) -> None:
        drafts, accepted = self.num_speculative_tokens, self.acceptance_length
        if drafts and accepted is None:
            raise OptionError(
                f"Give --acceptance-length too: the tokens that a sequence gains in a step, from 1 to {drafts + 1}."
            )
        for name, holds, range_ in (
            ("random_range_ratio", 0 <= self.random_range_ratio < 1, "at least 0 and less than 1"),
            ("gpu_memory_utilization", _within(self.gpu_memory_utilization, 1e-3, 1), "more than 0 and at most 1"),
            ("acceptance_length", _within(accepted, 1, drafts + 1), "from 1 to --num-speculative-tokens plus 1"),
        ):
            if not holds:
                raise OptionError(f"{flag_of(name)} must be {range_}, not {getattr(self, name)}.")
        if self.burstiness != 1 and self.request_rate in (None, math.inf):
            raise OptionError("--burstiness shapes the gaps between arrivals, so it needs --request-rate.")

    def prefill_pool(self, decode: Parallelism) -> Parallelism | None:
        """The chips that only prefill, if there are such. They are cut like the others, unless a size is given."""
        sizes = self.prefill_tp, self.prefill_pp, self.prefill_dp
        if sizes == (None, None, None):
            return None
        tp, pp, dp = (default if size is None else size for size, default in zip(sizes, (decode.tp, 1, 1)))
        return Parallelism(tp, pp, dp, decode.ep and tp * dp > 1)


SERVING_OPTIONS = options_of(Serving)


def split_keywords(keywords: dict[str, Any]) -> tuple[Settings, Serving]:
    """The keywords of `serve`, as those of the model and its chips, and those of the load and the engine."""
    given = {name: value for name, value in keywords.items() if value is not None}
    known = [*SERVING_OPTIONS, *(option.name for option in options_for(Use.SERVE))]
    for name in given:
        if name not in known:
            raise OptionError(f"A serving run has no option '{name}'.{suggestion(name, known)}")
    own = {name: given.pop(name) for name in SERVING_OPTIONS if name in given}
    if "requests" in own and (clash := next((name for name in _RANDOM if name in own), None)):
        raise OptionError(f"The lengths come from --requests, so leave {flag_of(clash)} out.")
    settings = Settings.of(**given)
    overrides = flattened(settings.overrides)
    if of_engine := [key for key in overrides if key.lower().startswith(ENGINE_PREFIX)]:
        own["engine_overrides"] = {key[len(ENGINE_PREFIX) :]: overrides.pop(key) for key in of_engine}
        settings = settings.changed(overrides=overrides)
    return settings, checked(Serving, own)


def is_serving_key(key: str) -> bool:
    return key in SERVING_OPTIONS or key.startswith(ENGINE_PREFIX)


def _within(value: float | None, least: float, most: float) -> bool:
    return value is None or least <= value <= most
