"""Quick activations, and layers that were once priced far above their work."""

import numpy as np
import pytest

import npusim
from npusim import ge

X = np.linspace(-12, 12, 2**18).astype(np.float16)
QUICK = {"op_select_implmode": "high_performance"}


def run(layer, shape, inputs=None, **options):
    with ge.Graph("layer") as graph:
        graph.output(y=layer(graph.input("x", shape)))
    return npusim.simulate(npusim.compile(graph, "310P3", **options), inputs)


@pytest.mark.parametrize(("op", "most_error"), [(ge.Sigmoid, 0.03), (ge.Gelu, 0.025)])
def test_a_quick_activation_is_near_the_true_one_and_takes_less_of_the_vector_unit(op, most_error):
    true, quick = (run(op, X.shape, {"x": X}, **options) for options in ({}, QUICK))
    assert 0.005 < abs(quick.outputs["y"] - true.outputs["y"]).max() < most_error
    assert quick.kernels.pipe_vector_us[0] < true.kernels.pipe_vector_us[0]


def test_a_list_of_types_limits_the_mode_and_an_unknown_one_is_named():
    result = run(ge.Sigmoid, X.shape, optypelist_for_implmode="Gelu,Pooling", **QUICK)
    assert result.latency_us == run(ge.Sigmoid, X.shape).latency_us
    assert "Pooling is timed as usual" in result.warnings[0]


def test_every_way_to_write_a_mean_over_an_image_takes_as_long():
    def after_a_pool(mean):
        return run(lambda x: mean(ge.MaxPool(x, kernel=2, strides=2)), (8, 64, 112, 112)).latency_us

    kept = after_a_pool(lambda x: ge.ReduceMean(x, axes=(2, 3), keepdims=True).reshape(8, 64))
    assert after_a_pool(lambda x: ge.AveragePool(x, kernel=56).reshape(8, 64)) == kept
    assert after_a_pool(lambda x: ge.ReduceMean(x, axes=(2, 3))) == kept


def test_a_softmax_over_pairs_costs_about_as_much_along_either_axis():
    last, inner = (
        run(lambda x, at=at: ge.Softmax(x, axes=at), shape) for at, shape in ((2, (32, 512, 2)), (1, (32, 2, 512)))
    )
    assert last.latency_us < 2 * inner.latency_us


def test_the_range_of_a_sliced_batch_holds_the_unsliced_one(tmp_path):
    plan = npusim.compile("mobilenet_v2", "310P3", params={"batch": 32})
    npusim.save_plan(plan, tmp_path / "sliced.plan")
    sliced = npusim.simulate(npusim.load_plan(tmp_path / "sliced.plan")).summary
    whole = npusim.simulate(npusim.compile("mobilenet_v2", "310P3", params={"batch": 32}, disable_passes=["l2_fusion"]))
    assert sliced["unsliced_us"] == pytest.approx(whole.latency_us, rel=0.1)
    assert sliced["latency_high_us"] == pytest.approx(whole.summary["latency_high_us"], rel=0.1)
