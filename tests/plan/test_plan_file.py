import struct
import zlib

import numpy as np
import pytest

import npusim
from compiler.driver import compile_graph
from compiler.errors import FileError, ModelError, PlanError
from compiler.ir import Constant, DType
from compiler.ir.constant import FileSlice
from compiler.options import Options
from compiler.plan import file
from compiler.plan.file import MAGIC, is_plan_file, load_plan, save_plan
from compiler.plan.plan import Source
from compiler.shapes import parse_shapes
from npusim.host import run_plan
from tests.plan.plans import CHIP, data, op, plan_of, random_graph, residual, start
from tests.plan.test_dynamic_shapes import check_values, network


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.plan"


def reloaded(plan, path):
    save_plan(plan, path)
    return load_plan(path)


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_reads_back_the_same(seed, path):
    graph, x, expected = random_graph(seed)
    graph.info.input_ranges["x"] = (0, 0.5)
    plan = plan_of(graph, streams=2)
    plan.source = Source("mine", None, {"params": {"big": 2**70}, "list": [1, (2.5, None)], "dtype": DType.BF16})
    loaded = reloaded(plan, path)
    for part in ("chip", "options", "tasks", "addresses", "region_bytes", "elided", "decisions"):
        assert getattr(loaded.ranks[0], part) == getattr(plan.ranks[0], part)
    assert (loaded.graph.info, loaded.source) == (graph.info, plan.source)
    np.testing.assert_allclose(run_plan(loaded, inputs={"x": x}).outputs["y0"], expected["y0"], atol=1e-5)
    assert is_plan_file(path) and not is_plan_file(__file__)


def test_ranges_and_gears_survive(path):
    shapes, gears = parse_shapes("x:-1,64", dynamic_batch_size="2,16")
    check_values(reloaded(compile_graph(network(shapes["x"]), CHIP), path), 5)
    check_values(reloaded(compile_graph(network(shapes["x"]), CHIP, Options(gears=gears)), path), 2)


def test_equal_kernels_are_stored_once_and_seeds_stay_seeds(path):
    plan = reloaded(npusim.compile("bert_base", "Ascend310P3"), path)
    kernels = [task.kernel for task in plan.kernel_tasks]
    assert len(set(map(id, kernels))) == len(set(kernels)) < len(kernels) / 4
    assert path.stat().st_size < 200_000


def with_weights_in(weights, dtype=DType.FP32):
    graph, x = start((6,))
    w = graph.add_constant("w", Constant(dtype, (6,), FileSlice(str(weights), 2, dtype.nbytes(6))))
    graph.outputs["y"] = op(graph, "Add", x, w if dtype is DType.FP32 else op(graph, "Cast", w, to=DType.FP32))
    return plan_of(graph)


@pytest.mark.parametrize("held_bytes", [0, 2**30])
@pytest.mark.parametrize(
    ("dtype", "stored"), [(DType.FP32, struct.pack("<6f", 1, 2, -3, 4, 0, -8)), (DType.INT4, b"\x21\x4d\x80")]
)
def test_weights_in_another_file_are_embedded(dtype, stored, held_bytes, path, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_HELD_WEIGHT_BYTES", held_bytes)
    (weights := tmp_path / "weights").write_bytes(b".." + stored)
    save_plan(with_weights_in(weights, dtype), path)
    weights.unlink()
    assert run_plan(load_plan(path), inputs={"x": np.zeros(6)}).outputs["y"].tolist() == [1, 2, -3, 4, 0, -8]


def test_absent_weights_allow_timing_only(path, tmp_path):
    plan = reloaded(with_weights_in(tmp_path / "gone.bin"), path)
    assert run_plan(plan).timeline.tasks[-1].end_us > 0
    with pytest.raises(ModelError, match=r"'gone\.bin' was missing"):
        run_plan(plan, values=True)


def test_every_cut_and_flipped_byte_is_refused(path):
    graph, x = start((4,))
    graph.outputs["y"] = op(graph, "Add", x, graph.add_constant("w", Constant.of(data((4,)))))
    save_plan(plan_of(graph), path)
    whole = path.read_bytes()
    for at in [*range(40), *range(40, len(whole), 37), *range(len(whole) - 20, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(PlanError, match=r"damaged|not a plan file|format version"):
                load_plan(path)


def test_a_newer_format_a_text_copy_and_other_contents_are_told_apart(path):
    save_plan(plan_of(residual()), path)
    whole = path.read_bytes()
    description = zlib.compress(b"\x93\x01\x02\x03")
    other = MAGIC + struct.pack("<IQQ", 1, len(description), 0) + description
    for contents, message in (
        (MAGIC + struct.pack("<I", 99) + whole[len(MAGIC) + 4 :], "format version 99.*Upgrade"),
        (whole.replace(b"\r\n", b"\n"), "copied as text"),
        (other + struct.pack("<I", zlib.crc32(other)), "contents are not a plan"),
    ):
        path.write_bytes(contents)
        with pytest.raises(PlanError, match=message):
            load_plan(path)
    with pytest.raises(FileError, match="no file"):
        load_plan(path.with_name("absent"))


def test_an_unsound_plan_is_refused_when_loaded(path):
    plan = plan_of(residual())
    plan.addresses["c:0"] = plan.addresses["a:0"]
    with pytest.raises(PlanError, match="overlaps"):
        reloaded(plan, path)
