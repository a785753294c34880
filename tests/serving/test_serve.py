import random
import shlex
from pathlib import Path

import numpy as np
import pytest

import npusim
from compiler.ir.ranks import Parallelism
from compiler.target.systems import load_system
from npusim.serving.deployment import Deployment
from npusim.serving.engines import ENGINES
from npusim.serving.experts import exchange_of, imbalance
from npusim.serving.forward import Shape
from npusim.serving.graphs import Captured
from npusim.serving.keywords import split_keywords
from npusim.serving.result import ServingResult
from npusim.serving.scheduler import Batch
from npusim.serving.search.result import Capacity
from workloads.llm.blocks import Experts, Mlp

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


def test_the_slowest_step_of_a_long_answer_is_its_last(tiny):
    result = npusim.serve(tiny, engine="ideal", random_input_len=1, random_output_len=3000, num_prompts=1)
    assert result["slowest_step"] == result.steps.duration_ms.idxmax() == 2999


def test_interpolated_steps_are_within_two_percent_of_simulated_ones():
    params, generator = {"layers": 6}, random.Random(0)
    deployment = Deployment.of("qwen3_8b", *split_keywords({"engine": "ideal", "params": params}))
    for decoding, chunks in ((0, ((1100, 1100),)), (21, ()), (21, ((1070, 2500),))):
        cached = tuple(generator.randint(600, 1000) for _ in range(decoding))
        cost = deployment.timer.price([Batch(cached, 0, sum(cached), chunks)])
        query_lens, kv_lens = zip(*((1, length + 1) for length in cached), *chunks)
        direct_us = run_us("qwen3_8b", params | {"query_lens": query_lens, "kv_lens": kv_lens})
        assert sum(cost.parts_us) == pytest.approx(direct_us, rel=0.02)


@pytest.mark.parametrize("count", [25, 26])
def test_no_step_is_interpolated_across_a_change_of_algorithm(count):
    """On four chips, HCCL reduces 25 rows of 5,120 values in one round, and 26 in two."""
    options = {"params": {"layers": 8}, "tp": 4}
    timer = Deployment.of("qwen3_32b", *split_keywords({"engine": "ideal", **options})).timer
    plan = npusim.compile("qwen3_32b", params={"layers": 8, "kv_lens": [501] * count}, tp=4)
    rows = npusim.simulate(plan).rows("kernels")
    link_us = sum(row["duration_us"] for row in rows if "layers." in row["name"] and "AllReduce" in row["name"])
    assert timer.price([Batch((500,) * count, 0, 500 * count)]).parts_us[2] == pytest.approx(link_us, rel=0.03)


def test_an_eager_decode_of_latent_attention_has_the_launches_of_its_plan():
    keywords = {"engine": "ideal", "enforce_eager": True, "params": {"layers": 2}}
    model = Deployment.of("deepseek_v3", *split_keywords(keywords)).timer.model
    (work,) = model.stages(Shape("eager", 2, 2, prefills=False, decodes=True))
    plan = npusim.compile("deepseek_v3", params={"layers": 2, "kv_lens": [300, 400]})
    assert work.launches == sum(task.name.startswith("layers.") for task in plan.kernel_tasks)


def captured(engine="vllm-ascend", drafts=0, **options):
    serving = split_keywords(options)[1]
    return Captured(ENGINES.load(engine).asked(serving), drafts, bool(serving.cudagraph_capture_sizes))


def test_graphs_pad_and_larger_steps_run_eagerly():
    launches = [captured().launch(*step) for step in ((3, False), (41, True), (257, True))]
    assert launches == [("graph", 4), ("piecewise", 48), ("eager", 257)]
    assert captured(drafts=1).launch(257, False) == ("graph", 272)


def test_the_largest_graph_is_the_last_listed_size_within_a_full_batch():
    assert captured(max_num_seqs=12).sizes == [1, 2, 4, 8]
    assert captured(max_num_seqs=12, drafts=2).sizes == [3, 6, 9, 18, 24]  # from 1, 2, 4, 8, 16 and 24; 33 is past 32
    assert captured(max_num_seqs=12, cudagraph_capture_sizes=[12, 20]).sizes == [12, 20]
    assert captured("sglang", max_num_seqs=10, drafts=1).sizes == [2, 4, 8, 16, 20]


