import shutil
from functools import cache

import pytest

from tests.report.browsing import npusim_command
from tests.report.firefox import started

_OFF_THE_NETWORK = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
CONFIG = """{"model_type": "llama", "vocab_size": 512, "hidden_size": 512, "intermediate_size": 4096,
"num_hidden_layers": 3, "num_attention_heads": 4, "torch_dtype": "float16"}"""
SUITE = """
[[workload]]
name = "<script>"
model = "softmax"
[[workload]]
model = "bert_base"
params = { layers = 1 }
[[workload]]
model = "gemm"
params = { m = 512, n = 512, k = 512 }
[[workload]]
name = "absent"
model = "absent.onnx"
"""
_LOAD = "--random-input-len 32 --random-output-len 4 --num-prompts 20"
COMMANDS = {
    "decode": "run {config} --param phase=decode --param kv_len=700 "
    "--set l2.size_bytes=1MiB --set dram.bandwidth_gb_s=200",
    "chips": "run {config} --tp 2 --pp 2 --param seq_len=16 --fidelity exact",
    "suite": "suite {suite} --workers 0",
    "serve": f"serve {{config}} {_LOAD} --request-rate 200",
    "capacity": f"capacity {{config}} {_LOAD} --ttft-ms 500 --tpot-ms 50 --max-chips 2",
}


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    """Playwright holds this thread's event loop, so it must not outlive a module."""
    program = installed("chromium", "chromium-browser", "google-chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=program,
            args=_OFF_THE_NETWORK,
            viewport={"width": 1300, "height": 900},
            offline=True,
        )


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with started(installed("firefox-esr", "firefox"), tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """Gives the report of one of `COMMANDS`. Its folder lies beside it."""
    folder = tmp_path_factory.mktemp("reports")
    (config := folder / "tiny.json").write_text(CONFIG)
    (suite := folder / "mine.toml").write_text(SUITE)

    @cache
    def made(kind):
        words = [word.format(config=config, suite=suite) for word in COMMANDS[kind].split()]
        npusim_command(*words, "--out", folder / kind)
        advice = ["--no-advice"] * (kind != "decode")
        npusim_command("export", folder / kind, "--format", "html", "-o", folder / f"{kind}.html", *advice)
        return folder / f"{kind}.html"

    return made
