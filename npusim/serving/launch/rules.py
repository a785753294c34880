"""What each flag, JSON key and environment variable of a real server or benchmark means to a serving run."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from compiler.errors import OptionError
from workloads.llm.schemes import SCHEMES

VECTOR = "overrides.system.hccl.vector"
_METHODS = {"eagle": "eagle3", "eagle3": "eagle3", "nextn": "mtp", "ngram": "ngram", "suffix": "ngram"}
_METHODS |= {"draft_model": "draft_model", "standalone": "draft_model"}
_DTYPES = {"auto": None, "half": "fp16", "float16": "fp16", "bfloat16": "bf16", "float": "fp32", "float32": "fp32"}
_SCHEMES = {"ascend": "w8a8", "modelslim": "w8a8", "w8a8_int8": "w8a8", "compressed-tensors": "w8a8_dynamic"}
_SCHEMES |= {name: name for name in SCHEMES}
_SCHEMES |= {"awq": "w4a16", "gptq": "w4a16"}
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "prefill": "prefill", "decode": "decode", "null": None}


class NotSimulated(Exception):
    """Of the values that a flag can have, this is one that npusim leaves out."""


class Rule(NamedTuple):
    keyword: str
    """`params.NAME` and `overrides.KEY` are entries of those tables. One that starts with `_` is for `launches.py`."""
    convert: Callable[[Any], Any] = lambda value: value
    """It gives None for a value that changes nothing."""


def count(value: Any) -> int | None:
    """vLLM reads 8k as 8,000 and 8K as 8,192. Auto and -1 leave the value to it."""
    if str(value).lower() in ("auto", "-1"):
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(value).strip())):
        raise OptionError(f"'{value!s:.40}' is no count")
    return int(float(found[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]])


def _is_on(value: Any) -> bool:
    return str(value).strip().lower() not in ("0", "false", "none", "")


def _is_off(value: Any) -> bool:
    return not _is_on(value)


def _one_of(choices: dict[str, Any]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if (text := str(value).lower()) not in choices:
            raise NotSimulated
        return choices[text]

    return convert


def _only(*usual: str) -> Rule:
    """For a flag that changes nothing at these values, and is not simulated at others."""
    return Rule("_nothing", _one_of(dict.fromkeys(usual)))


def _method(value: Any) -> str:
    if "mtp" in str(value).lower():
        return "mtp"
    if str(value).lower() not in _METHODS:
        raise OptionError(f"npusim knows no drafts by '{value!s:.40}'. Give the nearest as --speculative-method")
    return _METHODS[str(value).lower()]


def _sizes(value: Any) -> list[str]:
    return re.findall(r"[^\s,\[\]']+", str(value))


def _ranks(value: Any) -> int:
    return max(1, count(value) or 1)


def mean_size(buckets: Any) -> str:
    """One size for pictures of several, which has their mean area. Each is (height, width, frames): share."""
    found = re.findall(r"\((\d{1,5}),\s*(\d{1,5}),\s*(\d+)\)\W*?:\s*(\d*\.?\d+)", str(buckets))
    sizes = [
        (int(height), int(width), int(frames), float(share)) for height, width, frames, share in found if float(share)
    ]
    if not sizes or any(frames > 1 for _, _, frames, _ in sizes):
        raise OptionError("npusim takes only buckets of pictures, such as {(720, 1280, 1): 1.0}")
    area = sum(height * width * share for height, width, _, share in sizes) / sum(own[3] for own in sizes)
    height, width, _, _ = max(sizes)
    return "x".join(str(round(side * math.sqrt(area / height / width))) for side in (height, width))


def _same(*names: str) -> dict[str, Rule]:
    return {name: Rule(name) for name in names}


_OF_BOTH = {
    "model": Rule("_model"),
    "dtype": Rule("params.dtype", _one_of(_DTYPES)),
    "quantization": Rule("quantization", _one_of(_SCHEMES)),
    "kv_cache_dtype": Rule("params.kv_quant", _one_of({"auto": None, "bfloat16": None, "bf16": None, "int8": "int8"})),
    "enable_eplb": Rule("balanced_experts", _is_on),
    "pipeline_parallel_size": Rule("pp"),
    "decode_context_parallel_size": _only("1"),
    "$HCCL_OP_EXPANSION_MODE": Rule(VECTOR, lambda value: str(value).upper() == "AIV"),
    "$HCCL_BUFFSIZE": Rule("hccl_buffsize"),
}
_ASCEND = "additional_config"
VLLM = _OF_BOTH | _same("enforce_eager", "enable_chunked_prefill", "enable_prefix_caching", "async_scheduling")
VLLM |= _same("gpu_memory_utilization", "max_num_seqs", "max_cudagraph_capture_size")
VLLM |= {
    "tensor_parallel_size": Rule("tp"),
    "data_parallel_size": Rule("dp"),
    "enable_expert_parallel": Rule("ep"),
    "max_model_len": Rule("max_model_len", count),
    "max_num_batched_tokens": Rule("max_num_batched_tokens", count),
    "block_size": Rule("params.page_size"),
    "num_gpu_blocks_override": Rule("_pages", count),
    "kv_offloading_size": Rule("kv_offload_gb"),
    "cudagraph_capture_sizes": Rule("cudagraph_capture_sizes", _sizes),
    "compilation_config.cudagraph_mode": Rule("cudagraph_mode"),
    "compilation_config.cudagraph_capture_sizes": Rule("cudagraph_capture_sizes", _sizes),
    "compilation_config.max_cudagraph_capture_size": Rule("max_cudagraph_capture_size"),
    "compilation_config.pass_config.enable_sp": Rule("sequence_parallel", _is_on),
    "speculative_config.num_speculative_tokens": Rule("num_speculative_tokens"),
    "speculative_config.method": Rule("speculative_method", _method),
    "speculative_config.model": Rule("_draft_model"),
    "speculative_config.enforce_eager": Rule("eager_drafts", _is_on),
    "spec_tokens": Rule("num_speculative_tokens"),
    "spec_method": Rule("speculative_method", _method),
    "spec_model": Rule("_draft_model"),
    "kv_transfer_config.kv_role": Rule("_role", _one_of(_ROLES)),
    **{
        f"kv_transfer_config.kv_connector_extra_config.{pool}.{size}_size": Rule(f"_{pool}.{size}")
        for pool in ("prefill", "decode")
        for size in ("tp", "dp", "pp")
    },
    f"{_ASCEND}.multistream_overlap_shared_expert": Rule("overlap_shared_expert", _is_on),
    f"{_ASCEND}.enable_shared_expert_dp": Rule("shared_expert_dp", _is_on),
    f"{_ASCEND}.enable_fused_mc2": Rule("fused_experts", _is_on),
    f"{_ASCEND}.enable_mlapo": Rule("_mlapo", _is_on),
    f"{_ASCEND}.enable_dsa_cp": Rule("context_parallel", _is_on),
    f"{_ASCEND}.enable_flashcomm1": Rule("sequence_parallel", _is_on),
    f"{_ASCEND}.eplb_config.dynamic_eplb": Rule("balanced_experts", _is_on),
    f"{_ASCEND}.eplb_config.expert_map_path": Rule("balanced_experts", _is_on),
    f"{_ASCEND}.lmhead_tensor_parallel_size": Rule("head_tp", _ranks),
    f"{_ASCEND}.finegrained_tp_config.lmhead_tensor_parallel_size": Rule("head_tp", _ranks),
    f"{_ASCEND}.finegrained_tp_config.oproj_tensor_parallel_size": Rule("output_tp", _ranks),
    f"{_ASCEND}.finegrained_tp_config.mlp_tensor_parallel_size": Rule("mlp_tp", _ranks),
    f"{_ASCEND}.enable_cpu_binding": _only("true"),
    "$VLLM_ASCEND_ENABLE_FUSED_MC2": Rule("fused_experts", _is_on),
    "$VLLM_ASCEND_ENABLE_MLAPO": Rule("_mlapo", _is_on),
    "$VLLM_ASCEND_ENABLE_FLASHCOMM1": Rule("sequence_parallel", _is_on),
    "prefill_context_parallel_size": _only("1"),
    "optimization_level": _only("2", "3"),
    "scheduling_policy": _only("fcfs"),
    "stream_interval": _only("1"),
    "runner": Rule("runner", _one_of({"auto": None, "generate": "generate", "pooling": "pooling"})),
    "convert": Rule("runner", _one_of({"auto": None, "none": None, "embed": "pooling", "classify": "pooling"})),
    "mm_encoder_tp_mode": Rule("mm_encoder_tp_mode"),
    "language_model_only": Rule("language_model_only", _is_on),
    "generation_config": _only("auto"),
}
SGLANG = _OF_BOTH | {
    "model_path": Rule("_model"),
    **dict.fromkeys(("tp_size", "tensor_parallel_size"), Rule("_chips")),
    **dict.fromkeys(("dp_size", "data_parallel_size"), Rule("_dp")),
    **dict.fromkeys(("attn_dp_size", "attention_data_parallel_size"), Rule("_attention_dp")),
    **dict.fromkeys(("ep", "ep_size", "expert_parallel_size"), Rule("ep", lambda value: _ranks(value) > 1)),
    "moe_a2a_backend": Rule("ep", lambda value: _is_on(value) or None),
    "enable_dp_attention": Rule("_has_dp_attention", _is_on),
    "pp_size": Rule("pp"),
    "context_length": Rule("max_model_len", count),
    "mem_fraction_static": Rule("gpu_memory_utilization"),
    "max_running_requests": Rule("_running"),
    "max_total_tokens": Rule("kv_cache_tokens", count),
    "chunked_prefill_size": Rule("_chunk", lambda value: count(value) or 0),
    "max_prefill_tokens": Rule("_prefill_tokens", count),
    "page_size": Rule("params.page_size"),
    "disable_radix_cache": Rule("enable_prefix_caching", _is_off),
    "disable_overlap_schedule": Rule("async_scheduling", _is_off),
    "disable_cuda_graph": Rule("enforce_eager", _is_on),
    **dict.fromkeys(("cuda_graph_bs", "cuda_graph_bs_decode"), Rule("cudagraph_capture_sizes", _sizes)),
    **dict.fromkeys(("cuda_graph_max_bs", "cuda_graph_max_bs_decode"), Rule("max_cudagraph_capture_size")),
    "speculative_algorithm": Rule("speculative_method", _method),
    "speculative_num_draft_tokens": Rule("num_speculative_tokens", lambda value: _ranks(value) - 1),
    "speculative_num_steps": Rule("_draft_steps"),
    "speculative_eagle_topk": _only("1"),
    **dict.fromkeys(("speculative_draft_model", "speculative_draft_model_path"), Rule("_draft_model")),
    "disaggregation_mode": Rule("_role", _one_of(_ROLES)),
    "hicache_size": Rule("kv_offload_gb"),
    "is_embedding": Rule("runner", lambda value: "pooling" if _is_on(value) else None),
    "mm_enable_dp_encoder": Rule("mm_encoder_tp_mode", lambda value: "data" if _is_on(value) else None),
    "schedule_policy": _only("fcfs"),
    "$SGLANG_NPU_USE_MLAPO": Rule("mla_preprocess", _is_on),
}
BENCH = _same("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len", "num_prompts")
BENCH |= _same("request_rate", "burstiness", "max_concurrency", "seed", "goodput")
BENCH |= {
    "input_len": Rule("random_input_len"),
    "output_len": Rule("random_output_len"),
    "prefix_repetition_prefix_len": Rule("random_prefix_len"),
    "prefix_repetition_suffix_len": Rule("random_input_len"),
    "prefix_repetition_output_len": Rule("random_output_len"),
    "prefix_repetition_num_prefixes": Rule("num_prefixes"),
    "random_mm_base_items_per_request": Rule("images"),
    "random_mm_bucket_config": Rule("image_size", mean_size),
    "random_mm_num_mm_items_range_ratio": _only("0", "0.0"),
    "random_batch_size": _only("1"),
    "dataset_name": Rule("_dataset"),
    "dataset_path": Rule("_dataset_path"),
    "temperature": Rule("params.top_k", lambda value: 0 if re.fullmatch(r"[0.]+", str(value)) else None),
    "top_k": Rule("_top_k", count),
}
HARMLESS_KEYS = re.compile(
    r"kv_transfer_config\.(?!kv_role)|speculative_config\.(draft_tensor_parallel_size|disable_padded|prompt_lookup)"
    rf"|{_ASCEND}\.(refresh|dump_config|eplb_config\.)|(random_mm_)?limit_mm_per_prompt"
)
"""Keys of JSON values that do not change time, if no rule has them."""
ENGINES_VARIABLES = re.compile(r"\$(VLLM_ASCEND_|SGLANG_NPU_|HCCL_ALGO|HCCL_DETERMINISTIC|ASCEND_LAUNCH_BLOCKING)")
"""Those that may change it. The rest of an environment is addresses, paths and timeouts."""
