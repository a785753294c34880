"""Encoders, encoder-decoders and vision towers against transformers."""

import numpy as np
import pytest

import npusim
from tests.workloads.diffusion_parts import counted

IDS = np.random.default_rng(0).integers(3, 61, (2, 21))
BERT = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 61}
T5 = {"d_model": 48, "d_kv": 10, "d_ff": 40, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 4, "vocab_size": 61}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
WHISPER = {"d_model": 48, "vocab_size": 61, "num_mel_bins": 6, "max_source_positions": 21, "max_target_positions": 9}
WHISPER |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 40))
}
WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
ENCODERS = [
    ("BertModel", BERT, "pooler_output"),
    ("BertForSequenceClassification", BERT, "logits"),
    ("BertForTokenClassification", BERT, "logits"),
    ("XLMRobertaModel", BERT | {"type_vocab_size": 1}, "last_hidden_state"),
    ("XLMRobertaForSequenceClassification", BERT | {"num_labels": 1}, "logits"),
    ("CLIPTextModel", BERT, "last_hidden_state"),
    ("T5EncoderModel", T5, "last_hidden_state"),
    ("UMT5EncoderModel", T5, "last_hidden_state"),
]
TEXT = BERT | {"num_key_value_heads": 2, "head_dim": 12}
QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 4, "patch_size": 4, "out_hidden_size": 48}
SQUARE = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "patch_size": 4,
    "image_size": 16,
}
TOWERS = {
    "Qwen2VL": {"depth": 2, "embed_dim": 32, "hidden_size": 48, "num_heads": 4, "patch_size": 4},
    "Qwen2_5_VL": QWEN | {"window_size": 32, "fullatt_block_indexes": [1]},
    "Qwen3VL": QWEN | {"num_position_embeddings": 25, "deepstack_visual_indexes": [1]},
    "Qwen3_5": QWEN | {"num_position_embeddings": 25},
    "Gemma3": SQUARE | {"vision_use_head": False},
    "InternVL": SQUARE | {"attention_bias": True},
}


def saved(folder, kind, keys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**keys, attn_implementation="eager")).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return model, torch.as_tensor


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-3 * float(expected.abs().max()))


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}], ids=str)
@pytest.mark.parametrize(("kind", "keys", "output"), ENCODERS, ids=[own[0] for own in ENCODERS])
def test_an_encoder(kind, keys, output, layout, tmp_path):
    model, tensor = saved(tmp_path, kind, keys)
    expected, macs = counted(lambda: model(tensor(IDS))[output])
    plan = npusim.compile(tmp_path, params={"batch": 2, "seq_len": 21}, **layout)
    result = npusim.simulate(plan, {"input_ids": IDS})
    assert_close(result.outputs[output], expected)
    assert plan.graph.info.parameters == pytest.approx(sum(weight.numel() for weight in model.parameters()), rel=0.01)
    assert layout or kind == "CLIPTextModel" or result.summary["macs"] == pytest.approx(macs, rel=0.01)
    assert not result.summary["kv_cache_bytes"]


def test_texts_of_different_lengths_do_not_see_each_other(tmp_path):
    model, tensor = saved(tmp_path, "BertForSequenceClassification", BERT)
    plan = npusim.compile(tmp_path, params={"query_lens": [5, 16]})
    logits = npusim.simulate(plan, {"input_ids": IDS[:1]}).outputs["logits"]
    for row, ids in zip(logits, np.split(IDS[:1], [5], 1)):
        assert_close(row, model(tensor(ids)).logits[0].detach())


@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
@pytest.mark.parametrize(
    ("kind", "keys"), [("T5", T5), ("UMT5", T5), ("Whisper", WHISPER)], ids=lambda own: str(own)[:7]
)
def test_an_encoder_and_its_decoder(kind, keys, layout, tmp_path):
    model, tensor = saved(tmp_path, f"{kind}ForConditionalGeneration", keys)
    sound = np.random.default_rng(0).normal(size=(2, 6, 42)).astype(np.float32)
    given, params = ({"input_features": sound}, {}) if kind == "Whisper" else ({"input_ids": IDS}, {"seq_len": 21})
    expected, _ = counted(lambda: model(tensor(*given.values()), decoder_input_ids=tensor(IDS[:, :1])))

    def stage(name, inputs):
        own = params | {"batch": 2, "stages": name, "output_len": 1, "top_k": 0}
        return npusim.simulate(npusim.compile(tmp_path, params=own, **layout), inputs).outputs

    encoded = stage("encoder", given)["last_hidden_state"]
    assert_close(encoded, expected.encoder_last_hidden_state)
    assert_close(
        stage("decoder", {"input_ids": IDS[:, :1], "encoder_hidden_states": encoded})["logits"], expected.logits[:, 0]
    )


def test_later_tokens_find_the_encoders_keys_in_a_cache(tmp_path):
    saved(tmp_path, "WhisperForConditionalGeneration", WHISPER)
    result = npusim.simulate(npusim.compile(tmp_path, params={"output_len": 8}))
    encoder, first, later = result.stages.itertuples()
    assert later.repeats == 7 and result.summary["ttft_us"] == pytest.approx(encoder.latency_us + first.latency_us)
    assert first.macs - later.macs / 7 == pytest.approx(2 * 2 * 21 * 48 * 48, rel=0.01)


@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("kind", TOWERS)
def test_a_vision_tower(kind, layout, tmp_path):
    keys = {"text_config": TEXT, "vision_config": TOWERS[kind]} | (
        {"mm_tokens_per_image": 4} if kind == "Gemma3" else {}
    )
    model, tensor = saved(tmp_path, f"{kind}ForConditionalGeneration", keys)
    plan = npusim.compile(tmp_path, params={"images": 2, "image_size": "56x80", "stages": "vision"}, **layout)
    pixels = np.random.default_rng(0).normal(size=plan.inputs["pixel_values"].shape).astype(np.float32)
    grid = [tensor([[1, 14, 20]] * 2)] if "Qwen" in kind else []
    expected, macs = counted(lambda: model.model.get_image_features(tensor(pixels), *grid).pooler_output)
    expected = pytest.importorskip("torch").cat(list(expected))
    result = npusim.simulate(plan, {"pixel_values": pixels})
    assert_close(result.outputs["image_embeds"], expected)
    assert result.summary["image_tokens"] == len(expected)
    parameters = sum(x.numel() for name, x in model.named_parameters() if "vis" in name or "projector" in name)
    assert result.stages.parameters[0] == parameters
    assert layout or result.summary["macs"] == pytest.approx(macs, rel=0.01)
