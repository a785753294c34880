import json

import numpy as np
import pytest

import npusim
import npusim.tile as pypto
from compiler.tile.analysis.unfolding import unfold
from compiler.tile.statements import from_text
from compiler.timing.totals import totals
from npusim import ge
from npusim.tile import examples


def half(*shape):
    return pypto.Tensor(shape, pypto.DT_FP16)


def single(*shape):
    return pypto.Tensor(shape, pypto.DT_FP32)


def program_of(plan):
    return plan.kernel_tasks[0].kernel.program


def test_a_call_gives_a_result_a_run_folder_and_a_trace(tmp_path):
    x, out = np.ones((2, 40, 64), np.float16)
    result = examples.softmax(x, out)
    assert result.latency_us == examples.softmax(half(40, 64), half(40, 64)).latency_us > 0
    loaded = npusim.load_run(result.save(tmp_path / "run"))
    assert loaded.kernels[["name", "family"]].values.tolist() == [["softmax", "tile"]]
    np.testing.assert_array_equal(loaded.outputs["out"], out)
    events = json.loads((tmp_path / "run" / "trace.json").read_text())["traceEvents"]
    assert any(event.get("name") == "softmax" and event["ph"] == "X" for event in events)


def test_a_million_trips_are_followed_as_a_few_ranges():
    @pypto.frontend.jit
    def kernel(x, out):
        pypto.set_vec_tile_shapes(1, 2, 16)
        for flat in pypto.loop(x.shape[0] * 5):
            at = [flat // 5, flat % 5 * 2, 0]
            pypto.assemble(pypto.view(x, [1, 2, 16], at) + 1, at, out, parallel=True)

    plans = [kernel.compile(half(rows, 9, 16), half(rows, 9, 16)) for rows in (20, 200_000)]
    assert [len(unfold(from_text(plan.graph.nodes[0].attributes["trace"])).nodes) for plan in plans] == [2, 2]
    few, many = map(npusim.simulate, plans)
    assert (few.source["tasks"], many.source["tasks"]) == (100, 1_000_000)
    assert many.summary["simulation_events"] < 20 * few.summary["simulation_events"]
    # Tasks this small wait for the schedulers: 830 cycles each, on six AICPUs.
    chip = plans[1].chip
    assert many.latency_us == pytest.approx(1e6 * 830 / chip.cores.aicpu / chip.clock_mhz, rel=0.2)


def test_values_stay_in_ub_within_a_task_and_cross_a_cut_through_the_workspace():
    plan = examples.softmax.compile(half(1001, 512), half(1001, 512))
    loaded, stored, _ = totals(program_of(plan), 2)
    assert (loaded, stored) == ({0: 1001 * 1024}, {1: 1001 * 1024})

    @pypto.frontend.jit
    def kernel(a, out):
        pypto.set_cube_tile_shapes([64, 64], [64, 64], [64, 64])
        pypto.set_vec_tile_shapes(32, 128)
        out[:] = pypto.exp(a @ a)

    plan = kernel.compile(half(256, 256), half(256, 256))
    loaded, stored, _ = totals(program_of(plan), 2)
    assert [phase.engine for phase in program_of(plan).phases] == ["AI_CORE", "AI_VECTOR_CORE"]
    assert loaded[2] == stored[2] == plan.kernel_tasks[0].kernel.workspace_bytes == 256 * 256 * 2


def test_the_cost_model_keeps_a_cut_where_merging_would_leave_cores_idle():
    @pypto.frontend.jit
    def kernel(x, out):
        pypto.set_vec_tile_shapes(1, 512)
        for _ in range(24):
            x = pypto.tanh(x)
        out[:] = pypto.sum(x, 1, True)

    phases = [
        len(program_of(kernel.compile(half(rows, width), half(rows, 1))).phases)
        for rows, width in ((4800, 2048), (1, 24576))
    ]
    assert phases[0] == 1 < phases[1]


def test_trips_that_depend_on_each_other_run_one_after_another():
    @pypto.frontend.jit
    def kernel(x, out, carried):
        pypto.set_vec_tile_shapes(1, 1024)
        state = pypto.zeros(1, 1024)
        for i in pypto.loop(x.shape[0]):
            row = x[i : i + 1] + state
            if carried:
                state[:] = row
            out[i:, :] = row

    apart, chained = (kernel(single(960, 1024), single(960, 1024), carried) for carried in (False, True))
    assert "in chains of 960" in chained.decisions[-1]["detail"]
    assert chained.latency_us > max(5 * apart.latency_us, 960 * 830 / apart.chip["clock_mhz"])


def test_a_sweep_shows_both_failure_modes_and_tune_ranks_them():
    sizes = [16, 32, 64, 128, 256]
    tuning = pypto.tune(
        examples.matmul, half(256, 2048), half(2048, 256), half(256, 256), space={"m": sizes, "n": sizes}
    )
    trials = {tuple(trial.settings.values()): trial for trial in tuning.trials}
    small, large, best = trials[16, 16], trials[128, 256], tuning.best
    assert small.tasks == 256 > best.tasks > large.tasks == 2
    assert min(small.latency_us, large.latency_us) > 1.5 * best.latency_us
    assert best.latency_us == min(trial.latency_us for trial in tuning.trials)
    assert tuning.trials[-1] is trials[256, 256]
    assert "does not fit L0C" in str(tuning).splitlines()[-1]
    assert list(tuning.table.columns) == ["m", "n", "latency_us", "tasks", "error"]


@pytest.mark.parametrize("start", [(1, 16), (512, 512)])
def test_tune_searches_the_tile_shapes_written_in_a_kernel(start):
    @pypto.frontend.jit
    def kernel(x, out, tile):
        pypto.set_vec_tile_shapes(*tile)
        out[:] = x * x + 1

    shapes = single(512, 512), single(512, 512)
    best = pypto.tune(kernel, *shapes, start).best
    grid = pypto.tune(kernel, *shapes, space={"tile": [(m, n) for m in (1, 4, 16, 64) for n in (32, 128, 512)]})
    assert best.latency_us <= 1.02 * grid.best.latency_us
    x, out = np.full((2, 512, 512), 3, np.float32)
    assert (
        best.kernel(x, out, start).latency_us == best.latency_us == kernel(*shapes, *best.settings.values()).latency_us
    )
    assert (out == 10).all()


@pytest.mark.parametrize("size", [2048, 4096])
def test_a_well_tiled_matmul_is_within_a_quarter_of_the_built_in_kernel(size):
    with ge.Graph() as graph:
        graph.output(graph.input("a", (size, size)) @ graph.input("b", (size, size)))
    built_in = npusim.simulate(npusim.compile(graph)).latency_us
    assert examples.matmul(*[half(size, size)] * 3).latency_us == pytest.approx(built_in, rel=0.25)


@pytest.mark.parametrize("soc", ["Ascend910B4", "Ascend310P3", "Ascend310B1"])
def test_fast_agrees_with_exact_on_split_and_coupled_chips(soc):
    shapes = [half(200, 128)] * 3 + [half(128, 512)] * 2 + [half(512)] + [half(200, 128)] * 2
    fast, exact = (examples.lstm_cell.with_options(soc=soc, fidelity=x)(*shapes) for x in ("fast", "exact"))
    assert fast.summary["soc"] == soc
    assert fast.latency_us == pytest.approx(exact.latency_us, rel=0.1)
