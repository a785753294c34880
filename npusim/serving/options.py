"""What a user can ask of a serving run, beside the settings of the model and its chips. Names are vLLM's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from compiler.errors import LimitError, OptionError, suggestion
from compiler.ir.ranks import Parallelism
from compiler.target.values import flattened
from npusim.options.settings import GEAR_FLAGS, RUN_KEYWORDS, Settings, checked, names_of
from workloads.llm.step import MAX_DRAFT_TOKENS

MAX_REQUESTS = 1_000_000
MAX_STEP_TOKENS = 2**20
MAX_SEQUENCES = 16_384
ENGINE_PREFIX = "engine."
_RANDOM = ("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len")
_OF_SINGLE_LAYERS = ("pin_cuts", "forbid_cuts", "customize_dtypes", "reusable_inputs")
_NOT_SERVED = (
    *_OF_SINGLE_LAYERS,
    *RUN_KEYWORDS,
    "input_shapes",
    "example_inputs",
    "gears",
    "dump_passes",
    "check_precision",
    *GEAR_FLAGS,
)


@dataclass(frozen=True, slots=True)
class Serving:
    """None leaves a value to the engine, or to the request file."""

    random_input_len: int = 1024
    random_output_len: int = 128
    random_range_ratio: float = 0.0
    random_prefix_len: int = 0
    num_prompts: int | None = None
    request_rate: float | None = None
    burstiness: float = 1.0
    max_concurrency: int | None = None
    seed: int = 0
    requests: str | None = None

    engine: str = "vllm-ascend"
    engine_overrides: Mapping[str, Any] = field(default_factory=dict)
    """The `overrides` whose keys start with `ENGINE_PREFIX`, without it."""
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    enforce_eager: bool = False
    enable_chunked_prefill: bool | None = None
    enable_prefix_caching: bool | None = None
    async_scheduling: bool | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_tokens: int | None = None
    num_speculative_tokens: int = 0
    acceptance_length: float | None = None
    """The tokens that a sequence gains in a step, the one that needs no draft included."""

    prefill_tp: int | None = None
    prefill_pp: int | None = None
    prefill_dp: int | None = None

    def __post_init__(self) -> None:
        for name, least, most in (
            ("random_input_len", 1, math.inf),
            ("random_output_len", 1, math.inf),
            ("random_prefix_len", 0, math.inf),
            ("num_prompts", 1, MAX_REQUESTS),
            ("max_concurrency", 1, math.inf),
            ("seed", 0, math.inf),
            ("max_num_batched_tokens", 1, MAX_STEP_TOKENS),
            ("max_num_seqs", 1, MAX_SEQUENCES),
            ("kv_cache_tokens", 1, 2**40),
            ("num_speculative_tokens", 0, MAX_DRAFT_TOKENS),
        ):
            if (value := getattr(self, name)) is not None and value < least:
                raise OptionError(f"{flag(name)} must be {least} or more, not {value}.")
            if value is not None and value > most:
                raise LimitError(f"{flag(name)} {value} is past the limit of {most:,}.")
        drafts, accepted = self.num_speculative_tokens, self.acceptance_length
        if drafts and accepted is None:
            raise OptionError(
                f"Give --acceptance-length too: the tokens that a sequence gains in a step, from 1 to {drafts + 1}."
            )
        for name, holds, range_ in (
            ("random_range_ratio", 0 <= self.random_range_ratio < 1, "at least 0 and less than 1"),
            ("request_rate", self.request_rate is None or self.request_rate >= 1e-6, "at least 0.000001"),
            ("burstiness", self.burstiness >= 1e-3, "at least 0.001"),
            ("gpu_memory_utilization", _within(self.gpu_memory_utilization, 1e-3, 1), "more than 0 and at most 1"),
            ("acceptance_length", _within(accepted, 1, drafts + 1), "from 1 to --num-speculative-tokens plus 1"),
        ):
            if not holds:
                raise OptionError(f"{flag(name)} must be {range_}, not {getattr(self, name)}.")
        if self.burstiness != 1 and self.request_rate in (None, math.inf):
            raise OptionError("--burstiness shapes the gaps between arrivals, so it needs --request-rate.")

    def prefill_pool(self, decode: Parallelism) -> Parallelism | None:
        """The chips that only prefill, if there are such. They are cut like the others, unless a size is given."""
        sizes = self.prefill_tp, self.prefill_pp, self.prefill_dp
        if sizes == (None, None, None):
            return None
        tp, pp, dp = (default if size is None else size for size, default in zip(sizes, (decode.tp, 1, 1)))
        return Parallelism(tp, pp, dp, decode.ep and tp * dp > 1)


def split_keywords(keywords: dict[str, Any]) -> tuple[Settings, Serving]:
    """The keywords of `serve`, as those of the model and its chips, and those of the load and the engine."""
    given = {name: value for name, value in keywords.items() if value is not None}
    known = [*names_of(Serving), *(name for name in Settings.names() if name not in _NOT_SERVED)]
    if given.pop("check_precision", False):
        raise OptionError("A serving run computes no values. Check one step: `npusim run MODEL --check-precision`.")
    for name in given:
        if name not in known:
            raise OptionError(f"A serving run has no option '{name}'.{suggestion(name, known)}")
    own = {name: given.pop(name) for name in names_of(Serving) if name in given}
    if "requests" in own and (clash := next((name for name in _RANDOM if name in own), None)):
        raise OptionError(f"The lengths come from --requests, so leave {flag(clash)} out.")
    settings = Settings.of(**given)
    if settings.options.keep_dtype and settings.options.precision not in ("auto", "origin"):
        raise OptionError("A serving run times equal layers once, so keep_dtype cannot exempt some from a precision.")
    overrides = flattened(settings.overrides)
    if of_engine := [key for key in overrides if key.lower().startswith(ENGINE_PREFIX)]:
        own["engine_overrides"] = {key[len(ENGINE_PREFIX) :]: overrides.pop(key) for key in of_engine}
        settings = settings.changed(overrides=overrides)
    return settings, checked(Serving, own)


def is_serving_key(key: str) -> bool:
    return key in names_of(Serving) or key.startswith(ENGINE_PREFIX)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _within(value: float | None, least: float, most: float) -> bool:
    return value is None or least <= value <= most
