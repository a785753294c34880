"""Arrays of other shapes, memories that differ, and energy, against figures worked out by hand."""

import json

import numpy as np
import pytest

import npusim
from compiler.target import load_chip, preset_names
from compiler.target.chip import Timing
from compiler.target.presets import fitted_keys
from npusim import ge

MIB = 2**20
SYSTOLIC = {"cores.cube": 1, "cube.rows": 1, "cube.columns": 64, "cube_depth.fp16": 64, "cube.weight_stationary": True}
FREE_ISSUE = {"timing.cube_issue_cycles": 0}


def run(model, soc="generic", overrides=None, **options):
    return npusim.simulate(npusim.compile(model, soc, overrides=overrides, **options))


def gemm(overrides, m, n, k):
    return run("gemm", overrides=overrides | FREE_ISSUE, params={"m": m, "n": n, "k": k})


def chain(nbytes):
    """Two kernels, with one tensor between them."""
    with ge.Graph("chain") as graph:
        graph.output(y=ge.Softmax(ge.Softmax(graph.input("x", (nbytes // 2048, 1024)))))
    return graph


def test_an_array_pads_a_product_to_its_own_shape():
    result = gemm({"cores.cube": 1, "cube.rows": 64, "cube.columns": 32}, 80, 48, 64)
    assert result.summary["issued_macs"] == 128 * 64 * 64
    assert result.kernels.pipe_cube_us[0] == pytest.approx(2 * 2 * 4 / 1000)


@pytest.mark.parametrize(("rows", "cycles_a_tile"), [(16, 64), (128, 128)])
def test_stationary_weights_load_behind_the_rows_and_the_array_fills_and_drains_once(rows, cycles_a_tile):
    cycles = 1000 * gemm(SYSTOLIC, rows, 128, 256).kernels.pipe_cube_us[0]
    assert cycles == pytest.approx(2 * 4 * cycles_a_tile + 64 + 64)


def test_without_l2_every_byte_goes_to_dram():
    summary = run(chain(MIB), overrides={"l2.size_bytes": 0}).summary
    assert (summary["dram_bytes"], summary["l2_bytes"], summary["cause_l2_us"]) == (4 * MIB, 0, 0)


@pytest.mark.parametrize(("size", "between"), [(2 * MIB, 0), (MIB // 2, MIB)])
def test_a_scratchpad_keeps_what_fits_of_the_tensors_between_kernels(size, between):
    summary = run(chain(MIB), overrides={"l2.scratchpad": True, "l2.size_bytes": size}).summary
    assert summary["dram_bytes"] == 2 * MIB + between


@pytest.mark.parametrize("soc", ["generic", "TPUv3-core", "910B2", "310P3"])
@pytest.mark.parametrize("partition", ["rules", "cost"])
def test_values_do_not_depend_on_the_array_or_the_memories(soc, partition):
    overrides, params = SYSTOLIC | {"l2.size_bytes": 0}, {"image_size": 64, "batch": 2}
    plans = [npusim.compile("squeezenet", soc, overrides=overrides, params=params, partition=partition)]
    plans.append(npusim.compile("squeezenet", params=params))
    ours, usual = (next(iter(npusim.simulate(plan, values=True).outputs.values())) for plan in plans)
    np.testing.assert_allclose(ours, usual, atol=0.02 * abs(usual).max())


def test_a_tpu_passes_over_memory_for_each_statistic():
    result = run("softmax", "TPUv3-core", params={"rows": 2048, "columns": 2048, "dtype": "fp32"})
    assert result.summary["dram_bytes"] == (3 + 1) * 16 * MIB


def test_the_generic_chip_inherits_no_fit_and_a_changed_ascend_says_what_it_does():
    assert not fitted_keys(0) and load_chip("generic").timing.dram_efficiency == Timing().dram_efficiency
    assert run("gemm", overrides={"cores.cube": 8}).summary["inherited"] == []
    assert run("gemm", "910B2").summary["inherited"] == []
    assert run("gemm", "910B2", {"cores.cube": 8}).summary["inherited"] == ["timing.cube_cycles_per_step"]
    assert not run("gemm", "910B2", {"cores.cube": 8, "timing.cube_cycles_per_step": 1.05}).summary["inherited"]


def test_a_flat_product_waits_for_its_port_and_advice_says_so():
    result = run("gemm", "910B2", params={"m": 128})
    gains = {row["kind"]: row["gain_percent"] for row in npusim.advise(result)["suggestions"]}
    assert result.summary["bound"] == "port" and gains["ports"] > 10 and "l2_bandwidth" not in gains
    assert run("gemm", "910B2", {"l2.bandwidth_gb_s": 1000}, params={"m": 128}).summary["bound"] == "l2"


def test_energy_is_idle_power_and_the_price_of_each_amount():
    result = gemm({"energy.mac_leak_uw": 0, "energy.sram_leak_mw_per_mib": 0, "l2.size_bytes": 0}, 256, 256, 256)
    summary = result.summary
    assert summary["energy_idle_j"] == pytest.approx(1.0 * result.latency_us / 1e6)
    assert summary["energy_cube_j"] == pytest.approx(256**3 * 0.72e-12)
    assert summary["energy_dram_j"] == pytest.approx(summary["dram_bytes"] * 60e-12)
    assert summary["energy_j"] == pytest.approx(summary["energy_idle_j"] + result.kernels.energy_j.sum())
    assert summary["mean_power_w"] == pytest.approx(1e6 * summary["energy_j"] / result.latency_us)


def test_power_stops_at_the_limit_and_an_unknown_chip_has_none():
    limited = run("gemm", overrides={"energy.max_w": 5}).summary
    assert limited["power_limited"] and limited["mean_power_w"] == pytest.approx(5)
    assert run("gemm", "310B1").summary["energy_j"] is None


@pytest.mark.parametrize("soc", ["910B2", "310P3", "950PR", "TPUv3-core"])
def test_a_preset_draws_its_limit_with_every_unit_at_its_peak(soc):
    chip = load_chip(soc)
    core, prices = chip.core, chip.energy
    cube = (
        chip.macs_per_step() * prices.mac_pj + (core.l0a_bytes_per_cycle + core.l0b_bytes_per_cycle) * prices.l0_byte_pj
    )
    a_cycle = chip.cores.cube * cube + chip.vector_cores * core.vector_bytes_per_cycle / 4 * prices.vector_pj
    moving = chip.l2.bandwidth_gb_s * (prices.l2_byte_pj + prices.l1_byte_pj)
    moving += chip.dram.bandwidth_gb_s * prices.dram_byte_pj
    watts = chip.idle_w + prices.scale * (a_cycle * chip.clock_mhz / 1e6 + moving / 1e3)
    assert watts == pytest.approx(prices.max_w, rel=0.01)


def test_a_collective_moves_dram_bytes_and_burns_in_its_links():
    summary = run("collective", "910B2", params={"op": "all_gather", "bytes": 8 * MIB}).summary
    assert summary["dram_bytes"] == 4 * summary["link_bytes"] > 0
    assert summary["energy_link_j"] == pytest.approx(summary["link_bytes"] * 50e-12)


def test_a_trace_counts_power(tmp_path):
    result = run("resnet18", "910B2")
    events = json.loads((result.save(tmp_path / "run") / "trace.json").read_text())["traceEvents"]
    samples = [(own["ts"], own["args"]["W"]) for own in events if own.get("name", "").startswith("Power")]
    times_us, watts = np.array(samples).T
    above_idle_j = np.diff(times_us) @ (watts[:-1] - watts[0]) / 1e6
    assert watts[0] == pytest.approx(90.6, abs=0.1)
    assert above_idle_j == pytest.approx(result.kernels.energy_j.sum(), rel=0.02)


def test_a_server_and_a_training_step_draw_what_their_kernels_do():
    params = {"layers": 4}
    step = run("qwen3_8b", "910B2", params=params | {"phase": "decode", "batch": 8, "kv_len": 256}).summary
    load = {"num_prompts": 8, "random_input_len": 128, "random_output_len": 256}
    served = npusim.serve("qwen3_8b", params=params, **load)
    assert served["energy_dram_j"] / served["steps"] == pytest.approx(step["energy_dram_j"], rel=0.1)
    trained = npusim.train("qwen3_0_6b", params=params, chips=2, global_batch_size=8)
    useful_macs = trained["mfu"] * 2 * load_chip("910B2").peak_macs_per_us() * trained["latency_us"]
    assert trained["energy_cube_j"] == pytest.approx(useful_macs * 0.72e-12 * 0.81, rel=0.15)


@pytest.mark.parametrize("soc", preset_names())
def test_a_presets_cores_can_nearly_fill_its_dram(soc):
    chip = load_chip(soc)
    assert chip.cores.cube * chip.timing.core_dram_gb_s > 0.8 * chip.dram.bandwidth_gb_s * chip.timing.dram_efficiency
