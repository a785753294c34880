"""Serving runs as points for the batch executor."""

import os
from dataclasses import asdict
from typing import Any

from npusim.batch.points import Point, make_point, unpack_point
from npusim.batch.shipping import Parcel, file_digest
from npusim.options.settings import Settings, names_of
from npusim.results.encoding import plain
from npusim.results.schema import Row
from npusim.serving.api import serve_with
from npusim.serving.engines import ENGINES
from npusim.serving.options import ENGINE_PREFIX, Serving, is_serving_key, split_keywords
from npusim.serving.summary import FIGURES
from npusim.studies.sweeps.running import Study

TRADED = ("output_throughput_per_chip", "output_throughput_per_user")


def serving_point(model: str, settings: Settings, serving: Serving) -> Point:
    point = make_point(model, settings)
    named = {"requests": serving.requests, "engine": serving.engine if ENGINES.is_file(serving.engine) else None}
    files = {name: os.path.abspath(os.path.expanduser(path)) for name, path in named.items() if path}
    point["files"] |= files
    point["digests"] += [file_digest(path) for path in files.values()]
    rate = {"request_rate": serving.request_rate and str(serving.request_rate), "burstiness": str(serving.burstiness)}
    return point | {"serving": plain(asdict(serving) | rate)}  # as text, since JSON has no infinity


def unpack_serving(point: Point, parcel: Parcel) -> tuple[str, Settings, Serving]:
    files, values = dict(point["files"]), point["serving"]
    own = {name: parcel.path(files.pop(name)) for name in ("requests", "engine") if name in files}
    rate = {name: values[name] and float(values[name]) for name in ("request_rate", "burstiness")}
    return *unpack_point(point | {"files": files}, parcel), Serving(**values | rate | own)


def serving_study(keywords: dict[str, Any]) -> tuple[Settings, Study]:
    """A sweep over serving runs, from the keywords of `serve`."""
    settings, serving = split_keywords(keywords)
    own = {name: value for name, value in keywords.items() if is_serving_key(name)}

    def point(model: str, settings: Settings, varied: Row) -> Point:
        overrides = {ENGINE_PREFIX + key: value for key, value in serving.engine_overrides.items()}
        overrides |= {key: value for key, value in varied.items() if key.startswith(ENGINE_PREFIX)}
        flags = {key: None if value == "none" else value for key, value in varied.items() if key in names_of(Serving)}
        return serving_point(
            model, *split_keywords(settings.keywords | own | flags | {"overrides": {**settings.overrides, **overrides}})
        )

    return settings, Study(
        point, _figures, FIGURES, own, "mean_tpot_ms", ("mean_ttft_ms", "output_throughput", "overloaded")
    )


def _figures(point: Point, parcel: Parcel) -> tuple[dict[str, Any], None]:
    result = serve_with(*unpack_serving(point, parcel))
    return result.summary | {"warnings": result.warnings}, None
