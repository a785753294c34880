"""Steps of a device with round figures, and the room for the cache, against sums worked out by hand."""

import pytest

import npusim
from npusim.serving.deployment import Deployment
from npusim.serving.forward import Forward
from npusim.serving.keywords import split_keywords
from npusim.serving.parts import DeviceTimer
from npusim.serving.probes import Probe, Sample
from npusim.serving.scheduler import Batch
from npusim.serving.timer import StepTimer

LAYERS = 4


class RoundFigures:
    """A layer takes 3 us a token, a third of it in experts, and 7 us in attention. The head takes 10 us a row."""

    def __init__(self, deployment, decoder, others):
        self.others = others
        self.decoder, self.chip, self.system = decoder, deployment.chip, deployment.system
        self.layout = deployment.layout

    def layer(self, layer, tokens, way):
        experts_us = tokens if self.decoder.has_experts else 0
        return Probe(Sample(3 * tokens, experts_us=experts_us, kernels=9, **self.others), ())

    def core_kernels(self, layer, prefills, decodes):
        return 1

    def ends(self, sequences, tokens):
        return Sample(10 * sequences, kernels=2)

    def core_us(self, layer, sequences, new, cached):
        return 7


def step_us(model, batch, others=None, lead_us=0, **keywords):
    deployment = Deployment.of(model, *split_keywords({"engine": "ideal", **keywords}))
    graphs = deployment.timer.graphs

    def forward(decoder):
        device = DeviceTimer(RoundFigures(deployment, decoder, others or {}))
        return Forward(device, device, deployment.engine, deployment.serving, deployment.layout, graphs.most_tokens)

    timer = StepTimer(forward(deployment.decoder), deployment.drafter and forward(deployment.drafter), graphs)
    return sum(timer.price([batch] * deployment.layout.dp, lead_us).stages_us)


def decode_us(model, sequences, **keywords):
    return step_us(model, Batch((64,) * sequences, 0, 64 * sequences), **keywords)


def engine(**values):
    return {f"engine.{key.replace('__', '.')}": value for key, value in values.items()}


def test_a_step_is_its_layers_and_its_head(tiny):
    assert decode_us(tiny, 16) == pytest.approx(LAYERS * (3 * 16 + 7) + 10 * 16)


def test_the_rank_with_the_popular_experts_holds_up_the_step(tiny_experts):
    # The larger of two normal draws lies 0.589 deviations up. 8 experts and 256 x 2 choices on 2 ranks make a
    # deviation of sqrt(2 x (1/8 + 1/512)) = 0.504, so the busier rank has 1.297 x 256 = 332 tokens.
    even_us = decode_us(tiny_experts, 256, tp=2, ep=True)
    uneven_us = decode_us(tiny_experts, 256, tp=2, ep=True, overrides={"engine.expert_spread": 1})
    assert uneven_us - even_us == pytest.approx(LAYERS * (332 - 256))


def test_each_draft_takes_a_layer_and_the_head(tiny):
    checking_us = LAYERS * (3 * 48 + 7) + 10 * 48  # 16 sequences bring 3 tokens each
    first_draft_us = 3 * 48 + 7 + 10 * 16
    second_draft_us = 3 * 16 + 7 + 10 * 16
    whole_us = decode_us(tiny, 16, num_speculative_tokens=2, acceptance_length=2)
    assert whole_us == pytest.approx(checking_us + first_draft_us + second_draft_us)


def test_the_host_launches_each_piece_of_a_piecewise_graph(tiny):
    overrides = {"engine.graphs.decode": "piecewise", "engine.host.piece_us": 1000}
    assert decode_us(tiny, 16, overrides=overrides) == pytest.approx(1000 * LAYERS + 3 * 16 + 7 + 10 * 16)


def test_an_eager_host_that_is_slower_than_the_device_sets_the_pace(tiny):
    time_us = decode_us(tiny, 16, enforce_eager=True, overrides=engine(host__kernel_us=100))
    assert time_us == pytest.approx(100 * (10 * LAYERS + 2) + 10 * 16 / 2)  # and then the head's last kernel runs


def test_a_host_that_runs_ahead_hides_its_preparing_but_not_from_an_idle_device(tiny):
    options = {"async_scheduling": True, "overrides": engine(host__step_us=50)}
    prompt, device_us = Batch((), 0, 0, ((16, 16),)), LAYERS * (3 * 16 + 7) + 10
    times_us = [step_us(tiny, prompt, lead_us=lead_us, **options) for lead_us in (0, 20, 500)]
    assert times_us == pytest.approx([device_us + 50, device_us + 30, device_us])


def test_a_host_that_waits_before_a_replay_leaves_the_device_idle_for_the_first_update(tiny):
    def time_us(*step):
        return decode_us(tiny, 16, async_scheduling=True, overrides=engine(host__update_us=5, step=[*step, "draft"]))

    assert time_us("prepare", "drain", "forward", "head") - time_us("prepare", "forward", "head") == pytest.approx(5)


