"""The requests of a benchmark: drawn as `vllm bench serve` draws them, or read from a file."""

import math

import numpy as np
from numpy.typing import NDArray

from compiler.errors import LimitError, OptionError
from npusim.serving.options import Serving
from npusim.serving.request_files import MAX_LENGTH, Request, read_requests

DEFAULT_PROMPTS = 1000
MAX_OUTPUT_TOKENS = 100_000_000


def requests_of(serving: Serving) -> list[Request]:
    """In the order of their arrival, the first at time 0. A request rate replaces a file's own times."""
    lengths, gaps = map(np.random.default_rng, np.random.SeedSequence(serving.seed).spawn(2))
    requests = _from_file(serving.requests, serving.num_prompts) if serving.requests else _random(serving, lengths)
    if (total := sum(request.output_tokens for request in requests)) > MAX_OUTPUT_TOKENS:
        raise LimitError(
            f"The load asks for {total:,} output tokens, past the limit of {MAX_OUTPUT_TOKENS:,}. Lower --num-prompts."
        )
    if serving.request_rate is None:
        return requests
    arrivals_us = _arrivals_us(len(requests), serving.request_rate, serving.burstiness, gaps)
    return [request._replace(arrival_us=time_us) for request, time_us in zip(requests, arrivals_us.tolist())]


def _from_file(path: str, count: int | None) -> list[Request]:
    requests = read_requests(path)
    if count and count > len(requests):
        raise OptionError(f"--num-prompts asks for {count:,} requests, and '{path}' holds {len(requests):,}.")
    return requests[:count]


def _random(serving: Serving, generator: np.random.Generator) -> list[Request]:
    count, ratio, shared = serving.num_prompts or DEFAULT_PROMPTS, serving.random_range_ratio, serving.random_prefix_len
    if (longest := (serving.random_input_len + serving.random_output_len) * (1 + ratio) + shared) > MAX_LENGTH:
        raise LimitError(f"Requests of up to {longest:,.0f} tokens are past the limit of {MAX_LENGTH:,}.")
    inputs, outputs = (
        generator.integers(max(1, math.floor(mean * (1 - ratio))), math.ceil(mean * (1 + ratio)), count, endpoint=True)
        for mean in (serving.random_input_len, serving.random_output_len)
    )
    prefix = (0,) if shared else ()
    return [
        Request(0.0, shared + own, output, prefix, shared) for own, output in zip(inputs.tolist(), outputs.tolist())
    ]


def _arrivals_us(count: int, rate: float, burstiness: float, generator: np.random.Generator) -> NDArray[np.float64]:
    """Gaps follow a gamma distribution, and are scaled so that their mean is exactly that of the rate."""
    gaps = np.ones(count - 1) if burstiness == math.inf else generator.gamma(burstiness, size=count - 1) + 1e-300
    times = np.concatenate([[0.0], np.cumsum(gaps)])
    return np.asarray(times / (times[-1] or 1) * ((count - 1) * 1e6 / rate))
