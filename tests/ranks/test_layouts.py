"""Any graph in stages or repeated, language models on several chips, and layouts that cannot work."""

import re
from itertools import groupby

import numpy as np
import pytest

import npusim
import workloads
from compiler.driver import Compiler
from compiler.ir.ranks import Parallelism, Shard
from compiler.options import Options
from compiler.target import load_chip
from compiler.target.systems import load_system
from compiler.timing.collectives import Collective, estimate_us
from npusim import ge
from npusim.runtime import Session
from tests.analysis.test_attribution import assert_accounted_for
from tests.passes.random_graphs import RandomGraph

SMALL = {"layers": 2, "seq_len": 32}


def chain(blocks=8, rows=2048, width=1024):
    """Equal blocks, with one result that skips to the end."""
    with ge.Graph() as graph:
        x = first = ge.Relu(graph.input("x", (rows, width)))
        for _ in range(blocks):
            x = ge.Tanh(x @ graph.weight((width, width)))
        graph.output(y=x + first + graph.input("late", (1, width)), early=first)
    return graph


def work_us(result):
    kernels = [row for row in result.rows("kernels") if row["engine"] != "HCCL"]
    return [sum(row["duration_us"] for row in kernels if row["rank"] == ranks[0]) for ranks in result.ranks]


def test_stages_are_even_and_throughput_is_the_busiest_stages():
    result = npusim.simulate(npusim.compile("vit_b_16", params={"layers": 8, "batch": 4}, pp=4))
    summary, rows = result.summary, result.rows("kernels")
    assert max(work_us(result)) <= 1.15 * np.mean(work_us(result))
    own = [[row for row in rows if row["rank"] == rank] for rank in range(4)]
    spans_us = [rows[-1]["start_us"] + rows[-1]["duration_us"] - rows[0]["start_us"] for rows in own]
    assert summary["period_us"] == pytest.approx(max(spans_us), rel=0.01)
    assert summary["samples_per_s"] == pytest.approx(4e6 / summary["period_us"])
    assert summary["estimated_us"] == pytest.approx(result.latency_us, rel=0.05)
    assert [rank for rank, _ in groupby(result.critical_path["rank"])] == [0, 1, 2, 3]
    assert_accounted_for(result)


@pytest.mark.parametrize("options", [{"pp": 3}, {"pp": 4, "partition": "cost", "streams": 2}, {"pp": 2, "dp": 2}])
def test_a_cut_graph_gives_the_same_values(options):
    graph = chain(rows=16, width=32)
    whole = npusim.simulate(npusim.compile(graph), values=True)
    plan = npusim.compile(graph, disable_passes=["ub_fusion"] * ("partition" in options), **options)
    cut = npusim.simulate(plan, values=True)
    assert list(cut.outputs) == list(whole.outputs)
    for name, array in whole.outputs.items():
        np.testing.assert_allclose(cut.outputs[name], array, atol=4e-3)
    assert cut.latency_us == npusim.simulate(plan).latency_us


@pytest.mark.parametrize("seed", [0, 3, 9, 13, 23])
def test_random_graphs_keep_their_values_in_stages(seed):
    graph, options = RandomGraph(seed).graph, {"streams": 1 + seed % 3}
    whole, cut = (npusim.simulate(npusim.compile(graph, pp=pp, **options), values=True) for pp in (1, 2))
    np.testing.assert_equal(dict(cut.outputs), dict(whole.outputs))
    assert_accounted_for(cut)


def test_replicas_share_out_a_batch_and_multiply_the_throughput():
    graph, x = chain(2, 4, 16), np.random.default_rng(0).random((12, 16))
    inputs, one = {"late": np.ones((1, 16))}, npusim.compile(graph)
    result = npusim.simulate(npusim.compile(graph, dp=3), inputs | {"x": x})
    alone = [npusim.simulate(one, inputs | {"x": part}) for part in np.split(x, 3)]
    np.testing.assert_array_equal(result.outputs["y"], np.concatenate([own.outputs["y"] for own in alone]))
    assert (result.summary["chips"], result.latency_us) == (3, alone[0].latency_us)
    assert result.summary["samples_per_s"] == pytest.approx(3 * alone[0].summary["samples_per_s"])


def test_stages_follow_a_range_and_survive_their_file(tmp_path):
    graph, inputs = chain(4, ge.symbol("rows", 1, 64), 32), {"x": np.ones((5, 32)), "late": np.ones((1, 32))}
    npusim.save_plan(npusim.compile(graph, pp=2), tmp_path / "plan")
    result = npusim.simulate(tmp_path / "plan", inputs)
    np.testing.assert_array_equal(result.outputs["y"], npusim.simulate(npusim.compile(graph), inputs).outputs["y"])
    assert {row["link_bytes"] for row in result.rows("kernels") if row["group"]} == {5 * 32 * 2}


