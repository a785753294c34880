"""Refit the engine `vllm-ascend` to a folder of measurements, which holds `serving.csv` and `configs/`.

    python -m npusim.calibration.engine.presets FOLDER [--score]

About a third of the benchmarks are set aside by a fixed rule. `--score` fits nothing, and gives the errors on those.
"""

import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npusim.calibration.engine.fit import USUAL, Measured, fit
from npusim.serving.deployment import Deployment
from npusim.serving.engine import Engine
from npusim.serving.engines import ENGINES, FOLDER
from npusim.serving.load import requests_of
from npusim.serving.options import split_keywords
from npusim.silicon.profiles.table import read_table

NAME = "vllm-ascend"
_SERVER = ("engine", "soc", "model", "quant", "chips", "tp", "dp", "ep", "pp", "graph_mode")
_LOAD = ("input_len", "output_len", "concurrency")
_CHIPS = {"A2": "Ascend910B2", "A3": "Ascend910_9382"}
_NOTED = {
    "max_num_batched_tokens": r"(?:token|prefill) budget (\d+)",
    "max_num_seqs": r"max_num_seqs (\d+)",
    "gpu_memory_utilization": r"memory share ([\d.]+\d)",
    "acceptance_length": r"([\d.]+) accepted",
}
_WEIGHTS = {"A": 1.0, "B, several chips": 0.6, "C, piecewise graphs": 0.3}
"""Other rows are of old releases, or of other engines with only mean lengths."""
_PIECEWISE = r"vllm-ascend (\(page of|0\.(1\d|2[012])\.)"
"""Before release 0.23, piecewise graphs were the default for decoding too."""


class Case(NamedTuple):
    group: str
    set_aside: bool
    measured: Measured


def read_cases(folder: Path) -> list[Case]:
    """A set-up is a server. Grade A has just two, so there it is a load, and is set aside for both."""
    benchmarks = defaultdict(list)
    table = read_table(folder / "serving.csv", ("metric",), lambda key: False, "It lists serving benchmarks.")
    for row in (dict(zip(table.header, record)) for record in table.records):
        benchmarks[tuple(row[key] for key in (*_SERVER, *_LOAD, "num_prompts", "request_rate", "note"))].append(row)
    cases = []
    for row, *others in benchmarks.values():
        group = row["grade"] + ", several chips" * (row["grade"] == "B" and row["chips"] != "1")
        group += ", piecewise graphs" * bool(group == "C" and re.match(_PIECEWISE, row["engine"]))
        set_up = ",".join(row[key] for key in (_LOAD if group == "A" else _SERVER))
        if group in _WEIGHTS:
            measured = _measured([row, *others], folder)._replace(weight=_WEIGHTS[group])
            cases.append(Case(group, zlib.crc32(set_up.encode()) % 3 == 0, measured))
    return cases


def errors_by_group(cases: Sequence[Case], engine: Engine) -> dict[str, list[float]]:
    """In percent."""
    errors: dict[str, list[float]] = defaultdict(list)
    for group, _, measured in cases:
        errors[group] += [100 * abs(own / measured.figures[key] - 1) for key, own in measured.predicted(engine).items()]
    return errors


def _measured(rows: Sequence[Mapping[str, str]], folder: Path) -> Measured:
    row, note = rows[0], rows[0]["note"]
    keywords: dict[str, Any] = {key: found[1] for key, pattern in _NOTED.items() if (found := re.search(pattern, note))}
    keywords |= {key: row[key] for key in ("tp", "pp", "dp", "num_prompts")}
    keywords |= {"soc": _CHIPS.get(row["soc"], row["soc"]), "ep": row["ep"] != "1", "engine": NAME}
    keywords |= {"random_input_len": row["input_len"], "random_output_len": row["output_len"]}
    keywords |= {"max_concurrency": row["concurrency"] or None, "request_rate": row["request_rate"] or None}
    keywords |= {"enforce_eager": row["graph_mode"] == "eager", "enable_chunked_prefill": "prefill off" not in note}
    keywords["params"] = {} if row["quant"] == "bf16" else {"quant": row["quant"]}
    if "forced expert balance" in note:
        keywords["params"]["expert_skew"] = 0
    if "one prefill step" in note:
        keywords["max_num_batched_tokens"] = int(row["input_len"]) * -(-int(row["num_prompts"]) // int(row["dp"]))
    if row["grade"] == "C":
        keywords["num_prompts"] = 2 * int(float(row["concurrency"]))  # further waves repeat these two
    if row["graph_mode"] == "unknown" and re.match(_PIECEWISE, row["engine"]):
        keywords["overrides"] = {"engine.graphs.decode": "piecewise"}
    if verified := re.search(r"(\d+) tokens verified", note):
        keywords["num_speculative_tokens"] = int(verified[1]) - 1
    if 0 < (drafts_accepted := float(keywords.get("acceptance_length", 0))) < 1:
        keywords = {"num_speculative_tokens": 1} | keywords | {"acceptance_length": 1 + drafts_accepted}
    deployment = Deployment.of(folder / "configs" / f"{row['model']}.json", *split_keywords(keywords))
    requests = requests_of(deployment.serving)
    name = " ".join(row[key] for key in (*_SERVER, *_LOAD))
    return Measured(name, deployment.for_load(requests), requests, {_figure(own): float(own["value"]) for own in rows})


def _figure(row: Mapping[str, str]) -> str:
    """The key of its metric. A fixed batch ends as one, and its step is a prefill if it writes one token."""
    if row["metric"] == "output_tokens_per_s":
        return "output_throughput"
    if row["metric"] in ("e2e_ms", "step_ms") and row["kind"] == "latency":
        return "mean_tpot_ms" if row["metric"] == "step_ms" and row["output_len"] != "1" else "duration_ms"
    return f"{row['statistic']}_{row['metric'].replace('e2e_', 'e2el_')}"


def main(folder: str, *flags: str) -> None:
    engine, scoring = ENGINES.load(NAME), "--score" in flags
    cases = [case for case in read_cases(Path(folder)) if case.set_aside == scoring]
    if not scoring:
        engine = fit([case.measured for case in cases], ENGINES.overridden(engine, USUAL)).engine
        heading = "vLLM with its Ascend plug-in, as recent releases start by default.\n"
        heading += f"Fitted: the two spreads, [host] and [checked], by {__spec__.name}."
        (FOLDER / f"{NAME}.toml").write_text(ENGINES.text(engine, heading), encoding="utf-8")
    for group, errors in errors_by_group(cases, engine).items():
        median, p90 = np.percentile(errors, (50, 90))
        print(
            f"{'Aside' if scoring else 'Fit'}, grade {group}: {len(errors)} rows, median {median:.1f}%, p90 {p90:.1f}%"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
