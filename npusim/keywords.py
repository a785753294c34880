"""The keywords that sweeps, suites and serving runs pass on to each run, typed so that an editor can complete them.

`compile` and `simulate` spell theirs out. Values are checked when the run starts, by `Settings` and `Serving`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from compiler.files import PathLike
from compiler.options import Precision


class CompileKeywords(TypedDict, total=False):
    overrides: Mapping[str, Any]
    params: Mapping[str, Any]
    tp: int
    pp: int
    dp: int
    ep: bool
    system: PathLike
    precision: Precision
    keep_dtype: PathLike | Sequence[PathLike]
    customize_dtypes: PathLike
    modify_mixlist: PathLike
    opt_level: Literal[1, 3]
    disable_passes: Sequence[str]
    enable_passes: Sequence[str]
    fusion_switch_file: PathLike
    aicore_num: str
    streams: int
    partition: Literal["rules", "cost"]
    cost_model: PathLike
    pin_cuts: Sequence[str]
    forbid_cuts: Sequence[str]
    allow_oversize: bool


class ServeKeywords(CompileKeywords, total=False):
    random_input_len: int
    random_output_len: int
    random_range_ratio: float
    random_prefix_len: int
    num_prompts: int
    request_rate: float
    burstiness: float
    max_concurrency: int
    seed: int
    requests: PathLike
    engine: PathLike
    max_num_batched_tokens: int
    max_num_seqs: int
    enforce_eager: bool
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    async_scheduling: bool
    gpu_memory_utilization: float
    kv_cache_tokens: int
    num_speculative_tokens: int
    acceptance_length: float
    prefill_tp: int
    prefill_pp: int
    prefill_dp: int


class RunKeywords(CompileKeywords, total=False):
    input_shapes: str | Mapping[str, Any]
    run_shapes: str | Mapping[str, Any]
    dynamic_batch_size: str | Sequence[Any]
    dynamic_image_size: str | Sequence[Any]
    dynamic_dims: str | Sequence[Any]
    check_precision: bool
    aipp: bool
    insert_op_conf: PathLike
    input_fp16_nodes: str
    out_nodes: str
    output_type: str
    small_channel: bool
    reusable_inputs: Sequence[str]
    fidelity: Literal["fast", "exact"]
    launch: Literal["graph", "eager"]
    cache: Literal["warm", "cold"]
    detail: str | Sequence[str]
    typical_counts: int | str | Sequence[str]
    values: bool
    inputs: PathLike


class SweepKeywords(RunKeywords, ServeKeywords, total=False):
    """Any of a serving run's own makes each point a serving run."""
