"""A 200-point sweep as users run it: in processes of its own, locally and on a Dask cluster on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import pandas
import pytest

VARY = [
    "--vary=cores.cube=1,2,3,4,6,8,12,16,20,24",
    "--vary=dram.bandwidth_gb_s=100,200,400,800,1600",
    "--vary=input-shape=x:16,128|x:512,128",
    "--vary=cache=warm,cold",
]


class Sweep:
    def __init__(self, folder, environment):
        self.folder, self.environment = folder, environment
        model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
            net (float[N, 128] x) => (float[M, 64] y) { p = MatMul(x, w)  q = Reshape(p, shape)  y = Softmax(q) }""")
        arrays = {"w": np.ones((128, 128), np.float32), "shape": np.array([-1, 64])}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
        (folder / "models").mkdir()
        onnx.save(
            model, folder / "models" / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0
        )

    def start(self, *arguments):
        command = [sys.executable, "-m", "npusim", "sweep", "models/net.onnx", *VARY, "--out=out", *arguments]
        self.process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    def finished_points(self):
        journal = self.folder / "out" / "points.jsonl"
        return journal.read_bytes().count(b"\n") if journal.exists() else 0

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.poll() is None, self.process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def end(self):
        _, err = self.process.communicate(timeout=300)
        assert "Traceback" not in err
        return self.process.returncode, err, pandas.read_parquet(self.folder / "out" / "results.parquet")


@pytest.fixture(scope="module")
def local_results(tmp_path_factory, environment):
    """From a sweep that Ctrl-C stopped and a second command resumed."""
    sweep = Sweep(tmp_path_factory.mktemp("local"), environment)
    sweep.start("--workers=2")
    sweep.wait_until(lambda: sweep.finished_points() >= 5)
    os.killpg(sweep.process.pid, signal.SIGINT)
    status, _, partial = sweep.end()
    kept = sweep.finished_points()
    assert status == 130 and 5 <= kept < 200 and kept - len(partial) in (0, 1)
    sweep.start("--workers=2")
    status, err, results = sweep.end()
    assert status == 0 and f"{kept} of 200 kept" in err and sweep.finished_points() == 200
    return results


def test_an_interrupted_sweep_resumes(local_results):
    assert len(local_results) == 200 and local_results.error.isna().all() and local_results.latency_us.nunique() > 10


def test_a_cluster_with_no_shared_disk_that_loses_a_worker_gives_the_same_rows(local_results, tmp_path, environment):
    distributed = pytest.importorskip("distributed")
    sweep = Sweep(tmp_path, environment)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with distributed.LocalCluster(n_workers=0, threads_per_worker=1, processes=True, **settings) as cluster:
        sweep.start(f"--scheduler={cluster.scheduler_address}")
        sweep.wait_until(lambda: cluster.scheduler.tasks)
        shutil.rmtree(tmp_path / "models")  # before any worker exists, so they can read only what was sent
        cluster.scale(2)
        sweep.wait_until(lambda: sweep.finished_points() >= 5)
        busy = next(worker for worker in list(cluster.scheduler.workers.values()) if worker.has_what)
        os.kill(busy.pid, signal.SIGKILL)
        assert sweep.finished_points() < 200
        status, _, results = sweep.end()
    assert status == 0 and sweep.finished_points() == 200
    pandas.testing.assert_frame_equal(results, local_results, check_exact=True)
