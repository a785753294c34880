"""Causal models that have no family here, built through transformers."""

import json
import math

import pytest

import npusim
import workloads
from compiler.errors import OptionError, UnsupportedError
from workloads.llm import fallback

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def config(tmp_path):
    def write(model_type, **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **HEADS, **keys}))
        return tmp_path

    return write


def test_without_transformers_the_error_says_what_to_install(config, monkeypatch):
    monkeypatch.setattr(fallback, "find_spec", lambda name: name == "torch")
    with pytest.raises(
        UnsupportedError, match=r"'olmoe'.*transformers is not installed. Run: pip install transformers"
    ):
        workloads.from_config(config("olmoe"))


@pytest.mark.parametrize(
    ("model_type", "keys", "cached"),
    [
        ("starcoder2", {"sliding_window": 32}, 2 * 32 * 2 * 16),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, 2 * 100 * 2 * 16),
        ("bloom", {}, 2 * 100 * 4 * 16),
    ],
)
def test_a_decode_step_updates_its_cache_in_place(config, model_type, keys, cached):
    transformers = pytest.importorskip("transformers")
    folder = config(model_type, **keys)
    plan = npusim.compile(folder, params={"phase": "decode", "batch": 3, "kv_len": 100})
    graph, model = (
        plan.graph,
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)),
    )
    assert graph.info.parameters == model.num_parameters()
    assert sum(math.prod(x.shape) for x in graph.inputs.values() if x.is_state) == 3 * cached
    assert not any(node.op in ("Concat", "TensorMove") and node.outputs[0].elements >= cached for node in graph.nodes)
    result = npusim.simulate(plan)
    assert result.summary["tpot_us"] > 0 and "times the code of transformers" in result.warnings[0]


def test_a_prompt_is_causal_and_quantised_as_its_config_says(config):
    pytest.importorskip("transformers")
    graph = workloads.from_config(config("stablelm", quantize="w8a8"), {"seq_len": 40, "layers": 2})
    assert [node.attributes["causal"] for node in graph.nodes if node.op == "Attention"] == [True, True]
    assert sum(node.op == "QuantMatMul" for node in graph.nodes) == 2 * 7
    assert graph.outputs["logits"].shape == (1, 96) and graph.info.quant == "w8a8"


def test_code_beside_a_config_is_never_run(config):
    pytest.importorskip("transformers")
    remote = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (config("own", **remote) / "own.py").write_text("raise SystemExit")
    with pytest.raises(UnsupportedError, match="is never run"):
        workloads.from_config(config("own", **remote))
    graph = workloads.from_config(config("phi", **remote, _attn_implementation="someone/kernel"), {"seq_len": 4})
    assert graph.info.tokens == 4


@pytest.mark.parametrize(
    ("model_type", "params", "error", "message"),
    [
        ("vit", {}, UnsupportedError, "not a causal language model"),
        ("phi", {"kv_lens": "4,9"}, OptionError, "without sequences of different lengths"),
        ("phi", {"expert_skew": 1}, OptionError, "without expert_skew"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(config, model_type, params, error, message):
    pytest.importorskip("transformers")
    with pytest.raises(error, match=message):
        workloads.from_config(config(model_type), params)
