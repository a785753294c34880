"""What a search found, as the rows that users get."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from npusim.results.schema import Columns, Row
from npusim.serving.commands import serve_arguments
from npusim.serving.load import requests_of
from npusim.serving.options import PREFILL_PREFIX
from npusim.serving.search.loads import has_rate
from npusim.serving.search.question import Question
from npusim.serving.search.rounds import Finding
from npusim.serving.search.space import Servers, Space
from npusim.serving.summary import FIGURES

LARGER, ALONE = "cost", "alone"
_OF_PREFILL: Columns = {"tp": int, "pp": int, "dp": int, "ep": bool, "replicas": int, "max_num_batched_tokens": int}
COLUMNS: Columns = {
    **FIGURES,
    "ttft_ms": float,
    "tpot_ms": float,
    "meets": bool,
    "misses": list[str],
    "is_sure": bool,
    "num_speculative_tokens": int,
    **{PREFILL_PREFIX + name: kind for name, kind in _OF_PREFILL.items()},
    "request_rate": float,
    "max_concurrency": int,
    "cost_per_hour": float,
    "cost_per_million_tokens": float,
    "serve": list[str],
    "warnings": list[str],
}


def candidate_of(finding: Finding, question: Question) -> Row:
    space = finding.space
    row: Row = dict.fromkeys(COLUMNS) | finding.report["row"]
    keywords = {**space.keywords, **finding.load, **finding.report["chosen"]}
    deployment = space.deployed(keywords)
    serving = deployment.serving
    row |= {name: keywords.get(name) for name in (PREFILL_PREFIX + own for own in _OF_PREFILL)}
    row |= {"num_speculative_tokens": serving.num_speculative_tokens, "max_concurrency": serving.max_concurrency}
    row["request_rate"] = serving.request_rate if has_rate(serving) else None
    row["serve"] = serve_arguments(question.hub_name or space.model, keywords, question.scripts)
    if space.price:
        row["cost_per_hour"] = space.cost(finding.chips)
        tokens_per_s = row["output_throughput"]
        if serving.runner == "pooling":  # each request counts as one output token, but is paid for by those it reads
            tokens_per_s *= fmean(request.input_tokens for request in requests_of(serving))
        row["cost_per_million_tokens"] = row["cost_per_hour"] / (3600 * tokens_per_s) * 1e6
    return row


def pruned_of(findings: Sequence[Finding], question: Question) -> list[Row]:
    """Those that were left out. A layout that is not among the findings at all gets the reason for that."""
    pruned = []
    for space, setup, report, _ in findings:
        if "by" in report:
            pruned.append(_pruned(space, setup, report["by"], report["reason"]))
        elif not (report.get("row") or report["holds"]):
            reason = f"it misses the limits as a {setup[0].role} pool, whatever the other pool is"
            pruned.append(_pruned(space, setup, ALONE, reason))
    for space in question.spaces:
        pruned += _unmentioned(space, [own for own in findings if own.space is space], question)
    return pruned


def _unmentioned(space: Space, findings: Sequence[Finding], question: Question) -> Iterator[Row]:
    limits, role = question.limits, "decode" if question.limits.pools == "split" else "server"
    final = {space.kind(own.setup[0]): own.report for own in findings if own.report.get("is_final")}
    seen = {servers.layout for own in findings for servers in own.setup if servers.role == role}
    for chips in [limits.chips] if limits.chips else filter(space.allows, range(1, limits.max_chips + 1)):
        for servers in space.servers(role, chips):
            if servers.layout in seen:
                continue
            seen.add(servers.layout)
            if report := final.get(space.kind(servers)):
                yield _pruned(space, (servers,), report["by"], report["reason"])
            elif role == "decode":
                yield _pruned(space, (servers,), LARGER, "a prefill pool would take it past the answer or the chips")
            else:
                yield _pruned(space, (servers,), LARGER, "it costs no less than the answer, and is no simpler")


def _pruned(space: Space, setup: Sequence[Servers], by: str, reason: str) -> Row:
    servers = setup[-1]
    row = {"soc": space.base.chip.name, "chips": sum(own.chips for own in setup), **servers.layout.of_decoder}
    row |= {"replicas": servers.replicas, "num_speculative_tokens": servers.drafts, "pool": servers.role}
    return row | {"by": by, "reason": reason}
