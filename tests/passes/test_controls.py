"""What users steer the passes with, and see of them: switches, their own passes, dumps and explanations."""

import codecs
import json

import onnx
import pytest

from compiler.errors import OptionError, UnsupportedError
from compiler.explain import explain
from compiler.frontends.builder import Builder
from compiler.options import Log, Options
from compiler.passes.selection import enabled_passes
from npusim.passes import PatternPass, constant, op, scalar, tensor
from tests.passes.support import checked_plan, ops, refusals

DEFAULT = enabled_passes(Options())


def enabled_by(tmp_path, content, log=None, **options):
    path = tmp_path / "switches.cfg"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return enabled_passes(Options(fusion_switch_file=str(path), **options), log)


@pytest.mark.parametrize(
    "content",
    [
        "ConvBatchnormFusionPass:off\nAutomaticUbFusion:off",
        '// mine\n{"Switch": {"GraphFusion": {"conv_bn_fusion": "off",}, "UBFusion": {"AutomaticUbFusion": "off"}}}',
        codecs.BOM_UTF8 + b"# mine\r\n\r\n convbatchnormfusionpass : OFF \r\nub_elementwise_fusion:off;\r\n",
        '{"Switch": {"GraphFusion": {"ConvBatchnormFusionPass": "off"}, "UBFusion": {"AutomaticUbFusion": "off"}}}',
        '{"switch": {"graphfusion": {"conv_bn_fusion": false}, "UBFusion": {"TbeEltwiseFusionPass": "Off"}}}'.encode(
            "utf-16"
        ),
    ],
)
def test_both_formats_of_the_switch_file(tmp_path, content):
    assert DEFAULT - enabled_by(tmp_path, content) == {"conv_bn_fusion", "ub_elementwise_fusion"}


def test_named_rules_override_all_and_flags_override_the_file(tmp_path):
    content = json.dumps({"Switch": {"GraphFusion": {"TopKFusionPass": "on", "ALL": "off", "MysteryPass": "off"}}})
    enabled = enabled_by(tmp_path, content, log := Log(), enable_passes=("gelu_fusion",))
    assert {"topk", "gelu_fusion", "ub_cube_fusion", "cse"} <= enabled
    assert not {"bias_fusion", "layer_norm_fusion"} & enabled
    assert "MysteryPass" in log.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", "is empty"),
        ("topk", "Line 1"),
        ("topk:maybe", "on or off"),
        ("topk:on\nTopK:off", "both on and off"),
        ('{"Switch": ', "not valid JSON"),
        ('{"GraphFusion": {}}', "no key 'Switch'"),
        ('{"Switch": {"Graph": {}}}', "section 'Graph'"),
        ('{"Switch": {"UBFusion": []}}', "JSON object"),
    ],
)
def test_a_bad_switch_file_says_what_is_wrong(tmp_path, content, message):
    with pytest.raises(OptionError, match=message):
        enabled_by(tmp_path, content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable_passes": ("gelu_fuson",)}, "Did you mean 'gelu_fusion'"),
        ({"disable_passes": ("formats",)}, "cannot be disabled"),
        ({"disable_passes": ("cse",), "enable_passes": ("CSE",)}, "both"),
        ({"custom_passes": (print,)}, "PatternPass"),
    ],
)
def test_bad_pass_names(options, message):
    with pytest.raises(OptionError, match=message):
        enabled_passes(Options(**options))


def clamps():
    b = Builder("clamps")
    x = b.input("x", (4, 8), "fp32")
    b.output(y=b.op("Max", x, 0.0, node_name="zero"), z=b.op("Max", 1.0, x, node_name="one"))
    return b


def test_a_pattern_pass_of_ones_own():
    rule = PatternPass(
        "max_as_relu",
        op("Max", tensor("x"), scalar("floor")),
        lambda match: match.add("Relu", match["x"]),
        lambda match: None if match.scalar("floor") == 0 else "its floor is not zero",
    )
    plan = checked_plan(clamps(), custom_passes=(rule,))
    assert ops(plan) == ["Relu", "Max"]
    assert plan.graph.nodes[0].layers == ("zero",)
    assert "1 x max_as_relu declined: its floor is not zero  [one]" in explain(plan)
    assert ops(checked_plan(clamps(), custom_passes=(rule,), disable_passes=("max_as_relu",))) == ["Max", "Max"]
    assert ops(checked_plan(clamps())) == ["Max", "Max"]


def test_faulty_pattern_passes_are_caught():
    def compiled(rewrite, pattern=None, check=None):
        pattern = pattern or op("Max", tensor("x"), constant(value=0), name="max")
        return checked_plan(clamps(), custom_passes=(PatternPass("mine", pattern, rewrite, check),))

    plan = compiled(lambda match: match.add("Transpose", match["x"], perm=(1, 0)))
    assert ops(plan) == ["Max", "Max"]
    assert "shape or dtype" in refusals(plan, "mine")
    for rewrite in (lambda match: None, lambda match: match.add("Relu", match["max"]), lambda match: match["typo"]):
        with pytest.raises(OptionError):
            compiled(rewrite)
    with pytest.raises(OptionError, match="None to accept"):
        compiled(lambda match: match["x"], check=lambda match: True)
    with pytest.raises(UnsupportedError, match="Did you mean 'Relu'"):
        compiled(lambda match: match["x"], op("Rellu", tensor("x")))


def test_dumps_show_the_graph_after_each_pass(tmp_path):
    checked_plan(clamps(), tolerance=2e-3, precision="fp16", dump_passes=str(tmp_path / "new"))
    texts = {path.stem[3:]: path.read_text() for path in (tmp_path / "new").glob("*.txt")}
    assert "Cast" not in texts["input"]
    assert "fp16[4,8] = Max(" in texts["precision"]
    assert "which is off" in texts["sibling_conv_fusion"]
    (path,) = (tmp_path / "new").glob("*_precision.onnx")
    model = onnx.load(path, load_external_data=False)
    assert [node.op_type for node in model.graph.node].count("Cast") == 3
    assert [output.name for output in model.graph.output] == ["y", "z"]
    known = {value.name for value in (*model.graph.input, *model.graph.initializer)}
    for node in model.graph.node:
        assert known.issuperset(node.input)
        known.update(node.output)
