"""What a user can ask of a serving run, beside the settings of the model and its chips. Names are vLLM's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from compiler.declared import Flag, flag_of, options_of
from compiler.errors import OptionError
from compiler.ir.ranks import MAX_CHIPS
from workloads.llm.pictures import USUAL_SIZE
from workloads.llm.step import MAX_DRAFT_TOKENS

MAX_REQUESTS = 1_000_000
MAX_STEP_TOKENS = 2**20
MAX_SEQUENCES = 16_384
ENGINE_PREFIX = "engine."
PREFILL_PREFIX = "prefill_"
GraphMode = Literal["none", "piecewise", "full", "full_decode_only", "full_and_piecewise"]
DraftMethod = Literal["mtp", "eagle3", "draft_model", "ngram"]
_GOODPUT_METRICS = ("ttft", "tpot", "e2el")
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
    images: Annotated[int, Flag("Pictures in each request, after its text.", least=0, most=1000)] = 0
    image_size: Annotated[str | None, Flag("Their size.", "HxW", shown_default=USUAL_SIZE)] = None
    image_tokens: Annotated[int, Flag()] = 0
    """Those of each, which follow from the model."""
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
    num_prefixes: Annotated[int, Flag("Different starts of --random-prefix-len, dealt out at random.", least=1)] = 1
    goodput: Annotated[tuple[str, ...], Flag("Count the requests within this limit.", "ttft|tpot|e2el:MS")] = ()
    expert_spread: Annotated[
        float | None, Flag("How unevenly its tokens load the experts.", least=0, most=8, shown_default=_ENGINES)
    ] = None
    acceptance_spread: Annotated[
        float | None, Flag("How much its requests differ in accepted drafts.", least=0, shown_default=_ENGINES)
    ] = None


@dataclass(frozen=True)
class Server:
    """The engine and its limits. None leaves a value to the engine."""

    engine: Annotated[str, Flag("vllm-ascend, sglang, ideal, or an engine file.", "NAME|FILE", reads_file=True)] = (
        "vllm-ascend"
    )
    engine_overrides: Annotated[Mapping[str, Any], Flag()] = field(default_factory=dict)
    """The `overrides` whose keys start with `ENGINE_PREFIX`, without it."""
    runner: Annotated[
        Literal["auto", "generate", "pooling"], Flag("`pooling` gives an embedding or a score, and no tokens.")
    ] = "auto"
    mm_encoder_tp_mode: Annotated[
        Literal["weights", "data"], Flag("Whether --tp ranks share a vision tower's layers, or the pictures.")
    ] = "weights"
    language_model_only: Annotated[bool, Flag("Load no vision tower.")] = False
    max_num_batched_tokens: Annotated[
        int | None, Flag("Tokens in a step.", least=1, most=MAX_STEP_TOKENS, shown_default=_ENGINES)
    ] = None
    max_num_seqs: Annotated[
        int | None,
        Flag(
            "Sequences that run at once on a data-parallel rank.", least=1, most=MAX_SEQUENCES, shown_default=_ENGINES
        ),
    ] = None
    max_model_len: Annotated[
        int | None, Flag("Reject requests of more tokens.", least=2, shown_default="the model's")
    ] = None
    enforce_eager: Annotated[bool, Flag("Use no graphs: the host launches every kernel.")] = False
    cudagraph_mode: Annotated[GraphMode | None, Flag("Which steps are graphs.", shown_default=_ENGINES)] = None
    cudagraph_capture_sizes: Annotated[tuple[int, ...], Flag("A size of step that has a graph.", "N")] = ()
    max_cudagraph_capture_size: Annotated[int | None, Flag("No larger step has a graph.", least=1)] = None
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
    kv_offload_gb: Annotated[
        float, Flag("Keep so many GiB of a rank's evicted pages in the host's memory.", least=0, most=2**20)
    ] = 0.0
    hccl_buffsize: Annotated[
        int | None, Flag("HCCL_BUFFSIZE, in MiB, for the experts' exchange.", least=1, shown_default=_ENGINES)
    ] = None
    num_speculative_tokens: Annotated[
        int, Flag("Tokens drafted for each sequence and step.", least=0, most=MAX_DRAFT_TOKENS)
    ] = 0
    acceptance_length: Annotated[
        float | None, Flag("Tokens that a sequence then gains in a step, on average.", shown_default="by the method")
    ] = None
    """The one that needs no draft is included."""
    speculative_method: Annotated[
        DraftMethod | None, Flag("Where drafts come from.", shown_default="mtp if the model has it, or else eagle3")
    ] = None
    draft_model: Annotated[str | None, Flag("The smaller model that drafts.", "MODEL", reads_file=True)] = None
    eager_drafts: Annotated[bool, Flag("The drafter uses no graphs.")] = False
    fused_experts: Annotated[bool, Flag("One kernel sends tokens, applies their experts and sends them back.")] = False
    overlap_shared_expert: Annotated[bool, Flag("The shared expert runs while tokens travel.")] = False
    shared_expert_dp: Annotated[bool, Flag("Each rank holds the whole shared expert.")] = False
    balanced_experts: Annotated[bool, Flag("Experts are placed so that ranks get equal loads on average.")] = False
    mla_preprocess: Annotated[
        bool | None, Flag("One kernel prepares latent attention's decodes.", shown_default="in a decode pool")
    ] = None
    sequence_parallel: Annotated[bool, Flag("Between blocks, each --tp rank has a share of the tokens.")] = False
    context_parallel: Annotated[bool, Flag("So it has in sparse attention too, for all heads.")] = False
    head_tp: Annotated[int, Flag("Cut the head over so many data-parallel ranks.", least=1)] = 1
    output_tp: Annotated[int, Flag("The same for attention's output projection.", least=1)] = 1
    mlp_tp: Annotated[int, Flag("The same for MLPs without experts.", least=1)] = 1
    quantization: Annotated[str | None, Flag()] = None
    """The scheme of the weights, if the model's files state none."""
    ignored_options: Annotated[tuple[str, ...], Flag()] = ()
    """Flags of the real engine that were given, may change its time, and are not simulated."""


