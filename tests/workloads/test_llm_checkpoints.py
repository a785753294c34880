import json
from functools import reduce

import numpy as np
import pytest

import npusim
import workloads
from tests.workloads.checkpoints import logits_of, save_model
from tests.workloads.reference import carried, run_graph, with_state

IDS = np.random.default_rng(0).integers(0, 61, (2, 5))
PROMPT = {"batch": 2, "seq_len": 5, "top_k": 0}


def outputs_of(folder, **params):
    graph = workloads.from_config(folder, PROMPT | params)
    return run_graph(graph, {name: np.zeros(x.shape) for name, x in graph.inputs.items()} | {"input_ids": IDS})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, edit):
    storage = pytest.importorskip("safetensors.torch")
    tensors = {name: x.clone() for name, x in storage.load_file(folder / "model.safetensors").items()}
    edit(tensors)
    storage.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "saving"),
    [
        ("llama", {"max_shard_size": "30KB"}),
        *((name, {"save_original_format": False}) for name in ("mixtral", "minimax_m2", "ernie4_5_moe")),
    ],
)
def test_shards_and_fused_experts_read_the_same(family, saving, tmp_path):
    model = save_model(tmp_path, family, **saving)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("max_shard_size" in saving)
    np.testing.assert_allclose(outputs_of(tmp_path)["logits"], logits_of(model, IDS)[:, -1], atol=1e-4)


