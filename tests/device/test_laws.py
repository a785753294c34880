"""The laws of docs/internals/device.md: on the first draws of their benchmark, and on cases that once broke them."""

from dataclasses import replace

import pytest

import npusim
from benchmarks import laws
from benchmarks.laws import LAWS, Run, branches, fidelities, slower
from compiler.target import load_chip

DRAWS = {laws.gemm: 24, laws.fast_kernels: 8, laws.fast_streams: 2, laws.partition: 5, laws.bandwidth: 6}


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)
def test_a_law_holds_on_random_chips_and_workloads(law):
    worst = max(laws.trials(law, range(DRAWS.get(law, 10))))
    assert worst.excess <= LAWS[law][1], worst.where


def cores(count):
    return {"cores.cube": count, "cores.vector": 2 * count}


GEMM, BERT = Run("gemm", {}, "910B2"), Run("bert_base", {"layers": 2}, "910B2")
CONV_BESIDE_TOPK = Run(branches([("C", 512, 2), ("T", 512, 1)]), {}, "950PR", options={"streams": 4})
ONCE_SLOWER = [
    (laws.memory, GEMM, {"overrides": {"l2.bandwidth_gb_s": "1.5x"}}),
    (laws.cores, BERT, {"overrides": cores(64)}),
    (laws.cores, Run("bert_base", {}, "910B2", cores(64)), {"overrides": cores(128)}),
    (laws.buffers, Run("softmax", {"rows": 1024, "columns": 1024}, "910A"), {"overrides": {"core.ub_bytes": "4x"}}),
    (laws.batch, Run("resnet50", {"batch": 32}, "310P3"), {"params": {"batch": 31}}),
    (laws.batch, Run("conv2d", {"batch": 26}, "310P3"), {"params": {"batch": 25}}),
    (laws.gemm, Run("gemm", {"m": 1024, "n": 2047, "k": 1024}, "950PR"), {"params": {"m": 1024, "n": 1025, "k": 1024}}),
    (laws.gemm, Run("gemm", {"m": 5, "n": 512, "k": 64}, "310B1"), {"params": {"m": 1, "n": 512, "k": 64}}),
    (laws.partition, CONV_BESIDE_TOPK, {"options": {"streams": 4, "partition": "cost"}}),
]


@pytest.mark.parametrize(("law", "run", "change"), ONCE_SLOWER)
def test_a_change_that_was_once_slower_is_not(law, run, change):
    excess, where = slower(replace(run, **change), run)
    assert excess <= LAWS[law][1], where


@pytest.mark.parametrize(
    "run",
    [
        Run("attention", {"batch": 64, "heads": 18, "seq_len": 1, "kv_len": 63}, "910B4"),
        Run("googlenet", {"batch": 16, "image_size": 96}, "910A", options={"streams": 4}),
    ],
    ids=["trips that alternate", "kernels that overlap"],
)
def test_fast_follows_exact_where_it_once_did_not(run):
    excess, where = fidelities(run)
    assert excess <= 0.05, where


def test_a_few_cores_fill_a_slow_dram():
    """Three cores that each pull far more than 34 GB/s are held back by DRAM alone."""
    chip = load_chip("910B2", cores(3) | {"dram.bandwidth_gb_s": 34, "l2.size_bytes": "2MiB"})
    result = npusim.simulate(npusim.compile("gemm", chip, params={"m": 1, "transpose_b": True}))
    assert 0.65 * 34 < 2 * 4096**2 / result.latency_us / 1000 < 34
