"""A model on chips under an engine, and the pools that serve it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, Literal

from msgspec import structs

from compiler.declared import flag_of
from compiler.errors import LimitError, ModelError, OptionError
from compiler.ir.ranks import MAX_CHIPS, Parallelism, Shard
from compiler.options import Options
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import Collective, estimate_us
from npusim.options.settings import Settings
from npusim.runs.models import model_file, workload_name
from npusim.serving.drafting import acceptance_length, method_of, own_drafter
from npusim.serving.engine import Engine
from npusim.serving.engines import ENGINES
from npusim.serving.forward import Forward
from npusim.serving.graphs import Captured
from npusim.serving.keywords import of_prefill_pool
from npusim.serving.options import MAX_STEP_TOKENS, Serving
from npusim.serving.pages import Footprint
from npusim.serving.parts import DeviceTimer
from npusim.serving.probes import Prober
from npusim.serving.request_files import Request
from npusim.serving.room import checked_room, footprint_on
from npusim.serving.scheduler import Rules
from npusim.serving.seeing import Seeing
from npusim.serving.server import Benchmark, Pool, run_benchmark
from npusim.serving.timer import StepTimer
from workloads.llm import Decoder, check_parallelism, layouts_of, load_decoder
from workloads.llm.blocks import Head, LinearAttention, Switches
from workloads.llm.pictures import USUAL_SIZE, picture_of
from workloads.llm.published import CONFIGS

_VECTOR = "system.hccl.vector"
_SMALL_BUDGET = 128
_MOST_SMALL_STEPS = 30_000
"""Each step that prefills is simulated by itself, so a tiny budget of tokens makes a small load take minutes."""


@dataclass(frozen=True)
class Deployment:
    """The servers that decode. If others prefill for them, those are a deployment too, among its `pools`."""

    model: Decoder
    chip: Chip
    system: System
    defaults: Engine
    """The engine, before the user's flags."""
    settings: Settings
    """With which `npusim run` times its steps: what the engine sets is among them."""
    asked: Serving
    role: Literal["server", "prefill", "decode"] = "server"

    @staticmethod
    def of(model: Any, settings: Settings, serving: Serving) -> "Deployment":
        engine, overrides = ENGINES.load(serving.engine, serving.engine_overrides), dict(settings.overrides)
        if engine.vector_collectives and _VECTOR not in map(str.lower, overrides):
            overrides[_VECTOR] = "true"
        if "expert_skew" in settings.params:  # the user has said how the experts are loaded
            if "expert_spread" in serving.engine_overrides or serving.expert_spread is not None:
                raise OptionError("Give --param expert_skew or --expert-spread, not both.")
            serving = replace(serving, expert_spread=0.0)
        settings = settings.changed(overrides=overrides)
        chip, decoder = settings.chip(), _decoder(model, settings.params)
        if serving.quantization and not (decoder.quantisation.label or "quant" in settings.params):
            settings = settings.changed(params={**settings.params, "quant": serving.quantization})
            decoder = _decoder(model, settings.params)
        else:
            serving = replace(serving, quantization=None)
        if serving.runner == "generate" and decoder.head.kind != "next_token":
            raise ModelError(f"{decoder.name} writes no tokens. Serve it with --runner pooling.")
        if serving.runner == "pooling" or decoder.head.kind != "next_token":
            decoder = _pooling(decoder)
            if serving.prefill or serving.num_speculative_tokens:
                raise OptionError("A pooling server never decodes, so it has neither a second pool nor drafts.")
        if serving.images and not decoder.tower:
            raise OptionError(f"{decoder.name} has no vision tower that npusim builds. Leave out --images.")
        return Deployment(
            decoder, chip, settings.system(chip), engine, settings, serving, "decode" if serving.prefill else "server"
        )

    @cached_property
    def serving(self) -> Serving:
        """With the defaults that depend on the model or the pool."""
        serving = self.asked
        is_linear = any(isinstance(layer.mixer, LinearAttention) for layer in self.model.layers)
        if is_linear and serving.enable_prefix_caching is None:
            serving = replace(serving, enable_prefix_caching=False)
        if self.model.head.kind != "next_token":
            serving = replace(serving, runner="pooling")
        if not self.model.keeps_cache:
            if serving.enable_chunked_prefill or serving.enable_prefix_caching:
                raise OptionError(f"{self.model.name} reads whole texts, so it has no chunks and no prefix cache.")
            serving = replace(serving, enable_chunked_prefill=False, enable_prefix_caching=False)
        if serving.images and self.model.tower:
            serving = replace(
                serving, image_tokens=picture_of(self.model.tower, serving.image_size or USUAL_SIZE).tokens
            )
        if serving.context_parallel:
            serving = replace(serving, sequence_parallel=True)
        if serving.mla_preprocess is None:
            serving = replace(serving, mla_preprocess=self.role == "decode")
        if serving.num_speculative_tokens:
            method, accepted = method_of(serving, self.model), acceptance_length(serving, self.model)
            serving = replace(serving, speculative_method=method, acceptance_length=accepted)
        return serving

    @cached_property
    def engine(self) -> Engine:
        return self.defaults.asked(self.serving)

    @cached_property
    def decoder(self) -> Decoder:
        """The model as this engine runs it."""
        serving = self.serving
        switches = Switches(
            samples_all_tokens=self.engine.kernels.samples_all_tokens,
            whole_shared_expert=serving.shared_expert_dp or serving.sequence_parallel,
            split_queries=serving.context_parallel,
            head_ranks=serving.head_tp,
            output_ranks=serving.output_tp,
            mlp_ranks=serving.mlp_tp,
            wide_tower_heads=bool(serving.images) and not self.engine.scheduler.prefills_first,
        )
        return self.model.switched(switches)

    @cached_property
    def drafter(self) -> Decoder | None:
        method = self.serving.speculative_method
        if method == "draft_model":
            return _decoder(self.serving.draft_model, {"top_k": 0})
        if method == "mtp":
            return own_drafter(self.decoder, method)
        return own_drafter(self.model, method) if method == "eagle3" else None

    @cached_property
    def seeing(self) -> Seeing | None:
        serving, tower = self.serving, self.model.tower
        if not tower or serving.language_model_only:
            return None
        deals, size = serving.mm_encoder_tp_mode == "data", serving.image_size or USUAL_SIZE
        return Seeing(self.decoder, tower, self.chip, self.system, self._options_of_a_rank, self.layout.tp, deals, size)

    @property
    def _options_of_a_rank(self) -> Options:
        return replace(self.settings.options, tp=1, pp=1, dp=1, ep=False)

    @property
    def has_predictor(self) -> bool:
        """Whether the drafts come from a layer of the model's own."""
        return self.serving.speculative_method == "mtp" and bool(self.model.predictor)

    def for_load(self, requests: Sequence[Request]) -> "Deployment":
        """Without chunked prefill a step must hold the longest prompt, so the default budget grows to that."""
        entry = next(iter(self.pools.values()))
        limits, longest = entry.engine.scheduler, max(requests, key=lambda request: request.input_tokens)
        if any(
            own.engine.scheduler.max_num_batched_tokens <= own.serving.num_speculative_tokens
            for own in self.pools.values()
        ):
            raise OptionError("--max-num-batched-tokens must be more than --num-speculative-tokens.")
        steps = sum(request.input_tokens for request in requests) // limits.max_num_batched_tokens
        if (
            limits.enable_chunked_prefill
            and limits.max_num_batched_tokens < _SMALL_BUDGET
            and steps > _MOST_SMALL_STEPS
        ):
            raise LimitError(
                f"With --max-num-batched-tokens {limits.max_num_batched_tokens} the prompts take {steps:,} steps, past "
                f"the limit of {_MOST_SMALL_STEPS:,}. Raise it to {_SMALL_BUDGET} or more, or lower --num-prompts."
            )
        if limits.enable_chunked_prefill or longest.input_tokens <= limits.max_num_batched_tokens:
            return self
        if entry.serving.max_num_batched_tokens or longest.input_tokens > MAX_STEP_TOKENS:
            raise OptionError(
                f"{self.named(longest, requests)} has {longest.input_tokens:,} input tokens, and a step holds "
                f"{limits.max_num_batched_tokens:,}. Raise --max-num-batched-tokens, or add --enable-chunked-prefill."
            )
        scheduler = structs.replace(self.defaults.scheduler, max_num_batched_tokens=longest.input_tokens)
        return replace(self, defaults=structs.replace(self.defaults, scheduler=scheduler))

    @property
    def layout(self) -> Parallelism:
        return self.settings.options.parallelism

    @cached_property
    def pools(self) -> dict[str, "Deployment"]:
        """By their roles, in the order in which a request meets them."""
        pools = [self]
        if self.role == "decode":
            settings, serving = of_prefill_pool(self.settings, self.asked)
            pools.insert(0, replace(self, settings=settings, asked=serving, role="prefill"))
        if (chips := sum(pool.own_chips for pool in pools)) > MAX_CHIPS:
            raise LimitError(f"The servers take {chips:,} chips, and npusim simulates at most {MAX_CHIPS:,}.")
        return {pool.role: pool for pool in pools}

    @property
    def own_chips(self) -> int:
        return self.layout.chips * self.serving.replicas

    @property
    def chips(self) -> int:
        return sum(pool.own_chips for pool in self.pools.values())

    @property
    def steps_together(self) -> bool:
        """Whether its data-parallel ranks do, which is when they share experts."""
        return self.model.has_experts and self.layout.dp > 1

    def probed(self, decoder: Decoder) -> Parallelism:
        """The smallest layout whose layers run as they do in this one."""
        layout = self.layout
        if decoder.has_experts and layout.dp > 1:
            return replace(layout, pp=1) if decoder is not self.decoder else layout
        return Parallelism(layout.tp, ep=layout.ep and decoder.has_experts)

    @cached_property
    def timer(self) -> StepTimer:
        self._check_layout()
        serving = self.serving
        graphs = Captured(
            self.engine,
            serving.num_speculative_tokens,
            bool(serving.cudagraph_capture_sizes or serving.max_cudagraph_capture_size),
        )
        options = self._options_of_a_rank

        def forward(decoder: Decoder, layout: Parallelism) -> Forward:
            device = _device_timer(decoder, self.chip, self.system, options, self.probed(decoder))
            mixing = _device_timer(_unshared(decoder), self.chip, self.system, options, _attending(decoder, layout))
            return Forward(device, mixing, self.engine, serving, layout, graphs.most_tokens)

        drafter = forward(self.drafter, self.probed(self.drafter)) if self.drafter else None
        return StepTimer(forward(self.decoder, self.layout), drafter, graphs, self.seeing)

    def compiler_warnings(self) -> list[str]:
        """Those of the steps that have been timed so far."""
        probers = (pool.timer.model.device.prober for pool in self.pools.values())
        return list(dict.fromkeys(warning for prober in probers for warning in prober.warnings))

    def run(self, requests: Sequence[Request]) -> Benchmark:
        pools = [pool.pool(requests) for pool in self.pools.values()]
        return run_benchmark(requests, pools, self.engine.host, self.serving.max_concurrency, cache(self._transfer_us))

    def pool(self, requests: Sequence[Request]) -> Pool:
        rules, serving = self.rules(requests), self.serving
        return Pool(
            self.role, self.layout.dp, self.steps_together, rules, self.timer.price, serving.replicas, serving.router
        )

    def rules(self, requests: Sequence[Request]) -> Rules:
        """Raises if some request could never be served. The first checks need no simulation."""
        limits, serving, layout = self.engine.scheduler, self.serving, self.layout
        self._check_layout()
        room = checked_room(self, requests)
        rows = min(limits.max_num_batched_tokens, limits.max_num_seqs * (1 + serving.num_speculative_tokens))
        if self.engine.memory.counts_activations:
            room = checked_room(self, requests, self.timer.model.working_bytes(limits.max_num_batched_tokens, rows))
        is_late = limits.late_tokens == "always" or (limits.late_tokens == "on_one_chip" and layout.tp == 1)
        return Rules(
            limits,
            *room,
            drafts=serving.num_speculative_tokens,
            acceptance_length=serving.acceptance_length or 1,
            stages=layout.pp,
            only_prefills=self.role == "prefill",
            acceptance_spread=self.engine.acceptance_spread,
            offload_bytes=int(serving.kv_offload_gb * 2**30 / (layout.tp * layout.pp)),
            has_late_tokens=is_late and limits.async_scheduling and layout.pp == 1,
            encoder_tokens=self.seeing.budget(limits.max_num_batched_tokens) if self.seeing else 0,
        )

    def named(self, request: Request, requests: Sequence[Request]) -> str:
        where = f" ('{self.serving.requests}', line {request.line})" if request.line else ""
        return f"Request {requests.index(request)}{where}"

    def _check_layout(self) -> None:
        layout = self.layout
        check_parallelism(self.model, layout)
        for name in ("head_tp", "output_tp", "mlp_tp"):
            if (ranks := getattr(self.serving, name)) > 1 and not (
                self.steps_together and layout.tp == 1 and layout.dp % ranks == 0
            ):
                raise OptionError(
                    f"{flag_of(name)} {ranks} needs a model with experts, --tp 1, and a --dp that {ranks} divides."
                )

    def _transfer_us(self, tokens: int) -> float:
        """The decode pool follows the prefill pool in the system. The chips that hold more of a cache take longer."""
        nbytes = max(footprint.of(tokens) for footprint in self._footprints)
        return estimate_us(Collective("send", (0, self.pools["prefill"].own_chips), nbytes), self.system, self.chip)

    @cached_property
    def _footprints(self) -> list[Footprint]:
        return [footprint_on(pool, Shard(pool.layout)) for pool in self.pools.values()]