def test_ranks_that_step_together_agree_in_rounds(tiny_experts):
    agreeing = engine(host__agree_us=100, step=["prepare", "agree", "forward", "head", "draft"])
    assert decode_us(tiny_experts, 4, dp=8, overrides=agreeing) - decode_us(tiny_experts, 4, dp=8) == pytest.approx(300)


def test_linear_attention_has_launches_and_kernels_that_are_not_compiled(tiny_linear):
    calls = engine(launches__linear_decode__plain=2, launches__linear_decode__triton=1)
    calls |= engine(kernels__small_us=3, kernels__triton_us=10)
    assert decode_us(tiny_linear, 16, overrides=calls) - decode_us(tiny_linear, 16) == pytest.approx(3 * (2 * 3 + 10))
    prompt, slower = Batch((), 0, 0, ((16, 16),)), engine(kernels__linear_prefill_factor=5)
    assert step_us(tiny_linear, prompt, overrides=slower) - step_us(tiny_linear, prompt) == pytest.approx(3 * 4 * 7)


SENT = {"soc": "910_9382", "tp": 2, "ep": True, "max_num_seqs": 64}
TRAVELLING = {"link_us": 20, "expert_link_us": 20, "shared_us": 15}


@pytest.mark.parametrize(
    ("sequences", "options", "waits"), [(64, {}, 0), (65, {}, 4), (65, {"fused_experts": True}, 0)]
)
def test_the_host_reads_an_all_to_alls_sizes_back_in_each_layer(tiny_experts, sequences, options, waits):
    def time_us(wait_us):
        reading = engine(graphs__sizes=[64], host__wait_us=wait_us, launches__all_to_all__waits=1)
        others = {"expert_kernels": 2}
        return decode_us(
            tiny_experts, sequences, others=others, enforce_eager=True, overrides=reading, **SENT, **options
        )

    assert time_us(1000) - time_us(0) == pytest.approx(1000 * waits)


@pytest.mark.parametrize(
    ("switches", "hidden_us"),
    [
        (["overlap_shared_expert"], 15),
        (["fused_experts"], 20 * 3 / 4),
        (["fused_experts", "overlap_shared_expert"], 20),
    ],
)
def test_work_that_overlaps_the_tokens_travel_hides_at_most_all_of_it(tiny_experts, switches, hidden_us):
    plain_us = decode_us(tiny_experts, 64, others=TRAVELLING, **SENT)
    switched_us = decode_us(tiny_experts, 64, others=TRAVELLING, **SENT, **dict.fromkeys(switches, True))
    assert plain_us - switched_us == pytest.approx(LAYERS * hidden_us)


def test_dispatch_and_combine_are_not_handed_to_hccls_stream(tiny_experts):
    def joins(sequences):
        options = {"others": {"collectives": 3, "expert_collectives": 2, "expert_kernels": 2}, **SENT}
        times_us = [
            decode_us(tiny_experts, sequences, overrides=engine(graphs__sizes=[64], host__join_us=us), **options)
            for us in (0, 1)
        ]
        return times_us[1] - times_us[0]

    assert [joins(64), joins(65)] == pytest.approx([LAYERS, 3 * LAYERS])


def test_balanced_experts_leave_only_chance(tiny_experts):
    # 256 x 2 choices on 2 ranks deviate by sqrt(2 / 512) = 0.0625, so the busier has (1 + 0.589 x 0.0625) x 256 = 265.
    balanced_us = decode_us(tiny_experts, 256, tp=2, ep=True, expert_spread=1, balanced_experts=True)
    assert balanced_us - decode_us(tiny_experts, 256, tp=2, ep=True) == pytest.approx(LAYERS * (265 - 256))


def test_the_cache_gets_what_weights_activations_and_buffers_leave(tiny):
    layer_weights = 256 * (128 + 64 + 64) + 128 * 256 + 3 * 256 * 256 + 2 * 256 + 2 * 64
    weights_bytes = 2 * (LAYERS * layer_weights + 2 * 512 * 256 + 256)
    token_bytes = LAYERS * 2 * 64 * 2  # a key and a value of one head, in each layer
    overrides = {"dram.usable_bytes": 2**30, "system.hccl.buffer_bytes": 100 * 2**20}
    keywords = {"engine": "ideal", "tp": 2, "gpu_memory_utilization": 0.5, "overrides": overrides}
    keywords |= {"max_num_batched_tokens": 8192, "num_prompts": 1, "random_input_len": 8, "random_output_len": 2}
    deployment = Deployment.of(tiny, *split_keywords(keywords))
    working_bytes = deployment.timer.model.working_bytes(8192, 256)
    assert working_bytes >= 4 * 8192 * 256 * 2  # a layer takes two hidden states, and gives two
    pages = (2**29 - 100 * 2**20 - weights_bytes - working_bytes) // (128 * token_bytes)
    assert npusim.serve(tiny, **keywords)["kv_cache_tokens"] == 128 * pages
