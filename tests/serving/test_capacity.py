import json
import math
from pathlib import Path

import pytest

import npusim
from npusim.serving.search import trials
from npusim.serving.search.result import Capacity
from workloads.llm import layouts_of, load_decoder

SLOW = {"dram.bandwidth_gb_s": 2, "l2.size_bytes": "1MiB"}
LOAD = {"random_input_len": 64, "random_output_len": 16, "num_prompts": 48, "overrides": SLOW}
FLAGS = ["--random-input-len", 64, "--random-output-len", 8, "--num-prompts", 8]
SIZES = ("tp", "pp", "dp", "ep")
FIGURES = ("chips", "mean_ttft_ms", "mean_tpot_ms", "output_throughput", "kv_cache_tokens")


def figures(summary):
    return {key: summary[key] for key in FIGURES}


def highest_rate(model, **options):
    """The requests a second that one chip ends when it never waits."""
    return npusim.serve(model, **LOAD | {"num_prompts": 400}, **options)["request_throughput"]


def test_a_server_that_cannot_keep_up_never_meets(tiny):
    fixed = {"max_num_seqs": 8, "tp": 1, "pp": 1}
    load = LOAD | fixed | {"request_rate": 1.15 * highest_rate(tiny, **fixed)}
    one = npusim.serve(tiny, **load)
    limits = {"ttft_ms": 2 * one["mean_ttft_ms"], "tpot_ms": 2 * one["mean_tpot_ms"]}
    best = npusim.capacity(tiny, **limits, **load, max_chips=3).best
    longer = npusim.serve(tiny, **load | {"num_prompts": 480}, dp=best["dp"])
    assert best["chips"] == 2 and not longer["overloaded"] and longer["mean_ttft_ms"] <= limits["ttft_ms"]


def test_a_short_benchmark_that_flatters_is_run_for_longer(tiny):
    """All its requests come before the first has ended, so its batch never grows as it would."""
    load = LOAD | {"random_output_len": 200, "num_prompts": 10, "request_rate": 20, "tp": 1, "pp": 1}
    short, long = (npusim.serve(tiny, **load | {"num_prompts": count})["mean_tpot_ms"] for count in (10, 100))
    assert long > 1.1 * short
    answer = npusim.capacity(tiny, ttft_ms=5000, tpot_ms=1.05 * short, max_chips=1, max_num_seqs=256, **load)
    assert answer.best is None


def test_without_a_ttft_limit_every_user_gets_a_place(tiny):
    load = LOAD | {"max_concurrency": 16, "kv_cache_tokens": 8 * 128, "tp": 1, "pp": 1, "pools": "one"}
    assert npusim.capacity(tiny, tpot_ms=1e6, max_chips=4, **load).best["dp"] == 2
    assert npusim.capacity(tiny, ttft_ms=1e6, tpot_ms=1e6, max_chips=4, **load).best["dp"] == 1


def test_it_searches_the_limit_on_sequences_and_judges_a_percentile(tiny):
    cramped = LOAD | {"overrides": SLOW | {"engine.scheduler.max_num_seqs": 4}}
    limit_ms = 0.5 * npusim.serve(tiny, **cramped)["p99_ttft_ms"]
    best = npusim.capacity(tiny, ttft_ms=limit_ms, percentile=99, max_chips=2, **cramped).best
    assert best["chips"] == 1 and best["max_num_seqs"] > 4
    assert best["p99_ttft_ms"] == pytest.approx(best["ttft_ms"]) and best["ttft_ms"] <= limit_ms


def test_every_layout_is_a_candidate_or_has_its_reason(tiny_experts):
    limit_ms = 1.01 * npusim.serve(tiny_experts, **LOAD, replicas=2)["mean_ttft_ms"]
    answer = npusim.capacity(tiny_experts, ttft_ms=limit_ms, max_chips=4, **LOAD)
    named = {tuple(row[size] for size in SIZES) for row in answer.candidates + answer.pruned}
    layouts = [own for chips in range(1, 5) for own in layouts_of(load_decoder(tiny_experts), chips)]
    assert named >= {tuple(getattr(own, size) for size in SIZES) for own in layouts}
    assert all(row["reason"] for row in answer.pruned) and any(row["replicas"] == 2 for row in answer.candidates)


