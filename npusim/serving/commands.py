"""Command lines that follow from a serving run: one step under `npusim run`, and the real server under vLLM."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.options import Options
from npusim.runs.models import model_file, workload_name
from npusim.serving.deployment import Deployment
from npusim.serving.options import flag

_LAYOUT = ("tp", "pp", "dp", "ep")
_REPEATED = {"params": "--param", "overrides": "--set"}


def run_arguments(model: Any, deployment: Deployment) -> list[str]:
    """The model, the chip and the compiler's options."""
    arguments, defaults = [workload_name(model) or os.path.abspath(model_file(model) or model)], Options()
    for name, value in deployment.settings.keywords.items():
        if name in _REPEATED:
            arguments += [word for key, own in value.items() for word in (_REPEATED[name], f"{key}={own}")]
        elif name in _LAYOUT or value == getattr(defaults, name, None):
            continue
        elif isinstance(value, tuple):
            singular = name.removesuffix("es") if name.endswith("passes") else name.removesuffix("s")
            arguments += [word for own in value for word in (flag(singular), str(own))]
        else:
            arguments += [flag(name)] if value is True else [flag(name), str(getattr(value, "name", value))]
    if (drafts := deployment.serving.num_speculative_tokens) and deployment.decoder.predictor:
        arguments += ["--param", f"draft_tokens={drafts}"]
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
    words += [word for name, value in values.items() for word in (flag(name), str(value))]
    words += ["--enable-expert-parallel"] * layout.ep + ["--enforce-eager"] * serving.enforce_eager
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"):
        if (value := getattr(serving, name)) is not None:
            words.append(flag(name if value else f"no_{name}"))
    vector = deployment.system.hccl.vector and deployment.chips > 1
    return "HCCL_OP_EXPANSION_MODE=AIV " * vector + shlex.join(words)
