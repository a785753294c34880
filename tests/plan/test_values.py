import itertools

import numpy as np
import pytest

from compiler.errors import FileError, LimitError, OptionError, ShapeError
from compiler.ir import ND, DType, Format, Layout
from compiler.ir.casting import convert
from compiler.ir.layout import storage_shape
from npusim.host import run_plan
from npusim.host.values import pack, unpack
from npusim.host.values.storage import stored_bytes
from tests.plan.plans import constant, data, op, plan_of, residual, residual_value, start


def stored(array, layout):
    return pack(array, layout).view(array.dtype).reshape(storage_shape(array.shape, layout))


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)


@pytest.mark.parametrize(
    ("shape", "layout", "place"),
    [
        ((2, 19, 3, 2), Layout(Format.NC1HWC0, 16), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
        ((2, 18, 35), Layout(Format.FRACTAL_NZ, 32), lambda b, m, n: (b, n // 32, m // 16, m % 16, n % 32)),
        (
            (20, 18, 3, 2),
            Layout(Format.FRACTAL_Z, 16),
            lambda o, i, h, w: ((i // 16 * 3 + h) * 2 + w, o // 16, o % 16, i % 16),
        ),
        ((20, 1, 3), Layout(Format.FRACTAL_Z, 16, 20), lambda o, i, w: (o // 16 * 3 + w, 0, o % 16, o % 16)),
    ],
)
def test_each_element_lies_where_its_format_says_and_padding_is_zero(shape, layout, place):
    array, expected = numbered(*shape), np.zeros(storage_shape(shape, layout), np.int32)
    for index in itertools.product(*map(range, shape)):
        expected[place(*index)] = array[index]
    np.testing.assert_array_equal(stored(array, layout), expected)


@pytest.mark.parametrize("dtype", list(DType))
def test_every_dtype_survives_every_format(dtype):
    chance = np.random.default_rng(dtype.bits)
    for kind, c0, groups in itertools.product(Format, (4, 16, 32), (1, 3, 6)):
        shape = (groups * int(chance.integers(1, 20)), *map(int, chance.integers(1, 20, chance.integers(1, 4))))
        array = chance.integers(-7, 8, shape).astype(dtype.numpy)
        packed = pack(array, layout := Layout(kind, c0, groups))
        assert packed.size == stored_bytes(dtype, shape, layout)
        np.testing.assert_array_equal(unpack(packed, dtype, shape, layout).astype(float), array.astype(float))


def test_nibbles_pack_low_first():
    assert pack(np.array([1, -2, 7]).astype(DType.INT4.numpy), ND).tobytes() == b"\xe1\x07"


def test_the_quick_fp16_conversions_are_numpys_bit_for_bit():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = halves[np.isfinite(halves)]
    exact = finite.astype(np.float32)
    ties = (exact[1:31744] + exact[:31743]) / 2
    near = np.concatenate([exact, ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    extremes = np.repeat(np.float32([65519.996, 65520, 1e-45, np.inf, np.nan, -1e30]), 2**15)
    with np.errstate(all="ignore"):
        for array in (halves, finite, finite.reshape(64, -1).T, near, near[::3], extremes):
            other = np.float32 if array.dtype == np.float16 else np.float16
            assert convert(array, other).tobytes() == array.astype(other).tobytes()


def test_a_format_that_the_reader_does_not_expect_gives_wrong_values():
    graph, x = start((32, 32))
    blocked = op(graph, "TransData", x)
    blocked.layout = Layout(Format.FRACTAL_NZ, 16)
    graph.outputs["y"] = op(graph, "Neg", op(graph, "Identity", blocked))
    values = data((32, 32))
    y = run_plan(plan_of(graph), inputs={"x": values}).outputs["y"]
    np.testing.assert_array_equal(y, -np.concatenate([values[:, :16], values[:, 16:]]).reshape(32, 32))


def test_values_never_change_the_timing_and_seeded_inputs_repeat():
    plan = plan_of(residual(stream="side"))
    timed, first, second, other = run_plan(plan), *(run_plan(plan, values=True, seed=seed) for seed in (0, 0, 1))
    assert [task.end_us for task in timed.timeline.tasks] == [task.end_us for task in first.timeline.tasks]
    assert timed.outputs == {}
    assert (first.outputs["y"] == second.outputs["y"]).all() and (first.outputs["y"] != other.outputs["y"]).any()


def lookup():
    graph, _ = start((1,))
    ids = graph.add_input("ids", DType.INT32, (200,))
    graph.outputs["y"] = op(graph, "Gather", constant(graph, np.arange(50.0, dtype=np.float32)), ids, name="embed")
    return plan_of(graph)


def test_random_indices_span_the_table_that_they_index():
    assert 40 < len(set(run_plan(lookup(), values=True).outputs["y"])) <= 50


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"x": [0], "idz": [0] * 200}, OptionError, "Did you mean 'ids'"),
        ({"x": [0]}, OptionError, "'ids'.* is missing"),
        ({"x": [0], "ids": [0] * 3}, ShapeError, r"shape \[3\], but the plan was compiled for \[200\]"),
        ({"x": [0], "ids": [0.5] * 200}, ShapeError, "must be int32"),
        ({"x": [0], "ids": [2**40] * 200}, ShapeError, "must be int32"),
        ({"x": ["a"], "ids": [0] * 200}, OptionError, "real numbers"),
        ({"x": [[0], [0, 1]], "ids": [0] * 200}, OptionError, "not an array"),
        ({"x": [0], "ids": [50] * 200}, OptionError, r"'embed' \(Gather\) cannot take the values"),
        (np.zeros(3), OptionError, "arrays by name"),
        ("absent.npz", FileError, "no file"),
    ],
)
def test_wrong_inputs_are_explained(inputs, error, message):
    with pytest.raises(error, match=message):
        run_plan(lookup(), inputs=inputs)


def test_inputs_are_read_from_npz_files_as_people_save_them(tmp_path):
    plan, x = plan_of(residual()), data()
    np.savez(tmp_path / "named.npz", x=x.astype(">f8"))
    np.savez_compressed(tmp_path / "unnamed.npz", np.asfortranarray(x))
    for name in ("named.npz", "unnamed.npz"):
        np.testing.assert_allclose(run_plan(plan, inputs=tmp_path / name).outputs["y"], residual_value(x), atol=1e-5)


def test_values_past_the_limit_are_refused_at_once():
    with pytest.raises(LimitError, match=r"limit is 8\.00 GiB"):
        run_plan(plan_of(residual(shape=(2**15, 2**14))), values=True)
