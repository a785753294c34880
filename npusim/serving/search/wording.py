"""A search's answer in words."""

from collections.abc import Sequence

from compiler.ir.ranks import Parallelism
from npusim.results.schema import Row
from npusim.serving.options import PREFILL_PREFIX
from npusim.serving.search.limits import Limits
from npusim.serving.search.trials import NO_ROOM

_TROUBLES = {
    "overloaded": "cannot keep up with the requests",
    "waiting": "makes its users wait for a place",
    "sustained": "misses them once the load goes on for longer",
}


def layout_text(row: Row) -> str:
    """Such as "2 x --tp 4", or "prefill --tp 2, decode --tp 4, 1 draft"."""

    def of_pool(prefix: str) -> str:
        layout = Parallelism(*(row[prefix + name] for name in ("tp", "pp", "dp", "ep")))
        replicas = row.get(f"{prefix}replicas") or 1
        return f"{replicas} x " * (replicas > 1) + str(layout)

    text = f"prefill {of_pool(PREFILL_PREFIX)}, decode {of_pool('')}" if row.get("prefill_tp") else of_pool("")
    drafts = row.get("num_speculative_tokens") or 0
    return text + f", {drafts} draft{'s' * (drafts > 1)}" * bool(drafts)


def load_text(row: Row) -> str:
    if row["request_rate"]:
        return f"{row['request_rate']:,g} requests a second"
    return f"{row['max_concurrency']:,} user{'s' * (row['max_concurrency'] > 1)} at once"


def named(row: Row, names_chip: bool) -> str:
    chips, layout = row["chips"], layout_text(row)
    count = f"{chips} x {row['soc']}" if names_chip else f"{chips} chip{'s' * (chips > 1)}"
    return count if layout == str(Parallelism()) else f"{count} ({layout})"


def answer_text(row: Row, limits: Limits, names_chip: bool) -> str:
    ending = "s" * (row["chips"] == 1)
    does = f"hold{ending} {load_text(row)}" if limits.chips else f"meet{ending} the limits"
    return f"{named(row, names_chip)} {does}."


def failure_text(candidates: Sequence[Row], pruned: Sequence[Row], limits: Limits, names_chip: bool) -> str:
    """`candidates` are the nearest first."""
    chips = f"{limits.max_chips} chip{'s' * (limits.max_chips > 1)}"
    opening = f"No load on {chips} meets the limits." if limits.chips else f"Nothing up to {chips} meets the limits."
    if not candidates:
        tried = [row for row in pruned if row["by"] != "cost"] or pruned
        if others := [row for row in tried if row["by"] != NO_ROOM]:
            return f"{opening} On {named(others[-1], names_chip)}: {others[-1]['reason'].rstrip('.')}."
        return f"Nothing fits in {chips}. {max(tried, key=lambda row: row['chips'])['reason']}"
    sentences = [opening]
    for metric, limit in limits.given.items():
        if (row := min(candidates, key=lambda row: row[f"{metric}_ms"]))[f"{metric}_ms"] > limit:
            sentences.append(
                f"{metric.upper()} fails: the best {limits.statistic} found is {row[f'{metric}_ms']:,.1f} ms, "
                f"on {named(row, names_chip)}, against a limit of {limit:,g} ms."
            )
    if len(sentences) == 1:
        first = candidates[0]
        troubles = " and ".join(_TROUBLES[name] for name in first["misses"] if name in _TROUBLES)
        sentences.append(
            f"The nearest is {named(first, names_chip)}, with a TTFT of {first['ttft_ms']:,.1f} ms and a TPOT of "
            f"{first['tpot_ms']:,.1f} ms{f'; it {troubles}' if troubles else ''}."
        )
    return " ".join(sentences)
