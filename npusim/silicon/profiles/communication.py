"""The files beside a profile that say what its `hcom_*` rows moved, and among how many ranks."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler.errors import FileError
from compiler.files import read_json
from npusim.silicon.profiles.rows import Profile

FILE = "communication.json"
SIZE, BANDWIDTHS, MEGABYTE = "Transit Size(MB)", "Communication Bandwidth Info", 1e6
TRANSIT_BYTES, WORLD_SIZE = "transit_bytes", "world_size"
"""The attributes that a row gains."""
_PARTS_OF_SDMA = ("HCCS", "PCIE", "SIO")


def with_communication(profile: Profile) -> Profile:
    """Only amounts are read, and no time. Rows of one name are matched with the file's steps in order."""
    folder, rows = Path(profile.table.path).parent, list(profile.rows)
    positions = [index for index, row in enumerate(rows) if row.type.lower().startswith("hcom")]
    if not positions:
        return profile
    transits = _transits(folder / FILE) if (folder / FILE).is_file() else {}
    world = {WORLD_SIZE: size} if (size := _world_size(folder)) else {}
    for index in positions:
        sizes = transits.get(profile.names[index].lower(), [])
        known = {TRANSIT_BYTES: sizes.pop(0) if sizes[1:] else sizes[0]} if sizes else {}
        attributes = world | known | rows[index].attributes
        rows[index] = replace(rows[index], attributes_json=json.dumps(attributes, sort_keys=True))
    return replace(profile, rows=rows)


def _transits(path: Path) -> dict[str, list[float]]:
    found = defaultdict(list)
    try:
        for name, links in _operations(read_json(path)):
            sizes = defaultdict(float, {link.upper(): float(own.get(SIZE) or 0) for link, own in links.items()})
            near = sizes["SDMA"] or sum(sizes[part] for part in _PARTS_OF_SDMA)
            if not 0 <= (nbytes := MEGABYTE * (near + sizes["RDMA"] + sizes["UB"])) < math.inf:
                raise ValueError
            found[name.partition("@")[0].lower()].append(nbytes)
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise FileError(
            f"'{path}' is not the profiler's {FILE}, which lists each step's collectives with their '{SIZE}'. "
            "Export it again, or move it away."
        ) from None
    return found


def _operations(steps: Any) -> Iterator[tuple[str, Any]]:
    for step in steps.values():
        for kind in (step.get("collective") or {}, step.get("p2p") or {}, step):
            for name, operation in kind.items():
                if name not in ("collective", "p2p") and operation.get(BANDWIDTHS):
                    yield name, operation[BANDWIDTHS]


def _world_size(folder: Path) -> int | None:
    for path in sorted(
        file for place in (folder, folder.absolute().parent) for file in place.glob("profiler_info*.json")
    ):
        try:
            size = read_json(path)["distributed_info"]["world_size"]
        except (FileError, LookupError, TypeError):
            continue
        if isinstance(size, int) and size > 1:
            return size
    return None
