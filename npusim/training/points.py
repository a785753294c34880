"""Training steps as points for the batch executor."""

from collections.abc import Mapping
from typing import Any

from npusim.batch.points import Point, make_point, unpack_point
from npusim.batch.shipping import Parcel
from npusim.options.settings import OPTIONS, Settings
from npusim.training.api import train
from npusim.training.flags import request_of
from npusim.training.framework import without_costs
from npusim.training.options import OF_SETTINGS, TRAINING_OPTIONS
from npusim.training.result import TrainingResult

_OPTIONS = OPTIONS | TRAINING_OPTIONS


def split_keywords(keywords: Mapping[str, Any]) -> tuple[Settings, dict[str, Any], list[str]]:
    """The settings, the other keywords with their scripts read, and what to warn of."""
    request = request_of(keywords)
    settings = Settings.of(**{name: value for name, value in request.keywords.items() if name in OF_SETTINGS})
    own = {name: value for name, value in request.keywords.items() if name not in OF_SETTINGS}
    return settings, own | request.sizes, request.warnings


def training_point(model: str, settings: Settings, keywords: Mapping[str, Any]) -> Point:
    hardware, costs = without_costs(settings)
    point = make_point(model, hardware, keywords, _OPTIONS)
    point["keywords"]["overrides"] = point["keywords"].get("overrides", {}) | costs
    return point


def trained(point: Point, parcel: Parcel) -> TrainingResult:
    model, keywords = unpack_point(point, parcel, _OPTIONS)
    return train(model, **keywords)
