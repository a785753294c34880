"""Serving runs as points for the batch executor."""

import os
from dataclasses import asdict, replace
from typing import Any

from npusim.batch.points import Point, make_point, unpack_point
from npusim.batch.shipping import Parcel, file_digest
from npusim.encoding import plain
from npusim.serving.api import serve_with
from npusim.serving.engine import engine_file
from npusim.serving.options import Serving
from npusim.settings import Settings


def serving_point(model: str, settings: Settings, serving: Serving) -> Point:
    point = make_point(model, settings)
    files = {"requests": serving.requests, "engine": engine_file(serving.engine)}
    files = {name: os.path.abspath(os.path.expanduser(path)) for name, path in files.items() if path}
    point["files"] |= files
    point["digests"] += [file_digest(path) for path in files.values()]
    rate = {"request_rate": serving.request_rate and str(serving.request_rate), "burstiness": str(serving.burstiness)}
    return point | {"serving": plain(asdict(serving) | rate)}  # as text, since JSON has no infinity


def unpack_serving(point: Point, parcel: Parcel) -> tuple[str, Settings, Serving]:
    files, values = dict(point["files"]), point["serving"]
    own = {name: parcel.path(files.pop(name)) for name in ("requests", "engine") if name in files}
    rate = {name: values[name] and float(values[name]) for name in ("request_rate", "burstiness")}
    return *unpack_point(point | {"files": files}, parcel), replace(Serving(**values | rate), **own)


def serving_figures(point: Point, parcel: Parcel) -> tuple[dict[str, Any], dict[str, bytes]]:
    result = serve_with(*unpack_serving(point, parcel))
    return result.summary | {"warnings": result.warnings}, {}
