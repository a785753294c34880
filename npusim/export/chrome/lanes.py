"""Chrome trace events on named lanes, kept to what Perfetto accepts.

Perfetto drops slices that partly overlap on a lane and merges thread 0 into another. So times are whole nanoseconds,
every slice lasts at least one, no slice starts before its lane is free, and lanes count from 1.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from npusim.results.encoding import json_text

MAX_NAME_LENGTH = 200
_LANES_IN_A_GROUP = 100_000


class Lane(NamedTuple):
    process: str
    name: str
    order: int


class Slice(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    category: str
    args: dict[str, Any] | None = None


def nanoseconds(time_us: float) -> int:
    return round(time_us * 1000)


def spaced(slices: Sequence[Slice]) -> list[Slice]:
    """The slices of one lane, in the order given, nudged so that none overlaps the one before."""
    placed, free_ns = [], 0
    for item in slices:
        if item.start_ns < free_ns or item.end_ns <= item.start_ns:
            start_ns = max(item.start_ns, free_ns)
            item = item._replace(start_ns=start_ns, end_ns=max(item.end_ns, start_ns + 1))
        placed.append(item)
        free_ns = item.end_ns
    return placed


def merged(slices: Sequence[Slice], count: int) -> list[Slice]:
    """Every `count` neighbours as one slice."""
    groups = (slices[first : first + count] for first in range(0, len(slices), count))
    return [Slice(group[0].start_ns, group[-1].end_ns, f"{len(group)} slices", "merged") for group in groups]


def quoted(name: str) -> str:
    return json_text(name[:MAX_NAME_LENGTH])


def timed(start_ns: int, end_ns: int, name: str, category: str) -> str:
    """The part of a slice's event that is the same on every lane."""
    return (
        f'"ph":"X","ts":{start_ns / 1000},"dur":{(end_ns - start_ns) / 1000},"name":{quoted(name)},"cat":"{category}"'
    )


class Lanes:
    """Writes one rank's events as JSON text. A lone chip has a process for each of `groups`; a rank is one process."""

    def __init__(self, groups: Sequence[str], tids: Iterator[int], rank: tuple[int, str] | None = None) -> None:
        self._groups, self._tids = groups, defaultdict[Lane, int](tids.__next__)
        self._pids = {group: rank[0] if rank else pid for pid, group in enumerate(groups, start=1)}
        self._names = dict([rank] if rank else enumerate(groups, start=1))

    def place(self, lane: Lane) -> str:
        return f'"pid":{self._pids[lane.process]},"tid":{self._tids[lane]}'

    def lane_name(self, lane: Lane) -> Iterator[str]:
        place = self.place(lane)
        order = lane.order + (len(self._names) == 1) * self._groups.index(lane.process) * _LANES_IN_A_GROUP
        yield f'{{{place},"ph":"M","name":"thread_name","args":{{"name":{quoted(lane.name)}}}}}'
        yield f'{{{place},"ph":"M","name":"thread_sort_index","args":{{"sort_index":{order}}}}}'

    def process_names(self) -> Iterator[str]:
        for pid, process in self._names.items():
            yield f'{{"pid":{pid},"ph":"M","name":"process_name","args":{{"name":{quoted(process)}}}}}'
            yield f'{{"pid":{pid},"ph":"M","name":"process_sort_index","args":{{"sort_index":{pid}}}}}'

    def slices(self, lane: Lane, slices: Sequence[Slice], with_args: bool = True) -> Iterator[str]:
        yield from self.lane_name(lane)
        place = self.place(lane)
        for start_ns, end_ns, name, category, args in slices:
            tail = f',"args":{json_text(args)}' if args and with_args else ""
            yield f"{{{place},{timed(start_ns, end_ns, name, category)}{tail}}}"

    def counter(self, process: str, name: str, time_ns: int, series: str, value: float) -> str:
        pid = self._pids[process]
        return f'{{"pid":{pid},"ph":"C","ts":{time_ns / 1000},"name":"{name}","args":{{"{series}":{value}}}}}'


def trace_bytes(about: Mapping[str, Any], events: Iterable[str]) -> bytes:
    """Written event by event, so that a large trace is in memory only once."""
    file = io.BytesIO()
    file.write(f'{{"displayTimeUnit":"ms","otherData":{json_text(about)},"traceEvents":[\n'.encode())
    file.writelines(f"{comma}{event}".encode() for comma, event in zip(chain([""], repeat(",\n")), events))
    file.write(b"\n]}\n")
    return file.getvalue()


def arrow(number: int, name: str, source: tuple[str, int], target: tuple[str, int]) -> Iterator[str]:
    """Each end is a lane's place, and a time inside one of its slices."""
    for (place, time_ns), phase in ((source, '"s"'), (target, '"f","bp":"e"')):
        yield f'{{{place},"ph":{phase},"ts":{time_ns / 1000},"id":{number},"name":"{name}","cat":"{name}"}}'
