"""A benchmark's requests and steps as Parquet. Columns are built from buffers, since steps may number millions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from npusim.results.parquet import tables_bytes
from npusim.serving.figures import first_token_parts_ms, positions, request_times_ms
from npusim.serving.server import Benchmark
from npusim.serving.steps import PARTS, StepSeries

_GROUP_CELLS = 250_000


def requests_parquet(benchmark: Benchmark) -> bytes:
    names = ("request", "replica", "input_tokens", "output_tokens", "cached_tokens", "preemptions")
    rows = [
        (each.index, each.replica, each.request.input_tokens, each.produced, each.cached_tokens, each.preemptions)
        for each in benchmark.sequences
    ]
    columns = dict(zip(names, np.array(rows).T))
    columns |= {f"{name}_ms": values for name, values in request_times_ms(benchmark).items()}
    columns |= {f"first_{name}_ms": values for name, values in first_token_parts_ms(benchmark).items()}
    later = [
        (each.recomputed_tokens, each.preempted_us, each.lost_us, each.handed_us, each.resumed_us)
        for each in benchmark.sequences
    ]
    recomputed, *times_us = np.array(later, dtype=float).T
    columns["recomputed_tokens"] = recomputed.astype(np.int64)
    columns |= {f"{name}_ms": us / 1000 for name, us in zip(("preempted", "lost", "handed", "resumed"), times_us)}
    return tables_bytes(iter([pyarrow.table({name: _numbers(values) for name, values in columns.items()})]))


def steps_parquet(benchmark: Benchmark, drafts: int) -> bytes:
    def groups() -> Iterator[dict[str, Any]]:
        group: list[StepSeries] = []
        first = cells = 0
        for steps in benchmark.history.steps:
            group.append(steps)
            cells += 10 * steps.count + len(steps.cost.batch.offsets)
            if cells > _GROUP_CELLS or steps is benchmark.history.steps[-1]:
                yield _step_columns(group, first, benchmark.replicas, 1 + drafts)
                first, cells, group = first + sum(each.count for each in group), 0, []

    return tables_bytes(map(pyarrow.table, groups()))


def _step_columns(
    group: Sequence[StepSeries], first: int, replicas: Sequence[tuple[str, int]], width: int
) -> dict[str, Any]:
    counts = np.array([each.count for each in group])
    later = positions(counts)

    def spread(values: Sequence[Any]) -> NDArray[Any]:
        return np.repeat(np.array(values), counts, axis=0)

    parts_us, growth_us = spread([each.cost.parts_us for each in group]), spread([each.growth_us for each in group])
    first_us, growing_us = spread([each.first_us for each in group]), growth_us.sum(1)
    start_us = spread([each.start_us for each in group]) + later * (first_us + (later - 1) / 2 * growing_us)
    parts_us = parts_us + later[:, None] * growth_us
    batches = [each.cost.batch for each in group]
    sizes = np.where(later, 0, spread([len(batch.offsets) + len(batch.chunks) for batch in batches]))
    decodes = [np.asarray(batch.offsets, np.int32) + (batch.progress + width) for batch in batches]
    chunks = [np.array(batch.chunks, np.int32).reshape(-1, 2) for batch in batches]
    new = [part for own, prompts in zip(decodes, chunks) for part in (np.full_like(own, width), prompts[:, 0])]
    lengths = [part for own, prompts in zip(decodes, chunks) for part in (own, prompts[:, 1])]
    return {
        "step": _numbers(first + np.arange(len(later))),
        "pool": _texts([replicas[each.replica][0] for each in group], counts),
        "replica": _numbers(spread([replicas[each.replica][1] for each in group])),
        "start_ms": _numbers(start_us / 1000),
        "duration_ms": _numbers((first_us + later * growing_us) / 1000),
        "mode": _texts([each.cost.mode for each in group], counts),
        "sequences": _numbers(spread([each.decoding + each.prefilling for each in group])),
        "prefill_tokens": _numbers(spread([each.prefill_tokens for each in group])),
        "decode_tokens": _numbers(spread([each.decoding * width for each in group])),
        "padded_tokens": _numbers(spread([each.cost.padded_tokens for each in group])),
        **{f"{part}_ms": _numbers(parts_us[:, at] / 1000) for at, part in enumerate(PARTS)},
        "waiting": _numbers(spread([each.waiting for each in group])),
        "kv_share": _numbers(spread([each.kv_share for each in group])),
        "query_lens": _lists(new, sizes),
        "kv_lens": _lists(lengths, sizes),
    }


def _numbers(values: NDArray[Any]) -> pyarrow.Array:
    """What is not a number is null."""
    buffers = [_validity(values == values), pyarrow.py_buffer(np.ascontiguousarray(values))]
    return pyarrow.Array.from_buffers(pyarrow.from_numpy_dtype(values.dtype), len(values), buffers)


def _texts(words: Sequence[str], counts: NDArray[Any]) -> pyarrow.Array:
    data = "".join(word * count for word, count in zip(words, counts.tolist())).encode("ascii")
    buffers = [None, _offsets(np.repeat([len(word) for word in words], counts)), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.string(), int(counts.sum()), buffers)


def _lists(parts: Sequence[NDArray[np.int32]], sizes: NDArray[Any]) -> pyarrow.Array:
    """A row of size 0 is null."""
    values = _numbers(np.concatenate(parts))
    buffers = [_validity(sizes > 0), _offsets(sizes)]
    return pyarrow.Array.from_buffers(pyarrow.list_(values.type), len(sizes), buffers, children=[values])


def _validity(valid: NDArray[np.bool_]) -> pyarrow.Buffer:
    return pyarrow.py_buffer(np.packbits(valid, bitorder="little"))


def _offsets(sizes: NDArray[Any]) -> pyarrow.Buffer:
    return pyarrow.py_buffer(np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32))