def test_a_layout_that_cannot_run_is_pruned_and_the_search_goes_on(tiny_experts):
    answer = npusim.capacity(tiny_experts, ttft_ms=1e6, head_tp=2, max_chips=2, **LOAD)
    assert answer.best["dp"] == 2 and "--head-tp 2 needs" in answer.pruned[0]["reason"]


def test_sure_holds_at_the_slow_end_of_its_range(tiny):
    load = {"random_input_len": 600, "random_output_len": 8, "num_prompts": 32}
    answer = npusim.capacity(tiny, ttft_ms=1.05 * npusim.serve(tiny, **load)["mean_ttft_ms"], max_chips=4, **load)
    limit_ms = answer.limits["ttft_ms"]
    assert answer.best["chips"] == 1 < answer.sure["chips"] and answer.sure in answer.candidates
    assert answer.sure["ttft_high_ms"] <= limit_ms < answer.best["ttft_high_ms"]
    assert npusim.capacity(tiny, ttft_ms=limit_ms, engine="ideal", **load).sure is None


def test_with_prices_the_cheapest_chip_wins(tiny):
    asked = {"soc": "910B2,910B4", "ttft_ms": 1e6, "random_input_len": 64, "random_output_len": 8, "num_prompts": 8}
    for prices, cheapest in (
        ({"910B2": 3, "910B4": 2.5}, "Ascend910B4"),
        ({"910b2": "2", "910B4": 2.5}, "Ascend910B2"),
    ):
        best = npusim.capacity(tiny, price=prices, **asked).best
        assert (best["soc"], best["cost_per_hour"]) == (cheapest, min(map(float, prices.values())))
        assert best["cost_per_million_tokens"] == pytest.approx(best["cost_per_hour"] * best["duration"] / 3600 / 64e-6)
    assert npusim.capacity(tiny, whole_servers=True, tp=1, pp=1, **asked).best["dp"] == 8


@pytest.mark.parametrize("key", ["max_concurrency", "request_rate"])
def test_given_chips_hold_the_highest_load_and_no_more(tiny, cli, key):
    load = LOAD | {"num_prompts": 64, "dp": 2, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
    limits = {"ttft_ms": 1e4, "tpot_ms": npusim.serve(tiny, max_concurrency=12, **load)["mean_tpot_ms"] * 1.001}
    best = npusim.capacity(tiny, chips=2, **limits, **load, **{key: 1}).best
    assert best["chips"] == 2 and best["tpot_ms"] <= limits["tpot_ms"]
    assert figures(cli("serve", *best["serve"], "--json").json) == figures(best)
    higher = (
        {"max_concurrency": best[key] + 2} if key == "max_concurrency" else {key: 1.1 * best[key], "num_prompts": 640}
    )
    assert npusim.serve(tiny, **load | higher)["mean_tpot_ms"] > limits["tpot_ms"]


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({"tp": 2, "cudagraph_mode": "piecewise", "async_scheduling": False, "kv_cache_tokens": 1024}, 1),
        ({"tp": 2, "dp": 8, "replicas": 2, "ep": False, "hccl_buffsize": 256, "overlap_shared_expert": True}, 4),
        ({"tp": 4, "pp": 4, "ep": True, "fused_experts": True}, 2),
        ({"dp": 2, "ep": True, "prefill_tp": 2, "prefill_replicas": 2, "prefill_enforce_eager": True}, 3),
        ({"tp": 1, "num_speculative_tokens": 2, "speculative_method": "eagle3", "eager_drafts": True}, 1),
        ({"engine": "sglang", "tp": 2, "dp": 8, "ep": False, "num_speculative_tokens": 1}, 2),
        ({"engine": "sglang", "tp": 2, "prefill_tp": 1, "enable_chunked_prefill": False}, 2),
    ],
    ids=str,
)
def test_the_launch_script_and_the_arguments_give_the_same_figures(tiny_experts, cli, tmp_path, options, lines):
    load = {"random_input_len": 64, "random_output_len": 8, "num_prompts": 8}
    answer = npusim.capacity(tiny_experts, ttft_ms=1e6, out=tmp_path / "sized", **load, **options)
    assert sum(not line.startswith("#") for line in answer.launch.splitlines()) == lines
    again = cli("serve", "--from", "sized/launch.sh", *FLAGS, "--json").json
    assert figures(again) == figures(answer.best) and not again["ignored_options"]
    assert figures(cli("serve", *answer.best["serve"], "--json").json) == figures(answer.best)