@pytest.mark.parametrize("prompt", [False, True])
def test_an_eager_step_takes_what_the_simulated_host_and_device_take(prompt):
    batch = Batch((), 0, 0, ((512, 512),)) if prompt else Batch((500,) * 8, 0, 4000)
    params = {"layers": 12} | ({"seq_len": 512} if prompt else {"kv_lens": [501] * 8})
    for launch_us in (20, 200):
        keywords = {"engine": "ideal", "enforce_eager": True, "overrides": {"engine.host.kernel_us": launch_us}}
        timer = Deployment.of("qwen3_8b", *split_keywords(keywords | {"params": {"layers": 12}})).timer
        plan = npusim.compile("qwen3_8b", params=params, overrides={"host.kernel_launch_us": launch_us})
        whole_us = launch_us + npusim.simulate(plan, launch="eager").latency_us
        assert sum(timer.price([batch]).stages_us) == pytest.approx(whole_us, rel=0.02)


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
        return sum(deployment.timer.price([Batch((64,), 0, 64)]).parts_us)

    assert step_us(10) - step_us(0) == pytest.approx(10 * (2 * 4 + 2))  # two a layer, the embedding's and the head's


@pytest.mark.parametrize(
    ("soc", "tp", "tokens", "exchange"),
    [
        ("910_9382", 2, 64, "dispatch"),
        ("910_9382", 2, 65, "all_to_all"),
        ("910B2", 8, 64, "all_gather"),
        ("910B2", 16, 64, "dispatch"),
        ("910B2", 16, 65, "all_gather"),
        ("950PR", 4, 64, "dispatch"),
        ("950PR", 4, 65, "all_gather"),
        ("950PR", 16, 65, "all_to_all"),
    ],
)
def test_tokens_are_dispatched_only_up_to_the_largest_graph(soc, tp, tokens, exchange):
    system, block = load_system(None, npusim.load_chip(soc)), Experts(128, 8, Mlp(64, "silu"))
    assert exchange_of(tokens, 64, block, Parallelism(tp, ep=True), system) == exchange


def test_the_busiest_rank_of_a_small_step_is_that_of_random_draws():
    draws = np.random.default_rng(0).multinomial(128, [1 / 8] * 8, 2000)
    assert imbalance(0, 256, 8, 128) == pytest.approx(draws.max(axis=1).mean() / 16, rel=0.03)


def test_a_stated_skew_replaces_the_engines_spread(tiny_experts):
    stated, usual = (Deployment.of(tiny_experts, *split_keywords({"params": own})) for own in ({"expert_skew": 0}, {}))
    assert stated.engine.expert_spread == 0 < usual.engine.expert_spread


@pytest.mark.parametrize(("method", "accepted"), [("mtp", 1 + 0.7 + 0.49), ("ngram", 1 + 0.2 + 0.04), (None, 1.853)])
def test_each_method_of_drafting_has_its_own_acceptance(tiny, method, accepted):
    result = npusim.serve(tiny, num_speculative_tokens=2, speculative_method=method, **SMALL)
    assert (result["speculative_method"], result["acceptance_length"]) == (
        method or "eagle3",
        pytest.approx(accepted, abs=1e-3),
    )


def test_a_draft_model_takes_its_own_time_and_memory(tiny):
    options = SMALL | {"num_speculative_tokens": 1, "acceptance_length": 1, "engine": "ideal"}
    free = npusim.serve(tiny, speculative_method="ngram", **options)
    twin = npusim.serve(tiny, draft_model=tiny, **options)
    assert twin["mean_tpot_ms"] / free["mean_tpot_ms"] == pytest.approx(2, rel=0.2)
    assert twin["kv_cache_tokens"] / free["kv_cache_tokens"] == pytest.approx(0.5, rel=0.01)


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
        (["--acceptance-length", 2], "--acceptance-length"),
        (["--max-model-len", "1k"], "would reject every request"),
        (["--max-model-len", 9000, "--kv-cache-tokens", 8192], "would not start"),
        (["--head-tp", 2], "needs a model with experts"),
        (["--goodput", "ttft=3"], "ttft:MS"),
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
    engine = npusim.serve(tiny, engine=SAVED.with_name("engine_version_2") / "engine.toml", **SMALL).engine
    assert (engine["host"]["step_us"], engine["scheduler"]["prefills_first"]) == (1234, True)


def test_an_option_of_run_alone_is_refused(tiny, cli):
    refused = cli("serve", tiny, "--check-precision")
    assert refused.status == 2 and "--check-precision" in refused.err


def test_odds_are_stated_only_for_the_kinds_of_server_that_were_measured(cli, tiny):
    usual, pooled = (cli("serve", tiny, *FLAGS, *more).out for more in (["--tp", 2], ["--prefill-tp", 1]))
    assert "four times in five" in usual and "four times in five" not in pooled
    assert "no server with separate pools was measured" in " ".join(pooled.split())


def test_rows_that_only_fill_the_ranks_shares_reach_no_expert():
    def decode_us(sequences):
        keywords = {"soc": "910_9382", "tp": 16, "ep": True, "sequence_parallel": True, "params": {"layers": 2}}
        timer = Deployment.of("qwen3_235b_a22b", *split_keywords(keywords | {"engine": "ideal"})).timer
        return timer.model.stages(Shape("graph", sequences, sequences, prefills=False, decodes=True))[0].compute_us

    assert decode_us(1) < 0.7 * decode_us(16)
