"""The files beside a profile that say what its `hcom_*` rows moved, and among how many ranks."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import FileError
from compiler.files import read_json
from compiler.ir.ranks import MAX_CHIPS
from npusim.silicon.profiles.rows import Profile

FILE, MATRIX_FILE, METADATA_FILE = "communication.json", "communication_matrix.json", "profiler_metadata.json"
SIZE, BANDWIDTHS, MEGABYTE = "Transit Size(MB)", "Communication Bandwidth Info", 1e6
TRANSIT_BYTES, PEERS, WORLD_SIZE = "transit_bytes", "peers", "world_size"
"""The attributes that a row gains."""
_PARTS_OF_SDMA = ("HCCS", "PCIE", "SIO")
_DAMAGED = (AttributeError, TypeError, ValueError, OverflowError)


class _Transit(NamedTuple):
    """One run of a collective."""

    nbytes: float
    group_id: str


def with_communication(profile: Profile) -> Profile:
    """Only amounts are read, and no time. Rows of one name are matched with the file's steps in order."""
    folder, rows = Path(profile.table.path).expanduser().parent, list(profile.rows)
    positions = [index for index, row in enumerate(rows) if row.type.lower().startswith("hcom")]
    if not positions:
        return profile
    transits = _transits(folder / FILE) if (folder / FILE).is_file() else {}
    sizes = _group_sizes(folder)
    groups = _groups(folder / MATRIX_FILE, sizes) if (folder / MATRIX_FILE).is_file() else {}
    for index in positions:
        known: dict[str, Any] = {WORLD_SIZE: sizes[0]} if len(sizes) == 1 else {}
        if runs := transits.get(profile.names[index].lower()):
            transit = runs.pop(0) if runs[1:] else runs[0]
            known[TRANSIT_BYTES] = transit.nbytes
            if transit.group_id in groups:
                known[PEERS] = groups[transit.group_id]
        rows[index] = replace(rows[index], attributes_json=json.dumps(known | rows[index].attributes, sort_keys=True))
    return replace(profile, rows=rows)


def _transits(path: Path) -> dict[str, list[_Transit]]:
    found = defaultdict(list)
    try:
        for name, operation in _operations(read_json(path)):
            if not (links := operation.get(BANDWIDTHS)):
                continue
            sizes = defaultdict(float, {link.upper(): float(own.get(SIZE) or 0) for link, own in links.items()})
            near = sizes["SDMA"] or sum(sizes[part] for part in _PARTS_OF_SDMA)
            if not 0 <= (nbytes := MEGABYTE * (near + sizes["RDMA"] + sizes["UB"])) < math.inf:
                raise ValueError
            row_name, _, group_id = name.partition("@")
            found[row_name.lower()].append(_Transit(nbytes, group_id))
    except _DAMAGED:
        raise _not_the_profilers(path, f"each step's collectives with their '{SIZE}'") from None
    return found


def _groups(path: Path, sizes: Sequence[int]) -> dict[str, list[int]]:
    """By id, the ranks at the ends of the links that each group's collectives used, such as "0-4"."""
    ends: dict[str, set[int]] = defaultdict(set)
    try:
        for name, links in _operations(read_json(path)):
            ranks = (int(rank) for link in links.keys() for rank in link.split("-"))  # noqa: SIM118
            ends[name.partition("@")[2]].update(rank for rank in ranks if rank < MAX_CHIPS)  # others stand for none
    except _DAMAGED:
        raise _not_the_profilers(path, "the links that each step's collectives used") from None
    return {group_id: _whole_group(sorted(ranks), sizes) for group_id, ranks in ends.items() if len(ranks) > 1}


def _whole_group(ranks: list[int], sizes: Sequence[int]) -> list[int]:
    """On a ring, or in halving and doubling, a rank has links to only some of its evenly spaced group."""
    stride = math.gcd(*(rank - ranks[0] for rank in ranks))
    least = (ranks[-1] - ranks[0]) // stride + 1
    if least == len(ranks) and (not sizes or least in sizes or least == 2):
        return ranks
    size = min((size for size in sizes if size >= least), default=2 ** math.ceil(math.log2(least)))
    first = ranks[0] - (ranks[0] // stride % size) * stride
    return list(range(first, first + size * stride, stride))


def _not_the_profilers(path: Path, content: str) -> FileError:
    return FileError(
        f"'{path}' is not the profiler's {path.name}, which lists {content}. Export it again, or move it away."
    )


def _operations(steps: Any) -> Iterator[tuple[str, Any]]:
    for step in steps.values():
        for kind in (step.get("collective") or {}, step.get("p2p") or {}, step):
            for name, operation in kind.items():
                if name not in ("collective", "p2p"):
                    yield name, operation


def _group_sizes(folder: Path) -> list[int]:
    """The sizes that the job's groups can have: that of each axis of parallelism, and of the whole job."""
    for place in (folder, folder.absolute().parent):
        for path in (*place.glob(METADATA_FILE), *sorted(place.glob("profiler_info*.json"))):
            try:
                document = read_json(path)
                job = document.get("distributed_args") or document["distributed_info"]
                stated = [size for key, size in job.items() if key.endswith(("parallel_size", "world_size"))]
            except (FileError, LookupError, *_DAMAGED):
                continue
            if sizes := sorted({size for size in stated if isinstance(size, int) and size > 1}):
                return sizes
    return []
