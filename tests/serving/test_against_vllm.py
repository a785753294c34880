"""Our scheduler and pages against vLLM's own, on the same step times."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed; see .ci/run")

LOAD = {"random_input_len": 1500, "random_output_len": 150, "random_range_ratio": 0.5, "num_prompts": 120}
CASES = {
    "dense, arriving": ("qwen3_8b", LOAD | {"params": {"layers": 4}, "request_rate": 40}),
    "dense, a shared start": ("qwen3_8b", LOAD | {"params": {"layers": 4}, "random_prefix_len": 1000}),
    "dense, a tight cache": ("qwen3_8b", LOAD | {"params": {"layers": 4}, "kv_cache_tokens": 40_000}),
    "windowed": ("gemma3_27b", LOAD | {"params": {"layers": 14}, "kv_cache_tokens": 40_000}),
    "linear": ("qwen3_next_80b_a3b", LOAD | {"params": {"layers": 4}, "kv_cache_tokens": 150_000}),
}


@pytest.fixture(scope="module")
def figures():
    command = [sys.executable, Path(__file__).with_name("vllm_player.py"), json.dumps(list(CASES.values()))]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return dict(zip(CASES, json.loads(ended.stdout.splitlines()[-1])))


@pytest.mark.parametrize("case", CASES)
def test_the_figures_agree_within_two_percent(figures, case):
    ours, theirs = figures[case]["ours"], figures[case]["theirs"]
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=0.02)
    assert ours["peak_kv_share"] > 0.95 or "kv_cache_tokens" not in CASES[case][1]
