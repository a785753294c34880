import numpy as np
import pytest

from npusim import runtime
from npusim.runtime import Session, copy_npu_to_npu, copy_to_npu, copy_to_npu_sync


@pytest.fixture
def session():
    return Session()


def run(session, executor, stream=None):
    executor.run(stream or session.stream(), session.workspace(executor.workspace_size))


def status(call, *arguments):
    with pytest.raises(runtime.StatusError) as caught:
        call(*arguments)
    assert str(caught.value.status) in str(caught.value)
    return caught.value.status


def test_a_75_mb_synchronous_copy_arrives_byte_for_byte(session):
    data = np.frombuffer(np.random.default_rng(0).bytes(75_000_000), np.uint8)
    executor = session.executor()
    tensor = copy_to_npu_sync(session.host_tensor(data), executor)
    assert session.now_us >= data.nbytes / (session.result().chip["dma"]["pageable_gb_s"] * 1e3)
    assert executor.workspace_size == 0 and session.allocated_bytes >= data.nbytes
    assert np.array_equal(tensor.numpy(), data)
    tensor.free()
    assert session.allocated_bytes == 0


def test_a_queued_copy_takes_its_values_at_launch(session):
    array = np.zeros(2**20, np.float32)
    source, executor, stream, gate = session.host_tensor(array), session.executor(), session.stream(), session.event()
    array[:] = 9
    assert not source.numpy().any()
    tensor = copy_to_npu(source, executor)
    source.write(1)
    stream.wait(gate)
    run(session, executor, stream)
    source.write(2)
    source.free()
    session.stream().record(gate)
    result = session.result()
    assert (tensor.numpy() == 1).all()
    (staging,) = [call for call in result.rows("host") if call["name"].startswith("stage")]
    assert staging["end_us"] - staging["start_us"] == pytest.approx(2**22 / (result.chip["host"]["memcpy_gb_s"] * 1e3))


def test_workspace_tensors_take_their_bytes_plus_32_rounded_to_512(session):
    executor = session.executor()
    sizes = []
    for nbytes in (480, 481):
        copy_to_npu(session.empty_host([nbytes], "int8"), executor)
        sizes.append(executor.workspace_size)
    assert sizes == [512, 512 + 1024]


@pytest.mark.parametrize("copy", [copy_to_npu, copy_to_npu_sync])
@pytest.mark.parametrize(("dtype", "format", "nbytes"), [("int4", "ND", 8), ("fp16", "FRACTAL_NZ", 512)])
def test_a_copy_keeps_dtype_shape_and_format(session, copy, dtype, format, nbytes):
    values, executor = np.arange(-7, 8).reshape(3, 5), session.executor()
    tensor = copy(session.host_tensor(values, dtype, format=format), executor)
    run(session, executor)
    session.synchronize()
    assert (tensor.dtype, tensor.shape, tensor.format, tensor.nbytes) == (dtype, (3, 5), format, nbytes)
    assert (tensor.numpy().astype(int) == values).all()


def test_a_device_copy_moves_the_sources_bytes_whatever_the_types(session):
    executor, destination = session.executor(), session.device_tensor(np.full(6, 255, np.uint8))
    copy_npu_to_npu(session.device_tensor(np.int16([1, 515])), destination, executor)
    executor.run(session.stream())
    session.synchronize()
    assert destination.numpy().tolist() == [1, 0, 3, 2, 255, 255]


def test_placement_and_nulls_are_checked_at_the_call(session):
    host, device, executor = session.empty_host([4], "fp32"), session.empty([4], "fp32"), session.executor()
    assert status(copy_to_npu, device, executor) == status(copy_to_npu_sync, device, executor) == 161001
    assert status(copy_npu_to_npu, host, device, executor) == status(copy_npu_to_npu, device, host, executor) == 561000
    assert status(copy_to_npu, None, executor) == status(copy_to_npu, host, None) == 161001
    assert status(copy_to_npu, np.zeros(3), executor) == status(copy_to_npu, host, Session().executor()) == 161002
    executor.set_repeatable()


def test_capacity_is_checked_at_launch_which_stops_at_the_first_failure(session):
    ones, executor = session.device_tensor(np.ones(4, np.float32)), session.executor()
    before, small, after = (session.empty([size], "fp32") for size in (4, 3, 4))
    for destination in (before, small, after):
        copy_npu_to_npu(ones, destination, executor)
    assert status(executor.run, session.stream()) == 561000
    session.synchronize()
    assert [tensor.numpy().sum() for tensor in (before, small, after)] == [4, 0, 0]


def test_overflow_is_found_at_launch_or_at_the_blocking_call(session):
    huge, executor = session.empty_host([2**32, 2**32], "fp32"), session.executor()
    assert status(copy_to_npu_sync, huge, executor) == 161001
    copy_to_npu(huge, executor)
    assert status(run, session, executor) == 561000
    assert status(session.empty, huge.shape, "fp32") == 161002


def test_running_out_of_memory_says_by_how_much():
    session = Session(overrides={"dram.usable_bytes": 4096})
    session.empty([1024], "int8")
    with pytest.raises(runtime.OutOfMemoryError, match=r"1\.00 KiB more than is free"):
        session.empty([4096], "int8")


@pytest.mark.parametrize("copy", ["queued", "blocking", "device"])
def test_each_copy_rules_out_the_cache_and_repeating(session, copy):
    host, x = session.empty_host([4], "fp32"), session.empty([4], "fp32")
    record = {
        "queued": lambda executor: copy_to_npu(host, executor),
        "blocking": lambda executor: copy_to_npu_sync(host, executor),
        "device": lambda executor: copy_npu_to_npu(x, x, executor),
    }[copy]
    for _ in range(2):
        executor = session.executor()
        record(executor)
        executor.op("Neg", x)
        assert not executor.cache_hit
        assert status(executor.set_repeatable) == 561000
    executor = session.executor()
    executor.set_repeatable()
    assert status(record, executor) == 561000


def test_pinned_memory_returns_early_and_pageable_blocks():
    returned_us, ended_us = {}, {}
    for pinned in (True, False):
        session = Session(values=False)
        session.stream().copy(session.empty_host([10**8], "int8", pinned=pinned), session.empty([10**8], "int8"))
        returned_us[pinned] = session.now_us
        result = session.result()
        ended_us[pinned] = result.rows("tasks")[0]["end_us"]
    host, dma = result.chip["host"], result.chip["dma"]
    assert returned_us == {True: host["copy_launch_us"], False: ended_us[False]}
    for pinned, rate in ((True, dma["pcie_gb_s"]), (False, dma["pageable_gb_s"])):
        assert ended_us[pinned] == pytest.approx(host["copy_launch_us"] + dma["pcie_latency_us"] + 1e5 / rate)
