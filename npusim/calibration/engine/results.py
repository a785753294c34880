"""The files that `vllm bench serve --save-result` writes: one JSON object, or with --append-result one a line."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from compiler.errors import Error, FileError
from compiler.files import PathLike, read_text
from npusim.calibration.engine.fit import Measured
from npusim.serving.deployment import Deployment
from npusim.serving.load import requests_of
from npusim.serving.options import Serving

_FITTED = ("mean_ttft_ms", "mean_tpot_ms", "median_itl_ms", "output_throughput")
_EXPECTED = "Give what `vllm bench serve --save-result` wrote."
_BETWEEN = re.compile(r"\s*")


def read_results(path: PathLike, deployment: Deployment) -> list[Measured]:
    """The files tell the load, and `deployment` the server."""
    results = list(_objects(path))
    if not results:
        raise FileError(f"'{path}' is empty. {_EXPECTED}")
    names = [f"{path}" + f", result {number}" * (len(results) > 1) for number in range(1, len(results) + 1)]
    measured = []
    for name, result in zip(names, results):
        try:
            measured.append(_measured(name, result, deployment))
        except Error as error:
            raise type(error)(f"In '{name}': {error}") from None
    return measured


def _objects(path: PathLike) -> Iterator[Any]:
    text, position = read_text(path).strip(), 0
    while position < len(text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise FileError(f"'{path}' is not valid JSON: {error}. {_EXPECTED}") from None
        position = end + len((_BETWEEN.match(text, end) or [""])[0])
        yield from value if isinstance(value, list) else [value]


def _measured(name: str, result: Any, deployment: Deployment) -> Measured:
    if not isinstance(result, dict):
        raise FileError(f"it holds no JSON object. {_EXPECTED}")
    count = int(_number(result, "completed"))
    failed = str(result.get("failed") or 0).strip().lower() not in ("0", "0.0", "", "false")
    if failed or _number(result, "num_prompts", count) != count:
        raise FileError("some of its requests failed, which a simulation cannot repeat. Leave it out.")
    if result.get("ramp_up_strategy"):
        raise FileError("its request rate ramps up, which npusim does not simulate. Leave it out.")
    inputs, outputs = (max(1, round(_number(result, f"total_{side}_tokens") / count)) for side in ("input", "output"))
    rate = _number(result, "request_rate", math.inf)
    load: dict[str, Any] = {"random_input_len": inputs, "random_output_len": outputs, "num_prompts": count}
    load |= {"request_rate": rate, "burstiness": _number(result, "burstiness", 1) if rate < math.inf else 1}
    load["max_concurrency"] = int(min(count, _number(result, "max_concurrency", count)))
    serving: Serving = replace(deployment.asked, **load)
    requests = requests_of(replace(deployment, asked=serving).serving)
    lengths: tuple[Any, Any] = result.get("input_lens"), result.get("output_lens")
    if all(
        isinstance(own, list) and len(own) == count and all(isinstance(n, int) and n > 0 for n in own)
        for own in lengths
    ):
        requests = [each._replace(input_tokens=a, output_tokens=b) for each, a, b in zip(requests, *lengths)]
    figures = {key: _number(result, key) for key in _FITTED if result.get(key)}
    if not figures:
        raise FileError(f"it has none of {', '.join(_FITTED)}. {_EXPECTED}")
    return Measured(name, replace(deployment, asked=serving).for_load(requests), requests, figures)


def _number(result: Mapping[str, Any], key: str, default: float | None = None) -> float:
    """Only a rate or a limit, which has a default, may be infinite."""
    if (value := result.get(key)) is None:
        if default is None:
            raise FileError(f"it lacks '{key}'. {_EXPECTED}")
        return default
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not number >= 1e-9 or (default is None and number == math.inf) or (key == "completed" and number < 1):
        raise FileError(f"'{key}' must be a number above 0, not {str(value)[:40]!r}.")
    return number
