"""Calls that need no converter, because the device does nothing for them when the program runs."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from compiler.frontends.torch.program import Call, Program, Value

_RANDOM = re.compile("rand|bernoulli|binomial|multinomial|normal|poisson|dropout|gamma|dirichlet|rrelu|exponential")


def idle_calls(program: Program, written: Collection[Value]) -> set[int]:
    """The ids of ATen calls that give no tensor, or whose inputs are all constant. `written` weights are not."""
    constant = {value for value in program.weights if value not in written}
    idle: set[int] = set()
    for call in program.calls:
        given = set(_values([call.arguments, list(call.keywords.values())]))
        results = list(_values(call.result))
        if call.mutates:
            constant -= given
        elif _is_pure(call) and not any(value.dtype for value in results):
            idle.add(id(call))
        elif _is_pure(call) and given <= constant and all(map(_has_fixed_shape, results)):
            idle.add(id(call))
            constant.update(results)
    return idle


def _is_pure(call: Call) -> bool:
    return call.target.startswith("aten.") and not _RANDOM.search(call.target)


def _has_fixed_shape(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.sizes)


def _values(item: Any) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, list | tuple):
        for own in item:
            yield from _values(own)
