"""What a run's headline must say beside its time, for the command line and the report alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from npusim.results.units import duration

Line = tuple[str, str, str]
"""A label, a headline and the rest."""


def range_basis(summary: Mapping[str, Any]) -> str:
    if summary["image_tokens"]:
        return "by judgement: no model with a vision tower was measured"
    if summary["stages"]:
        return "from only a few measured jobs, of four diffusion models"
    return "four times in five" if summary["validated_share"] >= 0.5 else "but most of this work is of unmeasured kinds"


def scope_lines(summary: Mapping[str, Any]) -> Iterator[Line]:
    if summary["uncounted"]:
        yield "Not counted", ", ".join(summary["uncounted"]), ": its config is absent, or npusim cannot build it"
    if summary["image_tokens"]:
        yield "Pictures", f"{summary['image_tokens']:,} tokens", " in each sequence, beside its text"


def doubt_lines(summary: Mapping[str, Any], chip: Mapping[str, Any]) -> Iterator[Line]:
    if summary["unsliced_us"]:
        yield "Unsliced", f"about {duration(summary['unsliced_us'])}", ", if CANN does not slice the batch for L2"
    if keys := summary["inherited"]:
        values = ", ".join(f"{key}={chip['timing'][key.removeprefix('timing.')]:g}" for key in keys)
        yield "Inherited", values, ": fitted to the unchanged chip, and limiting here"
