"""Command lines that follow from a serving run: one step under `npusim run`, and the whole under `npusim serve`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from compiler.declared import flag_of
from compiler.ir import ceil_div
from npusim.options.settings import OPTIONS
from npusim.options.spelling import words_of
from npusim.runs.models import model_file, workload_name
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.options import ENGINE_PREFIX, PREFILL_PREFIX, SERVING_OPTIONS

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


def serve_arguments(model: str, keywords: Mapping[str, Any], scripts: Sequence[str] = ()) -> list[str]:
    """Those of `npusim serve` for these keywords. Only the `scripts` can leave a prefill pool at a default."""
    settings, serving = split_keywords(keywords)
    own = {name: value for name, value in asdict(serving).items() if name != "prefill"}
    words = [model, *words_of(settings.keywords, OPTIONS), *words_of(own, SERVING_OPTIONS)]
    for key, value in serving.engine_overrides.items():
        words += ["--set", f"{ENGINE_PREFIX}{key}={value}"]
    if serving.quantization:
        words += ["--quantization", serving.quantization]
    for name, value in serving.prefill.items():
        value = None if value is None else (OPTIONS | SERVING_OPTIONS)[name].converted(value)
        if isinstance(value, bool):
            words.append(flag_of("no_" * (not value) + PREFILL_PREFIX + name))
        elif value is not None:
            words += [flag_of(PREFILL_PREFIX + name), *map(str, value if isinstance(value, tuple) else [value])]
    if None in serving.prefill.values():
        words += [word for script in scripts for word in ("--from", script)]
    return words
