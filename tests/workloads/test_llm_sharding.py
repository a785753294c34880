import json

import numpy as np
import pytest

import npusim
import workloads
from compiler.ir.ranks import Parallelism, Shard
from compiler.target.systems import load_system
from tests.workloads.checkpoints import FAMILIES, SIZES, logits_of, save_model
from workloads.llm import check_parallelism, layouts_of, load_decoder
from workloads.llm.layouts import stage_layers

DISPATCH = {"system.experts.least_ranks": 2}
ALL_TO_ALL = DISPATCH | {"system.experts.most_tokens": 1, "system.experts.all_to_all": True}


@pytest.fixture
def tiny(tmp_path):
    """A config alone, so that the weights are seeded."""

    def write(family):
        (tmp_path / "config.json").write_text(
            json.dumps(SIZES | FAMILIES[family] | {"model_type": family, "dtype": "float32"})
        )
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("family", "layout", "overrides", "op"),
    [
        ("llama", {"tp": 4, "pp": 2}, {}, "Receive"),
        ("olmo2", {"tp": 4}, {}, "ReduceMean"),
        ("gpt2", {"tp": 2, "pp": 3, "dp": 2}, {}, "AllReduce"),
        ("gpt_oss", {"tp": 2, "dp": 2}, {}, "ReduceScatter"),
        ("qwen2_moe", {"tp": 2, "dp": 2, "ep": True}, {}, "ReduceScatter"),
        ("llama4_text", {"tp": 2, "ep": True}, DISPATCH, "MoeDispatch"),
        ("deepseek_v3", {"tp": 4, "dp": 2, "ep": True}, DISPATCH, "MoeDispatch"),
        ("glm_moe_dsa", {"pp": 3, "dp": 2, "ep": True}, ALL_TO_ALL, "MoeAllToAll"),
        ("qwen3_next", {"tp": 2, "pp": 2, "dp": 2, "ep": True}, ALL_TO_ALL, "MoeAllToAll"),
    ],
)
def test_a_step_with_history_gives_one_chips_logits(tiny, family, layout, overrides, op):
    model, replicas, generator = tiny(family), layout.get("dp", 1), np.random.default_rng(1)
    step = {"seq_len": 3, "kv_len": 9, "top_k": 0}
    whole = npusim.compile(model, params=step | {"batch": replicas})
    inputs = {name: generator.random(tensor.shape) for name, tensor in whole.graph.inputs.items()}
    inputs["input_ids"] = generator.integers(0, 61, (replicas, 3))
    spread = npusim.compile(model, params=step, overrides=overrides, **layout)
    last = Shard(spread.parallelism, spread.parallelism.chips - 1)
    assert op in {node.op for node in workloads.from_config(model, step, last, spread.system).nodes}
    logits = npusim.simulate(spread, inputs).outputs["logits"]
    np.testing.assert_allclose(logits, npusim.simulate(whole, inputs).outputs["logits"], atol=1e-4)


def test_a_range_of_batches_is_dispatched_and_passed_on(tiny):
    model, params = tiny("mixtral"), {"seq_len": 1, "batch": "1~3", "layers": 2, "top_k": 0}
    plans = (
        npusim.compile(model, params=params),
        npusim.compile(model, params=params, overrides=DISPATCH, tp=2, pp=2, ep=True),
    )
    whole, spread = (npusim.simulate(plan, {"input_ids": [[7]]}).outputs["logits"] for plan in plans)
    np.testing.assert_allclose(spread, whole, atol=1e-4)


def test_padding_to_equal_shares_loads_no_expert():
    """One token chooses 8 experts, so a typical one of 16 ranks has at most one to read."""
    params = {"phase": "decode", "layers": 1}
    result = npusim.simulate(npusim.compile("qwen3_30b_a3b", soc="910_9382", params=params, tp=16, ep=True))
    (gate_up,) = (row for row in result.rows("kernels") if "experts.gate_up_proj" in row["name"])
    assert gate_up["l2_bytes"] == pytest.approx(2048 * 2 * 768 * 2, rel=0.3)


