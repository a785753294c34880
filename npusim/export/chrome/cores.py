"""A lane for each pipe of each core."""

from collections import defaultdict
from collections.abc import Iterator

from compiler.ir.program import Pipe
from npusim.export.chrome.lanes import Lane, Lanes, nanoseconds, timed
from npusim.results.record import Record
from npusim.results.schema import PIPE_COLUMNS

PROCESSES = {"cube": "AI Cores", "vector": "Vector cores"}
_PIPE_NAMES = {
    Pipe.SCALAR: "Scalar",
    Pipe.VECTOR_SCALAR: "Scalar",
    Pipe.MTE2: "MTE2",
    Pipe.VECTOR_MTE2: "MTE2",
    Pipe.MTE1: "MTE1",
    Pipe.CUBE: "Cube",
    Pipe.FIXPIPE: "FixPipe",
    Pipe.VECTOR: "Vector",
    Pipe.MTE3: "MTE3",
}
_ORDER = list(dict.fromkeys(_PIPE_NAMES.values()))

_Span = tuple[int, int, str, str, str]  # start, end, name, category, and the four as the text of an event


def pipe_events(result: Record, lanes: Lanes, *, every_core: bool, detail: bool) -> Iterator[str]:
    """Instructions where they were recorded. Elsewhere one slice a kernel, as long as the pipe was busy in it."""
    spans: dict[tuple[str, int, str], list[_Span]] = defaultdict(list)
    detailed = set()
    for step in result.rows("instructions") if detail else ():
        detailed.add((step["task"], step["core_kind"], step["core_id"]))
        if every_core or step["core_id"] == 0:
            span = _span(step["start_us"], step["end_us"], step["label"], "instruction")
            spans[step["core_kind"], step["core_id"], _PIPE_NAMES[Pipe(step["pipe"])]].append(span)
    names = {row["task"]: row["name"] for row in result.rows("kernels")}
    for row in result.rows("pipes"):
        task, kind, start_us = row["task"], row["core_kind"], row["start_us"]
        cores = [core for core in row["core_ids"] if (every_core or core == 0) and (task, kind, core) not in detailed]
        for pipe, column in PIPE_COLUMNS.items():
            if cores and row[column]:
                span = _span(start_us, min(row["end_us"], start_us + row[column]), names[task], "busy")
                for core in cores:
                    spans[kind, core, _PIPE_NAMES[pipe]].append(span)
    latest: dict[str, tuple[list[_Span], list[str]]] = {}
    for kind, core, name in sorted(spans, key=lambda key: (key[0], key[1], _ORDER.index(key[2]))):
        label = "AIC" if kind == "cube" else "AIV"
        lane = Lane(PROCESSES[kind], f"{label} {core:02} {name}", core * len(_ORDER) + _ORDER.index(name))
        yield from lanes.lane_name(lane)
        if (own := spans[kind, core, name]) != latest.get(name, ([], []))[0]:  # neighbouring cores mostly agree
            latest[name] = own, _texts(own)
        texts = latest[name][1]
        opening = f"{{{lanes.place(lane)},"
        yield opening + f"}},\n{opening}".join(texts) + "}"  # a lane at a time: these are most of a trace's events


def _texts(spans: list[_Span]) -> list[str]:
    texts, free_ns = [], 0
    for start_ns, end_ns, title, category, text in sorted(spans):
        if start_ns < free_ns:  # transfers on one pipe overlap by their latency
            end_ns = max(end_ns, free_ns + 1)
            text = timed(free_ns, end_ns, title, category)
        free_ns = end_ns
        texts.append(text)
    return texts


def summary_slice_count(result: Record) -> int:
    columns = PIPE_COLUMNS.values()
    return sum(len(row["core_ids"]) * sum(1 for column in columns if row[column]) for row in result.rows("pipes"))


def _span(start_us: float, end_us: float, name: str, category: str) -> _Span:
    start_ns = nanoseconds(start_us)
    end_ns = max(nanoseconds(end_us), start_ns + 1)
    return start_ns, end_ns, name, category, timed(start_ns, end_ns, name, category)
