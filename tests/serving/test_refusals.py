"""A serving run says what it cannot know, and refuses at once what would take minutes."""

import json

import pytest

import npusim

SMALL = {"random_input_len": 64, "random_output_len": 8, "num_prompts": 8}


@pytest.mark.parametrize("text", ["", "# to be filled in\nformat_version = 1\n"])
def test_an_empty_engine_file_is_no_engine(tiny, tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(npusim.FileError, match="gives no values"):
        npusim.serve(tiny, engine=tmp_path / "mine.toml", **SMALL)


def test_the_compilers_warnings_reach_the_user(tiny):
    assert any("fp16 is used instead" in warning for warning in npusim.serve(tiny, "310P3", **SMALL).warnings)


def test_an_engine_with_other_costs_than_were_measured_has_no_range():
    load = SMALL | {"params": {"layers": 2}}
    assert npusim.serve("qwen3_8b", **load)["tpot_low_ms"]
    assert npusim.serve("qwen3_8b", overrides={"engine.host.step_us": 0}, **load)["tpot_low_ms"] is None


def test_a_fit_that_failed_gives_no_range(cli, tmp_path):
    result = {"completed": 4, "failed": "0", "total_input_tokens": 256, "total_output_tokens": 32}
    (tmp_path / "result.json").write_text(json.dumps(result | {"mean_ttft_ms": 0.01, "mean_tpot_ms": 0.01}))
    model = ["qwen3_8b", "--param=layers=2"]
    assert cli("calibrate", "engine", *model, "result.json", "-o", "mine.toml").status == 0
    served = cli("serve", *model, "--engine=mine.toml", "--num-prompts=4", "--random-output-len=8", "--json").json
    assert served["tpot_low_ms"] is None and "off its own benchmarks" in served["no_range_reason"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"max_num_batched_tokens": 1}, "1,024,000 steps"), ({"dp": 4096, "prefill_dp": 4096}, "8,192 chips")],
)
def test_a_load_that_would_take_minutes_is_refused(tiny, keywords, message):
    with pytest.raises(npusim.LimitError, match=message):
        npusim.serve(tiny, **keywords)
