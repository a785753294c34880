import pytest

import npusim
from workloads import WORKLOADS
from workloads.suites import SUITES, load_suite


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.toml").write_text(text, encoding, newline="\r\n")
    return load_suite(tmp_path / "mine.toml")


def test_the_built_in_suites_cover_every_family():
    families = {WORKLOADS[entry.model].family for name in SUITES for entry in load_suite(name).entries}
    assert families == {workload.family for workload in WORKLOADS.values()} - {"collective"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_expand_shared_tables_apply_and_paths_follow_the_file(tmp_path, encoding):
    text = """
        [options]
        opt-level = 1
        [[Workload]]
        Model = "ResNet50"
        params = { batch = [1, 8] }
        [[Workload]]
        name = "ours"
        model = 'nets\\ours.onnx'
        options = { opt_level = 3 }
    """
    assert load(tmp_path, text, encoding) == (
        "mine",
        (
            ("resnet50 batch=1", "resnet50", {"batch": 1}, {"opt_level": 1}, str(tmp_path), ()),
            ("resnet50 batch=8", "resnet50", {"batch": 8}, {"opt_level": 1}, str(tmp_path), ()),
            ("ours", str(tmp_path / "nets" / "ours.onnx"), {}, {"opt_level": 3}, str(tmp_path), ()),
        ),
    )


def test_a_shared_parameter_goes_to_the_workloads_that_have_it(tmp_path):
    suite = load(tmp_path, 'workloads = ["gpt2", "resnet50", "a.onnx"]\nparams = { seq_len = [8, 16] }')
    assert [entry.params for entry in suite.entries] == [{"seq_len": 8}, {"seq_len": 16}, {}, {}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no workload"),
        ("[[workload]", "not valid TOML"),
        ('[[workload]]\nmodle = "gemm"', "Did you mean 'model'"),
        ('[[workload]]\nmodel = "gemm"\nbatch = 2', "Parameters go in params"),
        ('[[workload]]\nmodel = "resnet5"', "Did you mean 'resnet50'"),
        ('[[workload]]\nmodel = "gemm"\nparams = { bach = 2 }', "workload 1: .*Did you mean 'batch'"),
        ('workloads = ["gemm"]\nparams = { bach = 2 }', "Did you mean 'batch'"),
        ('[[workload]]\nmodel = "gemm"\nparams = { m = [] }', "empty list"),
        ('[[workload]]\nmodel = "gemm"\nparams = 3', "must be a table"),
        ('workloads = ["gemm", "gemm"]', "two workloads named"),
        (f'workloads = ["gemm"]\nparams = {{ m = {[*range(1, 200)]}, n = {[*range(1, 200)]} }}', "more than 10,000"),
    ],
)
def test_a_bad_suite_file_is_named(tmp_path, text, message):
    with pytest.raises(npusim.Error, match=message):
        load(tmp_path, text)


def test_a_misspelt_suite_gets_a_suggestion():
    with pytest.raises(npusim.Error, match="Did you mean 'vision'"):
        load_suite("visoin")
