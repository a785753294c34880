"""The loads that a search tries beside the user's own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from npusim.serving.load import MAX_OUTPUT_TOKENS, accepted, requests_of
from npusim.serving.options import Serving
from npusim.serving.request_files import Request

_LONGER = 10
_MOST_REQUESTS = 50_000
_LEAST_WAVES = 2


def longer_load(serving: Serving, requests: Sequence[Request]) -> list[Request]:
    """Ten times the requests at the same rate. Empty for a load without a rate, or one that is very long already."""
    most = min(_MOST_REQUESTS, MAX_OUTPUT_TOKENS // (2 * max(request.output_tokens for request in requests)))
    count = min(_LONGER * (serving.num_prompts or len(requests)), most)
    if not has_rate(serving) or count <= len(requests):
        return []
    if not serving.requests:
        return accepted(requests_of(replace(serving, num_prompts=count)), serving)
    rounds, period_us = range(count // len(requests)), requests[-1].arrival_us
    return [_repeated(request, number, period_us) for number in rounds for request in requests]


def longest_tokens(serving: Serving, requests: Sequence[Request]) -> int:
    """Of any request that the load may hold, with its answer."""
    if serving.requests:
        return max(request.input_tokens + request.output_tokens for request in requests)
    widest = 1 + serving.random_range_ratio
    prompt = serving.random_prefix_len + math.ceil(widest * serving.random_input_len)
    answer = 1 if serving.runner == "pooling" else math.ceil(widest * serving.random_output_len)
    return prompt + serving.images * serving.image_tokens + answer


def keywords_at(level: float, serving: Serving, count: int) -> dict[str, Any]:
    """The user's load of `count` requests, at so many users if it is a closed loop, or else at this rate."""
    if not is_closed(serving):
        return {"request_rate": level}
    users = int(level)
    return {"max_concurrency": users} | ({} if serving.requests else {"num_prompts": max(count, _LEAST_WAVES * users)})


def is_closed(serving: Serving) -> bool:
    return bool(serving.max_concurrency) and not has_rate(serving)


def has_rate(serving: Serving) -> bool:
    return (serving.request_rate or math.inf) < math.inf


def _repeated(request: Request, number: int, period_us: float) -> Request:
    """A later round of a file's requests shares no prompts with an earlier one."""
    prefix = tuple(hash((number, block)) for block in request.prefix) if number else request.prefix
    return request._replace(arrival_us=request.arrival_us + number * period_us, prefix=prefix)
