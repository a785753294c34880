"""A plan that is unrolled from a few copies of a block is the plan of the whole model."""

import random

import numpy as np
import pytest

import npusim
import workloads
from compiler import driver
from compiler.frontends.builder import Builder, apply
from compiler.ir.ranks import Parallelism, RankGraphs, Shard
from compiler.options import Options
from compiler.plan.ranks import for_values
from npusim.runtime import Session
from workloads.llm import Step, load_decoder
from workloads.llm.attention import attention
from workloads.llm.repeats import Repeats, find_repeats
from workloads.llm.weights import Weights
from workloads.llm.writer import RankWriter

MODELS = ["gpt2", "qwen3_8b", "qwen3_30b_a3b", "qwen3_next_80b_a3b", "deepseek_v3_2", "gemma3_27b", "gpt_oss_20b"]
STEPS = [{"phase": "decode", "batch": 3}, {"seq_len": 48}, {"query_lens": [1, 40], "kv_lens": [70, 90]}]
TINY = '{"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8, '
TINY += '"num_attention_heads": 2}'


def described(plan):
    return plan.tasks, plan.addresses, plan.region_bytes, plan.elided, plan.decisions, list(plan.graph.inputs)


@pytest.mark.parametrize("model", MODELS)
def test_an_unrolled_plan_equals_the_whole_models(model, monkeypatch):
    draw, unrolled, unroll = random.Random(model), [], driver.unroll
    monkeypatch.setattr(driver, "unroll", lambda *arguments: unrolled.append(unroll(*arguments)) or unrolled[-1])
    params = draw.choice(STEPS) | {"quant": draw.choice(["none", "w8a8"])}
    options = {"tp": draw.choice([1, 2]), "streams": draw.choice([1, 2]), "allow_oversize": True, "params": params}
    folded = npusim.compile(model, **options)
    monkeypatch.setattr(Options, "treats_layers_alike", False)
    assert described(folded.ranks[0]) == described(npusim.compile(model, **options).ranks[0])
    assert len(unrolled) == 1


def test_the_block_is_the_one_that_spares_the_most():
    assert find_repeats("dddmmmmmmm", range(10)) == Repeats(start=3, period=1, copies=7)
    assert find_repeats("ssf" * 6 + "s", range(19)) == Repeats(start=0, period=3, copies=6)
    assert find_repeats("m" * 16, range(8, 12)) is None
    assert len(workloads.build("llama3_70b", folded=True)) < len(workloads.build("llama3_70b")) / 15


def test_values_come_from_every_layers_own_weights(tmp_path):
    (tmp_path / "config.json").write_text(TINY)
    plan = npusim.compile(tmp_path, params={"seq_len": 4})
    whole = npusim.compile(tmp_path, params={"seq_len": 4}, dump_passes=tmp_path / "dumps")
    assert for_values(plan) is not plan and for_values(whole) is whole
    npusim.save_plan(plan, tmp_path / "saved.plan")
    expected = npusim.simulate(whole, values=True).outputs["logits"]
    for own in (plan, tmp_path / "saved.plan"):
        np.testing.assert_array_equal(npusim.simulate(own, values=True).outputs["logits"], expected)
    assert Session().load(plan).name == tmp_path.name


def test_copies_that_are_not_alike_are_compiled_whole():
    def graph_of(rank, folded=False):
        with Builder() as builder:
            x = builder.input("x", [16])
            for copy in (0, 1, 2, 7) if folded else range(8):
                with builder.scope(f"block.{copy}"), builder.copy_of_block(copy):
                    x = apply("Softmax" if copy % 2 else "LogSoftmax", x)
            builder.output(x)
        builder.info.copies = 8 * folded
        return builder.finish()

    graphs = RankGraphs(Parallelism(), graph_of, folded_of=lambda rank: graph_of(rank, True))
    assert [node.op for node in driver.compile_graph(graphs, npusim.load_chip()).graph.nodes] == [
        "LogSoftmax",
        "Softmax",
    ] * 4


def test_the_attention_block_shards_with_no_cache(tmp_path):
    """As an encoder would use it."""
    (tmp_path / "config.json").write_text(TINY)
    model = load_decoder(tmp_path, {"dtype": "fp32"})

    def both_ways(block, q, k, v, sinks):
        return apply("Attention", q[None], k[None], v[None], layout="BSND")

    def output(mesh):
        def graph_of(rank):
            with Builder() as builder:
                writer = RankWriter(builder, model, Step((5,), (5,)), Shard(mesh, rank), None, Weights(model, None))
                builder.output(
                    y=attention(writer, builder.input("x", [5, 32], "fp32"), model.layers[0].mixer, both_ways)
                )
            return builder.finish()

        plan = driver.compile_graph(RankGraphs(mesh, graph_of), npusim.load_chip(), Options(tp=mesh.tp))
        assert list(plan.inputs) == ["x"]
        return npusim.simulate(plan, values=True).outputs["y"]

    np.testing.assert_allclose(output(Parallelism(tp=2)), output(Parallelism()), atol=1e-5)
