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
    """For a deployment's `serving`, in the order of their arrival. A request rate replaces a file's own times."""
    lengths, gaps = map(np.random.default_rng, np.random.SeedSequence(serving.seed).spawn(2))
    requests = _from_file(serving.requests, serving) if serving.requests else _random(serving, lengths)
    if serving.images or serving.runner == "pooling":
        requests = [_as_served(request, serving) for request in requests]
    if (total := sum(request.output_tokens for request in requests)) > MAX_OUTPUT_TOKENS:
        raise LimitError(
            f"The load asks for {total:,} output tokens, past the limit of {MAX_OUTPUT_TOKENS:,}. Lower --num-prompts."
        )
    if serving.request_rate is None:
        return requests
    arrivals_us = _arrivals_us(len(requests), serving.request_rate, serving.burstiness, gaps)
    return [request._replace(arrival_us=time_us) for request, time_us in zip(requests, arrivals_us.tolist())]


def _as_served(request: Request, serving: Serving) -> Request:
    """An embedding or a score counts as an answer of one token."""
    if (tokens := request.input_tokens + serving.images * serving.image_tokens) > MAX_LENGTH:
        raise LimitError(f"With its pictures, a prompt has {tokens:,} tokens, past the limit of {MAX_LENGTH:,}.")
    outputs = min(1, request.output_tokens) if serving.runner == "pooling" else request.output_tokens
    return request._replace(
        input_tokens=tokens, output_tokens=outputs, images=serving.images, image_tokens=serving.image_tokens
    )


def _from_file(path: str, serving: Serving) -> list[Request]:
    count = serving.num_prompts
    requests = read_requests(path, count, needs_times=serving.request_rate is None)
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
    starts = generator.permutation(np.arange(count) % serving.num_prefixes).tolist()
    return [
        Request(0.0, shared + own, output, (start,) if shared else (), shared)
        for own, output, start in zip(inputs.tolist(), outputs.tolist(), starts)
    ]


def _arrivals_us(count: int, rate: float, burstiness: float, generator: np.random.Generator) -> NDArray[np.float64]:
    """A gap goes before each. Gaps follow a gamma distribution, scaled so that their mean is that of the rate."""
    gaps = np.ones(count) if burstiness == math.inf else generator.gamma(burstiness, size=count) + 1e-300
    times = np.cumsum(gaps)
    return np.asarray(times / times[-1] * (count * 1e6 / rate))


def accepted(requests: list[Request], serving: Serving) -> list[Request]:
    """A server rejects those that are longer than its `max_model_len`, and a trace's failed ones have no lengths."""
    if not (requests := [request for request in requests if request.output_tokens]):
        raise OptionError(f"Every request that is taken from '{serving.requests}' is marked as failed.")
    most = serving.max_model_len or 2 * MAX_LENGTH
    most += serving.runner == "pooling"
    if kept := [request for request in requests if request.input_tokens + request.output_tokens <= most]:
        return kept
    shortest = min(request.input_tokens + request.output_tokens for request in requests)
    raise OptionError(
        f"The server would reject every request: the shortest has {shortest:,} tokens with its answer, and "
        f"--max-model-len is {most:,}."
    )
