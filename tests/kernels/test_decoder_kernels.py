"""The kernels of decoders: what they load and compute, worked out by hand, and their values through a plan."""

import random

import numpy as np
import pytest

import npusim
from compiler.frontends.builder import Builder, apply
from compiler.ir import DType, Graph
from compiler.ir.program import Unit, instructions
from compiler.kernels import Lowering, Subgraph
from compiler.kernels.checks import problems
from compiler.kernels.cube.loads import expected_loads
from compiler.ops import add_node
from compiler.target import load_chip
from compiler.timing.l2 import Residency
from compiler.timing.totals import totals
from npusim.device.timer import rehearse
from tests.passes.support import checked_plan, kernels

CHIP = load_chip("910B2")


class Lowered:
    """One op over operands given as shapes, or as (shape, dtype). The same object twice is one tensor."""

    def __init__(self, op, *operands, chip=CHIP, **attributes):
        graph, tensors = Graph(), {}
        for x in filter(None, operands):
            shape, dtype = x if isinstance(x[-1], str) else (x, "fp16")
            tensors.setdefault(id(x), graph.add_input(f"x{len(graph.inputs)}", DType(dtype), tuple(shape)))
        subgraph = Subgraph.of([add_node(graph, op, [x and tensors[id(x)] for x in operands], attributes)], ())
        self.chip, self.kernel = chip, Lowering(chip).lower(subgraph)
        assert problems(self.kernel, subgraph, chip) == []
        self.loaded, self.stored, self.work = totals(self.kernel.program, chip.vectors_per_cube)
        self.read = [access.read_bytes + access.uncached_bytes for access in self.kernel.program.accesses]

    def time_us(self, fidelity="fast"):
        return rehearse(self.kernel.program, Residency((0.0,) * len(self.read), 0.0), self.chip, fidelity).duration_us


def ragged(new, held, heads=32, key_heads=8, **attributes):
    q, k, v = [1, sum(new), heads, 128], [1, sum(held), key_heads, 128], [1, sum(held), key_heads, 128]
    lengths = {"query_lens": tuple(new), "kv_lens": tuple(held)}
    return Lowered("Attention", q, k, v, layout="BSND", causal=True, **lengths, **attributes)


def test_query_heads_that_share_a_key_head_load_it_once():
    assert ragged([1] * 48, [1024] * 48).loaded[1] == 48 * 1024 * 8 * 128 * 2


def test_a_ragged_batch_of_equal_sequences_is_the_uniform_one():
    uniform = Lowered("Attention", [4, 300, 32, 128], [4, 900, 8, 128], [4, 900, 8, 128], layout="BSND", causal=True)
    assert ragged([300] * 4, [900] * 4).kernel.program == uniform.kernel.program


@pytest.mark.parametrize(("limit", "keys"), [({"window": 128}, 128 + 100), ({"chunk": 512}, 4200 % 512 + 100)])
def test_only_keys_in_sight_are_read(limit, keys):
    lowered = ragged([1, 1], [4200, 100], **limit)
    assert lowered.read[1] == keys * 8 * 128 * 2
    assert lowered.kernel.macs == keys * 32 * 2 * 128


def test_hundreds_of_lengths_make_a_short_program_that_loads_each_key_once():
    held = random.Random(0).sample(range(50, 4000), 300)
    lowered = ragged([1] * 300, held)
    assert lowered.loaded[1] == pytest.approx(sum(held) * 8 * 128 * 2, rel=0.01)
    assert all(len(list(instructions(blocks.body))) < 600 for blocks in lowered.kernel.program.phases[0].blocks)


def test_a_ragged_batch_takes_as_long_as_its_parts_in_turn():
    whole, parts = ragged([1] * 192, [300, 3000] * 96), [ragged([1] * 96, [keys] * 96) for keys in (300, 3000)]
    saved_us = ragged([1] * 3, [16] * 3).time_us()  # about one launch
    assert whole.time_us() == pytest.approx(sum(part.time_us() for part in parts) - saved_us, rel=0.02)


def test_one_long_sequence_among_short_ones_is_shared_out():
    assert ragged([1] * 9, [65536] + [64] * 8, 8, 1).time_us() < 1.5 * ragged([1], [65536], 8, 1).time_us()


