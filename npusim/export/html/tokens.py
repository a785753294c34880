"""Where the time of a language model's step goes, in parts that add up to its latency."""

from compiler.plan.plan import Region
from npusim.results.attribution import causes_of
from npusim.results.record import Record
from npusim.results.tables import KernelRow

PARTS = ("weights", "attention", "link", "launch", "host", "rest")
_BY_CAUSE = {"link": "link", "launch": "launch", "host": "host", "event_wait": "launch"}
"""Time of any other cause goes to the part that its kernel belongs to."""


def token_parts(result: Record) -> dict[str, float] | None:
    if not (result.summary["ttft_us"] or result.summary["tpot_us"]):
        return None
    regions = {(row["rank"], row["name"]): row["region"] for row in result.rows("tensors")}
    parts: dict[int | None, str] = {row["task"]: _part_of(row, regions) for row in result.rows("kernels")}
    times_us = dict.fromkeys(PARTS, 0.0)
    for step in result.rows("critical_path"):
        for cause, time_us in causes_of(step).items() if step["in_latency"] else ():
            times_us[_BY_CAUSE.get(cause) or parts.get(step["task"], "rest")] += time_us
    return {part: time_us for part, time_us in times_us.items() if time_us or part != "host"}


def _part_of(kernel: KernelRow, regions: dict[tuple[int, str], str | None]) -> str:
    read = {regions.get((kernel["rank"], name)) for name in kernel["input_names"] or ()}
    if kernel["family"] == "attention" or Region.STATE in read:
        return "attention"
    return "weights" if kernel["macs"] and Region.WEIGHTS in read else "rest"
