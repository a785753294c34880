import os
import sys
from collections import deque

import pytest

from compiler.errors import OptionError
from npusim.batch.executors import cluster
from npusim.batch.schedule import Pool, _drain, run_all

INLINE = Pool(workers=0)


def scaled(point, factor):
    if point == "refuse":
        raise OptionError("Refused.")
    if point == "crash":
        os._exit(1)
    if point == "interrupt":
        raise KeyboardInterrupt
    return {"value": factor / point}


def test_failures_and_crashes_cost_only_their_own_points():
    outcomes = run_all(scaled, [1, "refuse", 2, "crash", 0, 4, 8, 16], Pool(workers=2), shared=16)
    assert [outcome.value and outcome.value["value"] for outcome in outcomes] == [16, None, 8, None, None, 4, 2, 1]
    errors = [outcome.error for outcome in outcomes if outcome.error]
    assert errors[0] == "Refused." and "process died" in errors[1] and errors[2].startswith("ZeroDivisionError")


def test_a_rerun_keeps_what_finished_and_tries_the_rest(tmp_path):
    settings = {"shared": 8, "journal": tmp_path / "journal", "context": 8}
    with pytest.raises(KeyboardInterrupt):
        run_all(scaled, [1, 0, 2, "interrupt", 4], INLINE, **settings)
    with open(tmp_path / "journal", "ab") as file:
        file.write(b'\n{"key": "torn in a cra')
    for resumed in ([False, True, False, True], [True, True, False, True]):
        outcomes = run_all(scaled, [4, 2, 0, 1], INLINE, **settings)
        assert [outcome.resumed for outcome in outcomes] == resumed
        assert [outcome.value for outcome in outcomes] == [{"value": 2}, {"value": 4}, None, {"value": 8}]
    assert not run_all(scaled, [1], INLINE._replace(fresh=True), **settings)[0].resumed
    assert run_all(scaled, [1], INLINE, **settings | {"shared": 3, "context": 3})[0].value == {"value": 3}


def test_progress_goes_to_stderr(capsys):
    run_all(scaled, range(1, 101), INLINE, shared=1, description="Work")
    out, err = capsys.readouterr()
    assert out == "" and err.splitlines() == [f"Work: {done} of 100" for done in range(10, 101, 10)]


def test_a_cluster_that_loses_its_last_worker_says_so(tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://", "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as running,
        cluster(running.scheduler_address, None) as place,
    ):
        running.sync(running.workers[0].close)
        waiting = place._replace(watch=lambda: (place.watch(), place.watch(), sys.exit()))
        with pytest.raises(SystemExit):
            next(_drain(scaled, deque([(0, 1)]), waiting, deque()))
    assert capsys.readouterr().err.count("has lost its last worker") == 1
