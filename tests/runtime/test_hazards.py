import numpy as np
import pytest

from npusim import runtime
from npusim.runtime import Session


@pytest.fixture
def session():
    return Session()


def launch(session, stream, op, x, out):
    executor = session.executor()
    executor.op(op, x, out=out)
    executor.run(stream)


def tensors(session, names):
    return [session.device_tensor(np.ones(64, np.float32), name=name) for name in names]


@pytest.mark.parametrize("second", ["bc", "cb", "ca"], ids=["read after write", "two writes", "write after read"])
@pytest.mark.parametrize("order", [None, "event", "host", "event on host"])
def test_streams_race_unless_something_orders_them(session, second, order):
    by_name = dict(zip("abc", tensors(session, "abc")))
    one, two = session.stream(), session.stream()
    launch(session, one, "Neg", by_name["a"], by_name["b"])
    session.host_work("long enough for it to end", 1000)
    if order == "event":
        two.wait(one.record())
    elif order:
        (one if order == "host" else one.record()).synchronize()
    if order:
        launch(session, two, "Square", *map(by_name.get, second))
        two.synchronize()
        assert (by_name[second[1]].numpy() == 1).all()
        return
    with pytest.raises(runtime.RaceError, match=r"'Square' on stream 2 .* 'Neg' on stream 1") as caught:
        launch(session, two, "Square", *map(by_name.get, second))
    assert (caught.value.tasks, caught.value.status) == (("Neg", "Square"), 361001)
    assert len(session.result().rows("kernels")) == 2


def test_readers_do_not_race(session):
    a, b, c = tensors(session, "abc")
    for out in (b, c):
        launch(session, session.stream(), "Neg", a, out)
    session.synchronize()
    assert b.numpy().sum() == c.numpy().sum() == -64


def test_a_wait_may_be_issued_before_its_record(session):
    a, b, c = tensors(session, "abc")
    one, two, ready = session.stream(), session.stream(), session.event()
    two.wait(ready)
    launch(session, two, "Neg", b, c)
    launch(session, one, "Neg", a, b)
    one.record(ready)
    end = two.record()
    end.synchronize()
    assert (c.numpy() == 1).all() and end.time_us > ready.time_us


def test_two_streams_cannot_share_a_workspace(session):
    (x,), workspace = tensors(session, "x"), session.workspace(4096)
    first, second = session.executor(), session.executor()
    first.op("Neg", x)
    second.op("Abs", x)
    first.run(session.stream(), workspace)
    with pytest.raises(runtime.RaceError, match="result of Abs"):
        second.run(session.stream(), workspace)


def test_the_host_races_with_streams_too(session):
    (x,), stream = tensors(session, "x"), session.stream()
    host = session.host_tensor(np.zeros(64, np.float32), pinned=True, name="host")
    stream.copy(host, x)
    for touch in (lambda: host.write(5), x.numpy):
        with pytest.raises(runtime.RaceError, match="'host -> x' on stream 1"):
            touch()
    stream.synchronize()
    host.write(5)
    assert not x.numpy().any()


def test_freeing_too_early_and_using_too_late_name_the_task(session):
    (a, b), stream = tensors(session, "ab"), session.stream()
    launch(session, stream, "Neg", a, b)
    with pytest.raises(runtime.UseAfterFreeError, match="frees 'a' while 'Neg' on stream 1") as caught:
        a.free()
    assert caught.value.tasks == ("Neg",)
    stream.synchronize()
    recorded = session.executor()
    recorded.op("Abs", a, out=b)
    a.free()
    with pytest.raises(runtime.UseAfterFreeError, match="'Abs' uses 'a', which was freed"):
        recorded.run(stream)
    for use in (a.numpy, a.free, lambda: stream.copy(a, b)):
        with pytest.raises(runtime.UseAfterFreeError):
            use()


def test_a_result_dies_with_its_workspace(session):
    executor, workspace = session.executor(), session.workspace(512)
    y = executor.op("Neg", *tensors(session, "x"))
    executor.run(session.stream(), workspace)
    session.synchronize()
    workspace.free()
    with pytest.raises(runtime.UseAfterFreeError, match="workspace"):
        y.numpy()


def test_a_wait_for_an_event_that_nobody_records_is_reported_and_can_be_mended(session):
    (a, b), stream, never = tensors(session, "ab"), session.stream(), session.event("never")
    stream.wait(never)
    launch(session, stream, "Neg", a, b)
    for block in (stream.synchronize, session.synchronize, lambda: stream.copy(b, session.empty_host([64], "fp32"))):
        with pytest.raises(runtime.DeadlockError, match="which no stream records, ahead of 'Neg'") as caught:
            block()
        assert caught.value.tasks == ("wait for event never", "Neg")
    with pytest.raises(runtime.DeadlockError):
        never.synchronize()
    with pytest.raises(runtime.UseAfterFreeError):
        a.free()
    session.stream().record(never)
    stream.synchronize()
    assert (b.numpy() == -1).all()


def test_streams_that_wait_for_each_other_are_both_named(session):
    one, two, a, b = session.stream(), session.stream(), session.event("a"), session.event("b")
    one.wait(b)
    one.record(a)
    two.wait(a)
    two.record(b)
    with pytest.raises(
        runtime.DeadlockError, match=r"stream 1 is at 'wait for event b'.*stream 2 is at 'wait for event a'"
    ):
        session.synchronize()
