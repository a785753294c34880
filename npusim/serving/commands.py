"""Command lines that follow from a serving run: one step under `npusim run`, and the real server under vLLM."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.declared import flag_of
from compiler.ir import ceil_div
from npusim.options.settings import OPTIONS
from npusim.options.spelling import words_of
from npusim.runs.models import model_file, workload_name
from npusim.serving.deployment import Deployment

_LAYOUT = ("tp", "pp", "dp", "ep")


def run_arguments(model: Any, deployment: Deployment) -> list[str]:
    """The model, the chip and the compiler's options."""
    keywords = {name: value for name, value in deployment.settings.keywords.items() if name not in _LAYOUT}
    arguments = [workload_name(model) or os.path.abspath(model_file(model) or model), *words_of(keywords, OPTIONS)]
    if (drafts := deployment.serving.num_speculative_tokens) and deployment.has_predictor:
        arguments += ["--param", f"draft_tokens={drafts}"]
    share = ceil_div(deployment.timer.graphs.most_tokens, deployment.layout.tp)
    if deployment.layout.ep and share < deployment.system.experts.most_tokens:
        arguments += ["--set", f"system.experts.most_tokens={share}"]
    return arguments


def step_arguments(settings: Mapping[str, Any], row: Mapping[str, Any], kv_lens: Sequence[int]) -> list[str]:
    """`settings` has the layout of each pool."""
    lengths = (("query_lens", row["query_lens"]), ("kv_lens", kv_lens))
    params = [word for name, values in lengths for word in ("--param", f"{name}={','.join(map(str, values))}")]
    return [*settings["layouts"][row["pool"]], *params]


def launch_line(model: Any, deployment: Deployment) -> str:
    """What starts the same server with vllm-ascend. The model's name stands for its checkpoint."""
    layout, limits, serving, path = (
        deployment.layout,
        deployment.engine.scheduler,
        deployment.serving,
        model_file(model),
    )
    words = ["vllm", "serve", str(path.parent if path and path.name == "config.json" else deployment.decoder.name)]
    values: dict[str, Any] = {"tensor_parallel_size": layout.tp}
    values |= {
        name: size
        for name, size in (("pipeline_parallel_size", layout.pp), ("data_parallel_size", layout.dp))
        if size > 1
    }
    values |= {"max_num_seqs": limits.max_num_seqs, "max_num_batched_tokens": limits.max_num_batched_tokens}
    values["gpu_memory_utilization"] = limits.gpu_memory_utilization
    if deployment.decoder.quantisation.default.weights:
        values["quantization"] = "ascend"
    if drafts := serving.num_speculative_tokens:
        method = "mtp" if deployment.decoder.predictor else "eagle3"
        values["speculative_config"] = f'{{"method": "{method}", "num_speculative_tokens": {drafts}}}'
    words += [word for name, value in values.items() for word in (flag_of(name), str(value))]
    words += ["--enable-expert-parallel"] * layout.ep + ["--enforce-eager"] * serving.enforce_eager
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"):
        if (value := getattr(serving, name)) is not None:
            words.append(flag_of(name if value else f"no_{name}"))
    vector = deployment.system.hccl.vector and deployment.chips > 1
    return "HCCL_OP_EXPANSION_MODE=AIV " * vector + shlex.join(words)
