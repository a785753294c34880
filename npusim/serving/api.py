"""`serve`."""

from dataclasses import asdict
from typing import Any

from compiler.files import PathLike
from compiler.target import Chip
from npusim.options.settings import Settings
from npusim.results.encoding import plain
from npusim.serving.commands import run_arguments
from npusim.serving.deployment import Deployment
from npusim.serving.load import requests_of
from npusim.serving.options import Serving, split_keywords
from npusim.serving.result import ServingResult
from npusim.serving.summary import ranges, summarise, warnings_of


def serve(
    model: PathLike,
    soc: PathLike | Chip | None = None,
    *,
    out: PathLike | None = None,
    **options: Any,
) -> ServingResult:
    """Simulate `vllm bench serve` against a language model: a built-in name, a config.json or its folder.

    `options` are the flags of `npusim serve`, such as `tp=4`, `request_rate=5` or `engine="ideal"`, with `params` and
    `overrides` as for `compile`. With `out`, the result is also saved there.
    """
    result = serve_with(model, *split_keywords({"soc": soc, **options}))
    if out:
        result.save(out)
    return result


def serve_with(model: PathLike, settings: Settings, serving: Serving) -> ServingResult:
    requests = requests_of(serving)
    deployment = Deployment.of(model, settings, serving).for_load(requests)
    benchmark = deployment.run(requests)
    summary = summarise(deployment, benchmark)
    summary |= ranges(deployment, benchmark, summary)

    def make_file(name: str) -> bytes:
        from npusim.serving import tables, trace

        if name == "trace.json":
            return trace.serving_trace(benchmark, {key: summary[key][:200] for key in ("model", "soc")})
        if name == "requests.parquet":
            return tables.requests_parquet(benchmark)
        return tables.steps_parquet(benchmark, serving.num_speculative_tokens)

    layouts = {name: str(layout).split() if layout.chips > 1 else [] for name, layout in deployment.layouts.items()}
    given = {name: value for name, value in settings.keywords.items() if name != "soc"}
    record = {
        "summary": summary,
        "settings": given | asdict(serving) | {"layouts": layouts},
        "engine": deployment.engine,
        "run": run_arguments(model, deployment),
        "warnings": warnings_of(deployment, benchmark, summary),
    }
    return ServingResult(plain(record), make_file)
