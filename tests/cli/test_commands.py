import gzip
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

import npusim
from npusim.cli.dispatch import COMMANDS
from npusim.device.timeline import CAUSES


@pytest.fixture
def net(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        net (float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }""")
    model.graph.node[0].name = "[/red]\x1b[2J:smile:"
    onnx.save(model, tmp_path / "net.onnx")
    return "net.onnx"


def test_help_imports_nothing_heavy(tmp_path, environment):
    command = [sys.executable, "-X", "importtime", "-m", "npusim", "--help"]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in ended.stdout for name in COMMANDS)
    imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "rich", "msgspec", "simpy"}


def test_run_json_has_the_promised_keys(cli, tmp_path):
    ended = cli("run", "resnet18", "--soc", "310p3", "--json")
    document = ended.json
    assert (ended.status, document["soc"], document["out"]) == (0, "Ascend310P3", "traces/resnet18-Ascend310P3")
    assert 0 < document["latency_us"] < document["end_to_end_us"] and document["simulation_events"] > 0
    assert {"dram_bytes", "peak_memory_bytes", "estimated_us", "validated_share"} <= set(document)
    for kernel in document["kernels"]:
        assert {"name", "type", "ops", "stream", "start_us", "duration_us"} <= set(kernel)
        assert kernel["engine"] in ("AI_CORE", "AI_VECTOR_CORE", "MIX", "AI_CPU") and kernel["bound"] in CAUSES
    assert sum(kernel["type"] == "Conv2D" for kernel in document["kernels"]) == 20
    assert npusim.load_run(tmp_path / document["out"]).latency_us == document["latency_us"]
    assert document["latency_us"] == npusim.simulate(npusim.compile("resnet18", "310P3")).latency_us


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (
            "squeezenet --set l2.size_bytes=1MiB",
            ["Latency", "samples/s", "Memory", "Overridden", "l2.size_bytes", "Conv2D"],
        ),
        ("topk --param dtype=int32", ["On the AICPU", "1 TopK"]),
        (
            "gpt2 --param layers=1 --param phase=decode --param quant=w8a8",
            ["(w8a8, batch 1", "Per token", "tokens/s", "KV cache"],
        ),
        ("gemm --set dram.size_bytes=1MiB --allow-oversize", ["Does not fit"]),
    ],
)
def test_the_summary_says_what_matters(cli, arguments, phrases):
    out = cli("run", *arguments.split()).out
    assert [phrase for phrase in phrases if phrase not in out] == []


def test_values_from_a_file_and_names_that_stay_text(cli, net, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((2, 4), np.float32))
    ended = cli("run", net, "--inputs", "in.npz", "--precision", "origin", "--out", "run")
    assert np.load(tmp_path / "run" / "outputs.npz")["y"].tolist() == [[-1] * 4] * 2
    assert "[/red]?[2J:smile:" in ended.out


def test_an_atc_command_line_compiles_gears_that_run_later(cli, net):
    atc = f"--model={net} --framework=5 --output=net.plan --soc_version=Ascend310P3 --input_format=ND --log=error"
    compiled = cli(
        "compile",
        *atc.split(),
        "--input_shape=x:-1,4",
        "--dynamic_batch_size=2,64",
        "--precision_mode=must_keep_origin_dtype",
        "--json",
    )
    assert compiled.json["gears"] == [{"batch": 2}, {"batch": 64}]
    for extra, batch in (([], 64), (["--input-shape", "x:2,4"], 2), (["--run-shape", "x:2,4", "--soc", "310P3"], 2)):
        document = cli("run", "net.plan", *extra, "--json").json
        assert (document["model"], document["soc"], document["batch"]) == ("net", "Ascend310P3", batch)
        assert document["kernels"][0]["dtype"] == "fp32"
    assert "No gear matches" in cli("run", "net.plan", "--input-shape", "x:3,4").err


def test_a_config_folder_is_a_model(cli, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 1}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1000, **sizes}))
    by_folder, by_file = (
        cli("run", path, "--param", "seq_len=32", "--json").json for path in ("tiny", "tiny/config.json")
    )
    assert by_folder == by_file and by_file["ttft_us"] > 0


@pytest.mark.parametrize("command", ["compile", "run"])
def test_explain_names_the_passes(cli, command):
    assert "conv_bn_fusion" in cli(command, "resnet18", "--explain").out


@pytest.mark.parametrize(
    ("topic", "member"),
    [
        ("chips", "Ascend950PR"),
        ("workloads", "seq_len"),
        ("suites", "vision"),
        ("ops", "ConvTranspose"),
        ("passes", "cse"),
    ],
)
def test_list(cli, topic, member):
    assert member in cli("list", topic).out
    assert member in str(cli("list", topic, "--json").json[topic])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("rnu gemm", "Did you mean 'run'"),
        ("run", "Name a MODEL"),
        ("run resnet5O", "Did you mean 'resnet50'"),
        ("run absent.onnx", "no file 'absent.onnx'"),
        ("run .", "no config.json"),
        ("run weights.pth", "Export it to ONNX"),
        ("run empty.onnx.gz", "empty.onnx.gz"),
        ("run net.onnx", "--input-shape"),
        ("run gemm --soc 910B", "Ascend910B2"),
        ("run gemm --set l2.size=1", "l2.size_bytes"),
        ("run gemm --set cores.cube", "KEY=VALUE"),
        ("run gemm --param m=1 --param m=2", "twice"),
        ("run gemm --param m=-4", "whole number"),
        ("run gemm --precision fp12", "fp16"),
        ("run gemm --streams 0", "streams"),
        ("run gemm --disable-pass cze", "cse"),
        ("run gemm --detail Conv*", "No kernel"),
        ("run gemm --inputs absent.npz", "absent.npz"),
        ("run gemm --out .", "leaves it alone"),
        ("run llama2_7b --soc 310B1 --param layers=1 --set dram.size_bytes=1MiB", "--allow-oversize"),
        ("compile net.onnx --input-shape x:1,4 -o ./net.onnx", "also this command's input"),
        ("export . --format chrome -o trace.json", "not a run folder"),
        ("suite vison", "Did you mean 'vision'"),
        ("suite vision --param seq_len=4", "No workload"),
        ("sweep gemm --vary m", "KEY=V1,V2"),
        ("sweep gemm --vary bach=1,2", "Did you mean 'batch'"),
        ("sweep gemm --vary soc=910B2,911", "911"),
        ("sweep gemm --vary launch=graph,lazy", "eager"),
        ("sweep gemm --vary cores.cube=1,many", "many"),
        ("sweep gemm --vary m=1 --vary m=2", "twice"),
        ("sweep gemm --vary m=1 --minimise latency", "latency_us"),
        ("sweep gemm --vary m=1 --out .", "leaves it alone"),
        ("sweep absent.onnx --vary streams=1,2", "no file"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(cli, net, tmp_path, arguments, cause):
    (tmp_path / "weights.pth").write_bytes(b"PK")
    (tmp_path / "empty.onnx.gz").write_bytes(gzip.compress(b""))
    before = sorted(os.listdir(tmp_path))
    ended = cli(*arguments.split())
    assert (ended.status, ended.out) == (2, "") and cause in ended.err
    assert sorted(os.listdir(tmp_path)) == before


def test_an_error_is_a_json_document_too(cli):
    ended = cli("run", "gemm", "--soc", "nothing", "--json")
    assert (ended.status, ended.json["error_type"]) == (2, "ChipError") and ended.json["error"] in ended.err


def test_a_misspelt_reusable_input_is_refused(cli):
    done = cli("compile", "resnet18", "--reusable-input", "imag")
    assert done.status == 2 and "Did you mean 'image'" in done.err
