import numpy as np
import pytest

import npusim
import workloads
from compiler.ir.constant import Seeded

# As torchvision and transformers count them. GoogLeNet is without its auxiliary classifiers.
PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "mobilenet_v2": 3_504_872,
    "vgg16": 138_357_544,
    "squeezenet": 1_235_496,
    "googlenet": 6_624_904,
    "bert_base": 109_482_240,
    "vit_b_16": 86_567_656,
}
OPERATORS = [name for name, workload in workloads.WORKLOADS.items() if workload.family == "operator"]


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts_are_the_published_ones(name):
    graph = workloads.build(name)
    statistics = {tensor for node in graph.nodes if node.op == "BatchNorm" for tensor in node.inputs[3:]}
    weights = [x for x in graph.tensors() if x.constant and isinstance(x.constant.recipe, Seeded)]
    assert sum(x.elements for x in weights if x not in statistics) == PARAMETERS[name]


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("resnet18", {"image_size": 32}),
        ("mobilenet_v2", {"image_size": 32}),
        ("googlenet", {"image_size": 32}),
        ("vit_b_16", {"image_size": 32, "layers": 1}),
    ],
)
def test_values_neither_overflow_nor_vanish_in_fp16(name, params):
    logits = npusim.simulate(npusim.compile(name, params=params), values=True).outputs["logits"]
    assert np.isfinite(logits).all() and 0.1 < logits.std() < 100


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_workload_is_one_node_that_takes_time(name):
    assert len(workloads.build(name)) == 1
    assert npusim.simulate(npusim.compile(name)).latency_us > 0


def test_parameters_may_be_text_or_ranges():
    graph = workloads.build("gemm", {"M": " 1_024", "k": 8.0, "transpose-a": "Yes", "dtype": "BFloat16"})
    assert graph.inputs["a"].type == ("bf16", (8, 1024))
    plan = npusim.compile("bert_base", params={"seq_len": "8~256", "layers": 1})
    short, long = (npusim.simulate(plan, input_shapes={"input_ids": (1, n)}).kernels.macs.sum() for n in (8, 256))
    assert 16 * short < long


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("resnet51", {}, "Did you mean 'resnet50'"),
        ("resnet50", {"bach": 2}, "Did you mean 'batch'"),
        ("resnet50", {"batch": 0}, "1 or more"),
        ("resnet50", {"batch": "1.5"}, "whole number"),
        ("resnet50", {"batch": "8~1"}, "empty"),
        ("vit_b_16", {"image_size": 100}, "multiple of 16"),
        ("bert_base", {"layers": 10**6}, "limit"),
        ("gemm", {"m": 2**39, "k": 2**39}, "overflows"),
        ("conv2d", {"groups": 5}, "must divide"),
        ("elementwise", {"op": "Softmax"}, "not an elementwise op"),
        ("llama2_7b", {"phase": "decoder"}, "Did you mean 'decode'"),
        ("llama2_7b", {"kv_len": 5}, "counts the new tokens"),
        ("llama2_7b", {"seq_len": 10**9}, "limited to"),
        ("gpt2", {"seq_len": 2048}, "1024 learned positions"),
    ],
)
def test_bad_parameters_are_named(name, params, message):
    with pytest.raises(npusim.Error, match=message):
        workloads.build(name, params)
