"""Launch lines and scripts go in as people write them, and are never run."""

import shutil
from pathlib import Path

import pytest

import npusim
from npusim.serving.launch.resolving import resolved

SCRIPT = r"""#!/bin/bash
export HCCL_BUFFSIZE=512 OMP_NUM_THREADS=10
export HCCL_OP_EXPANSION_MODE="AIV"
N=2; BASE=/models
MORE="--max-num-seqs 12  --trust-remote-code"
nohup vllm serve "$BASE/Tiny-w4a8" --host 0.0.0.0 --port $1 \
    -tp ${N} --enable-expert-parallel --quantization ascend $MORE \
    --max-model-len 8K --max_num_batched_tokens=${BUDGET:-4096} --no-enable-prefix-caching \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 12]}' \
    --speculative-config "{\"method\": \"deepseek_mtp\", \"num_speculative_tokens\": $N, \"enforce_eager\": true}" \
    --additional-config '{
        "multistream_overlap_shared_expert": true, "enable_sparse_li_c8": true, "enable_kv_nz": false
    }' --enable-lora > server.log 2>&1 &  # the server
vllm bench serve --model tiny --dataset-name random --random-input 100 --random-output-len 8 \
    --num-prompts 6 --goodput ttft:2000 tpot:60 --temperature 0 --ignore-eos | tee bench.log
"""
KEYWORDS = {
    "hccl_buffsize": "512",
    "overrides": {"system.hccl.vector": True},
    "tp": "2",
    "ep": True,
    "quantization": "w4a8",
    "max_num_seqs": "12",
    "max_model_len": 8192,
    "max_num_batched_tokens": 4096,
    "enable_prefix_caching": False,
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "cudagraph_capture_sizes": ["4", "12"],
    "speculative_method": "mtp",
    "num_speculative_tokens": 2,
    "eager_drafts": True,
    "overlap_shared_expert": True,
    "random_input_len": "100",
    "random_output_len": "8",
    "num_prompts": "6",
    "goodput": ["ttft:2000", "tpot:60"],
    "params": {"top_k": 0},
    "ignored_options": ["--additional-config.enable_sparse_li_c8", "--enable-lora"],
}


@pytest.fixture
def read(tmp_path):
    def read(*texts, model="", **given):
        paths = [tmp_path / f"{number}.sh" for number in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_bytes(text.encode())
        return resolved(model, {"scripts": paths, **given})

    return read


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n"), SCRIPT.replace("\\\n", "\\  \n")])
def test_a_script_gives_its_model_and_keywords(read, text):
    assert read(text) == ("/models/Tiny-w4a8", KEYWORDS)


def test_the_command_line_wins(read):
    model, keywords = read(SCRIPT, model="qwen3_8b", tensor_parallel_size=4, params={"top_k": 5})
    assert (model, keywords["tp"], keywords["params"]) == ("qwen3_8b", 4, {"top_k": 5})


def test_a_script_is_served(tiny_experts, cli):
    Path("server.sh").write_text(SCRIPT)
    summary = cli("serve", tiny_experts, "--from", "server.sh", "--param", "quant=w8a8", "--json").json
    assert (summary["chips"], summary["completed"], summary["quant"]) == (2, 6, "w8a8")
    assert summary["request_goodput"] > 0 and summary["ignored_options"] == KEYWORDS["ignored_options"]
    assert any("--enable-lora" in warning for warning in summary["warnings"])


def test_the_command_line_takes_the_engines_flags_before_and_after_the_model(tiny, cli):
    flags = ["--trust-remote-code", tiny, "--port", 1, "--tensor-par", 2, "--random-input", 32, "--output-len", 2]
    summary = cli("serve", *flags, "--num-prompts", 2, "-cc.cudagraph_mode=NONE", "--dtype", "half", "--json").json
    assert (summary["tp"], summary["total_input_tokens"], summary["total_output_tokens"]) == (2, 64, 4)
    assert "short for several" in cli("serve", tiny, "--max-num", 3).err
    assert "--max-num-sqes" in cli("serve", tiny, "--max-num-sqes", 3).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nvllm serve m --max-num-seqs '4\n", "line 2: the shell cannot read"),
        ("vllm serve m \\\n --port 1\n --max-num-seqs 4", "line 3: --max-num-seqs starts a command"),
        ("vllm serve m \\\n --max-num-seqs --port 1", "line 2: --max-num-seqs needs a value"),
        ("vllm serve m \\\n -tp $TP_SIZE", r"line 2: --tensor-parallel-size takes \$TP_SIZE.* Give --tp"),
        ("vllm serve m -tp $(nproc)", r"takes \$\(nproc\)"),
        ("vllm serve $1", "Give MODEL"),
        ('vllm serve m "$@"', "may hold flags"),
        ("vllm serve m --speculative-config $SPEC", r"\$SPEC"),
        ("vllm serve m \\\n --compilation-config '{mode}'", "line 2: --compilation-config is not valid JSON"),
        ("if true; then N=2; else N=4; fi\nvllm serve m -tp $N", r"line 2: .*\$N"),
        ("vllm serve m\nfor n in 1 2; do vllm bench serve --max-concurrency $n; done", "Give --max-concurrency"),
        ("vllm serve m -tp 2\nvllm serve m -tp 4", "line 2: tp is 4 here, and 2 in .*line 1"),
        ("vllm serve m -tp 2\nvllm serve m", "line 2: tp is the default here"),
        ("vllm serve m\nvllm bench serve --dataset-name sharegpt", "line 2: .* sharegpt. Give --random-input-len"),
        ("echo vllm serve m", "has no `vllm serve`"),
        ("(" * 300 + "ls" + " )" * 300, "deep|cannot read"),
        ("A=aaaaaaaa\n" + "A=$A$A\n" * 60, "characters"),
    ],
)
def test_a_bad_script_is_refused_with_its_line(read, text, message):
    with pytest.raises(npusim.Error, match=message):
        read(text)


