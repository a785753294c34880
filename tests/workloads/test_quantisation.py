"""Quantised projections against the float product, and the ways in which checkpoints name their schemes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import npusim
import workloads
from compiler.errors import Error
from compiler.frontends.builder import Builder
from compiler.ir import Constant, DType
from compiler.ops.collectives import exchange
from compiler.target import load_chip
from npusim.host import run_plan
from tests.passes.support import checked_plan
from tests.workloads.checkpoints import FAMILIES, SIZES
from workloads.llm.projections import Routing, project, project_experts
from workloads.llm.quantisation import read_quantisation
from workloads.llm.schemes import SCHEMES

GENERATOR = np.random.default_rng(0)
X, WEIGHTS, BIASES = (GENERATOR.uniform(-2, 2, shape).astype(np.float16) for shape in ((5, 512), (3, 32, 512), (3, 32)))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_a_scheme_gives_nearly_the_float_product_from_the_bytes_that_it_states(scheme):
    with Builder() as graph:
        x, sizes = graph.input("x", X.shape), graph.const([2, 0, 3], "int32")
        with graph.scope("dense"):
            graph.output(dense=project(x, Constant.of(WEIGHTS[0]), scheme, Constant.of(BIASES[0])))
        with graph.scope("experts"):
            routed = project_experts(x, Constant.of(WEIGHTS), sizes, scheme, Routing(5, 1, 3), Constant.of(BIASES))
        graph.output(routed=routed)
    chip = load_chip("950PR" if "fp8" in scheme.name else "910B2")
    plan = checked_plan(graph, chip, 2e-3, {"x": X})
    found = run_plan(plan, inputs={"x": X}).outputs
    for name, experts in (("dense", [0] * 5), ("routed", [0, 0, 2, 2, 2])):
        expected = np.einsum("tk,tnk->tn", X.astype(float), WEIGHTS[experts].astype(float)) + BIASES[experts]
        error = np.linalg.norm(found[name] - expected) / np.linalg.norm(expected)
        assert error < (0.13 if "4" in scheme.name else 0.05 if "fp8" in scheme.name else 0.02)
    held = [x.nbytes for x in graph.graph.tensors() if x.name in ("dense.weight", "dense.scale")]
    assert sum(held) == scheme.weight_bytes(32, 512, DType.FP16)


def test_a_dispatch_quantises_rows_for_the_experts_that_they_go_to():
    layout = {"soc": "Ascend910_9382", "dp": 2, "ep": True}
    params = {"layers": 1, "phase": "decode", "quant": "w8a8_dynamic"}
    types = [task.kernel.type for task in npusim.compile("qwen3_30b_a3b", params=params, **layout).kernel_tasks]
    assert types[types.index("MoeGatingTopK") + 1 :][:2] == ["GroupedMatmulSwigluQuant", "GroupedMatmul"]
    node = SimpleNamespace(op="MoeDispatch", attributes={"group": (0,), "count": 2, "rows": 0, "sent_as": DType.INT8})
    rows, sizes, scales = exchange([node], [[X[:2], np.int32([[1], [0]])]], 0)
    np.testing.assert_allclose(rows * scales, X[[1, 0]], atol=0.01)
    assert (rows.dtype, sizes.tolist()) == (np.int8, [1, 1])


def test_a_chip_without_fp8_names_the_scheme_and_the_remedy():
    with pytest.raises(Error, match=r"quantised as fp8.*--param quant=w8a8"):
        npusim.compile("qwen3_0_6b", params={"layers": 1, "quant": "fp8"})


MODULES = [f"model.layers.1.{name}" for name in ("self_attn.q_proj", "mlp.experts.0.gate_proj", "mlp.gate")] + [
    "lm_head"
]


def read(config, folder=None, **choices):
    return read_quantisation(config, "'config.json'", folder, **choices)


def names(quantisation):
    return " ".join(quantisation.scheme_of(module).name for module in MODULES)


def section(**values):
    return {"quantization_config": values}


INT8 = {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8, "dynamic": True}}
INT4 = {"weights": {"num_bits": 4, "group_size": 32}, "targets": [r"re:.*experts\.\d+\..*"]}


@pytest.mark.parametrize(
    ("config", "schemes", "label"),
    [
        ({}, "none none none none", ""),
        ({"quantize": " W8A8 "}, "w8a8 w8a8 none none", "w8a8"),
        ({"text_config": {"quantize": "w8a8_dynamic", "mla_quantize": "w8a8"}}, "w8a8 w8a8_dynamic none none", None),
        (
            {"quantize": "w4a16", **section(group_size=64, kv_quant_type="C8")},
            None,
            "w4a16 in groups of 64, int8 KV cache",
        ),
        (
            section(quant_method="awq", bits=4, modules_to_not_convert=["gate", "self_attn"]),
            "none w4a16 none none",
            None,
        ),
        (
            section(quant_method="gptq", bits="8", group_size=-1, dynamic={"-:.*attn.*": {}}),
            "none w8a16 none none",
            "w8a16",
        ),
        (section(config_groups={"a": INT8}, ignore=["re:.*q_proj$"]), "none w8a8_dynamic none none", None),
        (section(config_groups={"a": INT8, "b": INT4}), "w8a8_dynamic w4a16 none none", None),
        (section(quant_method="fp8", activation_scheme="dynamic"), "fp8_dynamic fp8_dynamic none none", None),
    ],
)
def test_schemes_are_read_from_the_config(config, schemes, label):
    found = read(config)
    assert (names(found), found.label) == (schemes or names(found), found.label if label is None else label)
    assert found.warnings == ()


@pytest.mark.parametrize("name", ["quant_model_description.json", "quant_model_description_w8a8.json"])
def test_a_description_gives_each_weight_its_scheme(tmp_path, name):
    layer = "language_model.model.layers.1"
    description = {
        "model_quant_type": "W8A8",
        "group_size": 128,
        "kv_cache_type": "C8",
        "vision_tower.layers.1.self_attn.q_proj.weight": "FLOAT",
        f"{layer}.self_attn.q_proj.weight": "W8A8",
        f"{layer}.block_sparse_moe.experts.7.w1.weight": "W4A8_DYNAMIC",
        f"{layer}.mlp.down_proj.weight": "FLOAT",
        "lm_head.weight": "W8A16",
    }
    (tmp_path / name).write_text(json.dumps(description, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    found = read({"quantize": "w8a8"}, tmp_path)
    assert names(found) == "w8a8 w4a8 none w8a16" == names(read(section(**description)))
    assert found.scheme_of(MODULES[1]).group_size == 128 and found.kv_dtype(DType.BF16) is DType.INT8
    assert found.scheme_of("model.layers.9.mlp.down_proj").name == "none"


@pytest.mark.parametrize(
    ("config", "schemes", "warning"),
    [
        ({"quantize": "w8a8sc"}, "w8a8 w8a8", "'w8a8sc' is only approximated, as quant=w8a8"),
        (section(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"]), "none mxfp4", "'mxfp4'"),
        ({"quantize": "W4A4_MXFP4_DUALSCALE"}, "mxfp4 mxfp4", "as quant=mxfp4"),
        (section(quant_method="awq", bits=4, kv_cache_scheme={"type": "float"}), "w4a16 w4a16", "'float8' is approx"),
    ],
)
def test_what_is_approximated_is_named(config, schemes, warning):
    found = read(config)
    assert names(found).startswith(schemes) and warning in found.warnings[0]


def test_an_older_checkpoint_has_its_section_in_a_file(tmp_path):
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64}')
    assert read({}, tmp_path).label == "w4a16 in groups of 64"


def test_a_model_is_built_with_the_scheme_of_each_weight(tmp_path):
    schemes = {
        "self_attn.q_a_proj": "W8A8",
        "self_attn.q_b_proj": "W8A16",
        "self_attn.o_proj": "FLOAT",
        "mlp.shared_experts.gate_proj": "W8A8_DYNAMIC",
        "mlp.shared_experts.down_proj": "FLOAT",
        "mlp.experts.0.gate_proj": "W4A8_DYNAMIC",
        "mlp.experts.0.down_proj": "W8A8_DYNAMIC",
    }
    description = {f"model.layers.0.{name}.weight": scheme for name, scheme in schemes.items()}
    config = SIZES | FAMILIES["deepseek_v3"] | {"model_type": "deepseek_v3", "first_k_dense_replace": 0}
    (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
    (tmp_path / "config.json").write_text(json.dumps(config))
    graph = workloads.from_config(tmp_path, {"phase": "decode", "layers": 1, "dtype": "fp16"})
    products = {node.layers[0].removeprefix("layers.0."): node for node in graph.nodes if "MatMul" in node.op}
    assert {name: f"{node.input(0).dtype} {node.input(1).dtype}" for name, node in products.items()} == {
        "self_attn.qkv_a_proj": "int8 int8",
        "self_attn.q_b_proj": "fp16 int8",
        "self_attn.core.absorb_keys": "fp16 fp16",
        "self_attn.core.absorb_values": "fp16 fp16",
        "self_attn.o_proj": "fp16 fp16",
        "mlp.gate": "fp16 fp16",
        "mlp.experts.gate_up_proj": "int8 int4",
        "mlp.experts.down_proj": "int8 int8",
        "mlp.shared_expert.gate_up_proj": "int8 int8",
        "mlp.shared_expert.down_proj": "fp16 fp16",
        "lm_head": "fp16 fp16",
    }


def test_parameters_take_the_place_of_what_was_shipped():
    config = {"quantize": "w8a8sc", **section(kv_quant_type="C8")}
    assert (read(config, quant="w8a16").label, read(config, quant="w8a16").warnings) == ("w8a16, int8 KV cache", ())
    assert read(config, kv_quant="none").label == "w8a8"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (section(bits=4, ignore=["re:("]), "not a regular expression"),
        (section(bits=4, group_size="many"), "'group_size' must be"),
        (section(bits=4, ignore="lm_head"), "'ignore' must be a list"),
    ],
)
def test_a_wrong_section_names_its_key(config, message):
    with pytest.raises(Error, match=message):
        read(config)


@pytest.mark.parametrize(
    "config",
    [
        {"quantization": {"bits": 4, "group_size": 64}},
        section(quant_method="gptq", bits=3),
        section(quant_method="hqq", quant_config={"weight_quant_params": {"nbits": 4}}),
        section(**{"model.layers.1.self_attn.q_proj.weight": "W2A2"}),
    ],
)
def test_an_unknown_scheme_is_refused_until_the_user_names_one(config):
    with pytest.raises(npusim.UnsupportedError, match="--param quant="):
        read(config)
    assert read(config, quant="w4a16").default.name == "w4a16"


@pytest.mark.parametrize("name", ["WFP8AFP8_DYNAMIC", "W8A8FP8_DYNAMIC"])
def test_a_description_under_any_suffix_gives_its_floats_of_eight_bits(tmp_path, name):
    (tmp_path / "quant_model_description_fp8.json").write_text(json.dumps({"model_quant_type": name}))
    assert read({}, tmp_path).default.name == "fp8_dynamic"


def test_a_cache_has_its_own_width_or_is_refused():
    assert not read(section(kv_cache_type="float16")).int8_cache
    assert read(section(quant_method="compressed-tensors", kv_cache_scheme={"num_bits": 8})).label == "int8 KV cache"
    with pytest.raises(npusim.UnsupportedError, match="--param kv_quant="):
        read(section(quant_method="awq", bits=4, kv_cache_scheme={"num_bits": 4}))


@pytest.mark.parametrize("entry", ["re:(.*)*(.*)*(.|..)*(.|..)*[x#]$", "re:((a{999}){999}){999}"])
def test_a_pattern_that_would_never_end_is_refused(entry):
    with pytest.raises(npusim.LimitError, match="List the modules by name"):
        names(read(section(quant_method="awq", bits=4, modules_to_not_convert=[entry])))
