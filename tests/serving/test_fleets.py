"""Replicas behind a router, pools with settings of their own, and the switches that change a layer's graph."""

import pytest

import npusim
from compiler.ir.ranks import Parallelism, Shard
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.scheduler import Batch
from workloads.llm import Step, build_step, load_decoder
from workloads.llm.blocks import Switches

SMALL = {"random_input_len": 64, "random_output_len": 8, "engine": "ideal"}


def test_replicas_of_a_model_with_experts_do_not_wait_for_each_other(tiny_experts):
    one, four = (
        npusim.serve(tiny_experts, replicas=n, num_prompts=8 * n, router="round-robin", **SMALL) for n in (1, 4)
    )
    assert (four["chips"], four["mean_e2el_ms"]) == (4, pytest.approx(one["mean_e2el_ms"]))
    assert four.requests.replica.tolist() == [0, 1, 2, 3] * 8


def test_a_router_that_knows_prefixes_computes_each_only_once(tiny):
    load = SMALL | {
        "random_prefix_len": 1024,
        "num_prefixes": 4,
        "num_prompts": 64,
        "max_concurrency": 8,
        "replicas": 4,
    }
    misses = [
        (npusim.serve(tiny, router=own, **load).requests.cached_tokens == 0).sum() for own in ("prefix", "round-robin")
    ]
    assert misses[0] == 4 < 12 <= misses[1]


def test_the_stages_of_a_prefill_pool_overlap_even_with_async_scheduling(tiny):
    """Each prompt fills one step. Its token is dropped there, so no batch waits for it."""
    load = SMALL | {"random_input_len": 2048, "num_prompts": 32, "async_scheduling": True}
    one, two = (npusim.serve(tiny, prefill_pp=stages, **load).requests.first_token_ms.max() for stages in (1, 2))
    assert two < 0.75 * one


def test_goodput_counts_the_requests_within_every_limit(tiny):
    limit_ms = npusim.serve(tiny, num_prompts=64, **SMALL).requests.ttft_ms.min() + 1e-6  # the first step's 32 prompts
    result = npusim.serve(tiny, num_prompts=64, goodput=[f"ttft:{limit_ms:.6f}", "tpot:1000"], **SMALL)
    assert result["request_goodput"] == pytest.approx(result["request_throughput"] / 2)


def test_the_wait_for_a_decode_slot_belongs_to_the_first_token(tiny):
    result = npusim.serve(
        tiny, prefill_max_num_seqs=64, max_num_seqs=1, num_prompts=16, **SMALL | {"random_output_len": 64}
    )
    steps, (_, decode) = result.steps, result["pools"]
    assert result["mean_tpot_ms"] == pytest.approx(steps[steps.pool == "decode"].duration_ms.mean(), rel=0.01)
    assert decode["mean_wait_ms"] == pytest.approx(7.5 * 64 * result["mean_tpot_ms"], rel=0.02)
    assert result["mean_ttft_ms"] > decode["mean_wait_ms"]


def test_any_flag_of_a_server_can_be_the_prefill_pools_alone(tiny, cli):
    flags = ["--prefill-tensor-parallel-size", 2, "--prefill-replicas", 2, "--prefill-enforce-eager", "-o", "out"]
    summary = cli(
        "serve", tiny, *flags, "--random-input-len=64", "--random-output-len=4", "--num-prompts=4", "--json"
    ).json
    assert [(pool["name"], pool["chips"]) for pool in summary["pools"]] == [("prefill", 4), ("decode", 1)]
    modes = npusim.serving.result.ServingResult.load("out").steps.groupby("pool")["mode"].agg(set)
    assert modes.to_dict() == {"prefill": {"eager"}, "decode": {"graph"}}


@pytest.mark.parametrize(("slots", "overloaded"), [(4, True), (256, False)])
def test_an_overload_names_its_pool(tiny, slots, overloaded):
    load = SMALL | {"random_output_len": 400, "num_prompts": 60, "request_rate": 200}
    result = npusim.serve(tiny, prefill_tp=1, max_num_seqs=slots, **load)
    assert [pool["overloaded"] for pool in result["pools"]] == [False, overloaded]
    assert any("in the decode pool" in warning for warning in result.warnings) is overloaded


def test_ranks_that_cut_a_weight_between_them_each_hold_their_part():
    def weight_bytes(**switches):
        keywords = {"dp": 8, "ep": True, "params": {"layers": 4}, **switches}
        deployment = Deployment.of("deepseek_v3", *split_keywords(keywords))
        return deployment.decoder.weight_bytes(Shard(deployment.layout))

    saved = [weight_bytes() - weight_bytes(**{name: 4}) for name in ("head_tp", "output_tp", "mlp_tp")]
    whole = [2 * 129280 * 7168, 4 * 2 * 128 * 128 * 7168, 3 * 2 * 3 * 18432 * 7168]
    assert saved == [nbytes * 3 // 4 for nbytes in whole]


@pytest.mark.parametrize(
    ("switches", "collectives"),
    [
        (Switches("dispatch"), ["AllReduce", "MoeDispatch", "MoeCombine", "AllGather", "AllReduce"]),
        (Switches("dispatch", whole_shared_expert=True), ["AllReduce", "MoeDispatch", "MoeCombine", "AllGather"]),
        (Switches("dispatch", split_rows=True), ["AllGather", "ReduceScatter", "MoeDispatch", "MoeCombine"]),
        (Switches("all_gather", split_rows=True), ["AllGather", "ReduceScatter"] * 2),
    ],
)
def test_switches_change_the_collectives_of_a_layer(switches, collectives):
    decoder = load_decoder("deepseek_v2_lite").switched(switches)
    graph = build_step(decoder, Step((8,), (8,)), Shard(Parallelism(2, ep=True)), layers=[1])
    assert [node.op for node in graph.nodes if "group" in node.attributes] == collectives


@pytest.mark.parametrize(
    "switches",
    [{"head_tp": 4}, {"output_tp": 4}, {"mlp_tp": 4}, {"mla_preprocess": True}, {"overlap_shared_expert": True}],
    ids=str,
)
def test_each_switch_of_wide_decoding_makes_it_quicker(switches):
    options = {"soc": "910_9382", "dp": 32, "ep": True, "params": {"layers": 4}, "num_prompts": 32}
    options |= {"random_input_len": 16, "random_output_len": 8}
    plain, switched = (npusim.serve("deepseek_v3", **options, **own)["median_itl_ms"] for own in ({}, switches))
    assert 0.6 * plain < switched < plain


def test_context_parallelism_spares_each_rank_most_of_the_indexers_work():
    def timed(**switch):
        keywords = {"soc": "910_9382", "tp": 8, "params": {"layers": 1}, "engine": "ideal", **switch}
        deployment = Deployment.of("deepseek_v3_2", *split_keywords(keywords))
        model = deployment.timer.model
        core_us = model.cores(Batch((), 0, 0, ((4096, 65536),)), 1, 0).prefill_us
        return core_us, deployment.decoder.weight_bytes(Shard(deployment.layout))

    (whole_us, whole_bytes), (split_us, split_bytes) = timed(), timed(context_parallel=True)
    assert whole_us / 8 * 0.9 < split_us < whole_us / 3
    assert split_bytes - whole_bytes == 2 * (1536 * 128 * 192 + 512 * 128 * 256) * 7 // 8  # all heads' up-projections
