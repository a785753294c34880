import random
import shlex
from pathlib import Path

import numpy as np
import pytest

import npusim
from npusim.serving.deployment import Deployment
from npusim.serving.engines import ENGINES
from npusim.serving.options import split_keywords
from npusim.serving.result import ServingResult
from npusim.serving.scheduler import Batch
from npusim.serving.search.result import Capacity

SMALL = {"random_input_len": 64, "random_output_len": 8, "num_prompts": 8}
FLAGS = ["--random-input-len", 64, "--random-output-len", 8, "--num-prompts", 8]
SAVED = Path(__file__).parents[1] / "formats" / "serving_version_1"


def run_us(model, params, **options):
    return npusim.simulate(npusim.compile(model, params=params, **options)).latency_us


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}], ids=str)
def test_one_request_on_the_ideal_engine_takes_what_run_says(tiny, layout):
    result = npusim.serve(tiny, engine="ideal", random_input_len=500, random_output_len=9, num_prompts=1, **layout)
    prefill_us, decode_us = (run_us(tiny, own, **layout) for own in ({"seq_len": 500}, {"kv_lens": [504]}))
    assert 1000 * result["mean_ttft_ms"] == pytest.approx(prefill_us, rel=0.03)
    assert 1000 * result["mean_tpot_ms"] == pytest.approx(decode_us, rel=0.03)
    assert result["host_ms"] == pytest.approx(0, abs=1e-9)


def test_interpolated_steps_are_within_two_percent_of_simulated_ones():
    params, generator = {"layers": 6}, random.Random(0)
    deployment = Deployment.of("qwen3_8b", *split_keywords({"engine": "ideal", "params": params}))
    for decoding, chunks in ((0, ((1100, 1100),)), (21, ()), (21, ((1070, 2500),))):
        cached = tuple(generator.randint(600, 1000) for _ in range(decoding))
        cost = deployment.timer(deployment.layout).price([Batch(cached, 0, sum(cached), chunks)])
        query_lens, kv_lens = zip(*((1, length + 1) for length in cached), *chunks)
        direct_us = run_us("qwen3_8b", params | {"query_lens": query_lens, "kv_lens": kv_lens})
        assert sum(cost.parts_us) == pytest.approx(direct_us, rel=0.02)


def test_graphs_pad_and_larger_steps_run_eagerly():
    engine = ENGINES.load("vllm-ascend")
    launches = [engine.launch(*step) for step in ((3, False, 0), (41, True, 0), (257, True, 0), (257, False, 1))]
    assert launches == [("graph", 4), ("piecewise", 48), ("eager", 257), ("graph", 272)]


def test_the_hosts_time_adds_to_the_devices_or_hides_behind_it(tiny):
    def tpot_ms(is_async, step_us):
        options = {"overrides": {"engine.host.step_us": step_us}, "async_scheduling": is_async}
        return npusim.serve(tiny, engine="ideal", **SMALL, **options)["mean_tpot_ms"]

    device_ms = tpot_ms(False, 0)
    assert [tpot_ms(False, 20), tpot_ms(True, 20), tpot_ms(True, 9000)] == pytest.approx(
        [device_ms + 0.02, device_ms, 9]
    )


def test_the_device_waits_at_each_collective(tiny):
    def step_us(join_us):
        deployment = Deployment.of(
            tiny, *split_keywords({"engine": "ideal", "tp": 2, "overrides": {"engine.host.join_us": join_us}})
        )
        return sum(deployment.timer(deployment.layout).price([Batch((64,), 0, 64)]).parts_us)

    assert step_us(10) - step_us(0) == pytest.approx(10 * (2 * 4 + 2))  # two a layer, the embedding's and the head's


def test_the_host_cannot_run_ahead_of_an_all_to_all(tiny_experts):
    def host_us(tokens):
        keywords = {"engine": "ideal", "soc": "Ascend910_9382", "tp": 2, "ep": True, "max_num_seqs": 64}
        keywords |= {"enforce_eager": True, "overrides": {"engine.host.collective_us": 1}}
        deployment = Deployment.of(tiny_experts, *split_keywords(keywords))
        return deployment.timer(deployment.layout).price([Batch((), 0, 0, ((tokens, tokens),))]).parts_us[-1]

    assert [host_us(64), host_us(65)] == pytest.approx([0, 4 * 4], abs=1e-6)  # four collectives a layer


def test_the_busiest_rank_of_a_small_step_is_that_of_random_draws():
    engine = ENGINES.load("ideal", {"expert_spread": 1e-6})
    draws = np.random.default_rng(0).multinomial(128, [1 / 8] * 8, 2000)
    assert engine.imbalance(256, 8, 128) == pytest.approx(draws.max(axis=1).mean() / 16, rel=0.03)


