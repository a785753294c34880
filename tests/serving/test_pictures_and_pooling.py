"""Servers that take pictures, and those that give embeddings."""

import json

import pytest

import npusim
from tests.serving.conftest import SIZES

TOWER = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 256}
TOWER |= {"patch_size": 16, "deepstack_visual_indexes": []}
BERT = {"model_type": "bert", "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT |= {"intermediate_size": 512, "vocab_size": 1024, "max_position_embeddings": 512, "dtype": "fp16"}
ALONE = {"num_prompts": 2, "max_concurrency": 1, "random_input_len": 64, "random_output_len": 2}


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    config = {"model_type": "qwen3_vl", "text_config": SIZES, "vision_config": TOWER}
    return written(tmp_path_factory.mktemp("seeing"), config)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return written(tmp_path_factory.mktemp("bert"), BERT)


def test_a_picture_adds_its_tokens_and_its_towers_time(seeing):
    tokens = (512 // 32) * (768 // 32)
    pictured = npusim.serve(seeing, images=1, image_size="512x768", **ALONE)
    as_text = npusim.serve(seeing, **ALONE | {"random_input_len": 64 + tokens})
    assert pictured["image_tokens"] == tokens
    assert pictured["total_input_tokens"] == as_text["total_input_tokens"]
    tower = npusim.simulate(npusim.compile(seeing, params={"image_size": "512x768", "stages": "vision"}))
    assert 1000 * (pictured["mean_ttft_ms"] - as_text["mean_ttft_ms"]) > 0.8 * tower.latency_us


def test_a_server_without_its_tower_has_more_cache(seeing):
    without = npusim.serve(seeing, language_model_only=True, **ALONE)
    assert without["kv_cache_tokens"] > npusim.serve(seeing, images=1, **ALONE)["kv_cache_tokens"]


def test_capacity_leaves_room_for_the_pictures(seeing):
    load = ALONE | {"images": 2, "image_size": "256x256"}
    assert npusim.capacity(seeing, ttft_ms=1000, max_chips=1, workers=0, **load).best["chips"] == 1


def test_an_embedder_reads_whole_texts_in_batches_and_keeps_no_cache(bert):
    result = npusim.serve(bert, num_prompts=8, random_input_len=100, max_num_batched_tokens=512)
    assert (result["runner"], result["kv_cache_tokens"], result["completed"]) == ("pooling", 0, 8)
    assert result["steps"] in (2, 3)  # five texts fit in a step, and the first may start alone
    assert result["mean_ttft_ms"] == result["mean_e2el_ms"]


def test_a_decoder_that_embeds_writes_nothing(tiny):
    pooled, writing = npusim.serve(tiny, runner="pooling", **ALONE), npusim.serve(tiny, **ALONE)
    assert (pooled["steps"], writing["steps"]) == (2, 4)


def test_an_embedder_is_priced_by_the_tokens_that_it_reads(bert):
    load = {"request_rate": 20, "random_input_len": 100, "num_prompts": 50}
    best = npusim.capacity(bert, ttft_ms=500, max_chips=1, workers=0, price={"910B2": 3.6}, **load).best
    assert best["cost_per_million_tokens"] == pytest.approx(1e6 * 3.6 / (3600 * 20 * 100), rel=0.15)


def test_what_a_server_cannot_take_is_refused(bert, tiny):
    with pytest.raises(npusim.Error, match="writes no tokens"):
        npusim.serve(bert, runner="generate")
    with pytest.raises(npusim.Error, match="no vision tower"):
        npusim.serve(tiny, images=1)


@pytest.mark.parametrize("job", [npusim.serve, npusim.train])
def test_a_diffusion_model_is_sent_to_run(tmp_path, job):
    with pytest.raises(npusim.Error, match="describes a diffusion model"):
        job(written(tmp_path, {"_class_name": "AutoencoderKL"}))
