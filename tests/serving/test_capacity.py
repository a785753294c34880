import json

import pytest

import npusim
from npusim.serving.engines import ENGINES
from workloads.llm import layouts_of, load_decoder

LOAD = {"random_input_len": 64, "random_output_len": 8, "num_prompts": 48, "engine": "ideal"}
BATCH = {"max_num_seqs": 4, "max_num_batched_tokens": 128}
SIZES = ("tp", "pp", "dp", "ep")


def test_an_exhaustive_search_finds_nothing_with_fewer_chips(tiny):
    layouts = [layout for chips in range(1, 5) for layout in layouts_of(load_decoder(tiny), chips)]
    runs = [npusim.serve(tiny, **LOAD, **BATCH, **{key: getattr(own, key) for key in SIZES}) for own in layouts]
    answers = set()
    for reference in runs:
        ttft_ms, tpot_ms = (1.001 * reference[f"mean_{metric}_ms"] for metric in ("ttft", "tpot"))
        fewest = min(run["chips"] for run in runs if run["mean_ttft_ms"] <= ttft_ms and run["mean_tpot_ms"] <= tpot_ms)
        best = npusim.capacity(tiny, ttft_ms=ttft_ms, tpot_ms=tpot_ms, max_chips=4, **LOAD, **BATCH).best
        assert best["chips"] == fewest
        answers.add(fewest)
    assert len(answers) >= 3


def test_serve_with_the_answer_meets_the_limits_at_their_percentile(tiny):
    cramped = {"overrides": {"engine.scheduler.max_num_seqs": 4}}
    limit_ms = 0.8 * npusim.serve(tiny, **LOAD, **cramped)["p99_ttft_ms"]
    answer = npusim.capacity(tiny, ttft_ms=limit_ms, percentile=99, max_chips=2, **LOAD, **cramped)
    again = npusim.serve(tiny, **LOAD, **{key: answer.best[key] for key in (*SIZES, *BATCH)})
    assert again["p99_ttft_ms"] == pytest.approx(answer.best["ttft_ms"]) and again["p99_ttft_ms"] <= limit_ms
    assert again["chips"] == 1 and again["max_num_seqs"] > 4
    assert f"--max-num-seqs {again['max_num_seqs']}" in answer.launch


def test_if_nothing_holds_it_names_the_limit_and_the_best_to_be_had(tiny, cli, tmp_path):
    flags = ["--random-input-len", 64, "--random-output-len", 8, "--num-prompts", 8, "--max-chips", 2, "-j", 0]
    answer = cli("capacity", tiny, "--ttft-ms", 1000, "--tpot-ms", 0.001, *flags, "-o", "out", "--json").json
    least_ms = min(row["mean_tpot_ms"] for row in answer["candidates"])
    assert answer["best"] is None and f"TPOT fails: the best mean found is {least_ms:.1f} ms" in answer["verdict"]
    assert (tmp_path / "out" / "capacity.png").read_bytes().startswith(b"\x89PNG")
    assert "Nothing fits" in cli("capacity", "qwen3_32b", "--ttft-ms", 1000, "--max-chips", 1).out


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
