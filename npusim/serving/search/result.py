"""`capacity`, and its answer as a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from compiler.declared import checked, options_of
from compiler.errors import FileError, OptionError
from compiler.files import PathLike
from compiler.target import Chip
from npusim.batch.schedule import Pool
from npusim.results.folders import Folder, check_writable
from npusim.results.schema import Columns, Row
from npusim.serving.commands import launch_line
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.launch.resolving import resolved
from npusim.serving.load import accepted, requests_of
from npusim.serving.points import serving_point
from npusim.serving.search.limits import Limits
from npusim.serving.search.search import Findings, layout_of, search
from npusim.serving.search.trials import NOT_TRIED, TOO_SLOW
from npusim.serving.summary import FIGURES

PLOT_FILE = "capacity.png"
COLUMNS: Columns = {
    **FIGURES,
    "ttft_ms": float,
    "tpot_ms": float,
    "meets": bool,
    "misses": list[str],
    "warnings": list[str],
}


@dataclass(frozen=True, repr=False)
class Capacity:
    """`best` is the candidate with the fewest chips that meets the limits, or None. `launch` starts it under vLLM."""

    model: str
    soc: str
    limits: dict[str, Any]
    best: Row | None
    verdict: str
    launch: str | None
    candidates: list[Row]
    pruned: list[Row]
    warnings: list[str]

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def save(self, folder: PathLike) -> Path:
        from npusim.results.parquet import parquet_bytes
        from npusim.serving.search.plot import plot_png

        files = {"candidates.parquet": parquet_bytes(self.candidates, COLUMNS)}
        if any(row["output_throughput_per_user"] for row in self.candidates):
            files[PLOT_FILE] = plot_png(f"{self.model} on {self.soc}", self.candidates, self.best, self.limits)
        return Folder("capacity", vars(self), files).save(folder)

    @staticmethod
    def load(folder: PathLike) -> Capacity:
        record = Folder.open(folder, "capacity").record
        if missing := [field.name for field in fields(Capacity) if field.name not in record]:
            raise FileError(f"'{Path(folder, 'capacity.json')}' lacks '{missing[0]}'. Run `npusim capacity` again.")
        return Capacity(**{field.name: record[field.name] for field in fields(Capacity)})

    def __repr__(self) -> str:
        return f"<Capacity: {self.model} on {self.soc}. {self.verdict}>"


def capacity(
    model: PathLike = "",
    soc: PathLike | Chip | None = None,
    *,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    workers: int | None = 0,
    scheduler: str | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Capacity:
    """Find the fewest chips that serve a load within limits on the mean TTFT and TPOT, or on a `percentile` of them.

    `options` are those of `npusim capacity`; a size or a batch limit among them is kept, and not searched. It works in
    this process, unless `workers` asks for others, None being one a core. With `out`, the answer is also saved.
    """
    asked = {name: options.pop(name) for name in options_of(Limits) if name in options}
    limits = checked(Limits, asked | {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms})
    model, keywords = resolved(model, {"soc": soc, **options})
    settings, serving = split_keywords(keywords)
    if serving.prefill or serving.replicas > 1:
        raise OptionError(
            "capacity searches one pool of chips. Try a prefill pool or replicas with serve, or with sweep."
        )
    if out:
        check_writable(out, "capacity")
    sent = requests_of(serving)
    requests = accepted(sent, serving)
    if rejected := sum(bool(request.output_tokens) for request in sent) - len(requests):
        raise OptionError(f"Any server would reject {rejected:,} of the requests. Raise --max-model-len.")
    deployment = Deployment.of(model, settings, serving).for_load(requests)
    found = search(
        deployment, requests, limits, serving_point(os.fspath(model), settings, serving), Pool(workers, scheduler)
    )
    best = found.candidates[0] if found.candidates and found.candidates[0]["meets"] else None
    launch, warnings = None, list(best["warnings"] if best else deployment.decoder.warnings)
    if best:
        batch = {name: best[name] for name in ("max_num_seqs", "max_num_batched_tokens")}
        launch = launch_line(model, deployment.changed(layout_of(best), **batch))
    if skipped := sum(row["by"] == NOT_TRIED and not (best and row["chips"] == best["chips"]) for row in found.pruned):
        fewer = " with fewer chips" if best else ""
        warnings.append(
            f"{skipped:,} layouts{fewer} that the cost model ranks lower were not simulated. Raise --max-layouts."
        )
    name, chip = deployment.decoder.name, deployment.chip.name
    answer = Capacity(name, chip, asdict(limits), best, _verdict(found, limits), launch, *found, warnings)
    if out:
        answer.save(out)
    return answer


def _verdict(found: Findings, limits: Limits) -> str:
    if not found.candidates:
        if slow := [row for row in found.pruned if row["by"] == TOO_SLOW]:
            return (
                f"Nothing up to {limits.max_chips} chips meets the limits. On {_named(slow[-1])}, {slow[-1]['reason']}."
            )
        return f"Nothing fits in {limits.max_chips} chips. {found.pruned[-1]['reason']}"
    if (first := found.candidates[0])["meets"]:
        return f"{_named(first)} {'meets' if first['chips'] == 1 else 'meet'} the limits."
    sentences = [f"Nothing up to {limits.max_chips} chips meets the limits."]
    for metric, limit in limits.given.items():
        if (row := min(found.candidates, key=lambda row: row[f"{metric}_ms"]))[f"{metric}_ms"] > limit:
            sentences.append(
                f"{metric.upper()} fails: the best {limits.statistic} found is {row[f'{metric}_ms']:,.1f} ms, "
                f"on {_named(row)}, against a limit of {limit:,g} ms."
            )
    if len(sentences) == 1:
        sentences.append(
            f"Each can be met, but not both: the nearest is {_named(first)}, with a TTFT of {first['ttft_ms']:,.1f} ms "
            f"and a TPOT of {first['tpot_ms']:,.1f} ms."
        )
    return " ".join(sentences)


def _named(row: Mapping[str, Any]) -> str:
    return "1 chip" if row["chips"] == 1 else f"{row['chips']} chips ({layout_of(dict(row))})"