def test_only_a_modelslim_checkpoint_is_launched_with_its_flag(tiny, tmp_path):
    config = json.loads(Path(tiny).read_text())
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    for name, stated in (("awq", {"quantization_config": awq}), ("slim", {})):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | stated))
    (tmp_path / "slim" / "quant_model_description.json").write_text('{"model.layers.0.mlp.up_proj.weight": "W8A8"}')
    awq, slim = (npusim.capacity(tmp_path / name, ttft_ms=1e6, num_prompts=1).launch for name in ("awq", "slim"))
    assert "--quantization" not in awq and "--quantization ascend" in slim and "--max-model-len 1152" in slim


def test_a_search_that_was_stopped_goes_on_where_it_was(tiny, tmp_path, monkeypatch):
    asked = {"ttft_ms": 0.7 * npusim.serve(tiny, **LOAD)["mean_ttft_ms"], "max_chips": 3, **LOAD}
    made, make, most = [], trials._Attempt.make, [math.inf]

    def counted(attempt):
        if len(made) >= most[0]:
            raise KeyboardInterrupt
        made.append(attempt.job)
        return make(attempt)

    monkeypatch.setattr(trials._Attempt, "make", counted)
    whole, jobs = npusim.capacity(tiny, **asked), len(made)
    most[0] = 2 * jobs - 1
    with pytest.raises(KeyboardInterrupt):
        npusim.capacity(tiny, out=tmp_path / "sized", **asked)
    most[0] = math.inf
    made.clear()
    assert npusim.capacity(tiny, out=tmp_path / "sized", **asked).best == whole.best and 0 < len(made) < jobs
    assert Capacity.load(tmp_path / "sized").best == whole.best


def test_a_cluster_times_a_checkpoint_with_the_scheme_beside_its_config(tiny, tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "config.json").write_text(Path(tiny).read_text())
    (tmp_path / "quant_model_description.json").write_text('{"model.layers.0.mlp.up_proj.weight": "W8A8"}')
    settings = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://", "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as cluster:
        best = npusim.capacity(tmp_path, ttft_ms=1e6, scheduler=cluster.scheduler_address, **LOAD).best
    assert best["quant"] == "w8a8" and best == npusim.capacity(tmp_path, ttft_ms=1e6, **LOAD).best


def test_workers_give_the_same_answer(tiny):
    asked = {"ttft_ms": 0.7 * npusim.serve(tiny, **LOAD)["mean_ttft_ms"], "max_chips": 2, **LOAD}
    assert npusim.capacity(tiny, workers=2, **asked).candidates == npusim.capacity(tiny, **asked).candidates


def test_if_nothing_holds_it_names_the_limit_and_the_best_to_be_had(tiny, cli, tmp_path):
    flags = ["--ttft-ms", 1000, "--tpot-ms", 0.001, *FLAGS, "--max-chips", 2, "-j", 0]
    answer = cli("capacity", tiny, *flags, "-o", "out", "--json").json
    least_ms = min(row["mean_tpot_ms"] for row in answer["candidates"])
    assert answer["best"] is None and f"TPOT fails: the best mean found is {least_ms:.1f} ms" in answer["verdict"]
    assert (tmp_path / "out" / "capacity.png").read_bytes().startswith(b"\x89PNG")
    assert "Nothing fits" in cli("capacity", "qwen3_32b", "--ttft-ms", 1000, "--max-chips", 1, "-j", 0).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tpot-ms 10 --random-output-len 1", "no TPOT to limit"),
        ("--ttft-ms 10 --chips 2 --max-chips 4", "leave --max-chips out"),
        ("--ttft-ms 10 --soc 910B2,910B4 --price 910B2=1", "Ascend910B4 has no price"),
        ("--ttft-ms 10 --price 910B2=1 --price 910B4=1", "not searched"),
        ("--ttft-ms 10 --price 910B2=$3", "plain number"),
        ("--ttft-ms 10 --whole-servers --max-chips 4", "has 8 chips"),
        ("--ttft-ms 10 --pools one --prefill-tp 2", "no prefill pool"),
        ("--ttft-ms 10 --pools split --chips 1", "in two pools"),
        ("--ttft-ms 10 --tp 3", "No layout"),
    ],
)
def test_a_question_without_an_answer_is_refused_and_writes_nothing(tiny, cli, tmp_path, flags, message):
    refused = cli("capacity", tiny, *flags.split(), "-o", "out")
    assert refused.status == 2 and message in refused.err and not (tmp_path / "out").exists()
