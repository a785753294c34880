"""Steps of a device with round figures, and the room for the cache, against sums worked out by hand."""

import pytest

import npusim
from npusim.serving.deployment import Deployment
from npusim.serving.options import split_keywords
from npusim.serving.probes import Sample
from npusim.serving.scheduler import Batch
from npusim.serving.timer import DeviceTimer, StepTimer

LAYERS = 4


class RoundFigures:
    """A layer takes 3 us a token, a third of it in experts, and 7 us in attention. The head takes 10 us a row."""

    def __init__(self, deployment):
        self.decoder, self.chip, self.system = deployment.decoder, deployment.chip, deployment.system
        self.layout = deployment.layout

    def layer(self, layer, tokens):
        experts_us = tokens if self.decoder.has_experts else 0
        return Sample(3 * tokens, 0, experts_us, 0, 0, kernels=10, collectives=0, working_bytes=0)

    def ends(self, sequences, tokens):
        return Sample(10 * sequences, 0, 0, 0, 0, kernels=2, collectives=0, working_bytes=0)

    def core_us(self, layer, sequences, new, cached):
        return 7


def decode_us(model, sequences, **keywords):
    deployment = Deployment.of(model, *split_keywords({"engine": "ideal", **keywords}))
    device = DeviceTimer(RoundFigures(deployment))
    timer = StepTimer(device, deployment.engine, deployment.layout, deployment.serving.num_speculative_tokens)
    return sum(timer.price([Batch((64,) * sequences, 0, 64 * sequences)]).stages_us)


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
    step_us = decode_us(tiny, 16, num_speculative_tokens=2, acceptance_length=2)
    assert step_us == pytest.approx(checking_us + first_draft_us + second_draft_us)


def test_the_host_launches_each_piece_of_a_piecewise_graph(tiny):
    overrides = {"engine.graphs.decode": "piecewise", "engine.host.piece_us": 1000}
    assert decode_us(tiny, 16, overrides=overrides) == pytest.approx(1000 * (LAYERS + 1))  # the head is a piece too


def test_the_cache_gets_what_weights_activations_and_buffers_leave(tiny):
    layer_weights = 256 * (128 + 64 + 64) + 128 * 256 + 3 * 256 * 256 + 2 * 256 + 2 * 64
    weights_bytes = 2 * (LAYERS * layer_weights + 2 * 512 * 256 + 256)
    token_bytes = LAYERS * 2 * 64 * 2  # a key and a value of one head, in each layer
    overrides = {"dram.usable_bytes": 2**30, "system.hccl.buffer_bytes": 100 * 2**20}
    keywords = {"engine": "ideal", "tp": 2, "gpu_memory_utilization": 0.5, "overrides": overrides}
    keywords |= {"max_num_batched_tokens": 8192, "num_prompts": 1, "random_input_len": 8, "random_output_len": 2}
    deployment = Deployment.of(tiny, *split_keywords(keywords))
    working_bytes = deployment.timer(deployment.layout).working_bytes(8192, 256)
    assert working_bytes >= 4 * 8192 * 256 * 2  # a layer takes two hidden states, and gives two
    pages = (2**29 - 100 * 2**20 - weights_bytes - working_bytes) // (128 * token_bytes)
    assert npusim.serve(tiny, **keywords)["kv_cache_tokens"] == 128 * pages
