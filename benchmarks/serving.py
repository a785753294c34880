"""What `serve` and `capacity` cost, and the step timer against whole steps that are simulated directly."""

import random
import statistics
from typing import Any

from benchmarks.bench import Bench, Report, table
from benchmarks.costs import Budget, of_commands

_LOAD = "--random-input-len 1024 --random-output-len 256 --random-range-ratio 0.2"
_FEW, _MANY = "`serve`: 1,000 requests, `qwen3_32b` on 4 chips", "The same with 100,000 requests"
_SERVE = "serve qwen3_32b --tp 4 --random-input-len 1200 --random-output-len 300 --random-range-ratio 0.5"
_WORK = {
    _FEW: (_SERVE, Budget(5, 500)),
    _MANY: (f"{_SERVE} --num-prompts 100000", Budget(times=(10, _FEW))),
    "`capacity`: `qwen3_32b`, up to 16 chips": (
        f"capacity qwen3_32b {_LOAD} --request-rate 5 --ttft-ms 500 --tpot-ms 40 --max-chips 16 -j 0",
        Budget(30),
    ),
    "`capacity`: `deepseek_v3` in w8a8, up to 128 chips": (
        f"capacity deepseek_v3 --param quant=w8a8 {_LOAD} --request-rate 1 --ttft-ms 2000 "
        "--tpot-ms 100 --max-chips 128 -j 0",
        Budget(80, 1000),
    ),
}
_STEPS = 60
_LAUNCH_US = 60
"""Every other step is launched eagerly by a host that takes this long, and the others as one graph."""
_LAYOUTS: dict[str, dict[str, Any]] = {"qwen3_32b": {"tp": 4}, "deepseek_v3": {"tp": 4, "dp": 8, "ep": True}}


def costs(bench: Bench) -> Report:
    return of_commands(bench, _WORK)


def steps(_: Bench) -> Report:
    """Random prefill, decode and mixed steps."""
    import npusim
    from npusim.serving.deployment import Deployment
    from npusim.serving.keywords import split_keywords
    from npusim.serving.scheduler import Batch

    rows = []
    for model, layout in _LAYOUTS.items():
        generator, errors = random.Random(1), []
        for number in range(_STEPS):
            decodes, length = int(2 ** generator.uniform(0, 8)) * (number % 3 > 0), 2 ** generator.uniform(7, 12)
            cached = tuple(int(length * generator.uniform(0.7, 1.3)) for _ in range(decodes))
            news = [int(2 ** generator.uniform(5, 11)) for _ in range(generator.randint(1, 2) * (number % 3 != 1))]
            chunks = tuple((new, new + generator.choice((0, int(length)))) for new in news)
            query_lens, kv_lens = zip(*((1, own + 1) for own in cached), *chunks)
            is_eager, params = number % 2 == 1, {"query_lens": query_lens, "kv_lens": kv_lens}
            chip = {"host.kernel_launch_us": _LAUNCH_US}
            plan = npusim.compile(model, params=params, overrides=chip, allow_oversize=True, **layout)
            direct = npusim.simulate(plan, launch="eager" if is_eager else "graph")
            host = dict.fromkeys(("engine.host.kernel_us", "engine.host.collective_us"), _LAUNCH_US * is_eager)
            keywords = {"engine": "ideal", "enforce_eager": is_eager, "overrides": host, **layout}
            deployment = Deployment.of(model, *split_keywords(keywords))
            batches = [Batch(cached, 0, sum(cached), chunks)] * deployment.layout.dp
            time_us = sum(deployment.timer.price(batches).parts_us)
            errors.append(abs(time_us / direct.latency_us - 1))
        within = sum(error <= 0.02 for error in errors)
        figures = f"{within} of {_STEPS}", f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"
        rows.append([f"`{model} {deployment.layout}`", *figures])
    return Report(table("Steps of|>Within 2%|>Median difference|>Largest", rows))
