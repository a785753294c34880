import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest

import npusim
from npusim.host.values.arrays import npz_bytes, read_npz
from npusim.results.folders import Folder
from npusim.results.schema import TABLES
from npusim.runs.result import run_folder


@pytest.fixture(scope="module")
def plan():
    return npusim.compile("gemm", params={"m": 32, "n": 48, "k": 64})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_reads_back_as_it_was(plan, tmp_path):
    result = npusim.simulate(plan, values=True, detail="*")
    loaded = npusim.load_run(result.save(tmp_path / "new" / "run"))
    for name in ("summary", "source", "options", "chip", "warnings", "decisions", "elided"):
        assert getattr(loaded, name) == getattr(result, name)
    for table, columns in TABLES.items():
        assert loaded.rows(table) == result.rows(table) != []
        assert list(pandas.read_parquet(tmp_path / "new" / "run" / f"{table}.parquet")) == list(columns)
        pandas.testing.assert_frame_equal(getattr(loaded, table), getattr(result, table))
    np.testing.assert_equal(dict(loaded.outputs), dict(result.outputs))
    assert contents(loaded.save(tmp_path / "again")) == contents(tmp_path / "new" / "run")


def test_empty_tables_keep_their_columns(plan):
    frame = npusim.simulate(plan).instructions
    assert frame.empty and list(frame) == list(TABLES["instructions"])


def test_processes_write_equal_bytes_and_import_no_pandas(tmp_path, environment):
    for seed in "12":
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "npusim",
            "run",
            "squeezenet",
            "--streams=2",
            "--out",
            seed,
        ]
        ended = subprocess.run(
            command, cwd=tmp_path, env=environment | {"PYTHONHASHSEED": seed}, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
        assert "simpy" in imported and not imported & {"pandas", "scipy", "onnx", "matplotlib", "torch", "ml_dtypes"}
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_a_rerun_replaces_its_own_files_only(plan, tmp_path):
    npusim.simulate(plan, values=True).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    npusim.simulate(plan, cache="cold").save(tmp_path)
    assert npusim.load_run(tmp_path).options["cache"] == "cold"
    assert set(contents(tmp_path)) == {"notes.txt", "run.json", "trace.json", *(f"{name}.parquet" for name in TABLES)}


def test_outputs_that_the_user_added_are_theirs(plan, tmp_path):
    npusim.simulate(plan).save(tmp_path)
    (tmp_path / "outputs.npz").write_text("mine")
    assert not npusim.load_run(npusim.simulate(plan).save(tmp_path)).outputs
    with pytest.raises(npusim.FileError, match="did not write"):
        npusim.simulate(plan, values=True).save(tmp_path)
    assert (tmp_path / "outputs.npz").read_text() == "mine"


def test_saves_at_once_never_mix(plan, tmp_path):
    runs = [run_folder(npusim.simulate(plan, **own)) for own in ({"values": True}, {"cache": "cold"})]
    whole = [contents(run.save(tmp_path / f"alone{index}")) for index, run in enumerate(runs)]
    with ThreadPoolExecutor(2) as threads:
        for attempt in range(100):
            folder = tmp_path / str(attempt // 5)
            list(threads.map(Folder.save, runs, [folder] * 2))
            assert contents(folder) in whole


def test_a_save_that_is_stopped_half_way_is_not_read_and_can_be_repeated(plan, tmp_path, monkeypatch):
    result, replace = npusim.simulate(plan), os.replace
    result.save(tmp_path)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(os, "replace", lambda old, new: 1 / 0 if new.name == "trace.json" else replace(old, new))
        result.save(tmp_path)
    with pytest.raises(npusim.FileError, match="was stopped"):
        npusim.load_run(tmp_path)
    os.truncate(result.save(tmp_path) / "run.json", 100)
    assert npusim.load_run(result.save(tmp_path)).summary == result.summary


@pytest.mark.parametrize("name", ["thesis.tex", "run.json", "trace.json"])
def test_a_foreign_folder_is_left_alone(plan, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    for target in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(npusim.FileError, match="another --out"):
            npusim.simulate(plan).save(target)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("earlier", [False, True])
def test_a_full_disk_leaves_no_part_of_a_run(plan, tmp_path, monkeypatch, earlier):
    before = contents(npusim.simulate(plan).save(tmp_path / "run")) if earlier else None
    write_bytes = type(tmp_path).write_bytes

    def fill_up(path, data):
        if path.name == "trace.json":
            raise OSError(28, os.strerror(28))
        return write_bytes(path, data)

    monkeypatch.setattr(type(tmp_path), "write_bytes", fill_up)
    with pytest.raises(npusim.FileError, match="no space left"):
        npusim.simulate(plan, cache="cold").save(tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"] * earlier
    assert not earlier or contents(tmp_path / "run") == before


def test_newer_and_damaged_folders_are_refused(plan, tmp_path):
    result = npusim.simulate(plan)
    record = json.loads((result.save(tmp_path) / "run.json").read_text())
    (tmp_path / "tasks.parquet").write_bytes(b"PAR1")
    with pytest.raises(npusim.FileError, match=r"tasks\.parquet"):
        npusim.load_run(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(record | {"summary": {}}))
    with pytest.raises(npusim.FileError, match="lacks"):
        npusim.load_run(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": 2}))
    for action in (npusim.load_run, result.save):
        with pytest.raises(npusim.FileError, match="Upgrade"):
            action(tmp_path)


def test_outputs_keep_awkward_names_and_narrow_dtypes(tmp_path):
    import ml_dtypes

    arrays = {"file": np.arange(3), "a/b:0": np.array([1.5, -2.25], ml_dtypes.bfloat16), "allow_pickle": np.float16(2)}
    (tmp_path / "x.npz").write_bytes(npz_bytes(arrays))
    for loaded in (read_npz(tmp_path / "x.npz"), np.load(tmp_path / "x.npz")):
        assert {name: loaded[name].tolist() for name in loaded} == {
            "file": [0, 1, 2],
            "a/b:0": [1.5, -2.25],
            "allow_pickle": 2,
        }


@pytest.mark.parametrize("name", ["trace.json", "kernels.parquet", "run.json"])
def test_a_file_that_was_changed_is_not_replaced(plan, tmp_path, name):
    result = npusim.simulate(plan)
    file = result.save(tmp_path) / name
    file.write_text(json.dumps(json.loads(file.read_text()) | {"note": "mine"}) if name == "run.json" else "mine")
    before = contents(tmp_path)
    with pytest.raises(npusim.FileError, match=name):
        result.save(tmp_path)
    assert contents(tmp_path) == before
