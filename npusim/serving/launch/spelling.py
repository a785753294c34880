"""One pool's settings, as its engine's flags and environment. `rules.py` reads them back."""

import json
from collections.abc import Mapping
from typing import Any

from compiler.declared import flag_of
from compiler.ir import ceil_div
from npusim.serving.deployment import Deployment
from npusim.serving.engines import ENGINES

_SWITCHES = {
    "fused_experts": ("enable_fused_mc2", 1),
    "overlap_shared_expert": ("multistream_overlap_shared_expert", True),
    "shared_expert_dp": ("enable_shared_expert_dp", True),
    "sequence_parallel": ("enable_flashcomm1", True),
    "context_parallel": ("enable_dsa_cp", True),
    "balanced_experts": ("eplb_config", {"dynamic_eplb": True}),
}
_FINER = {"head_tp": "lmhead", "output_tp": "oproj", "mlp_tp": "mlp"}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_SGLANG_METHODS = {"mtp": "NEXTN", "eagle3": "EAGLE3", "draft_model": "STANDALONE", "ngram": "NGRAM"}
_FIRST_KV_PORT, _KV_PORTS = 36_000, 100


def environment_of(pool: Deployment) -> dict[str, str]:
    environment = {}
    if pool.layout.chips > 1:
        environment["HCCL_OP_EXPANSION_MODE"] = "AIV" if pool.system.hccl.vector else "AI_CPU"
    if pool.model.has_experts and pool.layout.size("ep") > 1 and (nbytes := pool.engine.memory.expert_buffer_bytes):
        environment["HCCL_BUFFSIZE"] = str(nbytes // 2**21)
    if pool.asked.mla_preprocess is not None:
        name = "SGLANG_NPU_USE_MLAPO" if pool.engine.scheduler.prefills_first else "VLLM_ASCEND_ENABLE_MLAPO"
        environment[name] = str(int(pool.asked.mla_preprocess))
    return environment


def vllm_words(checkpoint: str, pool: Deployment) -> list[str]:
    layout, limits, serving = pool.layout, pool.engine.scheduler, pool.serving
    values: dict[str, Any] = {
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp > 1 and layout.pp,
        "data_parallel_size": layout.dp > 1 and layout.dp,
        "enable_expert_parallel": layout.ep,
        "max_model_len": serving.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "gpu_memory_utilization": limits.gpu_memory_utilization,
        "quantization": _is_modelslim(pool) and "ascend",
        "dtype": "dtype" in pool.settings.params and _DTYPES[str(pool.model.dtype)],
        "block_size": pool.settings.params.get("page_size"),
        "num_gpu_blocks_override": ceil_div(serving.kv_cache_tokens or 0, pool.model.page_size or 1),
        "kv_offloading_size": serving.kv_offload_gb,
        "runner": serving.runner == "pooling" and "pooling",
        "mm_encoder_tp_mode": serving.mm_encoder_tp_mode == "data" and "data",
        "language_model_only": serving.language_model_only,
        "enforce_eager": serving.enforce_eager,
        "compilation_config": {
            "cudagraph_mode": (serving.cudagraph_mode or "").upper(),
            "cudagraph_capture_sizes": serving.cudagraph_capture_sizes,
            "max_cudagraph_capture_size": serving.max_cudagraph_capture_size,
        },
        "speculative_config": {
            "method": serving.speculative_method,
            "num_speculative_tokens": serving.num_speculative_tokens,
            "model": _drafter(checkpoint, pool),
            "enforce_eager": serving.eager_drafts and bool(serving.num_speculative_tokens),
        },
        "additional_config": _switches(pool),
    }
    usual = ENGINES.preset("vllm-ascend").scheduler
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"):
        if getattr(pool.asked, name) is not None or getattr(limits, name) != getattr(usual, name):
            values[name if getattr(limits, name) else f"no_{name}"] = True
    return ["vllm", "serve", checkpoint, *_words(values)]


def sglang_words(checkpoint: str, pool: Deployment) -> list[str]:
    """Its --tp-size counts all the chips of a stage, and its limits are those of all ranks together."""
    layout, limits, serving = pool.layout, pool.engine.scheduler, pool.serving
    drafts = serving.num_speculative_tokens
    values: dict[str, Any] = {
        "model_path": checkpoint,
        "device": "npu",
        "tp_size": layout.tp * layout.dp,
        "pp_size": layout.pp > 1 and layout.pp,
        "dp_size": layout.dp > 1 and layout.dp,
        "enable_dp_attention": layout.dp > 1,
        "ep_size": layout.ep and layout.tp * layout.dp,
        "context_length": serving.max_model_len,
        "max_running_requests": limits.max_num_seqs * layout.dp,
        "chunked_prefill_size": limits.max_num_batched_tokens * layout.dp if limits.enable_chunked_prefill else -1,
        "max_prefill_tokens": limits.max_num_batched_tokens,
        "mem_fraction_static": limits.gpu_memory_utilization,
        "max_total_tokens": serving.kv_cache_tokens,
        "quantization": _is_modelslim(pool) and "modelslim",
        "dtype": "dtype" in pool.settings.params and _DTYPES[str(pool.model.dtype)],
        "page_size": pool.settings.params.get("page_size"),
        "hicache_size": serving.kv_offload_gb,
        "is_embedding": serving.runner == "pooling",
        "mm_enable_dp_encoder": serving.mm_encoder_tp_mode == "data",
        "enable_eplb": serving.balanced_experts,
        "disable_radix_cache": not limits.enable_prefix_caching,
        "disable_overlap_schedule": not limits.async_scheduling,
        "disable_cuda_graph": pool.engine.graphs.decode == "eager",
        "cuda_graph_bs": serving.cudagraph_capture_sizes and pool.engine.graphs.sizes,
        "cuda_graph_max_bs": not serving.cudagraph_capture_sizes and max(pool.engine.graphs.sizes, default=0),
        "speculative_algorithm": _SGLANG_METHODS.get(serving.speculative_method or ""),
        "speculative_draft_model_path": _drafter(checkpoint, pool),
        "speculative_num_steps": drafts,
        "speculative_eagle_topk": drafts and 1,
        "speculative_num_draft_tokens": drafts and drafts + 1,
    }
    return ["python", "-m", "sglang.launch_server", *_words(values)]


def transfer_words(deployment: Deployment, pool: Deployment, number: int) -> list[str]:
    """What puts the server with this `number` into its pool."""
    if pool.engine.scheduler.prefills_first:
        return _words({"disaggregation_mode": pool.role, "disaggregation_transfer_backend": "ascend"})
    sizes = {
        role: {"dp_size": own.layout.dp, "tp_size": own.layout.tp, "pp_size": own.layout.pp}
        for role, own in deployment.pools.items()
    }
    config = {
        "kv_connector": "MooncakeConnectorV1",
        "kv_role": "kv_producer" if pool.role == "prefill" else "kv_consumer",
        "kv_port": _FIRST_KV_PORT + _KV_PORTS * number,
        "engine_id": str(number),
        "kv_connector_extra_config": sizes,
    }
    return _words({"kv_transfer_config": config})


def _is_modelslim(pool: Deployment) -> bool:
    """The engines find other formats by themselves. A scheme that the user chose is taken to be made with that tool."""
    quantisation = pool.model.quantisation
    return bool(quantisation.label and (quantisation.is_modelslim or "quant" in pool.settings.params))


def _drafter(checkpoint: str, pool: Deployment) -> str | None:
    """EAGLE's weights are a checkpoint of their own, for which this name stands."""
    return f"{checkpoint}-eagle3" if pool.serving.speculative_method == "eagle3" else pool.serving.draft_model


def _switches(pool: Deployment) -> dict[str, Any]:
    config: dict[str, Any] = dict(entry for name, entry in _SWITCHES.items() if getattr(pool.serving, name))
    ranks = {f"{part}_tensor_parallel_size": getattr(pool.serving, name) for name, part in _FINER.items()}
    return config | {"finegrained_tp_config": {name: size for name, size in ranks.items() if size > 1}}


def _words(values: Mapping[str, Any]) -> list[str]:
    """What is empty, zero or false is left out."""
    words = []
    for name, value in values.items():
        if isinstance(value, dict):
            value = {key: own for key, own in value.items() if own}
            value = value and json.dumps(value)
        if value:
            words += [flag_of(name), *map(str, value if isinstance(value, tuple) else [] if value is True else [value])]
    return words
