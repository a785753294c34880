"""What a change of chip does to whole workloads, and how closely `fast` follows `exact`."""

import pytest

import npusim


def latency_us(model, soc="910B2", overrides=None, **params):
    return npusim.simulate(npusim.compile(model, soc, overrides=overrides, params=params)).latency_us


def large_add():
    graph = npusim.ge.Graph()
    graph.output(graph.input("a", (16384, 16384), "fp16") + graph.input("b", (16384, 16384), "fp16"))
    return graph


def test_halving_dram_bandwidth_nearly_doubles_a_large_add():
    slow, usual = (latency_us(large_add(), overrides={"dram.bandwidth_gb_s": rate}) for rate in (800, 1600))
    assert 1.9 < slow / usual <= 2


def test_a_smaller_l1_slows_a_large_gemm():
    sizes = {"m": 8192, "n": 8192, "k": 8192}
    assert latency_us("gemm", overrides={"core.l1_bytes": 32768}, **sizes) > 1.2 * latency_us("gemm", **sizes)


def test_a_smaller_l2_slows_a_network():
    assert latency_us("resnet50", overrides={"l2.size_bytes": 2**21}, batch=8) > 1.2 * latency_us("resnet50", batch=8)


@pytest.mark.parametrize("key", ["l0a_bytes", "l0b_bytes", "l0c_bytes", "l1_bytes", "ub_bytes"])
def test_a_chip_too_small_for_any_tile_is_refused(key):
    with pytest.raises(npusim.Error, match=rf"no tile fits.*core\.{key} is 32"):
        npusim.compile("resnet50", "310P3", overrides={f"core.{key}": 32})


@pytest.mark.parametrize(
    ("model", "soc", "streams"),
    [
        ("resnet50", "910B2", 1),
        ("mobilenet_v2", "310P3", 1),
        ("bert_base", "310P3", 1),
        ("vit_b_16", "950PR", 1),
        ("resnet50", "310P3", 2),
        ("bert_base", "910B2", 3),
    ],
)
def test_fast_follows_exact(model, soc, streams):
    plan = npusim.compile(model, soc, streams=streams)
    fast, exact = (npusim.simulate(plan, fidelity=fidelity) for fidelity in ("fast", "exact"))
    assert fast.latency_us == pytest.approx(exact.latency_us, rel=0.02 if streams == 1 else 0.03)
    if streams == 1:
        assert list(fast.kernels.duration_us) == pytest.approx(list(exact.kernels.duration_us), rel=0.05)
