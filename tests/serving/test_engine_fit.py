import json

import pytest

import npusim
from npusim.serving.engines import ENGINES


def test_calibration_recovers_an_engine_from_its_benchmarks(tiny, cli, tmp_path):
    slower = {"overrides": {"engine.host.step_us": "3x", "engine.host.sequence_us": "4x"}}
    load = {"random_input_len": 64, "random_output_len": 8, "num_prompts": 8}
    with open(tmp_path / "results.json", "w") as file:
        for count in (1, 8):
            result = npusim.serve(tiny, max_concurrency=count, **load, **slower).summary
            print(json.dumps(result | {"request_rate": "inf", "max_concurrency": count}), file=file)
    assert cli("calibrate", "engine", tiny, "results.json", "-o", "mine.toml").status == 0
    assert ENGINES.load("mine.toml").name == "mine"
    usual, fitted, true = (
        npusim.serve(tiny, max_concurrency=4, **load, **own) for own in ({}, {"engine": "mine.toml"}, slower)
    )
    assert fitted["mean_tpot_ms"] == pytest.approx(true["mean_tpot_ms"], rel=0.05)
    assert usual["mean_tpot_ms"] < 0.7 * true["mean_tpot_ms"]
    (tmp_path / "results.json").write_text('{"completed": 3}')
    assert "total_input_tokens" in cli("calibrate", "engine", tiny, "results.json", "-o", "mine.toml").err
