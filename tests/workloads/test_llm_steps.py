import csv
import json

import numpy as np
import pytest

import npusim
import workloads
from tests.workloads.checkpoints import SIZES
from workloads.llm import Step, build_step, load_decoder
from workloads.suites import load_suite


def kernels_of(model, layer, soc="Ascend910B2", **params):
    plan = npusim.compile(model, soc, params={"phase": "decode", "batch": 8, **params}, allow_oversize=True)
    kernels = npusim.simulate(plan).kernels
    return kernels[kernels.name.str.match(rf"layers\.{layer}[./]")].type.tolist()


def test_a_dense_layer_launches_the_kernels_of_the_engines():
    assert kernels_of("qwen3_0_6b", 1, layers=2) == [
        *("AddRmsNorm", "MatMulV2", "SplitQkvRmsNormRope", "ScatterPaKvCache", "FusedInferAttentionScore", "MatMulV2"),
        *("AddRmsNorm", "MatMulV2", "SwiGlu", "MatMulV2"),
    ]


def test_a_latent_layer_with_experts_launches_the_kernels_of_the_engines():
    kernels = kernels_of("deepseek_v2_lite", 1, layers=2, top_k=0)
    wanted = ["TransposeBatchMatMul", "FusedInferAttentionScore", "TransposeBatchMatMul", "MoeGatingTopK"]
    wanted += ["MoeInitRoutingV3", "GroupedMatmul", "GroupedMatmul", "MoeTokenUnpermute"]
    assert [kernel for kernel in kernels if kernel in wanted] == wanted
    assert not {"Transpose", "TensorMove", "TopKV2", "Sort"} & set(kernels)


def test_a_range_of_batches_launches_the_same_kernels():
    ranged, fixed = (kernels_of("deepseek_v2_lite", 1, layers=2, top_k=0, batch=batch) for batch in ("1~8", 8))
    assert ranged == fixed


def test_a_bf16_model_samples_on_the_ai_cores_of_a_chip_without_bf16():
    plan = npusim.compile("qwen3_0_6b", "Ascend310P3", params={"phase": "decode", "layers": 1})
    assert "AI_CPU" not in set(npusim.simulate(plan).kernels.engine)


def test_a_step_takes_as_long_as_its_ends_and_its_layers():
    decoder, step = load_decoder("qwen3_0_6b", {"layers": 3}), Step((1, 1), (900, 4000))

    def time_us(**part):
        return npusim.simulate(npusim.compile(build_step(decoder, step, **part)), cache="cold").latency_us

    assert len(set(decoder.layers)) == 1
    assert time_us(layers=[], embedding=True, head=True) + 3 * time_us(layers=[1]) == pytest.approx(time_us(), rel=0.03)


@pytest.mark.parametrize("spelling", ["1,1,512", " [1, 1, 512] ", (1, 1, 512), np.array([1, 1, 512])])
def test_lengths_may_be_text_or_lists(spelling):
    graph = workloads.build("qwen3_0_6b", {"query_lens": spelling, "kv-lens": [900, 4000, 512], "layers": 1})
    assert (graph.info.batch, graph.info.tokens, graph.info.phase) == (3, 514, "mixed")
    assert graph.inputs["key_cache.0"].shape == (1, 5412, 8, 128)


def test_equal_lengths_are_an_ordinary_batch():
    ragged = workloads.build("gpt2", {"kv_lens": "9,9", "layers": 1})
    plain = workloads.build("gpt2", {"phase": "decode", "batch": 2, "kv_len": 9, "layers": 1})
    assert [(node.op, node.outputs[0].shape) for node in ragged.nodes] == [
        (n.op, n.outputs[0].shape) for n in plain.nodes
    ]


def test_in_a_suite_a_list_of_lengths_is_one_run(tmp_path):
    (tmp_path / "s.toml").write_text(
        '[[workload]]\nmodel = "gpt2"\nparams = { query_lens = [1, 5], kv_lens = [[9, 5], [7, 5]] }'
    )
    assert [entry.params["kv_lens"] for entry in load_suite(tmp_path / "s.toml").entries] == [[9, 5], [7, 5]]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"query_lens": "1,2", "kv_lens": "5"}, "they have 2 and 1"),
        ({"query_lens": "1,9", "kv_lens": "5,5"}, "Sequence 1 has 9 in query_lens and 5 in kv_lens"),
        ({"query_lens": "1,0"}, "whole number of 1 or more"),
        ({"query_lens": "1,2", "batch": 2}, "leave out batch"),
        ({"query_lens": "1,2", "phase": "decode"}, "give kv_lens"),
        ({"draft_tokens": 16}, "limit of 15"),
        ({"expert_skew": "-1"}, "not negative"),
        ({"expert_skew": 1}, "has no experts"),
    ],
)
def test_a_bad_step_is_named(params, message):
    with pytest.raises(npusim.Error, match=message):
        workloads.build("gpt2", {"layers": 1, **params})


HOST_BOUND = pytest.mark.xfail(strict=True, reason="It is 6.2% low. The measurement includes time on the host.")


@pytest.mark.parametrize("batch", [0, 1, 8, pytest.param(32, marks=HOST_BOUND)])
def test_qwen3_14b_is_within_5_percent_of_silicon(shared, batch):
    """Batch 0 stands for the prefill. A decode step is the time that 127 further tokens add, over 127."""
    with open(shared / "silicon/serving.csv") as file:
        rows = [row for row in csv.DictReader(file) if (row["soc"], row["model"]) == ("Ascend910B4-1", "Qwen3-14B")]
    rows = [row for row in rows if (row["graph_mode"], row["input_len"]) == ("full", "1024")]
    ms = {int(row["output_len"]): float(row["value"]) for row in rows if float(row["concurrency"]) == (batch or 1)}
    params = {"phase": "decode", "batch": batch, "kv_len": 1024 + 64} if batch else {"seq_len": 1024}
    plan = npusim.compile(shared / "silicon/configs/Qwen3-14B.json", "Ascend910B4-1", params=params)
    measured_ms = (ms[128] - ms[1]) / 127 if batch else ms[1]
    assert npusim.simulate(plan).latency_us / 1e3 == pytest.approx(measured_ms, rel=0.05)


def test_tokens_are_the_only_input_needed_and_may_come_back_to_back(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama", "num_hidden_layers": 1}))
    plan = npusim.compile(tmp_path, params={"query_lens": [2, 2]})
    flat, rows = (npusim.simulate(plan, {"input_ids": ids}).outputs for ids in ([1, 2, 3, 4], [[1, 2], [3, 4]]))
    np.testing.assert_array_equal(flat["logits"], rows["logits"])
