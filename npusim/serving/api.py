"""`serve`."""

from dataclasses import asdict
from typing import Any

from compiler.files import PathLike
from compiler.target import Chip
from npusim.options.settings import Settings
from npusim.results.encoding import plain
from npusim.serving.commands import run_arguments
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.launch.resolving import resolved
from npusim.serving.load import accepted, requests_of
from npusim.serving.options import Serving
from npusim.serving.result import ServingResult
from npusim.serving.summary import summarise, warnings_of


def serve(
    model: PathLike = "",
    soc: PathLike | Chip | None = None,
    *,
    out: PathLike | None = None,
    **options: Any,
) -> ServingResult:
    """Simulate `vllm bench serve` against a language model: a built-in name, a config.json or its folder, or a name
    on the hub.

    `options` are the flags of `npusim serve`, such as `tp=4`, `request_rate=5` or `engine="ideal"`, with `params` and
    `overrides` as for `compile`, and `scripts` for --from. With `out`,
    the result is also saved there.
    """
    model, keywords = resolved(model, {"soc": soc, **options})
    result = serve_with(model, *split_keywords(keywords))
    if out:
        result.save(out)
    return result


def serve_with(model: PathLike, settings: Settings, serving: Serving) -> ServingResult:
    deployment = Deployment.of(model, settings, serving)
    sent = requests_of(deployment.serving)
    requests = accepted(sent, deployment.serving)
    deployment = deployment.for_load(requests)
    benchmark = deployment.run(requests)
    summary = summarise(deployment, benchmark, rejected=len(sent) - len(requests))

    def make_file(name: str) -> bytes:
        from npusim.serving import tables, trace

        if name == "trace.json":
            return trace.serving_trace(benchmark, {"model": summary["model"][:200], "soc": summary["soc"][:200]})
        if name == "requests.parquet":
            return tables.requests_parquet(benchmark)
        return tables.steps_parquet(benchmark, serving.num_speculative_tokens)

    layouts = {name: str(own.layout).split() if own.layout.chips > 1 else [] for name, own in deployment.pools.items()}
    given = {name: value for name, value in settings.keywords.items() if name != "soc"}
    record = {
        "summary": summary,
        "settings": given | asdict(deployment.serving) | {"layouts": layouts},
        "engine": deployment.engine,
        "run": run_arguments(model, deployment),
        "warnings": warnings_of(deployment, benchmark, summary),
    }
    return ServingResult(plain(record), make_file)
