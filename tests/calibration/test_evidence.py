"""The range and the validated share follow from the record, and say no more than it holds."""

import pytest

import npusim
from compiler.target import load_chip
from npusim import ge
from npusim.results.evidence import UNMEASURED, Evidence, of_kernels
from npusim.results.validated import KERNEL_WIDENING, NETWORK_WIDENING, Checked, Range, Work, write_record

CHIP = load_chip("910B3")
GEMM = Work("MatMulV2", "matmul", ("bf16", "bf16"), 2**20, 2**28)
CONV = Work("Conv2D", "conv", ("fp16", "fp16"), 2**20, 2**28)
RATIOS = (0.8, 0.9, 0.95, 1, 1, 1, 1.05, 1.1, 1.25)
"""With nine errors, the least and the greatest are the 10th and 90th percentiles."""


@pytest.fixture
def trust(tmp_path):
    checks = [Checked(2201, (GEMM,), 100, 100 * ratio) for ratio in RATIOS]
    checks += [Checked(2201, (CONV,) * 4, 100, 100 * ratio**0.5) for ratio in RATIOS]
    write_record(checks, record := tmp_path / "record.toml")
    return lambda kernels, chip=CHIP: of_kernels(chip, kernels, record=record).trust(chip)


def test_measured_work_has_the_range_of_its_errors(trust):
    found = trust([(GEMM, 10)])
    assert (found.validated_share, found.reason) == (1, None)
    assert found.around(10) == pytest.approx((10 * 0.8**KERNEL_WIDENING, 10 * 1.25**KERNEL_WIDENING), rel=1e-3)


def test_another_type_or_dtype_of_the_same_width_lends_its_range_but_validates_nothing(trust):
    for work in (GEMM._replace(dtypes=("fp16", "fp16")), GEMM._replace(type="BatchMatMulV2")):
        assert trust([(work, 10)]) == trust([(GEMM, 10)])._replace(validated_share=0)


@pytest.mark.parametrize("changes", [{"nbytes": 2**24}, {"macs": 2**20}, {"dtypes": ("bf16", "int4")}])
def test_unmeasured_work_widens_the_range_by_its_share(trust, changes):
    alone, mixed = trust([(GEMM, 30)]), trust([(GEMM, 30), (GEMM._replace(**changes), 10)])
    assert mixed.validated_share == 0.75
    assert mixed.high == pytest.approx(0.75 * alone.high + 0.25 * UNMEASURED[1])
    assert trust([(GEMM._replace(**changes), 10)]).low is None


def test_the_errors_of_networks_hold_only_for_as_many_kernels(trust):
    assert trust([(CONV, 1)] * 4).high == pytest.approx(1.25 ** (NETWORK_WIDENING / 2), rel=1e-3)
    assert "too little like" in trust([(CONV, 1)] * 3).reason


def test_a_changed_chip_or_another_architecture_has_no_range(trust):
    assert trust([(GEMM, 1)], load_chip("910B3", {"cores.cube": 200})) == (
        *(0, None, None, None),
        "no chip with this cores.cube was measured",
    )
    assert trust([(GEMM, 1)], load_chip("310P3")).low is None
    assert trust([(GEMM, 1)], load_chip("910B3", {"dram.size_bytes": "2x"})).validated_share == 1


def test_evidence_adds_up_and_scales_as_time_does():
    found = (Evidence.measured(2, Range(0.9, 1.1, 5)) * 3 + Evidence.unmeasured(2)).trust(CHIP)
    assert found[:3] == pytest.approx((0.75, 5, 0.75 * 0.9 + 0.25 * UNMEASURED[0]))


def test_time_spent_waiting_for_the_host_is_not_validated():
    plan = npusim.compile("squeezenet", "310P3")
    graph, eager = (npusim.simulate(plan, launch=launch).summary for launch in ("graph", "eager"))
    assert graph["latency_low_us"] < graph["latency_us"] < graph["latency_high_us"]
    assert graph["validated_share"] > 0.9
    assert eager["validated_share"] == pytest.approx(graph["latency_us"] / eager["latency_us"], abs=0.08)


def test_advice_names_a_slow_path_and_says_when_it_leaves_measured_ground():
    with ge.Graph() as graph:
        graph.output(y=ge.Softmax(graph.input("x", (1024, 4096), "fp16"), axes=(0,)))
    advice = npusim.advise(npusim.simulate(npusim.compile(graph), cache="cold"), graph)
    assert any("slow path" in note and "inner axis" in note for note in advice["notes"])
    on_other_chips = [row for row in (*advice["suggestions"], *advice["no_gain"]) if row["changes"] == "chip"]
    assert on_other_chips and all("no range" in row["caveat"] for row in on_other_chips)
