"""A sweep whose points are training steps."""

from typing import Any

from npusim.batch.points import Point
from npusim.batch.shipping import Parcel
from npusim.options.settings import Settings
from npusim.results.schema import Row
from npusim.studies.sweeps.running import Study
from npusim.training.framework import PREFIX, without_costs
from npusim.training.options import NAMES
from npusim.training.points import split_keywords, trained, training_point
from npusim.training.summary import FIGURES


def is_training_key(key: str) -> bool:
    return key in NAMES or key.startswith(PREFIX)


def training_study(keywords: dict[str, Any]) -> tuple[Settings, Study]:
    """From the keywords of `train`."""
    given, own, warnings = split_keywords(keywords)
    hardware, costs = without_costs(given)

    def point(model: str, settings: Settings, varied: Row) -> Point:
        overrides = {**settings.overrides, **costs} | {key: varied[key] for key in varied if key.startswith(PREFIX)}
        flags = {NAMES[key]: None if value == "none" else value for key, value in varied.items() if key in NAMES}
        return training_point(model, settings.changed(overrides=overrides), own | flags)

    shown = ("mfu", "peak_memory_bytes", "bound")
    return hardware, Study(point, _figures, FIGURES, own | costs, "step_ms", shown, warnings)


def _figures(point: Point, parcel: Parcel) -> tuple[dict[str, Any], None]:
    result = trained(point, parcel)
    return {**result.summary, "warnings": result.warnings}, None