def test_a_saved_plan_of_shards_keeps_its_times_values_and_system(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, '
        '"num_attention_heads": 4, "vocab_size": 50, "dtype": "float32"}'
    )
    step, overrides = {"phase": "decode", "kv_len": 7}, {"system.server.gb_s": 1}
    plan = npusim.compile(tmp_path, params=step, tp=2, pp=2, overrides=overrides)
    npusim.save_plan(plan, tmp_path / "plan")
    saved, alone = (
        npusim.simulate(own, values=True) for own in (tmp_path / "plan", npusim.compile(tmp_path, params=step))
    )
    np.testing.assert_allclose(saved.outputs["logits"], alone.outputs["logits"], atol=1e-4)
    assert saved.summary == npusim.simulate(plan).summary
    assert saved.summary["overridden"] == ["system.server.gb_s"]
    with pytest.raises(npusim.OptionError, match="its own system"):
        npusim.compile(tmp_path / "plan", overrides={"system.server.gb_s": 2})


def test_fast_agrees_with_exact_and_counts_the_same():
    plan = npusim.compile("gpt2", params=SMALL, tp=4, pp=2)
    fast, exact = npusim.simulate(plan), npusim.simulate(plan, fidelity="exact")
    assert (fast.ranks, len(exact.ranks)) == ([[0, 1, 2, 3], [4, 5, 6, 7]], 8)
    assert fast.latency_us == pytest.approx(exact.latency_us, rel=0.03)
    assert [fast.summary[key] for key in ("macs", "kernel_count")] == [
        exact.summary[key] for key in ("macs", "kernel_count")
    ]
    assert fast.summary["hccl_bytes"] == 2 * plan.system.buffer_bytes
    assert_accounted_for(exact)


def test_a_replica_that_straddles_two_servers_is_simulated_too():
    plan = npusim.compile(chain(3, 512, 256), pp=3, dp=3)
    fast = npusim.simulate(plan)
    assert [ranks[0] for ranks in fast.ranks] == [0, 1, 2, 6, 7, 8]
    assert fast.latency_us == pytest.approx(npusim.simulate(plan, fidelity="exact").latency_us, rel=0.01)


def test_one_rank_compiles_alone_and_reuses_kernels():
    compiler, shard = Compiler(load_chip("Ascend910B2"), Options()), Shard(Parallelism(tp=2, pp=2), 2)
    first, second = (compiler.rank(workloads.build("gpt2", SMALL, shard), 2) for _ in range(2))
    assert all(a.kernel is b.kernel for a, b in zip(first.kernel_tasks, second.kernel_tasks))
    assert first.collective_tasks[0].collective.kind == "receive"


@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"])
def test_the_collective_workload_takes_the_collectives_time_alone(op):
    result = npusim.simulate(npusim.compile("collective", params={"op": op, "bytes": 2**22, "ranks": 4}))
    chip = load_chip("Ascend910B2")
    alone = Collective("send", (0, 2), 2**22) if op == "send_recv" else Collective(op, (0, 1, 2, 3), 2**22)
    assert result.latency_us == pytest.approx(estimate_us(alone, load_system(None, chip), chip), rel=0.01)
    assert result.attribution == {"link": pytest.approx(result.latency_us)}


def test_too_little_memory_names_layouts_that_fit():
    options = {
        "params": SMALL | {"layers": 4},
        "overrides": {"dram.usable_bytes": 60e6, "system.hccl.buffer_bytes": 1e6},
    }
    with pytest.raises(npusim.LimitError, match=r"With --tp 2, rank 0 needs.*HCCL buffers") as raised:
        npusim.compile("gpt2", tp=2, **options)
    layouts = str(raised.value).partition("layouts that work: ")[2].split(";")
    assert len(layouts) == 3
    for layout in layouts:
        sizes = {name: int(size) for name, size in re.findall(r"--(\w+) (\d+)", layout)}
        assert npusim.compile("gpt2", **options, **sizes).peak_memory_bytes <= 60e6
    with pytest.raises(npusim.LimitError, match=r"It fits with --pp \d"):
        npusim.compile(chain(8, 16), overrides={"dram.usable_bytes": 9e6, "system.hccl.buffer_bytes": 0})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gemm", {"tp": 2}, "needs a language model.*--pp 2"),
        ("gemm", {"ep": True}, "--ep needs a language model"),
        ("gemm", {"pp": 2}, "at most 1. Use --dp 2"),
        ("gemm", {"pp": 257}, "at most 256 stages"),
        ("gemm", {"dp": 5000}, "at most 4,096"),
        ("collective", {"tp": 2}, "--param ranks"),
        ("collective", {"params": {"ranks": 10**9}}, "at most 4,096"),
        ("collective", {"params": {"op": "gather"}}, "Did you mean 'all_gather'"),
        ("collective", {"params": {"op": "send_recv", "ranks": 3}}, "must be even"),
    ],
)
def test_a_layout_that_cannot_work_says_why(model, options, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.compile(model, **options)


def test_limits_and_settings_that_cannot_apply():
    many = npusim.compile("softmax", params={"rows": 1, "columns": 8}, dp=65)
    for keywords in ({"values": True}, {"fidelity": "exact"}):
        with pytest.raises(npusim.LimitError, match="at most 64"):
            npusim.simulate(many, **keywords)
    with pytest.raises(npusim.Error, match="A session is one chip"):
        Session().load(many)
    assert "changes nothing" in npusim.compile("softmax", system="Atlas800A3").warnings[0]
