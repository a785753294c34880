import json

import numpy as np
import pytest

import npusim
import workloads
from tests.workloads.checkpoints import FAMILIES, logits_of, save_model
from tests.workloads.reference import carried, run_graph, with_state
from workloads.llm import load_decoder

IDS = np.random.default_rng(0).integers(0, 61, (2, 8))


def zeros(graph):
    return {name: np.zeros(tensor.shape) for name, tensor in graph.inputs.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(family, tmp_path):
    model = save_model(tmp_path, family)
    expected, decoder = logits_of(model, IDS), load_decoder(tmp_path)
    assert decoder.parameters == pytest.approx(sum(weight.numel() for weight in model.parameters()), rel=1e-3)

    prompt = with_state(workloads.from_config(tmp_path, {"batch": 2, "seq_len": 7, "top_k": 0}))
    filled = run_graph(prompt, zeros(prompt) | {"input_ids": IDS[:, :7]})
    np.testing.assert_allclose(filled["logits"], expected[:, 6], atol=1e-4)

    plan = npusim.compile(tmp_path, params={"phase": "decode", "batch": 2, "kv_len": 8, "top_k": 0})
    result = npusim.simulate(plan, carried(filled, plan.graph, 7) | {"input_ids": IDS[:, 7:]})
    np.testing.assert_allclose(result.outputs["logits"], expected[:, 7], atol=1e-4)
    assert not {"TensorMove", "Assign"} & set(result.kernels.type)
    assert not plan.warnings
    held = sum(x.nbytes for x in plan.inputs.values() if x.is_state)
    assert held == 2 * (decoder.cache_bytes(8) + decoder.state_bytes())


@pytest.mark.parametrize(
    "family", [*FAMILIES, "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"]
)
def test_absent_keys_take_the_defaults_of_transformers(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    given = {"deepseek_v2": {"num_experts_per_tok": 2}, "glm4_moe": {"head_dim": 128}}.get(family, {})

    def read(keys):
        (tmp_path / "config.json").write_text(
            json.dumps({"text_config": keys, "tie_word_embeddings": False if "vl" in family else None})
        )
        decoder = load_decoder(tmp_path)
        return decoder.layers, decoder.hidden, decoder.vocabulary, decoder.max_positions, decoder.norm, decoder.head

    assert read({"model_type": family, **given}) == read(transformers.AutoConfig.for_model(family, **given).to_dict())


@pytest.mark.parametrize("family", ["gemma2", "llama4_text", "deepseek_v3", "glm_moe_dsa", "qwen3_next"])
def test_a_ragged_step_gives_each_sequence_its_own_logits(family, tmp_path):
    """A chunk of a prompt, a decode, a whole prompt and several tokens at once."""
    model, news, totals = save_model(tmp_path, family), (18, 1, 5, 3), (20, 8, 5, 7)
    texts = [np.random.default_rng(total).integers(0, 61, (1, total)) for total in totals]
    graph = workloads.from_config(tmp_path, {"query_lens": news, "kv_lens": totals, "top_k": 0})
    state = []
    for ids, new, total in zip(texts, news, totals):
        alone = workloads.from_config(tmp_path, {"query_lens": [new], "kv_lens": [total]})
        earlier = with_state(workloads.from_config(tmp_path, {"seq_len": max(total - new, 1)}))
        filled = run_graph(earlier, zeros(earlier) | {"input_ids": ids[:, : max(total - new, 1)]})
        state.append(carried(filled, alone, total - new))
    inputs = {"input_ids": np.hstack([ids[:, -new:] for ids, new in zip(texts, news)])}
    for name in [name for name, x in graph.inputs.items() if x.is_state]:
        apart = f"{name}.prompts" in graph.inputs
        owners = state[::2] if name.endswith(".prompts") else state[1::2] if apart else state
        inputs[name] = np.concatenate([each[name.removesuffix(".prompts")] for each in owners], int("cache" in name))
    logits = npusim.simulate(npusim.compile(graph), inputs).outputs["logits"]
    np.testing.assert_allclose(logits, [logits_of(model, ids)[0, -1] for ids in texts], atol=1e-4)


def test_a_speculative_step_scores_every_token_that_it_brings(tmp_path):
    model = save_model(tmp_path, "qwen3")
    prompt = with_state(workloads.from_config(tmp_path, {"batch": 2, "seq_len": 5}))
    filled = run_graph(prompt, zeros(prompt) | {"input_ids": IDS[:, :5]})
    step = workloads.from_config(tmp_path, {"phase": "decode", "batch": 2, "kv_len": 8, "draft_tokens": 2, "top_k": 0})
    assert "no layer that drafts" in step.info.warnings[0]
    logits = run_graph(step, carried(filled, step, 5) | {"input_ids": IDS[:, 5:]})["logits"]
    np.testing.assert_allclose(logits, logits_of(model, IDS)[:, 5:].reshape(6, -1), atol=1e-4)


def test_the_predictor_drafts_as_a_further_layer_of_transformers_would(tmp_path):
    torch, storage = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    model = save_model(tmp_path, "deepseek_v3")
    parts = {"enorm": torch.rand(48), "hnorm": torch.rand(48), "eh_proj": torch.randn(48, 96)}
    parts["shared_head.norm"] = model.model.norm.weight.detach().clone()
    file, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    extra = {f"model.layers.2.{name}.weight": tensor for name, tensor in parts.items()}
    storage.save_file({name: x.clone() for name, x in storage.load_file(file).items()} | extra, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))

    ids, layers = torch.randint(61, (8, 6)), model.model.layers
    with torch.no_grad():
        model.model.layers = layers[:2]
        hidden = model.model(ids, use_cache=False).last_hidden_state
        following = torch.cat([ids[:, 1:], model.lm_head(hidden[:, -1:]).argmax(-1)], 1)
        pair = (model.model.embed_tokens(following), "enorm"), (hidden, "hnorm")
        joined = torch.cat([torch.rms_norm(x, (48,), parts[name], 1e-6) for x, name in pair], -1)
        model.model.layers = layers[2:]
        expected = model(inputs_embeds=joined @ parts["eh_proj"].T, use_cache=False).logits[:, -1].argmax(-1)
    plan = npusim.compile(tmp_path, params={"batch": 8, "seq_len": 6, "draft_tokens": 2, "top_k": 0})
    result = npusim.simulate(plan, {"input_ids": ids})
    drafts = result.outputs["draft_tokens"]
    assert not {"TensorMove", "Assign"} & set(result.kernels.type)
    assert drafts.shape == (8, 2)
    assert drafts[:, 0].tolist() == expected.tolist()
