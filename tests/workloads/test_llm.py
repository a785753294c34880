import json

import numpy as np
import pytest

import npusim
import workloads
from tests.workloads.reference import run_graph
from workloads.llm import load_decoder

PARAMETERS = {
    "gpt2": 124_439_808,
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "llama3_2_1b": 1_235_814_400,
    "mistral_7b": 7_241_732_096,
    "mixtral_8x7b": 46_702_792_704,
    "qwen2_5_7b": 7_615_616_512,
    "qwen3_0_6b": 596_049_920,
    "qwen3_8b": 8_190_735_360,
    "qwen3_32b": 32_762_123_264,
    "qwen3_30b_a3b": 30_532_122_624,
}
TINY = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
IDS = np.random.default_rng(0).integers(0, 100, (2, 6))


@pytest.fixture
def config(tmp_path):
    def write(changes=(), base=TINY):
        (tmp_path / "config.json").write_text(
            json.dumps({key: value for key, value in (base | dict(changes)).items() if value is not ...})
        )
        return tmp_path / "config.json"

    return write


def inputs_of(graph, ids):
    return {name: np.ones(tensor.shape) for name, tensor in graph.inputs.items()} | {"input_ids": ids}


def cosine(a, b):
    a, b = (np.ravel(x).astype(np.float64) for x in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts_are_the_published_ones(name):
    assert load_decoder(name).parameters == PARAMETERS[name]


@pytest.mark.parametrize("changes", [{}, EXPERTS])
@pytest.mark.parametrize(("quant", "bits"), [("w8a8", 8), ("w8a16", 8), ("w4a16", 4), ("fp8", 8)])
def test_quantised_weights_shrink_and_keep_their_values_on_the_device(config, changes, quant, bits):
    plain, graph = (workloads.from_config(config(changes), {"seq_len": 6, "quant": q}) for q in ("none", quant))

    def projection_bytes(graph):
        return sum(x.nbytes for x in graph.tensors() if x.name.endswith("_proj.weight"))

    assert projection_bytes(graph) * 16 == projection_bytes(plain) * bits
    inputs = inputs_of(graph, IDS[:1])
    logits = npusim.simulate(npusim.compile(graph, "950PR" if quant == "fp8" else "910B2"), inputs).outputs["logits"]
    assert cosine(logits, run_graph(graph, inputs)["logits"]) > 0.99


def test_fp8_is_refused_on_a_chip_without_it(config):
    with pytest.raises(npusim.Error, match="fp8"):
        npusim.compile(config(), "910B2", params={"quant": "fp8"})


def test_decode_takes_at_least_the_time_to_read_its_weights_and_cache():
    plan = npusim.compile("llama2_7b", params={"phase": "decode", "layers": 4})
    result = npusim.simulate(plan)
    per_layer = 4 * 4096 * 4096 + 3 * 4096 * 11008 + 2 * 2048 * 4096
    missed_bytes = 2 * (4 * per_layer + 32000 * 4096) - plan.chip.l2.size_bytes
    assert result.latency_us >= missed_bytes / (plan.chip.dram.bandwidth_gb_s * 1e3)
    assert result.summary["tpot_us"] >= result.latency_us
    assert not {"TensorMove", "Assign"} & set(result.kernels.type)


def test_a_nested_config_takes_its_class_defaults_and_the_outer_dtype(config):
    nested = {"model_type": "llava", "torch_dtype": "bfloat16", "text_config": {"model_type": "llama"}}
    graph = workloads.from_config(config(base=nested).parent)
    assert (graph.info.parameters, graph.outputs["logits"].dtype) == (PARAMETERS["llama2_7b"], "bf16")
    assert "Only the language model" in graph.info.warnings[0]


def test_a_quantised_checkpoint_sets_the_default_scheme(config):
    graph = workloads.from_config(config({"quantization_config": {"quant_method": "awq", "bits": 4}}))
    assert {x.dtype for x in graph.tensors() if x.name.endswith("_proj.weight")} == {"int4"}


def test_a_config_as_people_save_it_reads_the_same(config):
    expected = workloads.from_config(path := config()).info
    path.write_text(
        json.dumps({key.upper(): str(value) for key, value in TINY.items()}, indent=1), "utf-16", newline="\r\n"
    )
    assert workloads.from_config(path).info == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "vit"}, "model_type 'vit'"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"num_key_value_heads": None, "num_key_value_head": 2}, "Did you mean 'num_key_value_heads'"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"hidden_size": 4.096}, "whole number"),
        ({"vocab_size": [1]}, "must be a number"),
        ({"num_hidden_layers": 10**6}, "limit"),
        ({"hidden_act": "sillu"}, "Did you mean 'silu'"),
        ({"n_embd": 64}, "contradicts itself: 'n_embd' is 64, but 'hidden_size' is 128"),
        (
            {"model_type": "qwen2", "num_key_value_heads": ...},
            "not 32, which this model_type takes when the key is absent",
        ),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "'layer_types' must be 2 entries"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"model_type": "deepseek_v2"}, "lacks 'num_experts_per_tok'"),
        ({"model_type": "glm4_moe", "n_group": 3}, "'n_group' must be a divisor of the 128 experts"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "'linear_num_value_heads' must be a multiple"),
        (EXPERTS | {"num_experts_per_tok": 9}, "at most the 4 experts"),
    ],
)
def test_a_bad_config_is_named(config, changes, message):
    with pytest.raises(npusim.Error, match=message):
        workloads.from_config(config(changes))