def test_random_ragged_batches_cover_their_work():
    generator = random.Random(1)
    for _ in range(25):
        new = [generator.choice([1, 1, 2, 17, generator.randint(1, 400)]) for _ in range(generator.randint(1, 14))]
        held = [count + generator.choice([0, generator.randint(0, 3000)]) for count in new]
        limit = generator.choice([{}, {"window": generator.randint(1, 600)}, {"chunk": generator.randint(1, 600)}])
        chip = load_chip(generator.choice(["910B2", "310P3", "950PR"]))
        assert ragged(new, held, 8, generator.choice([1, 8]), chip=chip, **limit).kernel.macs > 0


def latent(keys, chosen=None):
    cache, ropes = [24, keys, 1, 512], ([24, 1, 128, 64], [24, keys, 1, 64])
    return Lowered("Attention", [24, 1, 128, 512], cache, cache, None, None, *ropes, None, None, chosen, layout="BSND")


def test_a_latent_cache_is_read_once_for_keys_and_values():
    lowered = latent(4096)
    assert lowered.read[1] + lowered.read[3] == 24 * 4096 * 576 * 2
    assert lowered.kernel.macs == 24 * 128 * 4096 * (576 + 512)


def test_sparse_attention_costs_its_chosen_keys_and_the_indexer_all():
    chosen = ([24, 1, 2048], "int32")
    assert latent(65536, chosen).kernel.macs == latent(2048).kernel.macs
    assert latent(65536, chosen).time_us() == pytest.approx(latent(8192, chosen).time_us(), rel=0.01)
    indexer = Lowered("SparseIndexer", [24, 1, 64, 128], [24, 65536, 1, 128], [24, 1, 64], count=2048)
    assert (indexer.loaded[1], indexer.kernel.macs) == (24 * 65536 * 128 * 2, 24 * 65536 * 64 * 128)


def test_an_int8_cache_halves_the_bytes():
    k, v, scale = ([48, 1024, 8, 128], "int8"), ([48, 1024, 8, 128], "int8"), ([1], "fp32")
    lowered = Lowered("Attention", [48, 1, 32, 128], k, v, None, None, None, None, scale, scale, layout="BSND")
    assert lowered.loaded[1] == 48 * 1024 * 8 * 128


@pytest.mark.parametrize(("tokens", "active", "experts"), [(1, 8, 256), (16, 8, 256), (64, 2, 8), (4096, 8, 128)])
def test_even_loads_are_those_of_random_routing(tokens, active, experts):
    choices = np.random.default_rng(0).random((20, tokens, experts)).argpartition(active)[..., :active]
    drawn = np.array([np.bincount(draw.ravel(), minlength=experts) for draw in choices])
    loads = np.array(expected_loads(tokens, active, experts, experts))
    assert (loads > 0).sum() == pytest.approx((drawn > 0).sum(1).mean(), rel=0.03)
    assert loads.sum() == pytest.approx(tokens * active, rel=0.02)
    assert loads.std() == pytest.approx(drawn.std(), rel=0.15)


@pytest.mark.parametrize("quant", ["mxfp4", "w4a16", "w8a8_dynamic"])
def test_a_decode_reads_the_scales_of_its_own_experts_alone(quant):
    """Eight of 256 experts get a row. All experts' scales would be as much again as those eight's 4-bit weights."""
    params = {"layers": 4, "phase": "decode", "quant": quant}
    kernels = npusim.simulate(npusim.compile("deepseek_v3", params=params), cache="cold").kernels
    experts = kernels[kernels.name.str.contains("experts.gate_up_proj/Grouped")].iloc[0]
    weights = 8 * 7168 * 4096 * (1 if "w8" in quant else 0.5)
    assert weights < experts.dram_bytes < 1.1 * weights


def grouped(local, tokens, **attributes):
    operands = [tokens * 8, 512], [local, 512, 1024], ([local], "int32")
    return Lowered("GroupedMatMul", *operands, tokens=tokens, active=8, experts=128, **attributes)


def test_only_experts_with_rows_load_their_weights():
    assert grouped(128, 1).loaded[1] == 8 * 512 * 1024 * 2
    assert grouped(4, 4, loads=(0, 30, 0, 2)).loaded[1] == 2 * 512 * 1024 * 2
    assert grouped(16, 1024).kernel.macs == pytest.approx(1024 * 512 * 1024, rel=0.01)  # an eighth of the rows


def test_skew_idles_experts_and_loads_the_busiest_chip():
    assert grouped(128, 32, skew=1.5).read[1] < 0.7 * grouped(128, 32).read[1]
    assert grouped(16, 1024, skew=1.0).kernel.macs > 1.4 * grouped(16, 1024).kernel.macs


