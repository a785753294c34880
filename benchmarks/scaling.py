"""How cost grows with a graph's size, and how soon a run past a limit is refused."""

from benchmarks.bench import RUN_FOLDER, Bench, Report, npusim_run, table

SMALL, LARGE = 2_000, 20_000
_SHAPES = {
    "chain": "Deep chain",
    "fan": "Wide fan-out, joined at the end",
    "outputs": "Wide fan-out, each branch an output",
}
_REFUSED = 2
_LLM = "qwen3_32b --param seq_len=4096 --allow-oversize"


def growth(bench: Bench) -> Report:
    rows, faults = [], []
    for kind, label in _SHAPES.items():
        commands = {str(nodes): npusim_run(bench.model(kind, nodes)) for nodes in (SMALL, LARGE)}
        small, large = bench.least(commands, rounds=1).values()
        trace_mb = (bench.scratch / RUN_FOLDER / "trace.json").stat().st_size / 1e6
        time_ratio, memory_ratio = large.cpu_s / small.cpu_s, large.peak_mb / small.peak_mb
        rows.append(
            [
                label,
                f"{small.cpu_s:.1f} → {large.cpu_s:.1f} ({time_ratio:.1f}×)",
                f"{small.peak_mb:.0f} → {large.peak_mb:.0f} ({memory_ratio:.1f}×)",
                f"{trace_mb:.0f}",
            ]
        )
        if max(time_ratio, memory_ratio) > LARGE / SMALL:
            faults.append(f"{label}: its cost grows faster than its size.")
    return Report(table(f"{SMALL:,} → {LARGE:,} nodes|>CPU (s)|>Peak (MB)|>Trace (MB)", rows), faults)


def refusals(bench: Bench) -> Report:
    """Each must end with the status of bad input. The way out is its message's last sentence."""
    cases = (
        ("Nodes", bench.model("relus", 250_000)),
        ("Instructions in `exact`", f"{_LLM} --fidelity exact"),
        ("Bytes of values", f"{_LLM} --values"),
        ("Instructions in a trace", f"{_LLM} --detail '*'"),
    )
    rows = []
    for limit, arguments in cases:
        cost = bench.run(npusim_run(arguments), status=_REFUSED)
        way_out = cost.output.strip().rsplit(". ", 1)[-1]
        rows.append([limit, f"`{arguments}`", f"{cost.cpu_s:.2f}", f"{cost.peak_mb:.0f}", way_out])
    return Report(table("Past the limit of|`npusim run ...`|>CPU (s)|>Peak (MB)|It says", rows))
