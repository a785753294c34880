"""A sweep whose points are serving runs."""

from typing import Any

from npusim.batch.points import Point
from npusim.batch.shipping import Parcel
from npusim.options.settings import Settings
from npusim.results.schema import Row
from npusim.serving.api import serve_with
from npusim.serving.keywords import split_keywords
from npusim.serving.options import ENGINE_PREFIX, is_serving_key
from npusim.serving.points import serving_point, unpack_serving
from npusim.serving.summary import FIGURES
from npusim.studies.sweeps.running import Study

TRADED = ("output_throughput_per_chip", "output_throughput_per_user")


def serving_study(keywords: dict[str, Any]) -> tuple[Settings, Study]:
    """From the keywords of `serve`."""
    settings, serving = split_keywords(keywords)
    own = {name: getattr(serving, name, value) for name, value in keywords.items() if is_serving_key(name)}

    def point(model: str, settings: Settings, varied: Row) -> Point:
        overrides = {ENGINE_PREFIX + key: value for key, value in serving.engine_overrides.items()}
        overrides |= {key: value for key, value in varied.items() if key.startswith(ENGINE_PREFIX)}
        flags = {
            key: None if value == "none" else value
            for key, value in varied.items()
            if is_serving_key(key) and key not in overrides
        }
        keywords = settings.keywords | own | flags | {"overrides": {**settings.overrides, **overrides}}
        return serving_point(model, *split_keywords(keywords))

    shown = ("mean_ttft_ms", "output_throughput", "overloaded")
    return settings, Study(point, _figures, FIGURES, own, "mean_tpot_ms", shown)


def _figures(point: Point, parcel: Parcel) -> tuple[dict[str, Any], None]:
    result = serve_with(*unpack_serving(point, parcel))
    return result.summary | {"warnings": result.warnings}, None