def test_a_scale_for_each_row_takes_the_sums_through_the_vector_unit():
    operands = ([256, 512], "int8"), ([512, 1024], "int8"), ([1024], "fp32")
    assert Lowered("QuantMatMul", *operands).kernel.engine == "AI_CORE"
    by_rows = Lowered("QuantMatMul", *operands, None, None, None, ([256], "fp32"))
    assert (by_rows.kernel.engine, by_rows.stored[5]) == ("MIX", 256 * 1024 * 4)


def test_weights_that_one_tile_of_rows_uses_are_read_past_l2():
    def time_us(rows, hit_share):
        program = Lowered("QuantMatMul", ([rows, 4096], "int8"), ([4096, 4096], "int8")).kernel.program
        return rehearse(program, Residency((1.0, hit_share, 0.0, 0.0), 0.0), CHIP).duration_us

    assert time_us(8, 1.0) == time_us(8, 0.0)
    assert time_us(1024, 1.0) < time_us(1024, 0.0)


@pytest.mark.parametrize(("soc", "rows", "expanded"), [("910B2", 8, False), ("910B2", 64, True), ("950PR", 64, False)])
def test_narrow_weights_pass_through_l2_only_for_many_rows_and_with_no_path_to_l1(soc, rows, expanded):
    lowered = Lowered("WeightQuantMatMul", [rows, 2048], ([2048, 2048], "int8"), [2048], chip=load_chip(soc))
    assert (lowered.stored[4] >= 2048 * 2048 * 2) == expanded


def test_a_paged_cache_costs_a_look_up_for_each_page_of_keys_and_of_values():
    plain, paged = (ragged([1] * 24, [1024] * 24, paged=size).work[Unit.PAGE_COPY] for size in (0, 128))
    assert paged - plain == 24 * 8 * 8 * 2


def test_routing_moves_only_the_rows_of_this_chip():
    route = Lowered("MoeRoute", [96, 1024], ([96, 8], "int32"), count=16, experts=128)
    back = Lowered("MoeUnpermute", [768, 1024], ([96, 8], "int32"), [96, 8], local_share=1 / 8)
    assert route.stored[2] == back.loaded[0] == 96 * 1024 * 2


def test_the_delta_rule_moves_its_state_once_and_takes_long_prompts_to_the_cube():
    def delta(tokens, **attributes):
        heads = [[2 * tokens, 16, 128], [2 * tokens, 16, 128], [2 * tokens, 32, 128]]
        gates = [2 * tokens, 32], [2 * tokens, 32]
        return Lowered("GatedDeltaRule", ([2, 32, 128, 128], "fp32"), *heads, *gates, **attributes)

    step, prompt = delta(1), delta(1024, fresh=True)
    assert step.loaded[0] == step.stored[6] == prompt.stored[6] == 2 * 32 * 128 * 128 * 4
    assert prompt.loaded[0] == step.work[Unit.CUBE_STEP] == 0 < prompt.work[Unit.CUBE_STEP]


@pytest.mark.parametrize("soc", ["910B2", "310P3", "950PR"])
def test_a_layer_of_every_kind_keeps_its_values_through_a_plan(soc):
    with Builder() as graph:
        graph.info.tokens = 20
        x, lengths = graph.input("x", (20, 64)), {"query_lens": (1, 19)}
        states = graph.input("line", (2, 3, 64), state=True), graph.input("memory", (2, 2, 16, 16), "fp32", state=True)
        _, x = apply("CausalConv", states[0], x, graph.weight((64, 4), values=(-1, 1)), **lengths)
        angles = graph.weight((20, 8), values=(-1, 1))
        q, k, v = apply("SplitNormRotary", x, angles, angles, heads=2, kv_heads=1)
        decay, beta = graph.weight((20, 2), values=(-1, 0)), graph.weight((20, 2), values=(0, 1))
        _, q = apply("GatedDeltaRule", states[1], k, k, q, decay, beta, **lengths)
        y = apply("Attention", q[None], k[None], v[None], layout="BSND", causal=True, kv_lens=(1, 19), **lengths)
        shares, experts = apply("MoeGating", graph.input("logits", (20, 8)), k=2)
        rows, places, sizes = apply("MoeRoute", y.reshape(20, 32), experts, count=4, first=4, experts=8)
        rows = apply("GroupedMatMul", rows, graph.weight((4, 32, 32)), sizes, tokens=20, active=2, experts=8)
        graph.output(apply("MoeUnpermute", rows, places, shares, local_share=0.5), q)
    launched = kernels(checked_plan(graph, load_chip(soc), 5e-3))
    assert "Attention" in launched and not {"TensorMove", "Assign"} & set(launched)
