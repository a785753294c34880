import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

import npusim
from compiler.ir.program import Blocks, Buffer, Compute, Engine, Loop, Memory, Part, Phase, Pipe, Transfer, Unit
from compiler.target import load_chip
from compiler.target.chip import Timing
from compiler.target.names import preset_names
from compiler.timing.cost_file import chip_values, coefficients_for, read_cost_file, write_cost_file
from compiler.timing.estimate import CostModel
from compiler.timing.formula import Coefficients
from compiler.timing.prices import Charge, price_list
from compiler.timing.traffic import Traffic
from tests.partition.graphs import mlp

CHIP = load_chip("Ascend910B2")
FREE = ("load_latency_cycles", "miss_latency_cycles", "store_latency_cycles", "burst_cycles", "transfer_issue_cycles")
NOMINAL = ("vector_port_efficiency", "store_port_efficiency", "dram_efficiency", "unary_cycles")
PLAIN = replace(CHIP, timing=Timing(**dict.fromkeys(FREE, 0.0), **dict.fromkeys(NOMINAL, 1.0)))
MODEL = CostModel(PLAIN, Coefficients())
BUFFERS = tuple(Buffer(name, Memory.UB, 1) for name in ("in", "out"))


def test_a_pipeline_is_one_trip_through_all_and_the_rest_at_the_slowest():
    """Ten tiles, each 1,800 cycles (1 us) to load, 4 us to compute and 0.5 us to store."""
    tile = (
        Transfer(Pipe.MTE2, (Part(0, 1800 * 128, 512),), fills=("in",)),
        Compute(Pipe.VECTOR, ((Unit.UNARY_REPEAT, 4 * 1800),), fills=("out",), uses=("in",)),
        Transfer(Pipe.MTE3, (Part(1, 900 * 128, 512),), uses=("out",)),
    )
    phase = Phase(Engine.AI_VECTOR_CORE, BUFFERS, (Blocks(1, (Loop(10, tile),)),))
    assert MODEL.phase_us(phase) == pytest.approx(1 + 40 + 0.5, rel=0.002)


def test_cores_that_miss_share_dram():
    body = (Transfer(Pipe.MTE2, (Part(0, 10**6, 512),), fills=("in",)),)
    phase = Phase(Engine.AI_VECTOR_CORE, BUFFERS, (Blocks(48, body),))
    assert MODEL.phase_us(phase, Traffic((1.0,), dram_bytes=48e6)) == pytest.approx(48e6 / 1600e3, rel=0.05)


def test_every_unit_and_charge_has_a_price():
    assert set(price_list(CHIP)) == {*Unit, *Charge}


@pytest.mark.parametrize(
    "changes",
    [
        {"timing.kernel_start_us": 20, "timing.kernel_gap_us": 5},
        {"timing.cube_cycles_per_step": 10},
        {"timing.cube_port_efficiency": 0.05},
        {"timing.l2_efficiency": 0.1},
        {"timing.exp_cycles": 400, "timing.scalar_cycles": 200},
    ],
)
def test_the_estimate_follows_the_timing_parameters(changes):
    usual, slow = (npusim.compile("bert_base", params={"layers": 1}, overrides=each) for each in ({}, changes))
    assert slow.estimated_us > 1.15 * usual.estimated_us and not slow.warnings
    assert slow.estimated_us == pytest.approx(npusim.simulate(slow).latency_us, rel=0.06)


def test_a_version_1_file_keeps_what_the_chip_cannot_say():
    path = Path(__file__).parents[1] / "formats" / "version_1" / "cost.toml"
    saved = tomllib.loads(path.read_text())
    old, new = saved["coefficients"], read_cost_file(path).coefficients
    assert (new.overlap, new.chain) == (old["overlap"], old["chain"])
    assert new.l2_loads == pytest.approx(old["l2_loads"] * saved["chip"]["timing.l2_efficiency"])


@pytest.mark.parametrize(
    ("params", "key", "value", "term"),
    [({"m": 1, "n": 65536}, "dram.bandwidth_gb_s", 400, "dram"), ({"m": 3072}, "cores.cube", 6, "cube")],
)
def test_an_override_flows_into_the_estimate(params, key, value, term):
    usual, slow = (npusim.compile("gemm", params=params, overrides=changes) for changes in ({}, {key: value}))
    assert 3 < slow.kernel_tasks[0].estimate_us[term] / usual.kernel_tasks[0].estimate_us[term] < 5
    assert slow.estimated_us == pytest.approx(npusim.simulate(slow).latency_us, rel=0.2)


def test_every_preset_ships_calibrated():
    for name in preset_names():
        coefficients, warning = coefficients_for(load_chip(name))
        assert warning is None and coefficients != Coefficients()


def test_a_file_for_another_chip_draws_a_warning(tmp_path):
    write_cost_file(path := tmp_path / "cost.toml", Coefficients(l2_loads=100), chip_values(CHIP))
    plan = npusim.compile(mlp(), cost_model=path)
    assert not plan.warnings and plan.estimated_us > 1.05 * npusim.compile(mlp()).estimated_us
    assert "fitted for Ascend910B2, not Ascend310P3" in npusim.compile(mlp(), "310P3", cost_model=path).warnings[0]
    assert "cores.cube" in npusim.compile(mlp(), overrides={"cores.cube": 6}, cost_model=path).warnings[0]
    assert not npusim.compile(mlp(), overrides={"timing.barrier_us": 6}, cost_model=path).warnings
    assert not npusim.compile(mlp(), overrides={"cores.cube": 6}, partition="cost").warnings


def test_a_file_as_editors_save_it_reads_the_same(tmp_path):
    write_cost_file(path := tmp_path / "cost.toml", Coefficients(chain=1.25), chip_values(CHIP))
    clean = read_cost_file(path)
    text = path.read_text().replace("\n", "\r\n").replace("chain = 1.25", "Chain = 1.25")
    path.write_bytes(b"\xef\xbb\xbf" + text.encode())
    assert read_cost_file(path) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version = 3", "format version 3"),
        ("format_version = 2\n[coefficients]\ncube = 1", "bad coefficient.*cube"),
        ("name = 'a chip'", "not a cost file"),
        ("format_version = 1\n[coefficients]\ncube = -1", "bad coefficient.*cube"),
        ("format_version = 1\n[coefficients]\ncube = nan", "bad coefficient.*cube"),
        ("format_version = 1\n[coefficients]\ncubes = 1", "bad coefficient.*cubes"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "cost.toml").write_text(text)
    with pytest.raises(npusim.FileError, match=message):
        npusim.compile(mlp(), cost_model=path)
