"""Serving runs as points for the batch executor."""

import math
from dataclasses import asdict
from typing import Any

from npusim.batch.points import Point, make_point, unpack_point
from npusim.batch.shipping import Parcel
from npusim.options.settings import OPTIONS, Settings
from npusim.serving.keywords import split_keywords
from npusim.serving.options import SERVING_OPTIONS, Serving

_OPTIONS = OPTIONS | SERVING_OPTIONS


def serving_point(model: str, settings: Settings, serving: Serving) -> Point:
    given = {name: value for name, value in asdict(serving).items() if value != SERVING_OPTIONS[name].default}
    as_json = {name: "inf" if value == math.inf else value for name, value in given.items()}
    return make_point(model, settings, as_json, _OPTIONS)


def unpack_keywords(point: Point, parcel: Parcel) -> tuple[str, dict[str, Any]]:
    return unpack_point(point, parcel, _OPTIONS)


def unpack_serving(point: Point, parcel: Parcel) -> tuple[str, Settings, Serving]:
    model, keywords = unpack_keywords(point, parcel)
    return model, *split_keywords(keywords)
