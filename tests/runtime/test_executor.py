import numpy as np
import pytest

from npusim import runtime
from npusim.runtime import Session


def data(*shape):
    return np.random.default_rng(len(shape)).uniform(-1, 1, shape).astype(np.float16)


def finish(session, executor):
    executor.run(session.stream(), session.workspace(executor.workspace_size))
    session.synchronize()


@pytest.mark.parametrize("soc", ["Ascend910B2", "Ascend310P3"])
@pytest.mark.parametrize("format", ["ND", "FRACTAL_NZ"])
def test_ops_chain_through_the_workspace(soc, format):
    session, a, b = Session(soc), data(20, 48), data(48, 40)
    executor, y = session.executor(), session.empty([20, 40], "fp16")
    x = runtime.copy_to_npu(session.host_tensor(a), executor)
    product = executor.op("MatMulV2", x, session.device_tensor(b, format=format))
    assert executor.op("Mul", executor.op("Relu", product), 0.5, out=y) is y
    finish(session, executor)
    np.testing.assert_allclose(y.numpy(), np.maximum(a.astype(float) @ b, 0) / 2, atol=5e-3)
    assert "MatMulV2" in [row["type"] for row in session.result().rows("kernels")]


def test_views_reference_ops_and_several_results():
    session, values = Session(), data(4, 32)
    x, executor, flat = session.device_tensor(values), session.executor(), session.empty([128], "fp16")
    top, indices = executor.op("TopK", x, k=3)
    joined = executor.op("Concat", [x, x], axis=-1)
    executor.op("Reshape", x, [-1], out=flat)
    executor.op("Assign", executor.op("Reshape", x, [128]), executor.op("Neg", flat))
    finish(session, executor)
    assert (top.numpy() == -np.sort(-values)[:, :3]).all()
    assert (indices.numpy() == np.argsort(-values, kind="stable")[:, :3]).all()
    assert (joined.numpy() == np.tile(values, 2)).all()
    assert (flat.numpy() == values.ravel()).all() and (x.numpy() == -values).all()


def test_the_launch_cache_saves_the_tiling_of_an_equal_call():
    session, outcomes = Session(), []
    for size in (64, 64, 65):
        executor, start_us = session.executor(), session.now_us
        executor.op("Neg", session.empty([size], "fp16"))
        outcomes.append((executor.cache_hit, session.now_us - start_us))
    tiling_us = session.result().chip["host"]["tiling_us"]
    assert outcomes == [(False, tiling_us), (True, 0), (False, tiling_us)]


def test_an_executor_runs_once_unless_it_is_repeatable():
    session = Session()
    x, other, stream = session.device_tensor([1.0], "fp32"), session.device_tensor([10.0], "fp32"), session.stream()
    once, often = session.executor(), session.executor()
    for executor in (once, often):
        executor.op("Add", x, 1, out=x)
    often.set_repeatable()
    for executor in (once, often, often):
        executor.run(stream)
    often.rebind(x, other)
    often.run(stream)
    stream.synchronize()
    assert (x.numpy(), other.numpy()) == (4, 11)
    with pytest.raises(runtime.NullError, match="destroyed"):
        once.run(stream)


def test_a_missing_or_small_workspace_is_refused_and_nothing_is_lost():
    session = Session()
    executor, stream = session.executor(), session.stream()
    y = executor.op("Neg", session.device_tensor([2.0], "fp32"))
    with pytest.raises(runtime.NullError, match=r"workspace\(512\)"):
        executor.run(stream)
    with pytest.raises(runtime.ArgumentError, match="needs 512"):
        executor.run(stream, session.workspace(511))
    with pytest.raises(runtime.ArgumentError, match="until its executor runs"):
        y.numpy()
    finish(session, executor)
    assert y.numpy() == -2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, e, x: e.op("Rleu", x), "Did you mean 'Relu'"),
        (lambda s, e, x: e.op("MatMul", x, x), "inner dimensions"),
        (lambda s, e, x: e.op("Add", x, s.empty_host([2, 3], "fp16")), "copy_to_npu"),
        (lambda s, e, x: e.op("Neg", x, out=s.empty([6], "fp16")), "`out` is"),
        (lambda s, e, x: e.op("Neg", x, alpha=1), "no attribute 'alpha'"),
        (lambda s, e, x: e.op("Neg", Session().empty([1], "fp16")), "another session"),
        (lambda s, e, x: s.empty([-1], "fp16"), "whole numbers"),
        (lambda s, e, x: s.stream().copy(x, s.empty([1], "fp16")), "at least as large"),
    ],
)
def test_wrong_arguments_are_explained(call, message):
    session = Session()
    with pytest.raises(runtime.ArgumentError, match=message):
        call(session, session.executor(), session.empty([2, 3], "fp16"))


@pytest.mark.parametrize(("soc", "c0"), [("Ascend910B2", 8), ("Ascend310P3", 16)])
def test_fp32_fractals_are_as_wide_as_the_compilers(soc, c0):
    assert Session(soc).empty([16, 8], "fp32", format="FRACTAL_NZ").nbytes == 16 * c0 * 4