def test_a_value_that_the_script_lacks_can_be_given(read):
    assert read("vllm serve $1 -tp $2 --port $3", model="m", tp=4) == ("m", {"tp": 4})


def test_nothing_in_a_script_is_run(read, tmp_path):
    mark = tmp_path / "ran"
    read(f"touch {mark}\nX=$(touch {mark})\nvllm serve m --port `touch {mark}` > {mark}")
    assert not mark.exists()


def test_equal_servers_are_replicas_unless_they_are_the_hosts_of_one(read):
    assert read("vllm serve m --port 1 &\nvllm serve m --port 2")[1] == {"replicas": 2}
    hosts = "vllm serve m -dp 4 -dpl 2", "vllm serve m -dp 4 --headless --data-parallel-start-rank 2"
    assert read(*hosts)[1] == {"dp": "4"}


def transfer(role, prefill_tp=4):
    pools = f'{{"prefill": {{"tp_size": {prefill_tp}, "dp_size": 1}}, "decode": {{"tp_size": 1, "dp_size": 2}}}}'
    return f"""--kv-transfer-config '{{"kv_role": "{role}", "kv_port": '$P', "kv_connector_extra_config": {pools}}}'"""


def test_roles_put_servers_into_pools_that_keep_their_own_flags(read, tiny):
    prefill = f"vllm serve m -tp $7 --enforce-eager {transfer('kv_producer', 2)}"
    decode = f"vllm serve m -dp 2 --max-num-seqs 3 {transfer('kv_consumer', 2)}"
    keywords = read(prefill, decode)[1]
    result = npusim.serve(tiny, **keywords, num_prompts=16, random_input_len=8, random_output_len=4)
    assert [pool["layout"] for pool in result["pools"]] == ["--tp 2", "--dp 2"]
    assert result.steps.groupby("pool").sequences.max()["prefill"] > 3 == result["max_num_seqs"]
    with pytest.raises(npusim.FileError, match="tp is 8, but kv-transfer-config says 4"):
        read(f"vllm serve m -tp 8 {transfer('kv_producer')}")


def test_a_decode_pools_small_budget_is_not_that_of_a_prefill_pool_that_no_script_starts(read, tiny):
    keywords = read(f"vllm serve m -dp 2 --max-num-batched-tokens 256 {transfer('kv_consumer', 2)}")[1]
    result = npusim.serve(tiny, **keywords, num_prompts=4, random_input_len=500, random_output_len=4)
    assert result.steps.prefill_tokens.max() >= 500 > result["max_num_batched_tokens"]


def test_sglang_counts_all_chips_and_shares_its_limits_among_the_ranks(read):
    line = "python3 -m sglang.launch_server --model-path m --tp-size 16 --dp-size 4 --enable-dp-attention "
    line += "--moe-a2a-backend deepep --max-running-requests 64 --chunked-prefill-size 32768 --cuda-graph-bs 8 16\n"
    line += "python3 -m sglang.bench_serving --random-input-len 1000 --random-output-len 100 --random-range-ratio 0.6"
    keywords = read(line)[1]
    names = (
        "engine",
        "tp",
        "dp",
        "ep",
        "max_num_seqs",
        "max_num_batched_tokens",
        "random_input_len",
        "random_range_ratio",
    )
    assert [keywords[name] for name in names] == ["sglang", 4, "4", True, 16, 8192, 800, pytest.approx(0.25)]


def test_of_a_model_on_the_hub_only_configs_are_fetched(tiny, tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    folder, asked = tmp_path / "models--acme--Tiny-1B" / "snapshots" / "0123", []

    def download(name, file):
        asked.append((name, file))
        if file != "config.json":
            raise EntryNotFoundError(file)
        folder.mkdir(parents=True)
        return shutil.copy(tiny, folder / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert npusim.serve("acme/Tiny-1B", num_prompts=1, random_input_len=8, random_output_len=2)["model"] == "Tiny-1B"
    assert all(name == "acme/Tiny-1B" and file.endswith(".json") for name, file in asked)
