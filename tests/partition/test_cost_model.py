import pytest
from msgspec.structs import asdict, replace

import npusim
from compiler.ir.program import Buffer, Compute, Engine, Loop, Memory, Part, Pipe, Transfer, Unit
from compiler.target import load_chip
from compiler.target.names import preset_names
from compiler.timing.model.coefficients import Coefficients
from compiler.timing.model.estimate import CostModel
from compiler.timing.model.features import UNITS
from compiler.timing.model.file import chip_values, coefficients_for, read_cost_file, write_cost_file
from tests.partition.graphs import mlp

CHIP = load_chip("Ascend910B2")
FREE = replace(Coefficients(**dict.fromkeys(asdict(Coefficients()), 0.0)), overlap=16, sharing=16)


def test_a_pipeline_is_one_trip_through_all_and_the_rest_at_the_slowest():
    """Ten tiles, each 1,800 cycles (1 us) to load, 4 us to compute and 0.5 us to store."""
    tile = (
        Transfer(Pipe.MTE2, (Part(0, 1800 * 128, 512),), fills=("in",)),
        Compute(Pipe.VECTOR, ((Unit.UNARY_REPEAT, 4 * 1800),), fills=("out",), uses=("in",)),
        Transfer(Pipe.MTE3, (Part(1, 900 * 128, 512),), uses=("out",)),
    )
    model = CostModel(CHIP, replace(FREE, ub_port=1, store_port=1, unary=1))
    buffers = [Buffer(name, Memory.UB, 1) for name in ("in", "out")]
    assert model.body_us((Loop(10, tile),), buffers, Engine.AI_VECTOR_CORE) == pytest.approx(1 + 40 + 0.5, rel=0.002)


def test_cores_that_miss_share_dram():
    body, buffers = (Transfer(Pipe.MTE2, (Part(0, 10**6, 512),), fills=("in",)),), [Buffer("in", Memory.UB, 1)]
    model = CostModel(CHIP, replace(FREE, ub_port=1, dram=1))
    assert model.body_us(body, buffers, Engine.AI_VECTOR_CORE, 48, 1) == pytest.approx(48e6 / 1600e3, rel=0.05)


def test_every_unit_of_work_has_a_feature():
    assert set(UNITS) == set(Unit)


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
    write_cost_file(path := tmp_path / "cost.toml", Coefficients(launch_us=100), chip_values(CHIP))
    plan = npusim.compile(mlp(), cost_model=path)
    assert not plan.warnings and plan.estimated_us > 300
    assert "fitted for Ascend910B2, not Ascend310P3" in npusim.compile(mlp(), "310P3", cost_model=path).warnings[0]
    assert "cores.cube" in npusim.compile(mlp(), overrides={"cores.cube": 6}, cost_model=path).warnings[0]
    assert "cores.cube" in npusim.compile(mlp(), overrides={"cores.cube": 6}, partition="cost").warnings[0]
    assert not npusim.compile(mlp(), overrides={"cores.cube": 6}).warnings


def test_a_file_as_editors_save_it_reads_the_same(tmp_path):
    write_cost_file(path := tmp_path / "cost.toml", Coefficients(cube=1.25), chip_values(CHIP))
    clean = read_cost_file(path)
    text = path.read_text().replace("\n", "\r\n").replace("cube = 1.25", "Cube = 1.25")
    path.write_bytes(b"\xef\xbb\xbf" + text.encode())
    assert read_cost_file(path) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version = 2", "format version 2"),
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