def test_ranks_read_their_own_slices_of_a_checkpoint(tmp_path):
    model, ids = save_model(tmp_path, "glm4_moe"), np.arange(10).reshape(2, 5)
    plan = npusim.compile(tmp_path, params={"seq_len": 5, "top_k": 0}, tp=4, dp=2, ep=True)
    logits = npusim.simulate(plan, {"input_ids": ids}).outputs["logits"]
    np.testing.assert_allclose(logits, logits_of(model, ids)[:, -1], atol=1e-4)


def test_sizes_on_each_rank_match_a_count_by_hand():
    decoder, layout = load_decoder("qwen3_30b_a3b"), Parallelism(tp=8, pp=2, dp=2, ep=True)
    attention = 2048 * 128 * (4 + 1 + 1 + 4) + 2 * 128  # each of the 4 KV heads is on two ranks
    layer = attention + 2 * 2048 + 128 * 2048 + 8 * 3 * 768 * 2048
    assert decoder.weight_bytes(Shard(layout, 0)) == 2 * (24 * layer + 151936 // 8 * 2048)
    assert decoder.cache_bytes(1000, Shard(layout, 0)) == 1000 * 24 * 2 * 128 * 2


def test_layers_left_over_go_to_the_stages_before_the_last():
    assert [len(stage_layers(61, 8, stage)) for stage in range(8)] == [7, 7, 8, 8, 8, 8, 8, 7]
    for layers, stages in ((5, 5), (61, 16), (94, 7)):
        assert [index for stage in range(stages) for index in stage_layers(layers, stages, stage)] == [*range(layers)]


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        ("qwen2_5_7b", Parallelism(tp=8), "28 attention heads do not divide among 8 ranks.*work: --tp 4;"),
        ("llama4_scout", Parallelism(tp=5), "8 KV heads can be neither divided nor repeated.*--tp 4"),
        ("gpt2", Parallelism(pp=13), "12 layers are too few for 13 stages.*--pp 12"),
        ("llama3_8b", Parallelism(tp=2, ep=True), "no experts to spread.*work: --tp 2;"),
        ("mixtral_8x7b", Parallelism(tp=8, dp=2, ep=True), "8 experts are too few for the 16 ranks.*--tp 8 --dp 2;"),
        ("deepseek_v3", Parallelism(dp=48, ep=True), "256 experts do not divide among the 48 ranks.*--dp 64 --ep"),
    ],
)
def test_a_layout_that_cannot_work_names_the_reason_and_the_nearest(model, layout, message):
    with pytest.raises(npusim.OptionError, match=message):
        check_parallelism(load_decoder(model), layout)


def test_every_listed_layout_builds(tiny):
    layouts = layouts_of(load_decoder(model := tiny("qwen3_next")), 4)
    assert Parallelism(tp=2, dp=2, ep=True) in layouts
    assert Parallelism(tp=4) not in layouts  # it has two key heads
    for layout in layouts:
        assert workloads.from_config(model, {"seq_len": 2}, Shard(layout, 3)).outputs


@pytest.mark.parametrize(
    ("layout", "buffers"),
    [({"tp": 2, "dp": 2}, 2), ({"tp": 2, "dp": 2, "ep": True}, 2), ({"dp": 2}, 1), ({"tp": 2, "pp": 2}, 2), ({}, 0)],
    ids=str,
)
def test_a_plan_and_a_server_count_the_same_memory(layout, buffers):
    plan = npusim.compile("qwen3_30b_a3b", "910_9382", params={"layers": 2, "seq_len": 8}, **layout)
    system = load_system(None, plan.chip)
    counted = load_decoder("qwen3_30b_a3b", {"layers": 2}).memory(Shard(plan.parallelism), system)
    assert plan.ranks[0].hccl_bytes == counted.hccl_bytes == buffers * 400 * 2**20
    assert plan.ranks[0].memory.weights_bytes == pytest.approx(counted.weights_bytes, rel=1e-3)
