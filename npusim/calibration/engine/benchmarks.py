"""Published benchmarks, from a folder that holds `serving.csv`, `serving-2.csv` and `configs/`."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npusim.calibration.engine.fit import Measured
from npusim.options.settings import setting_name
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.launch.flags import is_flag
from npusim.serving.load import requests_of
from npusim.silicon.profiles.table import read_table

SET_ASIDE = ("MiniMax-M2.5", "GLM-5")
"""The models of `serving-2.csv` that are only ever scored."""
_SERVER = ("engine", "soc", "model", "quant", "chips", "tp", "dp", "ep", "pp", "graph_mode")
_LOAD = ("input_len", "output_len", "concurrency")
_CHIPS = {"A2": "Ascend910B2", "A3": "Ascend910_9382"}
_NOTED = {
    "max_num_batched_tokens": r"(?:token budget|prefill budget|prefill chunk) (\d+)",
    "max_num_seqs": r"max_num_seqs (\d+)",
    "gpu_memory_utilization": r"memory share ([\d.]+\d)",
    "acceptance_length": r"([\d.]+) accepted",
}
_FURTHER_LOAD = r"TPOT (\d+) ms with (\d+) requests in flight"
_WEIGHTS = {"A": 1.0, "B": 0.6, "C": 0.3}
_PIECEWISE = r"vllm-ascend (\(page of Feb|0\.2[012]\.)"
"""Before release 0.23, piecewise graphs were the default for decoding too."""
_TOO_OLD = "vllm-ascend 0.9"
"""It had another scheduler, and no graphs that worked."""


class Case(NamedTuple):
    engine: str | None
    """The built-in engine that it was measured with, if any."""
    model: str
    grade: str
    measured: Measured


def read_cases(folder: Path, set_aside: bool = False) -> list[Case]:
    """Those that may be fitted, or those that are set aside."""
    cases = []
    for rows in _grouped(folder / "serving-2.csv", ("model", "flags")):
        if (rows[0]["model"] in SET_ASIDE) == set_aside:
            figures = {row["key"]: float(row["measured"]) for row in rows}
            cases.append(_case(rows[0], _keywords_of_flags(rows[0]["flags"]), figures, folder))
    keys = (*_SERVER, *_LOAD, "num_prompts", "request_rate", "note")
    for rows in () if set_aside else _grouped(folder / "serving.csv", keys):
        if _engine_of(rows[0]):
            figures = {_figure(row): float(row["value"]) for row in rows}
            cases.append(_case(rows[0], _keywords_of_columns(rows[0]), figures, folder))
            if rows[0]["concurrency"] == "1.0" and (noted := re.search(_FURTHER_LOAD, rows[0]["note"])):
                further = rows[0] | {"concurrency": noted[2], "num_prompts": noted[2]}
                cases.append(_case(further, _keywords_of_columns(further), {"mean_tpot_ms": float(noted[1])}, folder))
    return cases


def _grouped(path: Path, keys: Sequence[str]) -> Iterator[list[dict[str, str]]]:
    """The rows of each benchmark."""
    groups = defaultdict(list)
    table = read_table(path, ("grade",), lambda key: False, "It lists serving benchmarks.")
    for row in (dict(zip(table.header, record)) for record in table.records):
        groups[tuple(row[key] for key in keys)].append(row)
    return iter(groups.values())


def _engine_of(row: Mapping[str, str]) -> str | None:
    name = row["engine"].lower()
    return next((own for own in ("vllm-ascend", "sglang") if name.startswith(own) and _TOO_OLD not in name), None)


def _case(row: Mapping[str, str], keywords: dict[str, Any], figures: Mapping[str, float], folder: Path) -> Case:
    config = folder / "configs" / f"{row['model']}.json"
    deployment = Deployment.of(config if config.exists() else row["model"], *split_keywords(keywords))
    requests, serving = requests_of(deployment.serving), deployment.serving
    load = f"{serving.random_input_len}/{serving.random_output_len} x{serving.max_concurrency or len(requests)}"
    name = f"{row['model']} {deployment.chip.name} {deployment.layout} {load}" + " eager" * serving.enforce_eager
    measured = Measured(name, deployment.for_load(requests), requests, figures, _WEIGHTS[row["grade"]])
    return Case(_engine_of(row), row["model"], row["grade"], measured)


def _keywords_of_flags(flags: str) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    words = shlex.split(flags)
    for flag, after in zip(words, [*words[1:], "--"]):
        if not is_flag(flag):
            continue
        if flag in ("--param", "--set"):
            keywords.setdefault(setting_name(flag), {}).update([after.split("=")])
        else:
            keywords[setting_name(flag)] = True if is_flag(after) else after
    return keywords


def _keywords_of_columns(row: Mapping[str, str]) -> dict[str, Any]:
    note = row["note"]
    keywords: dict[str, Any] = {key: found[1] for key, pattern in _NOTED.items() if (found := re.search(pattern, note))}
    keywords |= {key: row[key] for key in ("tp", "pp", "dp", "num_prompts")}
    keywords |= {"soc": _CHIPS.get(row["soc"], row["soc"]), "ep": row["ep"] != "1", "engine": _engine_of(row)}
    keywords |= {"random_input_len": row["input_len"], "random_output_len": row["output_len"]}
    keywords |= {"max_concurrency": row["concurrency"] or None, "request_rate": row["request_rate"] or None}
    keywords |= {"enforce_eager": row["graph_mode"] == "eager", "enable_chunked_prefill": "prefill off" not in note}
    keywords["params"] = {} if row["quant"] == "bf16" else {"quant": row["quant"]}
    if "greedy" in note:
        keywords["params"]["top_k"] = 0
    if "no prefix cache" in note:
        keywords["enable_prefix_caching"] = False
    if row["grade"] == "C":
        keywords["num_prompts"] = 2 * int(float(row["concurrency"]))  # further waves repeat these two
    if row["graph_mode"] == "unknown" and re.match(_PIECEWISE, row["engine"]):
        keywords["cudagraph_mode"] = "piecewise"
    if verified := re.search(r"EAGLE3, (\d+) tokens verified", note):
        keywords |= {"num_speculative_tokens": int(verified[1]) - 1, "speculative_method": "eagle3"}
    return keywords


def _figure(row: Mapping[str, str]) -> str:
    """The key of its metric. A fixed batch ends as one."""
    if row["metric"] == "output_tokens_per_s":
        return "output_throughput"
    if row["metric"] == "e2e_ms" and row["kind"] == "latency":
        return "duration_ms"
    return f"{row['statistic']}_{row['metric'].replace('e2e_', 'e2el_')}"
