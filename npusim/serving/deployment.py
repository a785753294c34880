"""A model on chips under an engine: whether it fits, how much cache is left, and the pools that serve it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

from msgspec import structs

from compiler.errors import LimitError, ModelError, OptionError
from compiler.ir.ranks import MAX_CHIPS, Parallelism, Shard
from compiler.options import Options
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import Collective, estimate_us
from npusim.options.settings import Settings
from npusim.results.units import size
from npusim.runs.models import model_file, workload_name
from npusim.serving.engine import Engine
from npusim.serving.engines import ENGINES
from npusim.serving.options import MAX_STEP_TOKENS, Serving
from npusim.serving.pages import Footprint
from npusim.serving.probes import Prober
from npusim.serving.request_files import Request
from npusim.serving.scheduler import Rules
from npusim.serving.server import Benchmark, Pool, run_benchmark
from npusim.serving.timer import DeviceTimer, StepTimer
from workloads.llm import Decoder, check_parallelism, load_decoder
from workloads.llm.published import CONFIGS

_VECTOR = "system.hccl.vector"
_SMALL_BUDGET = 128
_MOST_SMALL_STEPS = 30_000
"""Each step that prefills is simulated by itself, so a tiny budget of tokens makes a small load take minutes."""


class NoRoom(LimitError):
    """The weights, or a request's cache, do not fit in the chips."""


