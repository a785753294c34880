"""The laws that timing obeys, tried on random chips and workloads. The tests try the first few draws of each."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import npusim
from benchmarks.bench import Bench, Report, table
from compiler.target import load_chip
from npusim import ge
from npusim.host import run_plan
from npusim.results.attribution import causes_of
from npusim.results.resources import RESOURCES

CHIPS = ("910B2", "910B4", "310P3", "310B1", "910A", "950PR")
OTHER_CHIPS = ("generic", "TPUv3-core")
BUFFERS = ("l1_bytes", "l0a_bytes", "l0b_bytes", "l0c_bytes", "ub_bytes")


@dataclass(frozen=True)
class Run:
    model: Any
    params: dict[str, Any]
    soc: str
    overrides: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    array: dict[str, Any] = field(default_factory=dict)
    """Overrides that a law leaves alone."""

    def __str__(self) -> str:
        flags = [f"--param {key}={value}" for key, value in self.params.items()]
        flags += [f"--set {key}={value}" for key, value in (self.array | self.overrides).items()]
        name = self.model if isinstance(self.model, str) else self.model.graph.name
        return " ".join([name, "--soc", self.soc, *flags, *(f"--{k} {v}" for k, v in self.options.items())])

    def result(self, fidelity: Literal["fast", "exact"] = "fast") -> npusim.Result:
        overrides = self.array | self.overrides
        settings = {"params": self.params, "overrides": overrides, "allow_oversize": True, **self.options}
        return npusim.simulate(npusim.compile(self.model, self.soc, **settings), fidelity=fidelity)


class Trial(NamedTuple):
    excess: float
    """The share by which the figure is above what the law compares it with."""
    where: str


def _size(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Log-uniform, and a power of two half of the time."""
    value = int(math.exp(draw.uniform(math.log(least), math.log(most + 1))))
    return max(1, (1 << value.bit_length() - 1 if draw.random() < 0.5 else value) // multiple) * multiple


def _gemm(draw: random.Random) -> tuple[str, dict[str, Any]]:
    sizes = {"m": _size(draw, 1, 4096), "n": _size(draw, 64, 8192), "k": _size(draw, 64, 8192)}
    return "gemm", sizes | {"transpose_b": draw.random() < 0.3}


def _operator(draw: random.Random) -> tuple[str, dict[str, Any]]:
    matrix = {"rows": _size(draw, 8, 8192), "columns": _size(draw, 64, 8192)}
    conv = {"batch": _size(draw, 1, 32), "channels": _size(draw, 16, 512), "filters": _size(draw, 16, 512)}
    heads = {"batch": _size(draw, 1, 128), "heads": _size(draw, 4, 32), "head_dim": draw.choice((64, 128))}
    queries = _size(draw, 1, 2048 // math.isqrt(heads["batch"]))
    return draw.choice(
        (
            ("conv2d", conv | {"image_size": draw.choice((7, 14, 28, 56)), "kernel": draw.choice((1, 3))}),
            ("attention", heads | {"seq_len": queries, "kv_len": max(queries, _size(draw, 32, 1024))}),
            (draw.choice(("softmax", "layer_norm", "elementwise", "reduce", "transpose")), matrix),
        )
    )


def _network(draw: random.Random) -> tuple[str, dict[str, Any]]:
    vision = draw.choice(("resnet18", "resnet50", "mobilenet_v2", "squeezenet", "googlenet"))
    language = {"layers": 1, "phase": draw.choice(("prefill", "decode")), "seq_len": _size(draw, 64, 1024)}
    return draw.choice(
        (
            (vision, {"batch": _size(draw, 1, 40)}),
            (draw.choice(("bert_base", "vit_b_16")), {"batch": _size(draw, 1, 16), "layers": 2}),
            (draw.choice(("qwen3_0_6b", "llama3_2_1b")), language | {"batch": _size(draw, 1, 8)}),
        )
    )


def _branches(draw: random.Random) -> tuple[Any, dict[str, Any]]:
    """Independent chains, which lean on different units."""
    chains = [(draw.choice("CMST"), _size(draw, 16, 512), draw.randint(1, 3)) for _ in range(draw.randint(2, 3))]
    return branches(chains), {}


def branches(chains: list[tuple[str, int, int]]) -> Any:
    """Each chain is (Conv, MatMul, Softmax or TopK by its initial, a size, its length)."""
    with ge.Graph("+".join(f"{length}{kind}{size}" for kind, size, length in chains)) as graph:
        for number, (kind, size, length) in enumerate(chains):
            y = graph.input(f"x{number}", (8, size, 28, 28) if kind == "C" else (size, 32000 if kind == "T" else 2048))
            for _ in range(length):
                if kind == "C":
                    y = ge.Relu(ge.Conv(y, graph.weight((size, size, 3, 3)), pads=1))
                else:
                    y = y @ graph.weight((2048, 2048)) if kind == "M" else ge.Softmax(ge.Tanh(y))
            graph.output(**{f"y{number}": ge.TopK(y, k=50)[0] if kind == "T" else y})
    return graph


def _run(draw: random.Random, *kinds: Callable[[random.Random], tuple[Any, dict[str, Any]]]) -> Run:
    """One in three is on another maker's chip, or has an array of another shape."""
    run = Run(*draw.choice(kinds or (_gemm, _operator, _network))(draw), draw.choice(CHIPS))
    shaping = random.Random(str(run))
    if shaping.random() < 1 / 6:
        return replace(run, soc=shaping.choice(OTHER_CHIPS))
    if shaping.random() < 1 / 5:
        return replace(run, array=_array(shaping))
    return run


def _array(draw: random.Random) -> dict[str, Any]:
    is_stationary = draw.random() < 0.5
    rows = draw.choice((1, 2) if is_stationary else (4, 8, 24, 32, 64))
    shape = {"cube.rows": rows, "cube.columns": draw.choice((8, 32, 48, 64, 128))}
    return shape | {"cube.weight_stationary": is_stationary, "cube_depth.fp16": draw.choice((8, 16, 32, 64))}


def slower(run: Run, than: Run) -> Trial:
    latency_us, other_us = run.result().latency_us, than.result().latency_us
    return Trial(latency_us / other_us - 1, f"{run}: {latency_us:.1f} us, against {other_us:.1f} for {than}")


def memory(draw: random.Random) -> Trial:
    run, key = _run(draw), draw.choice(("l2.bandwidth_gb_s", "dram.bandwidth_gb_s", "l2.size_bytes"))
    before = draw.choice((0.5, 1, 1, 2))
    after = before * draw.choice((1.1, 1.5, 2, 4))
    return slower(replace(run, overrides={key: f"{after:g}x"}), replace(run, overrides={key: f"{before:g}x"}))


def cores(draw: random.Random) -> Trial:
    run, times = _run(draw), draw.choice((1, 1, 2, 3))
    fewer, more = ({"cores.cube": f"{n}x", "cores.vector": f"{n}x"} for n in (times, 2 * times))
    return slower(replace(run, overrides=more), replace(run, overrides=fewer))


def buffers(draw: random.Random) -> Trial:
    run, scale = _run(draw), draw.choice(("1.5x", "2x", "4x"))
    return slower(
        replace(run, overrides={f"core.{key}": scale for key in draw.sample(BUFFERS, draw.choice((1, 5)))}), run
    )


def batch(draw: random.Random) -> Trial:
    run, smaller = _run(draw, _network), _size(draw, 1, 40)
    return slower(*(replace(run, params=run.params | {"batch": n}) for n in (smaller, smaller + _size(draw, 1, 3))))


def gemm(draw: random.Random) -> Trial:
    """Both sizes leave the same remainder by 256, or both are odd."""
    run, key = _run(draw, _gemm), draw.choice("mnk")
    step = 2 * _size(draw, 1, 512) if run.params[key] % 2 else 256 * _size(draw, 1, 4)
    return slower(run, replace(run, params=run.params | {key: run.params[key] + step}))


def bandwidth(draw: random.Random) -> Trial:
    """The highest rate at any moment, over the chip's stated one."""
    run = _run(draw)
    plan = npusim.compile(run.model, run.soc, params=run.params, allow_oversize=True, streams=draw.choice((1, 4)))
    timeline = run_plan(plan, cache=draw.choice(("warm", "cold"))).timeline
    chip = load_chip(run.soc)
    stated = {"dram": chip.dram.bandwidth_gb_s, "l2": chip.l2.bandwidth_gb_s, "h2d": chip.dma.pcie_gb_s}
    shares = {name: max(getattr(each, f"{name}_gb_s") for each in timeline.bandwidth) / stated[name] for name in stated}
    return Trial(max(shares.values()) - 1, f"{run}: {max(shares, key=shares.__getitem__)}")


def cause(draw: random.Random) -> Trial:
    """It counts only where one cause with a resource takes half of the time."""
    run = _run(draw)
    result = run.result()
    main, time_us = next(iter(causes_of(result.summary).items()))
    if main not in RESOURCES or time_us < result.latency_us / 2:
        return Trial(-1.0, str(run))
    return slower(replace(run, overrides=dict.fromkeys(RESOURCES[main], "2x")), run)


def power(draw: random.Random) -> Trial:
    """How far the mean is below an idle chip's, or above the limit; or would have been, had it not been capped."""
    run = _run(draw)
    summary, chip = run.result().summary, load_chip(run.soc, run.array)
    if (watts := summary["mean_power_w"]) is None:
        return Trial(-1.0, str(run))
    excess = max(chip.idle_w / watts - 1, watts / chip.energy.max_w - 1)
    return Trial(1.0 if summary["power_limited"] and not run.array else excess, f"{run}: {watts:.0f} W")


def fast_kernels(draw: random.Random) -> Trial:
    return fidelities(_run(draw, _gemm, _operator, _operator))


def fast_streams(draw: random.Random) -> Trial:
    run = _run(draw, _network, _branches)
    few = {"batch": min(run.params["batch"], 4)} if run.params else {}
    return fidelities(replace(run, params=run.params | few, options={"streams": draw.choice((2, 4))}))


def fidelities(run: Run) -> Trial:
    """The largest gap of the whole run, or of any of its kernels."""
    fast, exact = (
        {row["name"]: row["duration_us"] for row in result.rows("kernels")} | {"the run": result.latency_us}
        for result in (run.result("fast"), run.result("exact"))
    )
    gap, name = max((abs(fast[name] / exact[name] - 1), name) for name in exact)
    return Trial(gap, f"{run}: {name} takes {fast[name]:.1f} us, against {exact[name]:.1f} in exact")


def partition(draw: random.Random) -> Trial:
    run, streams = _run(draw, _network, _branches, _branches, _operator), draw.choice((1, 2, 4))
    return slower(*(replace(run, options={"partition": way, "streams": streams}) for way in ("cost", "rules")))


LAWS: dict[Callable[[random.Random], Trial], tuple[str, float]] = {
    memory: ("More L2 or DRAM bandwidth, or a larger L2, costs at most", 0.02),
    cores: ("Twice the cores cost at most", 0.05),
    buffers: ("Larger buffers cost at most", 0.05),
    batch: ("A smaller batch costs at most", 0.10),
    gemm: ("A smaller GEMM of the same alignment costs at most", 0.10),
    bandwidth: ("Transfers beat the chip's stated bandwidth by", 1e-9),
    cause: ("Doubling the resource behind the main cause changes the time by at most", -0.01),
    power: ("Mean power is outside the chip's idle and greatest by", 1e-9),
    fast_kernels: ("`fast` differs from `exact` on a kernel by at most", 0.05),
    fast_streams: ("`fast` differs from `exact` with several streams by at most", 0.05),
    partition: ("`--partition cost` is slower than `rules` by at most", 0.05),
}


def trials(law: Callable[[random.Random], Trial], seeds: range) -> Iterator[Trial]:
    return (law(random.Random(f"{law.__name__} {seed}")) for seed in seeds)


def report(bench: Bench) -> Report:
    names = [law.__name__ for law in LAWS]
    if unknown := set(bench.laws) - set(names):
        raise SystemExit(f"There is no law called {min(unknown)}. Choose from: {', '.join(names)}.")
    rows, broken = [], []
    for law, (words, limit) in LAWS.items():
        if law.__name__ in (bench.laws or names):
            found = sorted(trials(law, range(bench.first, bench.first + bench.draws)), reverse=True)
            over = [trial for trial in found if trial.excess > limit]
            rows.append([f"{words} {limit:.0%}", str(len(found)), str(len(over)), f"{found[0].excess:+.1%}"])
            broken += over
    faults = [f"{trial.excess:+.1%} {trial.where}" for trial in broken]
    return Report(table("Law|>Draws|>Broken|>Worst", rows), faults)
