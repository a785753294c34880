import json

import numpy as np
import pytest

import npusim
from compiler.driver import compile_graph
from compiler.ir import DType, TensorRole
from compiler.options import Options
from compiler.shapes import parse_shapes
from npusim import runtime
from npusim.runtime import Session
from tests.plan.plans import CHIP, constant, data, op, plan_of, random_graph, residual, residual_value, start
from tests.plan.test_dynamic_shapes import WEIGHTS, network


@pytest.mark.parametrize("seed", range(24))
def test_a_loaded_plan_gives_numpys_values_wherever_its_tensors_lie(seed):
    graph, x, expected = random_graph(seed)
    session = Session()
    model, stream = session.load(plan_of(graph, streams=1 + seed % 3)), session.stream()
    runs = []
    for source in (x, session.host_tensor(x), session.device_tensor(x)):
        outputs = {name: session.empty(value.shape, "fp32") for name, value in expected.items() if seed % 2}
        runs.append(model.launch(stream, {"x": source}, outputs, launch="graph" if seed % 4 else "eager"))
    stream.synchronize()
    for outputs in runs:
        for name, value in expected.items():
            np.testing.assert_allclose(outputs[name].numpy(), value, atol=1e-5)
    before = session.allocated_bytes
    model.free()
    assert session.allocated_bytes < before
    with pytest.raises(runtime.UseAfterFreeError):
        model.launch(stream)


def test_two_models_share_the_chip_and_one_cannot_run_twice_at_once():
    plan, times = plan_of(residual()), []
    for count in (1, 2):
        session = Session()
        models, streams = [session.load(plan) for _ in "ab"], [session.stream() for _ in range(count)]
        x, gate = session.device_tensor(data()), session.event()
        for stream in streams:
            stream.wait(gate)
        outputs = [model.launch(streams[i % count], {"x": x}) for i, model in enumerate(models)]
        session.stream().record(gate)
        times.append(session.result().latency_us)
        for each in outputs:
            np.testing.assert_allclose(each["y"].numpy(), residual_value(data()), atol=1e-5)
    assert times[1] < 0.7 * times[0]
    models[0].launch(streams[0])
    with pytest.raises(runtime.RaceError):
        models[0].launch(streams[1])


@pytest.mark.parametrize("geared", [False, True])
def test_queued_launches_may_differ_in_size(geared):
    shapes, gears = parse_shapes("x:-1,64", dynamic_batch_size="2,16,8")
    session = Session()
    model = session.load(compile_graph(network(shapes["x"]), CHIP, Options(gears=gears if geared else ())))
    stream, gate = session.stream(), session.event()
    stream.wait(gate)
    runs = {rows: model.launch(stream, {"x": data((rows, 64))}) for rows in (2, 16, 8)}
    session.stream().record(gate)
    stream.synchronize()
    for rows, outputs in runs.items():
        expected = np.maximum(data((rows, 64)) @ WEIGHTS, 0) * rows
        np.testing.assert_allclose(outputs["y"].numpy(), expected.ravel(), atol=0.02)


def test_state_outlives_a_launch():
    graph, x = start((8,))
    total = graph.add_input("total", DType.FP32, (8,))
    graph.inputs["total"].role = TensorRole.STATE
    graph.outputs["sum"] = op(graph, "Assign", total, op(graph, "Add", total, x))
    session = Session()
    model, stream = session.load(plan_of(graph)), session.stream()
    model.launch(stream, {"x": np.ones(8), "total": np.full(8, 10)})
    outputs = model.launch(stream, {"x": np.ones(8)})
    stream.synchronize()
    assert (outputs["sum"].numpy() == 12).all()


def test_an_output_whose_size_depends_on_data_arrives_at_that_size():
    graph, x = start((2, 10))
    k = npusim.ge.symbol("#k", 0, 10)
    graph.outputs["y"] = op(graph, "TopK", x, constant(graph, 3), axis=1, k=k)[0]
    session = Session()
    outputs = session.load(plan_of(graph)).launch(session.stream(), {"x": data((2, 10))})
    session.synchronize()
    np.testing.assert_array_equal(outputs["y"].numpy(), -np.sort(-data((2, 10)))[:, :3])


def test_wrong_plans_and_tensors_are_refused():
    session, plan = Session(), plan_of(residual())
    model, stream = session.load(plan), session.stream()
    for call, message in (
        (lambda: Session("Ascend310P3").load(plan), "tiled for the cores of Ascend910B2"),
        (lambda: model.launch(stream, {}), "'x' of 'graph' is missing"),
        (lambda: model.launch(stream, {"x": session.empty([8, 256], "fp16")}), "must be fp32"),
        (lambda: model.launch(stream, None, {"z": None}), "no output 'z'"),
    ):
        with pytest.raises(runtime.ArgumentError, match=message):
            call()


def pipeline(overlap):
    session = Session(values=False)
    model = session.load(plan := npusim.compile("gemm", params={"m": 1024, "n": 16384, "k": 4096}))
    (name, x), *others = plan.graph.inputs.items()
    fixed = {key: session.empty(tensor.shape, tensor.dtype) for key, tensor in others}
    outputs = {key: session.empty(y.shape, y.dtype) for key, y in plan.graph.outputs.items()}
    compute = session.stream()
    upload, start_us = session.stream() if overlap else compute, session.now_us
    for _ in range(6):
        batch = session.empty(x.shape, x.dtype)
        upload.copy(session.empty_host(x.shape, x.dtype, pinned=True), batch)
        compute.wait(upload.record())
        model.launch(compute, {name: batch, **fixed}, outputs)
    return session.result(), session.now_us - start_us


def test_copies_overlap_compute_on_two_streams_and_the_trace_shows_it(tmp_path):
    (_, serial_us), (result, overlapped_us) = pipeline(False), pipeline(True)
    assert overlapped_us < 0.75 * serial_us
    events = json.loads((result.save(tmp_path / "run") / "trace.json").read_text())["traceEvents"]
    copies, kernels = ([e for e in events if e.get("cat") == kind and e["ph"] == "X"] for kind in ("copy", "kernel"))
    assert any(c["ts"] < k["ts"] + k["dur"] and k["ts"] < c["ts"] + c["dur"] for c in copies for k in kernels)
