import numpy as np
import pytest

import npusim
import npusim.tile as pypto
from npusim import ge
from npusim.tile import examples

rng = np.random.default_rng(2)
X, W, GAMMA = (rng.standard_normal(shape).astype(np.float32) for shape in ((21, 32), (32, 48), 48))


def model():
    with ge.Graph() as graph:
        product = graph.input("x", X.shape, "fp32") @ ge.Const(W)
        graph.output(y=ge.Relu(examples.rms_norm(product, GAMMA, pypto.Tensor([21, 48], pypto.DT_FP32))))
    return graph


@pytest.mark.parametrize(
    "options", [{}, {"precision": "fp16"}, {"soc": "Ascend310P3"}, {"partition": "cost"}, {"streams": 2}]
)
def test_a_kernel_runs_among_other_ops_and_survives_a_plan_file(options, tmp_path):
    plan = npusim.compile(model(), **options)
    npusim.save_plan(plan, tmp_path / "model.plan")
    first, second = (npusim.simulate(source, {"x": X}) for source in (plan, tmp_path / "model.plan"))
    product = X @ W
    expected = np.maximum(product / np.sqrt(np.mean(product**2, 1, keepdims=True)) * GAMMA, 0)
    np.testing.assert_allclose(first.outputs["y"], expected, atol=0.01 if options else 1e-5)
    np.testing.assert_array_equal(first.outputs["y"], second.outputs["y"])
    assert first.latency_us == second.latency_us
    assert [row["type"] for row in first.rows("kernels") if row["family"] == "tile"] == ["rms_norm"]


def test_one_tensor_may_be_passed_twice_and_a_result_left_unread():
    @pypto.frontend.jit
    def both(a, b, total, product):
        pypto.set_vec_tile_shapes(8, 32)
        total[:], product[:] = a + b, a * b

    with ge.Graph() as graph:
        x = graph.input("x", X.shape, "fp32")
        _, product = both(x, x, x, x)
        graph.output(y=product)
    np.testing.assert_array_equal(npusim.simulate(npusim.compile(graph), {"x": X}).outputs["y"], X * X)


def test_a_parameter_changed_in_place_gives_a_new_tensor():
    @pypto.frontend.jit(in_place="x")
    def clear_first_row(x):
        pypto.set_vec_tile_shapes(8, 32)
        x[0] = 0.0

    with ge.Graph() as graph:
        x = graph.input("x", X.shape, "fp32")
        with graph.limit_cores(1, 1):
            graph.output(y=clear_first_row(x) + x)
    plan = npusim.compile(graph)
    np.testing.assert_array_equal(npusim.simulate(plan, {"x": X}).outputs["y"], np.concatenate([X[:1], 2 * X[1:]]))
    assert plan.kernel_tasks[0].kernel.program.cores == 1


def test_a_shape_range_is_refused():
    with ge.Graph() as graph, pytest.raises(npusim.OptionError, match="known now"):
        x = graph.input("x", (ge.symbol("rows", 1, 8), 32))
        examples.softmax(x, x)