@dataclass(frozen=True)
class Deployment:
    decoder: Decoder
    chip: Chip
    system: System
    engine: Engine
    settings: Settings
    """With which `npusim run` times its steps: what the engine sets is among them."""
    serving: Serving

    @staticmethod
    def of(model: Any, settings: Settings, serving: Serving) -> "Deployment":
        engine, overrides = (
            ENGINES.load(serving.engine, serving.engine_overrides).asked(serving),
            dict(settings.overrides),
        )
        if engine.vector_collectives and _VECTOR not in map(str.lower, overrides):
            overrides[_VECTOR] = "true"
        if "expert_skew" in settings.params:  # the user has said how the experts are loaded
            if "expert_spread" in serving.engine_overrides:
                raise OptionError("Give --param expert_skew or --set engine.expert_spread, not both.")
            engine = structs.replace(engine, expert_spread=0.0)
        settings = settings.changed(overrides=overrides)
        chip, decoder = settings.chip(), _decoder(model, settings)
        return Deployment(decoder, chip, settings.system(chip), engine, settings, serving)

    def changed(self, layout: Parallelism, **limits: int) -> "Deployment":
        settings = self.settings.changed(tp=layout.tp, pp=layout.pp, dp=layout.dp, ep=layout.ep)
        engine = structs.replace(self.engine, scheduler=structs.replace(self.engine.scheduler, **limits))
        return replace(self, settings=settings, engine=engine)

    def for_load(self, requests: Sequence[Request]) -> "Deployment":
        """Without chunked prefill a step must hold the longest prompt, so the default budget grows to that."""
        limits, longest = self.engine.scheduler, max(requests, key=lambda request: request.input_tokens)
        if limits.max_num_batched_tokens <= self.serving.num_speculative_tokens:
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
        if self.serving.max_num_batched_tokens or longest.input_tokens > MAX_STEP_TOKENS:
            raise OptionError(
                f"{self._named(longest, requests)} has {longest.input_tokens:,} input tokens, and a step holds "
                f"{limits.max_num_batched_tokens:,}. Raise --max-num-batched-tokens, or add --enable-chunked-prefill."
            )
        return self.changed(self.layout, max_num_batched_tokens=longest.input_tokens)

    @property
    def layout(self) -> Parallelism:
        return self.settings.options.parallelism

    @cached_property
    def layouts(self) -> dict[str, Parallelism]:
        """Of each pool, in the order in which a request meets them."""
        prefill = self.serving.prefill_pool(self.layout)
        layouts = {"prefill": prefill, "decode": self.layout} if prefill else {"server": self.layout}
        if (chips := sum(layout.chips for layout in layouts.values())) > MAX_CHIPS:
            raise LimitError(f"The two pools take {chips:,} chips, and npusim simulates at most {MAX_CHIPS:,}.")
        for layout in layouts.values():
            check_parallelism(self.decoder, layout)
        return layouts

    @property
    def chips(self) -> int:
        return sum(layout.chips for layout in self.layouts.values())

    def steps_together(self, layout: Parallelism) -> bool:
        return self.decoder.has_experts and layout.dp > 1

    def probed(self, layout: Parallelism) -> Parallelism:
        """The smallest layout whose layers run as this one's do."""
        return layout if self.steps_together(layout) else Parallelism(layout.tp, ep=layout.ep)

    def timer(self, layout: Parallelism) -> StepTimer:
        options = replace(self.settings.options, tp=1, pp=1, dp=1, ep=False)
        device = _device_timer(self.decoder, self.chip, self.system, options, self.probed(layout))
        return StepTimer(device, self.engine, layout, self.serving.num_speculative_tokens)

    def compiler_warnings(self) -> list[str]:
        """Those of the steps that have been timed so far."""
        probers = (self.timer(layout).device.prober for layout in self.layouts.values())
        return list(dict.fromkeys(warning for prober in probers for warning in prober.warnings))

    def run(self, requests: Sequence[Request]) -> Benchmark:
        pools = [self._pool(name, layout, requests) for name, layout in self.layouts.items()]
        return run_benchmark(requests, pools, self.engine.host, self.serving.max_concurrency, cache(self._transfer_us))

    def room(self, layout: Parallelism, working_bytes: int) -> tuple[Footprint, int]:
        """What a sequence holds and the bytes for all of them, on the stage that has room for the fewest tokens."""
        decoder, drafts = self.decoder, bool(self.serving.num_speculative_tokens)
        share = self.engine.scheduler.gpu_memory_utilization
        rooms = []
        for shard in layout.first_ranks():
            memory = decoder.memory(shard, self.system, drafts, working_bytes)
            footprint, weights = self._footprint(shard), memory.weights_bytes
            allowed = int(self.chip.dram.usable_bytes * share) - (memory.total_bytes - weights)
            if weights > allowed and not (self.settings.options.allow_oversize and self.serving.kv_cache_tokens):
                raise NoRoom(
                    f"{decoder.name} does not fit with {layout}: a chip's weights take {size(weights)}, and "
                    f"{self.chip.name} has {size(max(0, allowed))} for them at --gpu-memory-utilization {share:g}. "
                    "Raise --tp or --pp, or quantise it with --param quant=w8a8; `npusim capacity` finds a layout."
                )
            rooms.append((footprint, allowed - weights))
        footprint, nbytes = min(rooms, key=lambda room: room[1] / max(1, room[0].first_page_bytes))
        if tokens := self.serving.kv_cache_tokens:
            asked = max(footprint.of(tokens), -(-tokens // footprint.page_tokens) * footprint.page_bytes)
            if asked > nbytes and not self.settings.options.allow_oversize:
                raise NoRoom(
                    f"--kv-cache-tokens {tokens} takes {size(asked)} on a chip, and with {layout} {size(nbytes)} "
                    "are free. Lower it, or add --allow-oversize."
                )
            return footprint, asked
        return footprint, nbytes

    def rules(self, layout: Parallelism, requests: Sequence[Request], only_prefills: bool = False) -> Rules:
        """Raises if some request could never be served. The first check needs no simulation."""
        limits, drafts = self.engine.scheduler, self.serving.num_speculative_tokens
        self.check_room(layout, requests, only_prefills)
        working_bytes = self.timer(layout).working_bytes(limits.max_num_batched_tokens, limits.max_num_seqs)
        footprint, nbytes = self.check_room(layout, requests, only_prefills, working_bytes)
        if not footprint.lasting_page_bytes or self.decoder.state_bytes():
            limits = structs.replace(limits, enable_prefix_caching=False)
        accepted, spread = self.serving.acceptance_length or 1, self.engine.acceptance_spread
        return Rules(limits, footprint, nbytes, drafts, accepted, layout.pp, only_prefills, spread)

    def check_room(
        self, layout: Parallelism, requests: Sequence[Request], only_prefills: bool = False, working_bytes: int = 0
    ) -> tuple[Footprint, int]:
        def tokens(request: Request) -> int:
            return request.input_tokens + (0 if only_prefills else request.output_tokens - 1)

        footprint, nbytes = self.room(layout, working_bytes)
        longest = max(requests, key=tokens)
        if (needed := footprint.of(tokens(longest) + self.serving.num_speculative_tokens)) > nbytes:
            remedy = "--kv-cache-tokens" if self.serving.kv_cache_tokens else "--tp, --pp or --gpu-memory-utilization"
            raise NoRoom(
                f"{self._named(longest, requests)} can never fit: its {longest.input_tokens:,} input and "
                f"{longest.output_tokens:,} output tokens need {size(needed)} of KV cache on a chip, and with {layout} "
                f"there is {size(nbytes)}, for {footprint.tokens_in(nbytes):,} tokens. Raise {remedy}."
            )
        if self.decoder.learned_positions and tokens(longest) > self.decoder.max_positions:
            raise OptionError(
                f"{self._named(longest, requests)} can never fit: it has {tokens(longest) + 1:,} tokens, and "
                f"{self.decoder.name} has {self.decoder.max_positions:,} learned positions."
            )
        return footprint, nbytes

    def _pool(self, name: str, layout: Parallelism, requests: Sequence[Request]) -> Pool:
        rules = self.rules(layout, requests, only_prefills=name == "prefill")
        return Pool(name, layout.dp, self.steps_together(layout), rules, self.timer(layout).price)

    def _footprint(self, shard: Shard) -> Footprint:
        decoder, drafts = self.decoder, bool(self.serving.num_speculative_tokens)
        state_bytes = decoder.state_bytes(shard)
        return Footprint(
            decoder.page_size or 1, lambda tokens: decoder.cache_bytes(tokens, shard, drafts) + state_bytes
        )

    def _transfer_us(self, tokens: int) -> float:
        """The decode pool follows the prefill pool in the system. The chips that hold more of a cache take longer."""
        nbytes = max(self._footprint(Shard(layout)).of(tokens) for layout in self.layouts.values())
        return estimate_us(Collective("send", (0, self.layouts["prefill"].chips), nbytes), self.system, self.chip)

    def _named(self, request: Request, requests: Sequence[Request]) -> str:
        where = f" ('{self.serving.requests}', line {request.line})" if request.line else ""
        return f"Request {requests.index(request)}{where}"


def _decoder(model: Any, settings: Settings) -> Decoder:
    name, path = workload_name(model), model_file(model)
    if not (name in CONFIGS or (path and path.suffix.lower() == ".json")):
        raise ModelError(f"'{model}' is no language model. Name a built-in one, a config.json or its folder.")
    modified = os.stat(path).st_mtime_ns if path else 0
    decoder = _loaded(str(path or name), modified, tuple((key, str(value)) for key, value in settings.params.items()))
    if decoder.head.kind != "next_token":
        raise ModelError(f"{decoder.name} writes no tokens, so it cannot be served. Time it with `npusim run`.")
    return decoder


@lru_cache(16)
def _loaded(model: str, _modified_ns: int, params: tuple[tuple[str, str], ...]) -> Decoder:
    """Remembered, so that runs of one model find its timers again."""
    return load_decoder(model, dict(params))


@lru_cache(32)
def _device_timer(decoder: Decoder, chip: Chip, system: System, options: Options, layout: Parallelism) -> DeviceTimer:
    return DeviceTimer(Prober(decoder, chip, system, options, layout))
