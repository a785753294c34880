"""Where two outcomes of one command differ."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

_BOOKKEEPING = {"npusim_version", "format_version", "files", "digests", "seal"}
_ROUNDING = 1e-9


class Difference(NamedTuple):
    place: str
    before: Any
    after: Any


def differences(before: Any, after: Any, place: str = "") -> Iterator[Difference]:
    """A key that only `after` has is an addition, and no difference. A list gives its first difference alone."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before:
            if key not in _BOOKKEEPING:
                yield from differences(before[key], after.get(key, "(absent)"), f"{place}/{key}")
    elif isinstance(before, list) and isinstance(after, list):
        if len(before) != len(after):
            yield Difference(f"{place} (length)", len(before), len(after))
        elif before != after:
            for index, (old, new) in enumerate(zip(before, after)):
                if first := next(differences(old, new, f"{place}[{index}]"), None):
                    yield first
                    return
    elif isinstance(before, float) and isinstance(after, float):
        both_nan = math.isnan(before) and math.isnan(after)
        if not both_nan and not math.isclose(before, after, rel_tol=_ROUNDING, abs_tol=_ROUNDING):
            yield Difference(place, before, after)
    elif before != after:
        yield Difference(place, before, after)