@dataclass(frozen=True)
class Fleet:
    """Several servers."""

    replicas: Annotated[int, Flag("Independent servers behind a router.", least=1, most=MAX_CHIPS)] = 1
    router: Annotated[Literal["least-requests", "round-robin", "prefix"], Flag("How it picks one.")] = "least-requests"
    prefill: Annotated[Mapping[str, Any], Flag()] = field(default_factory=dict)
    """The keywords that start with `PREFILL_PREFIX`, without it. With any, a pool of its own prefills."""


@dataclass(frozen=True)
class Serving(Fleet, Server, Load):
    """All of a serving run's own options."""

    def __post_init__(self) -> None:
        drafts, accepted = self.num_speculative_tokens, self.acceptance_length
        sizes = self.cudagraph_capture_sizes
        for name, holds, range_ in (
            ("random_range_ratio", 0 <= self.random_range_ratio < 1, "at least 0 and less than 1"),
            ("gpu_memory_utilization", _within(self.gpu_memory_utilization, 1e-3, 1), "more than 0 and at most 1"),
            ("acceptance_length", _within(accepted, 1, drafts + 1), "from 1 to --num-speculative-tokens plus 1"),
            ("acceptance_spread", _within(self.acceptance_spread, 0, 0.9), "from 0 to 0.9"),
            ("cudagraph_capture_sizes", all(1 <= size <= MAX_STEP_TOKENS for size in sizes), "counts of tokens"),
        ):
            if not holds:
                raise OptionError(f"{flag_of(name)} must be {range_}, not {getattr(self, name)}.")
        if self.burstiness != 1 and self.request_rate in (None, math.inf):
            raise OptionError("--burstiness shapes the gaps between arrivals, so it needs --request-rate.")
        if not drafts and (self.speculative_method or self.draft_model):
            raise OptionError("Give --num-speculative-tokens too: the tokens that are drafted in a step.")
        if self.speculative_method and (self.speculative_method == "draft_model") != bool(self.draft_model):
            raise OptionError("--draft-model and --speculative-method draft_model go together.")
        if self.image_size and not self.images:
            raise OptionError("--image-size needs --images, the pictures in each request.")
        if self.images and self.language_model_only:
            raise OptionError("With --language-model-only a server takes no pictures. Leave it or --images out.")
        if self.num_prefixes > 1 and not self.random_prefix_len:
            raise OptionError("--num-prefixes needs --random-prefix-len, the tokens in each.")
        self.goodput_limits_ms()

    def goodput_limits_ms(self) -> dict[str, float]:
        limits = {}
        for text in (word for given in self.goodput for word in given.split()):
            metric, _, limit = text.lower().partition(":")
            if metric not in _GOODPUT_METRICS or not limit.replace(".", "", 1).isdecimal():
                raise OptionError(f"--goodput takes ttft:MS, tpot:MS or e2el:MS, not '{text:.40}'.")
            limits[metric] = float(limit)
        return limits


SERVING_OPTIONS = options_of(Serving)


def is_serving_key(key: str) -> bool:
    return key in SERVING_OPTIONS or key.startswith((ENGINE_PREFIX, PREFILL_PREFIX))


def _within(value: float | None, least: float, most: float) -> bool:
    return value is None or least <= value <= most
