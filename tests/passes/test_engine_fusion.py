"""The kernels in which serving engines join several ops."""

import pytest

from compiler.frontends.builder import Builder, apply
from tests.passes.support import checked_plan


def types(graph, **options):
    return [task.kernel.type for task in checked_plan(graph, **options).kernel_tasks]


def normed(graph):
    total = graph.input("x", (6, 64)) + graph.input("residual", (6, 64))
    graph.output(total=total)
    return apply("RmsNorm", total, graph.weight((64,)))


@pytest.mark.parametrize("partition", ["rules", "cost"])
def test_a_norm_quantises_its_own_rows(partition):
    with Builder() as graph:
        graph.output(*apply("DynamicQuantize", normed(graph)))
    assert types(graph, tolerance=0.01, partition=partition) == ["AddRmsNormDynamicQuant"]


def test_a_norm_that_others_read_stays_apart():
    with Builder() as graph:
        y = normed(graph)
        graph.output(*apply("DynamicQuantize", y), -y)
    assert "DynamicQuant" in types(graph, tolerance=0.01)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("int8", ["GroupedMatmulSwigluQuant"]), ("fp16", ["GroupedMatmul", "DequantSwigluQuant"])]
)
def test_int8_experts_gate_and_quantise_in_their_product(dtype, expected):
    with Builder() as graph:
        x, weights = graph.input("x", (6, 64), dtype), graph.weight((2, 64, 1024), dtype, values=(-2, 2))
        both = apply("GroupedMatMul", x, weights, graph.const([2, 4]), out_dtype="fp16")
        graph.output(*apply("DynamicQuantize", apply("SwiGlu", both)))
    assert types(graph) == expected


def test_routing_quantises_the_rows_that_it_sorts():
    with Builder() as graph:
        rows, *others = apply("MoeRoute", graph.input("x", (2, 64)), graph.const([[0, 2], [2, 1]]), count=3)
        graph.output(*apply("DynamicQuantize", rows), *others)
    assert types(graph) == ["MoeInitRoutingV3"]


@pytest.mark.parametrize("partition", ["rules", "cost", lambda problem: problem.rules, lambda _: []])
def test_a_latent_cache_is_normalised_and_turned_as_it_is_written(partition):
    with Builder() as graph:
        slots, angles = graph.const([5, 2]), graph.weight((2, 16), values=(-1, 1))
        latent = apply("RmsNorm", graph.input("latent", (2, 64)), graph.weight((64,)))
        key = apply("Rotary", graph.input("key", (2, 16)), angles, angles)
        for name, rows in (("latents", latent), ("keys", key)):
            cache = graph.input(name, (1, 8, rows.shape[1]), state=True)
            graph.output(apply("ScatterUpdate", cache, slots, rows[None], axis=1))
    assert types(graph, partition=partition) == ["KvRmsNormRopeCache"]


def test_one_kernel_writes_both_caches_unless_it_is_switched_off():
    with Builder() as graph:
        slots, fresh = graph.const([5, 2]), graph.input("x", (2, 64))
        caches = [apply("ScatterUpdate", graph.input(name, (8, 64), state=True), slots, fresh) for name in "kv"]
        graph.output(caches[0] * caches[1])
    assert types(graph) == ["ScatterPaKvCache", "Mul"]
    assert types(graph, disable_passes=("engine_fusion",)) == ["ScatterUpdate", "ScatterUpdate", "Mul"]