def test_a_stated_skew_replaces_the_engines_spread(tiny_experts):
    stated, usual = (Deployment.of(tiny_experts, *split_keywords({"params": own})) for own in ({"expert_skew": 0}, {}))
    assert stated.engine.imbalance(8, 2, 16) == 1 < usual.engine.imbalance(8, 2, 16)


def test_one_seed_gives_one_result(tiny):
    first, again, other = (npusim.serve(tiny, **SMALL, request_rate=200, seed=seed).summary for seed in (1, 1, 2))
    assert first == again != other


def test_the_folder_adds_up_and_a_step_can_be_run_again(tiny, cli, read_trace, tmp_path):
    summary = cli("serve", tiny, *FLAGS, "--engine", "ideal", "--max-concurrency", 4, "-o", "out", "--json").json
    saved = ServingResult.load("out")
    steps, requests = saved.steps, saved.requests
    assert (len(steps), steps.prefill_tokens.sum(), steps.decode_tokens.sum()) == (summary["steps"], 8 * 64, 8 * 7)
    assert (steps.start_ms + steps.duration_ms).tolist() == pytest.approx(
        [*steps.start_ms[1:], 1000 * summary["duration"]]
    )
    assert requests.ttft_ms.mean() == pytest.approx(summary["mean_ttft_ms"])
    assert sum(saved.attribution.values()) == pytest.approx(1000 * summary["mean_e2el_ms"])
    assert len(read_trace((tmp_path / "out" / "trace.json").read_bytes())) == 1 + 4
    line = cli("serve", "out", "--step", 3).out
    assert "kv_lens=67,67,67,67" in line
    assert cli(*shlex.split(line)[1:], "--json").json["latency_us"] == pytest.approx(
        1000 * steps.duration_ms[3], rel=0.03
    )


def test_experts_drafts_and_a_prefill_pool_work_together(tiny_experts):
    result = npusim.serve(
        tiny_experts, dp=2, ep=True, prefill_tp=1, num_speculative_tokens=1, acceptance_length=2, **SMALL
    )
    assert (result["chips"], result["total_output_tokens"]) == (3, 64)
    assert result.steps.groupby("pool").prefill_tokens.sum().to_dict() == {"prefill": 8 * 64, "decode": 0}
    assert result.steps.decode_tokens.sum() == 8 * 4 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-cache-tokens", 512], "Request 0 can never fit"),
        (["--num-prompts", 10**7], "past the limit of 1,000,000"),
        (["--no-enable-chunked-prefill", "--max-num-batched-tokens", 512], "1,024 input tokens"),
        (["--num-speculative-tokens", 2], "--acceptance-length"),
        (["--request-rate", "nan"], "--request-rate"),
        (["--requests", "x.csv", "--random-input-len", 5], "leave --random-input-len out"),
        (["--param", "batch=4"], "the requests decide"),
        (["--engine", "idael"], "ideal"),
        (["--set", "engine.host.stepus=1"], "host.step_us"),
        (["--set", "dram.size_bytes=1MiB"], "does not fit"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, cli, flags, message):
    ended = cli("serve", tiny, *flags)
    assert ended.status == 2 and message in ended.err


def test_diff_and_sweep_take_serving_runs(tiny, cli):
    rows = cli("sweep", tiny, *FLAGS, "--vary", "max_concurrency=1,8", "-j", 0, "--json").json["results"]
    runs = [npusim.serve(tiny, **SMALL, max_concurrency=count, out=f"run{count}") for count in (1, 8)]
    assert [row["mean_ttft_ms"] for row in rows] == [run["mean_ttft_ms"] for run in runs]
    difference = npusim.diff("run1", runs[1])
    assert difference["settings"] == [{"name": "max_concurrency", "a": 1, "b": 8}]
    assert sum(row["change_us"] for row in difference["causes"]) == pytest.approx(difference["change_us"])
    assert cli("diff", "run1", "run8", "--fail-above", 1).status == 1


def test_saved_folders_and_engine_files_still_open(tiny):
    result = ServingResult.load(SAVED / "serve")
    assert (result["completed"], len(result.requests), len(result.steps)) == (2, 2, result["steps"])
    assert result.command(2).endswith("--param query_lens=1,1 --param kv_lens=18,18")
    assert Capacity.load(SAVED / "capacity").best["chips"] == 1
    assert npusim.serve(tiny, engine=SAVED / "engine.toml", **SMALL).engine["host"]["step_us"] == 2500


def test_an_option_of_run_alone_is_refused(tiny, cli):
    refused = cli("serve", tiny, "--check-precision")
    assert refused.status == 2 and "--check-precision" in refused.err
