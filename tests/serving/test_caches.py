"""What a sequence takes of the cache, and what prompts share, in models with windows or linear attention."""

import pytest

import npusim
from compiler.ir.ranks import Shard
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.room import footprint_on, room_of

MIB = 2**20


def deployed(model, **keywords):
    return Deployment.of(model, *split_keywords(keywords))


def footprint(model, **keywords):
    deployment = deployed(model, **keywords)
    return footprint_on(deployment, Shard(deployment.layout))


def test_a_page_grows_until_its_keys_equal_a_recurrent_state():
    state_bytes, key_bytes = 24 * 128 * 128 * 4, 2 * 256 * 2
    page_bytes = 2 * state_bytes + 3 * (2 * 8 + 24) * 128 * 2  # with the convolution's state
    plain, drafting = footprint("qwen3_5_27b", tp=2), footprint("qwen3_5_27b", tp=2, num_speculative_tokens=3)
    assert plain.page_tokens == state_bytes // key_bytes == 1536
    assert [plain.of(1152), plain.of(1537)] == [64 * page_bytes, (64 + 16) * page_bytes]
    assert drafting.of(1152) == (17 + 4 * 3 * 17) * page_bytes  # the predictor makes groups of 17 layers


def test_a_window_holds_a_page_more_and_its_layers_are_padded_to_whole_groups():
    own, page_bytes = footprint("gemma3_27b", tp=2), 128 * 2 * 8 * 128 * 2
    assert own.of(1400) == (10 * 11 + 60 * 9) * page_bytes
    assert own.while_prefilling(8192) == (10 * 64 + 60 * (8 + 16 + 1)) * page_bytes


def test_the_experts_buffers_follow_hccl_buffsize(tiny_experts):
    large, small = (room_of(deployed(tiny_experts, tp=2, hccl_buffsize=size)).cache_bytes for size in (1024, 200))
    assert small - large == 2 * (1024 - 200) * MIB


def test_a_vision_tower_takes_memory(tiny, tmp_path):
    tower = '{"vision_config": {"depth": 2, "hidden_size": 512, "intermediate_size": 1024}, '
    with open(tiny) as config:
        (path := tmp_path / "seeing.json").write_text(config.read().replace("{", tower, 1))
    taken = room_of(deployed(tiny)).cache_bytes - room_of(deployed(path)).cache_bytes
    assert taken == 2 * 2 * (4 * 512 * 512 + 2 * 512 * 1024)


SHARED = {"random_prefix_len": 2048, "random_input_len": 100, "random_output_len": 2, "num_prompts": 4}


def test_with_linear_attention_prompts_share_whole_pages_when_asked(tiny_linear):
    usual, asked = (
        npusim.serve(tiny_linear, max_concurrency=1, enable_prefix_caching=on, **SHARED) for on in (None, True)
    )
    assert usual["prefix_hit_share"] == 0 and any("--enable-prefix-caching" in warning for warning in usual.warnings)
    assert asked.requests.cached_tokens.tolist() == [0, 2048, 2048, 2048]


def test_a_state_is_cached_only_where_a_chunk_ended(tiny_linear):
    options = SHARED | {"random_input_len": 3000, "max_concurrency": 1, "enable_prefix_caching": True}
    shares = [
        npusim.serve(tiny_linear, **options, max_num_batched_tokens=most)["prefix_hit_share"] for most in (2048, 8192)
    ]
    assert shares == pytest.approx([3 * 2048 / (4 * 5048), 0])


def test_prompts_share_pages_in_a_model_with_windows():
    result = npusim.serve("gemma3_27b", params={"layers": 6}, max_concurrency=1, **SHARED)
    assert result.requests.cached_tokens.tolist() == [0, 2048, 2048, 2048]


def test_evicted_pages_come_back_from_the_host_at_a_price(tiny):
    options = SHARED | {"num_prefixes": 4, "num_prompts": 16, "max_concurrency": 1, "engine": "ideal"}
    cramped, offloading = (npusim.serve(tiny, **options, kv_cache_tokens=2304, kv_offload_gb=gb) for gb in (0, 1))
    roomy = npusim.serve(tiny, **options)
    assert cramped["prefix_hit_share"] < offloading["prefix_hit_share"] == roomy["prefix_hit_share"]
    assert offloading["link_ms"] > 0 == roomy["link_ms"]
