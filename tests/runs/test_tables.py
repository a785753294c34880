import json

import onnx.parser
import pytest

import npusim
from npusim.options.settings import Settings
from npusim.results.schema import CAUSE_COLUMNS
from npusim.runs.pipeline import run_model, settings_of


def model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


@pytest.fixture(scope="module")
def network():
    return npusim.simulate(npusim.compile("squeezenet", "310P3", params={"batch": 2}, streams=2))


def test_the_summary_follows_from_the_tables(network):
    kernels, summary = network.kernels, network.summary
    latency_us = (kernels.start_us + kernels.duration_us).max() - kernels.start_us.min()
    assert network.latency_us == pytest.approx(latency_us)
    assert network.end_to_end_us == network.host.end_us.max() > latency_us
    assert summary["samples_per_s"] == pytest.approx(2e6 / latency_us)
    assert summary["dram_bytes"] == pytest.approx(kernels.dram_bytes.sum())
    assert list(kernels[list(CAUSE_COLUMNS.values())].sum(axis=1)) == pytest.approx(list(kernels.duration_us))
    parts = [f"{part}_bytes" for part in ("weights", "kv_cache", "activations", "workspace")]
    assert (
        summary["peak_memory_bytes"] == sum(summary[part] for part in parts) >= network.memory[parts].sum(axis=1).max()
    )
    assert summary["ttft_us"] is summary["tpot_us"] is None


def test_each_task_points_at_what_held_it_back(network):
    tasks, host = network.tasks.set_index("task"), network.rows("host")
    for task in network.rows("tasks"):
        assert host[task["host_call"]]["end_us"] <= task["start_us"]
        if task["released_by"] is not None:
            assert tasks.end_us[task["released_by"]] <= task["end_us"]
    assert tasks.released_by.notna().mean() > 0.9


def test_padding_shows_between_useful_and_issued_macs():
    (row,) = npusim.simulate(npusim.compile("gemm", params={"m": 1, "n": 16, "k": 16, "transpose_b": True})).rows(
        "kernels"
    )
    assert (row["macs"], row["issued_macs"]) == (16 * 16, 16 * 16 * 16)
    assert row["input_shapes"] == [[1, 16], [16, 16]] and row["output_dtypes"] == ["fp16"]
    assert (row["type"], row["main_op"]) == ("MatMulV2", "MatMul") and "transpose_b" in json.loads(row["attributes"])


def test_levels_and_memory_over_time_through_a_view():
    chain = model("""chain (float16[64,64] x, float16[64,64] w) => (float16[64,64] y)
        <int64[3] s = {1,64,64}, int64[2] t = {64,64}> {
        [first] a = MatMul(x, w)  [fused] b = Relu(a)  [view] c = Reshape(b, s)
        [second] d = Softmax(c)   [back] e = Reshape(d, t)  [third] y = MatMul(e, w) }""")
    result = npusim.simulate(npusim.compile(chain), cache="cold")
    first, second, third = result.rows("kernels")
    assert {"first", "fused"} <= set(first["layers"]) and len(result.elided) == 2
    tensors = {row["name"]: row for row in result.rows("tensors")}
    written = tensors[first["output_names"][0]]
    assert (written["level"], written["last_us"]) == ("l2", pytest.approx(second["start_us"] + second["duration_us"]))
    assert [row["producer"] for row in tensors.values() if row["level"] == "on_chip"] == [first["name"]]
    memory = result.memory.set_index("time_us").activations_bytes
    live = [memory.asof(row["start_us"] + row["duration_us"] / 2) - memory.iloc[0] for row in (first, second, third)]
    assert live[0] == live[2] == 64 * 64 * 2 and live[1] in (64 * 64 * 2, 2 * 64 * 64 * 2)
    assert memory.iloc[-1] == memory.iloc[0]


def test_weights_come_from_dram_first_and_from_l2_after():
    plan = npusim.compile("gemm", params={"m": 64, "n": 256, "k": 256})
    levels = [
        npusim.simulate(plan, cache=cache).tensors.set_index("region").level["weights"] for cache in ("cold", "warm")
    ]
    assert levels == ["dram", "l2"]


@pytest.mark.parametrize(("phase", "key", "tokens"), [("prefill", "ttft_us", 2 * 64), ("decode", "tpot_us", 2)])
def test_language_models_report_token_times(phase, key, tokens):
    params = {"phase": phase, "batch": 2, "seq_len": 64, "layers": 1}
    summary = npusim.simulate(npusim.compile("qwen3_0_6b", params=params)).summary
    assert [name for name in ("ttft_us", "tpot_us") if summary[name]] == [key]
    assert summary["tokens_per_s"] == pytest.approx(tokens * 1e6 / summary[key])
    assert summary["kv_cache_bytes"] > 0


def test_a_saved_run_knows_how_to_repeat_itself(tmp_path):
    settings = {"soc": "310P3", "overrides": {"cores.cube": 4}, "params": {"m": "1~512"}, "launch": "eager"}
    _, result = run_model("gemm", Settings.of(**settings, run_shapes={"a": (48, 4096)}, disable_passes=["cse"]))
    loaded = npusim.load_run(result.save(tmp_path))
    _, again = run_model(loaded.source["model"], settings_of(loaded))
    assert (again.summary, again.options) == (result.summary, result.options)
    assert result.summary["overridden"] == ["cores.cube"] and result.summary["macs"] == 48 * 4096**2
