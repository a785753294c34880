"""A step's time and memory."""

import random

import pytest

import npusim
from npusim.training.step import CAUSES

LAYER = 512 * (512 + 2 * 256 + 512) + 3 * 512 * 1024 + 2 * 512
PARAMETERS = 8 * LAYER + 2 * 2048 * 512 + 512
STATIC = ("weights_bytes", "gradients_bytes", "optimizer_bytes")
LAYOUTS = [
    {"chips": 16, "tp": 2, "pp": 2},
    {"chips": 16, "tp": 4, "use_ascend_mc2": True},
    {"chips": 8, "cp": 2, "pp": 2, "num_layers_per_virtual_pipeline_stage": 2},
    {"chips": 16, "cp": 4, "context_parallel_algo": "megatron_cp_algo"},
    {"chips": 16, "use_torch_fsdp2": True},
    {"chips": 4, "pp": 2, "schedules_method": "dualpipev", "lora_r": 8},
]


@pytest.mark.parametrize(
    ("options", "bytes_each"),
    [
        ({}, (2, 4, 12)),
        ({"chips": 4}, (2, 4, 3)),
        ({"chips": 4, "use_distributed_optimizer": False}, (2, 4, 12)),
        ({"bf16": False}, (4, 4, 8)),
        ({"fp16": True}, (2, 2, 16)),
    ],
)
def test_the_bytes_of_a_parameter(dense, options, bytes_each):
    result = npusim.train(dense, **options)
    assert [result[key] / PARAMETERS for key in STATIC] == list(bytes_each)


def test_lora_trains_only_its_adapters(dense):
    adapted = npusim.train(dense, lora_r=4, lora_target_modules=["linear_proj"])
    assert adapted["gradients_bytes"] == 4 * 8 * 4 * (512 + 512)
    whole, adapted = (npusim.train("llama3_8b", params={"layers": 2}, lora_r=rank) for rank in (None, 8))
    assert adapted["compute_ms"] < 0.85 * whole["compute_ms"]


def test_the_mfu_counts_causal_attention_at_half_and_no_recomputation(dense):
    result = npusim.train(dense, recompute_granularity="full")
    macs = 3 * (8 * (LAYER - 1024 + 1024 * 512) + 2048 * 512)
    peak = 1e6 * npusim.load_chip("910B2").peak_macs_per_us()
    assert result["mfu"] == pytest.approx(result["tokens_per_s_per_chip"] * macs / peak, rel=1e-3)


def test_the_first_stage_holds_a_micro_batch_for_each_stage(dense):
    held = npusim.train(dense, pp=4).stages.activations_bytes
    assert held[0] - held[1] == pytest.approx(held[1] - held[2], rel=0.02) and held[1] > held[2]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_causes_add_up_and_quicker_links_are_never_slower(dense, layout):
    times_ms = []
    for factor in ("0.25x", "1x", "4x"):
        links = {f"system.{kind}.gb_s": factor for kind in ("server", "network")}
        result = npusim.train(dense, overrides=links, **layout)
        assert sum(result[f"{cause}_ms"] for cause in CAUSES) == pytest.approx(result["step_ms"])
        assert min(result.attribution.values()) >= 0
        times_ms.append(result["step_ms"])
    assert times_ms == sorted(times_ms, reverse=True) and times_ms[0] > times_ms[-1]


@pytest.mark.parametrize("seed", range(6))
def test_more_recomputation_never_needs_more_memory(dense, experts, seed):
    draw = random.Random(seed)
    layout = {"tp": draw.choice([1, 2]), "pp": draw.choice([1, 2]), "use_flash_attn": draw.random() < 0.5}
    light = {"recompute_norm": True, "recompute_activation_function": True}
    blocks = [{"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": n} for n in (1, 3)]
    ladders = [
        [{}, {"recompute_granularity": "selective"}, {"recompute_granularity": "full"}],
        [{}, {"recompute_norm": True}, light, light | blocks[0], light | blocks[1]],
    ]
    for ladder in ladders:
        peaks = [npusim.train([dense, experts][seed % 2], **layout, **own)["peak_memory_bytes"] for own in ladder]
        assert peaks == sorted(peaks, reverse=True) and peaks[0] > peaks[-1]


def test_overlap_hides_the_replicas_exchanges():
    options = {"chips": 16, "params": {"layers": 8}, "global_batch_size": 16}
    apart = npusim.train("llama3_8b", overlap_grad_reduce=False, overlap_param_gather=False, **options)
    assert npusim.train("llama3_8b", **options)["link_ms"] < apart["link_ms"] * 0.9


def test_a_job_that_does_not_fit_names_some_that_do(cli):
    refused = cli("train", "llama3_8b", "--chips", 8)
    choices = refused.err.split("The nearest that fit: ")[1].split(". --search")[0].split("; ")
    assert refused.status == 2 and len(choices) == 3
    for words in choices:
        assert cli("train", "llama3_8b", "--chips", 8, *words.split(), "--json").json["fits"]


def test_the_search_beats_a_grid_and_its_candidates_reproduce(cli, dense):
    small = ("--chips", 4, "--global-batch-size", 16, "--set", "dram.size_bytes=4GiB", "--json")
    found = cli("train", dense, *small, "--search", "--tokens", "1e9", "--workers", 0).json
    for tp, pp, batch in ((tp, pp, batch) for tp in (1, 2) for pp in (1, 2) for batch in (1, 4)):
        other = cli("train", dense, *small, "--tp", tp, "--pp", pp, "--micro-batch-size", batch).json
        assert found["best"]["step_ms"] <= other["step_ms"]
    assert found["days"] == pytest.approx(1e9 / (16 * 1024) * found["step_ms"] / 86_400_000)
    for candidate in found["candidates"][::5]:
        assert cli("train", *candidate["train"], "--json").json["step_ms"] == candidate["step_ms"]


def test_the_search_keeps_what_is_given(dense):
    found = npusim.train(dense, chips=4, tp=2, micro_batch_size=2, search=True)
    assert {(own["tp"], own["micro_batch_size"]) for own in found.candidates} == {(2, 2)}


def test_advice_gives_the_time_of_its_flags(cli, dense):
    given = ("train", dense, "--pp", 2, "--no-use-flash-attn", "--json")
    suggestions = cli(*given, "--advise").json["advice"]["suggestions"]
    assert "--use-flash-attn" in [own["how"] for own in suggestions]
    for own in suggestions:
        assert cli(*given, *own["how"].split()).json["latency_us"] == own["latency_us"]


def test_a_range_is_given_only_for_what_was_measured(dense):
    assert (usual := npusim.train(dense))["step_low_ms"] < usual["step_ms"] < usual["step_high_ms"]
    for other in ({"soc": "950PR"}, {"overrides": {"framework.host.launch_us": 1}}, {"use_torch_fsdp2": True}):
        assert (result := npusim.train(dense, **other))["step_low_ms"] is None and result["no_range_reason"]
