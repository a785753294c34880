"""Plays a load through vLLM's own scheduler and page manager, on npusim's step times, and prints both sets of figures.

It is a program of its own, since importing vLLM changes much in a process. Its argument is a list of cases as JSON.
"""

import json
import os
import sys
from collections import deque
from types import SimpleNamespace
from unittest.mock import MagicMock

os.environ |= {"VLLM_LOGGING_LEVEL": "CRITICAL", "VLLM_PLUGINS": ""}

import numpy as np
import torch
from vllm.config import CacheConfig, ObservabilityConfig, SchedulerConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, SlidingWindowSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from npusim.serving.deployment import Deployment
from npusim.serving.figures import figures_of
from npusim.serving.keywords import split_keywords
from npusim.serving.load import requests_of
from npusim.serving.scheduler import Batch
from workloads.llm.blocks import LinearAttention

LONGEST = 32768


def layer_specs(decoder):
    """With the block size and the padding that vllm-ascend gives a model with linear attention."""
    mixers = [layer.mixer for layer in decoder.layers]
    attention = next(mixer for mixer in mixers if not isinstance(mixer, LinearAttention))
    sizes = {"block_size": 128, "num_kv_heads": attention.kv_heads, "head_size": attention.head_dim}
    sizes["dtype"] = torch.bfloat16
    if linear := next((mixer for mixer in mixers if isinstance(mixer, LinearAttention)), None):
        channels = 2 * linear.key_heads * linear.key_dim + linear.value_heads * linear.value_dim
        shapes = (linear.taps - 1, channels), (linear.value_heads, linear.key_dim, linear.value_dim)
        sizes["block_size"] = int(np.prod(shapes[1])) // (attention.kv_heads * attention.head_dim)
        sizes["page_size_padded"] = page_bytes = int(4 * np.prod(shapes[1]) + 2 * np.prod(shapes[0]))
        state = MambaSpec(block_size=LONGEST, shapes=shapes, dtypes=(torch.bfloat16,) * 2, page_size_padded=page_bytes)

    def spec(mixer):
        if isinstance(mixer, LinearAttention):
            return state
        return SlidingWindowSpec(**sizes, sliding_window=mixer.window) if mixer.window else FullAttentionSpec(**sizes)

    return {f"layers.{index}.attn": spec(mixer) for index, mixer in enumerate(mixers)}, sizes["block_size"]


def scheduler_of(deployment, cache_bytes):
    limits, (specs, block_size) = deployment.engine.scheduler, layer_specs(deployment.decoder)
    config = SimpleNamespace(
        scheduler_config=SchedulerConfig(
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_model_len=LONGEST,
            is_encoder_decoder=False,
            async_scheduling=True,
            disable_hybrid_kv_cache_manager=False,
        ),
        cache_config=CacheConfig(block_size=block_size, enable_prefix_caching=limits.enable_prefix_caching),
        model_config=SimpleNamespace(
            max_model_len=LONGEST, is_encoder_decoder=False, enable_return_routed_experts=False
        ),
        parallel_config=SimpleNamespace(
            pipeline_parallel_size=1,
            data_parallel_index=0,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        observability_config=ObservabilityConfig(),
        use_v2_model_runner=False,
        **dict.fromkeys(("lora_config", "kv_events_config", "kv_transfer_config", "ec_transfer_config")),
        speculative_config=None,
    )
    groups = kv_cache_utils.get_kv_cache_groups(config, specs)
    pages = kv_cache_utils.get_kv_cache_config_from_groups(config, groups, cache_bytes)
    pages.num_blocks += 1  # it never hands out its first
    config.cache_config.num_gpu_blocks = pages.num_blocks
    grammars = MagicMock(should_advance=lambda request: False)
    pictures = MagicMock(supports_multimodal_inputs=lambda model: False)
    largest = max(spec.block_size for spec in specs.values())
    return AsyncScheduler(config, pages, grammars, largest, block_size, mm_registry=pictures), block_size


def batch_of(scheduler, scheduled):
    cached, chunks, sampled = [], [], []
    for name, new in scheduled.num_scheduled_tokens.items():
        request = scheduler.requests[name]
        length = request.num_computed_tokens
        if new == 1 and length > request.num_prompt_tokens:
            cached.append(length - 1)
        else:
            chunks.append((new, length))
        sampled.append([] if request.is_prefill_chunk else [length])
    names = list(scheduled.num_scheduled_tokens)
    output = ModelRunnerOutput(names, {name: at for at, name in enumerate(names)}, sampled)
    return Batch(tuple(cached), 0, sum(cached), tuple(chunks)), output


def played(deployment, requests):
    """The engine's loop: it schedules a step once it has launched the one before, and then waits for that one."""
    scheduler, block_size = scheduler_of(deployment, deployment.rules(requests).cache_bytes)
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(block_size, sha256)
    waiting, flying = deque(enumerate(requests)), deque()
    first_us, last_us, host_us, device_us = {}, {}, 0.0, 0.0
    while waiting or flying or scheduler.has_unfinished_requests():
        while waiting and waiting[0][1].arrival_us <= host_us:
            number, request = waiting.popleft()
            shared = request.block_tokens * len(request.prefix)
            tokens = [0] * shared + [number + 1] * (request.input_tokens - shared)
            wanted = SamplingParams(max_tokens=request.output_tokens, ignore_eos=True)
            scheduler.add_request(Request(str(number), tokens, wanted, None, block_hasher=hasher))
        scheduled = scheduler.schedule()
        if scheduled.total_num_scheduled_tokens:
            batch, output = batch_of(scheduler, scheduled)
            cost = deployment.timer.price([batch], max(0.0, device_us - host_us))
            device_us = max(device_us, host_us) + sum(cost.stages_us)
            flying.append((scheduled, output, device_us))
            host_us = device_us - cost.lead_us
        elif not flying and waiting:
            host_us = max(host_us, waiting[0][1].arrival_us)
        if len(flying) > bool(scheduled.total_num_scheduled_tokens):
            scheduled, output, end_us = flying.popleft()
            for outputs in scheduler.update_from_output(scheduled, output).values():
                for own in outputs.outputs:
                    first_us.setdefault(int(own.request_id), end_us)
                    last_us[int(own.request_id)] = end_us
            host_us = max(host_us, end_us) if flying or not waiting else min(end_us, waiting[0][1].arrival_us)
    later_us = [(last_us[at] - first_us[at]) / (own.output_tokens - 1) for at, own in enumerate(requests)]
    return {
        "mean_ttft_ms": np.mean([first_us[at] - own.arrival_us for at, own in enumerate(requests)]) / 1000,
        "mean_tpot_ms": np.mean(later_us) / 1000,
        "duration": max(last_us.values()) / 1e6,
    }


def compared(model, keywords):
    only_steps = {
        "engine.host.request_us": 0,
        "engine.host.prompt_token_us": 0,
        "engine.scheduler.late_tokens": "never",
    }
    deployment = Deployment.of(model, *split_keywords(keywords | {"overrides": only_steps}))
    requests = requests_of(deployment.serving)
    return {
        "ours": figures_of(deployment.run(requests), deployment.engine.host),
        "theirs": played(deployment, requests),
    }


if __name__ == "__main__":
    print(json.dumps([compared(*case) for case in json.loads(sys.argv[1])]))