def _attending(decoder: Decoder, layout: Parallelism) -> Parallelism:
    """One data-parallel rank, whose attention is that of any layout with this --tp."""
    return next(own for own in layouts_of(decoder, layout.tp) if own.tp == layout.tp)


def _unshared(decoder: Decoder) -> Decoder:
    return decoder.switched(replace(decoder.switches, head_ranks=1, output_ranks=1, mlp_ranks=1))


def _decoder(model: Any, params: Mapping[str, Any]) -> Decoder:
    name, path = workload_name(model), model_file(model)
    if not (name in CONFIGS or (path and path.suffix.lower() == ".json")):
        raise ModelError(f"'{model}' is no language model. Name a built-in one, a config.json or its folder.")
    modified = os.stat(path).st_mtime_ns if path else 0
    decoder = _loaded(str(path or name), modified, tuple((key, str(value)) for key, value in params.items()))
    if decoder.encoder:
        raise ModelError(
            f"{decoder.name} has an encoder and a decoder, which no simulated engine serves. Use `npusim run`."
        )
    return decoder


@lru_cache(16)
def _pooling(decoder: Decoder) -> Decoder:
    """A classifier stays one."""
    return decoder if decoder.head.labels else replace(decoder, head=Head("embedding"), predictor=None)


@lru_cache(16)
def _loaded(model: str, _modified_ns: int, params: tuple[tuple[str, str], ...]) -> Decoder:
    """Remembered, so that runs of one model find its timers again."""
    return load_decoder(model, dict(params))


@lru_cache(32)
def _device_timer(decoder: Decoder, chip: Chip, system: System, options: Options, layout: Parallelism) -> DeviceTimer:
    return DeviceTimer(Prober(decoder, chip, system, options, layout))