@pytest.mark.parametrize(
    "prefixes", [("model.language_model.", "lm_head."), ("language_model.model.", "language_model.lm_head.")]
)
def test_the_decoder_is_found_inside_a_multimodal_checkpoint(prefixes, tmp_path):
    model = save_model(tmp_path, "qwen3_5_text")

    def nest(tensors):
        for name in list(tensors):
            tensors[prefixes[name.startswith("lm_head")] + name.partition(".")[2]] = tensors.pop(name)

    edit_tensors(tmp_path, nest)
    inner = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True, "dtype": "float16"}
    outer = {"model_type": "qwen3_5", "text_config": inner, "tie_word_embeddings": False, "torch_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    np.testing.assert_allclose(outputs_of(tmp_path)["logits"], logits_of(model, IDS)[:, -1], atol=1e-4)


def test_the_first_qwen_is_read_by_its_own_names(tmp_path):
    torch, model = (
        pytest.importorskip("torch"),
        save_model(tmp_path, "llama", {"num_key_value_heads": 4, "mlp_bias": False, "rope_parameters": None}),
    )
    names = {"model.": "transformer.", "layers": "h", "embed_tokens": "wte", "input_layernorm": "ln_1"}
    names |= {
        "post_attention_layernorm": "ln_2",
        ".norm": ".ln_f",
        "self_attn.q_proj": "attn.c_attn",
        "self_attn.o": "attn.c",
    }
    names |= {"gate_proj": "w2", "up_proj": "w1", "down_proj": "c_proj"}

    def rename(tensors):
        for name in [name for name in tensors if "o_proj.bias" in name]:
            model.state_dict()[name].zero_()
            del tensors[name]
        for name in [name for name in tensors if "q_proj" in name]:
            tensors[name] = torch.cat([tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        for name in list(tensors):
            tensors[reduce(lambda text, pair: text.replace(*pair), names.items(), name)] = tensors.pop(name)

    edit_tensors(tmp_path, rename)
    edit_config(tmp_path, model_type="qwen", intermediate_size=80, attention_bias=None)
    np.testing.assert_allclose(outputs_of(tmp_path)["logits"], logits_of(model, IDS)[:, -1], atol=1e-4)


@pytest.mark.parametrize("kind", ["AutoModelForSequenceClassification", "AutoModelForTokenClassification", "AutoModel"])
def test_a_classifier_or_an_embedder_has_no_language_model_head(kind, tmp_path):
    torch = pytest.importorskip("torch")
    model = save_model(tmp_path, "qwen3", {"num_labels": 3, "pad_token_id": 60}, kind)
    with torch.no_grad():
        expected = model(torch.as_tensor(IDS))[0]
    (found,) = outputs_of(tmp_path).values()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert workloads.from_config(tmp_path).info.parameters == sum(x.numel() for x in model.parameters())


@pytest.mark.parametrize("stored", ["fp8", "int8", "mxfp4"])
def test_quantised_tensors_are_read_with_their_scales(stored, tmp_path):
    torch, sizes = pytest.importorskip("torch"), {"intermediate_size": 32}
    model = save_model(tmp_path, *(("gpt_oss", sizes) if stored == "mxfp4" else ("llama",)))
    name = "model.layers.1.mlp." + ("experts.down_proj" if stored == "mxfp4" else "down_proj.weight")

    def quantise(tensors):
        weight = tensors.pop(name)
        if stored == "fp8":
            scales = tensors[f"{name}_scale_inv"] = torch.rand(3, 3) + 0.5
            tensors[name] = weight.to(torch.float8_e4m3fn)
            exact = tensors[name].float() * torch.kron(scales, torch.ones(16, 16))[:, :40]
        elif stored == "int8":
            scales = tensors[f"{name}_scale"] = torch.rand(48, 1) / 100
            tensors[name] = (weight * 100).to(torch.int8)
            exact = tensors[name] * scales
        else:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (4, 48, 1, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(121, 125, (4, 48, 1), dtype=torch.uint8)
            exact = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        model.state_dict()[name].copy_(exact)

    edit_tensors(tmp_path, quantise)
    np.testing.assert_allclose(outputs_of(tmp_path)["logits"], logits_of(model, IDS)[:, -1], atol=1e-4)


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


def write_index(folder, file):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": file}}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda folder: edit_tensors(folder, lambda x: x.pop("model.norm.weight")),
            "lacks the tensor 'model.norm.weight'",
        ),
        (lambda folder: edit_config(folder, intermediate_size=32), r"mlp.\w+_proj.\w+' .* where the config gives"),
        (lambda folder: edit_config(folder, num_hidden_layers=4), "lacks the tensor 'model.layers.3."),
        (
            lambda folder: edit_config(folder, num_hidden_layers=2),
            "'model.layers.2.* past the config's num_hidden_layers",
        ),
        (lambda folder: edit_config(folder, mlp_bias=False), "_proj.bias', where the config gives no bias"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder: write_index(folder, "model-2.safetensors"), "model-2.safetensors' cannot be read"),
        (lambda folder: write_index(folder, "../model.safetensors"), "not a file in its folder"),
        (cut_short, "truncated"),
    ],
)
def test_a_checkpoint_that_does_not_match_stops_values_but_not_timing(spoil, message, tmp_path):
    save_model(tmp_path, "llama")
    spoil(tmp_path)
    plan = npusim.compile(tmp_path, params=PROMPT)
    with pytest.raises(npusim.Error, match=message):
        npusim.simulate(plan, {"input_ids": IDS})
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").unlink(missing_ok=True)
    seeded = npusim.compile(tmp_path, params=PROMPT)
    assert npusim.simulate(plan).latency_us == npusim.simulate(seeded).latency_us


def test_a_published_model_gives_the_logits_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors"]
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    except Exception as error:
        pytest.skip(f"The model cannot be had: {error}")
    ids = np.array([[504, 3575, 282, 4649, 314, 7042]])
    expected, params = logits_of(model, ids), {"dtype": "fp32", "top_k": 0}
    prompt = with_state(workloads.from_config(folder, params | {"seq_len": 5}))
    filled = run_graph(
        prompt, {name: np.zeros(x.shape) for name, x in prompt.inputs.items()} | {"input_ids": ids[:, :5]}
    )
    np.testing.assert_allclose(filled["logits"], expected[:, 4], atol=1e-3)
    plan = npusim.compile(folder, params=params | {"phase": "decode", "kv_len": 6})
    outputs = npusim.simulate(plan, carried(filled, plan.graph, 5) | {"input_ids": ids[:, 5:]}).outputs
    np.testing.assert_allclose(outputs["logits"], expected[:, 5], atol=1e-3)
    assert outputs["next_token"].item() == expected[0, 5].argmax()


def test_a_stray_checkpoint_does_not_win(tmp_path):
    save_model(tmp_path, "llama")
    edit_tensors(tmp_path, lambda tensors: [x.mul_(2) for x in tensors.values()])
    (tmp_path / "model.safetensors").rename(tmp_path / "model_old.safetensors")
    model = save_model(tmp_path, "llama")
    np.testing.assert_allclose(outputs_of(tmp_path)["logits"], logits_of(model, IDS)[:, -1], atol=1e-4)
    (tmp_path / "model.safetensors").rename(tmp_path / "model_new.safetensors")
    with pytest.raises(npusim.Error, match="is in both"):
        outputs_of(tmp_path)


def test_random_weights_never_pass_for_a_checkpoints(cli, tmp_path):
    save_model(tmp_path / "model", "llama")
    command = ["run", "model", "--param=seq_len=4", "--values"]
    assert "random" not in cli(*command).out
    (tmp_path / "model" / "model.safetensors").rename(tmp_path / "model" / "pytorch_model.bin")
    refused = cli(*command)
    assert refused.status == 2 and "save_pretrained" in refused.err
    (tmp_path / "model" / "pytorch_model.bin").unlink()
    assert "values from random weights" in cli(*command).out.splitlines()[0]


def test_packed_weights_with_no_scheme_are_not_timed_unquantised(tmp_path):
    save_model(tmp_path, "llama")
    name = "model.layers.0.mlp.up_proj."
    edit_tensors(tmp_path, lambda tensors: tensors.update({name + "qweight": tensors.pop(name + "weight")}))
    with pytest.raises(npusim.UnsupportedError, match=r"qweight.*--param quant="):
        npusim.compile(tmp_path)
