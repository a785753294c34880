"""atc's options, so that its command lines can be pasted. Each sets a keyword of `compile`, or is ignored aloud."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])

IGNORED = """ac_parallel_enable allow_hf32 atomic_clean_policy auto_tune_mode check_report cluster_config
    compress_weight_conf compression_optimize_conf core_type debug_dir deterministic deterministic_level
    disable_reuse_memory display_model_info distributed_cluster_build dump_mode enable_attr_compression
    enable_compress_weight enable_graph_parallel enable_scope_fusion_passes export_compile_stat external_weight
    graph_parallel_option_path h2d_overlapped_with_compute hccl_sub_comm_config host_env_cpu host_env_os
    input_hint_shape is_input_adjust_hw_layout is_output_adjust_hw_layout is_weight_clip jit_compile log mdl_bank_path
    mode model_relation_config om oo_dead_code_elimination op_bank_path op_compiler_cache_dir op_compiler_cache_mode
    op_debug_config op_debug_level op_name_map op_precision_mode optimization_switch
    quant_dumpable raw_ge_options raw_ge_options_ignore_unsupported save_original_model
    shape_generalized_build_mode shard_model_dir singleop sparsity static_model_ops_lower_limit status_check
    tiling_schedule_optimize topo_sorting_mode virtual_type weight""".split()  # noqa: SIM905
_IGNORED = "npusim.atc.ignored"
_FORMATS = ["NCHW", "NHWC", "ND", "NCDHW", "NDHWC"]
_BUFFER_MODES = ["l2_optimize", "l1_optimize", "off_optimize"]


def warnings() -> list[str]:
    """Of the command that is running."""
    meta = click.get_current_context().meta
    names = ", ".join(meta.get(_IGNORED, ()))
    return [f"These options of atc are ignored: {names}."] if names else []


def ignored(name: str) -> Callable[[Function], Function]:
    def record(context: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta.setdefault(_IGNORED, []).append(f"--{name}")

    return _hidden(f"--{name.replace('_', '-')}", expose_value=False, callback=record)


def _hidden(name: str, **settings: Any) -> Callable[[Function], Function]:
    return click.option(name, hidden=True, **settings)


OPTIONS = (
    _hidden("--input-shape-range"),
    _hidden("--buffer-optimize", type=click.Choice(_BUFFER_MODES, case_sensitive=False)),
    _hidden("--oo-constant-folding", type=bool),
    _hidden("--enable-small-channel", type=bool),
    _hidden("--enable-single-stream", type=bool),
    _hidden("--multi-stream-parallel-mode"),
    _hidden("--input-format", type=click.Choice(_FORMATS, case_sensitive=False), expose_value=False),
    _hidden("--framework", type=click.Choice(["5"]), expose_value=False),
    *map(ignored, IGNORED),
)


def translated(typed: dict[str, Any]) -> dict[str, Any]:
    """What the user typed, with atc's options that npusim has under other names turned into those."""
    keywords, off = dict(typed), []
    if "enable_small_channel" in keywords:
        keywords["small_channel"] = keywords.pop("enable_small_channel")
    if keywords.pop("buffer_optimize", _BUFFER_MODES[0]) != _BUFFER_MODES[0]:
        off.append("l2_fusion")
    if not keywords.pop("oo_constant_folding", True):
        off.append("constant_folding")
    if off:
        keywords["disable_passes"] = (*keywords.get("disable_passes", ()), *off)
    if mode := keywords.pop("multi_stream_parallel_mode", None):
        if not (streams := re.fullmatch(r"cv|(?:loadbalance|mainstream):(\d{1,4})", mode.strip().lower())):
            raise click.UsageError("--multi_stream_parallel_mode must be cv, LoadBalance:N or MainStream:N.")
        keywords.setdefault("streams", int(streams[1] or 2))
    if keywords.pop("enable_single_stream", False) and str(keywords.get("streams", 1)) != "1":
        raise click.UsageError("--enable_single_stream excludes several streams. Keep one of the two options.")
    if ranges := keywords.pop("input_shape_range", None):
        entries = [entry.strip() for text in (keywords.get("input_shapes", ""), ranges) for entry in text.split(";")]
        by_name = {entry.rpartition(":")[0] or entry: entry for entry in entries if entry}  # a range replaces a -1
        keywords["input_shapes"] = ";".join(by_name.values())
    return keywords
