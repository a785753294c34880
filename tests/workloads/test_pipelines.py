"""A diffusers folder as a whole job: its stages, its refusals, and the models that only diffusers can build."""

import json
import shutil

import pytest

import npusim
from tests.workloads.diffusion_parts import counted, save_part
from workloads.diffusion import PUBLISHED, fallback

SMALL = {"height": 256, "width": 256, "text_len": 64, "steps": 4}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """With few layers."""
    folder = shutil.copytree(PUBLISHED / "flux_dev", tmp_path_factory.mktemp("pipelines") / "flux")
    fewer = {"transformer": {"num_layers": 1, "num_single_layers": 1}, "text_encoder_2": {"num_layers": 1}}
    for part, keys in (fewer | {"text_encoder": {"num_hidden_layers": 1}}).items():
        path = folder / part / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


def run(model, params=(), **options):
    return npusim.simulate(npusim.compile(model, params=SMALL | dict(params), **options))


def test_a_job_is_its_stages_each_as_often_as_it_repeats(flux):
    whole = run(flux, {"guidance": True, "skipped_share": 0.25})
    assert whole.stages.repeats.tolist() == [2, 2, 2 * 4 * 0.75, 1]
    one_pass = run(flux, {"steps": 1, "stages": "denoiser"})
    others = run(flux, {"guidance": True, "stages": "text,vae"})
    assert whole.latency_us == pytest.approx(6 * one_pass.latency_us + others.latency_us)
    assert whole.layers.critical_us.sum() == pytest.approx(whole.latency_us)
    assert whole.summary["latency_low_us"] < whole.latency_us < whole.summary["latency_high_us"]


def test_a_saved_plan_and_a_saved_run_keep_their_stages(flux, tmp_path):
    plan = npusim.compile(flux, params=SMALL, ulysses_degree=2)
    npusim.save_plan(plan, tmp_path / "flux.plan")
    again = npusim.load_run(npusim.simulate(npusim.load_plan(tmp_path / "flux.plan")).save(tmp_path / "run"))
    assert again.summary["stages"] == npusim.simulate(plan).summary["stages"]
    assert again.summary["chips"] == 2


def test_a_stage_without_a_config_is_named_at_the_head(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux", ignore=shutil.ignore_patterns("text_encoder_2"))
    assert run(folder).summary["uncounted"] == ["text_encoder_2"]


def test_advice_tries_more_chips_and_its_flags_give_its_time(flux):
    params = {"stages": "denoiser", "height": 1024}
    advice = npusim.advise(run(flux, params))
    tried = {row["how"]: row["latency_us"] for row in advice["suggestions"] + advice["no_gain"]}
    assert tried["--ulysses-degree 2"] == run(flux, params, ulysses_degree=2).latency_us


@pytest.mark.parametrize(
    ("model", "params", "options", "message"),
    [
        ("flux_dev", {"height": 1000}, {}, "height=1000. The nearest that work: 992 and 1008"),
        ("wan2_1_14b", {"frames": 80}, {}, "frames=80. The nearest that work: 77 and 81"),
        ("flux_dev", {"frames": 5}, {}, "makes pictures"),
        ("flux_dev", {}, {"ulysses_degree": 5}, r"24 heads do not divide.*nearest that work: --ulysses-degree 6;"),
        ("flux_dev", {}, {"cfg_parallel": True}, "needs two passes"),
        ("flux_dev", {"stages": "denoser"}, {}, "denoiser"),
        ("qwen3_8b", {}, {"ring_degree": 2}, "go with a diffusion model"),
    ],
)
def test_what_cannot_be_made_is_refused_with_what_can(model, params, options, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.compile(model, params=params, **options)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DConditionModel"}')
    monkeypatch.setattr(fallback, "find_spec", lambda name: name == "torch")
    with pytest.raises(npusim.Error, match=r"diffusers is not installed\. Run: pip install diffusers"):
        npusim.compile(tmp_path)


def test_a_unet_goes_through_diffusers(tmp_path):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    sizes = {"block_out_channels": [32, 64], "layers_per_block": 1, "cross_attention_dim": 24}
    torch, model = pytest.importorskip("torch"), save_part(tmp_path, "UNet2DConditionModel", blocks | sizes)
    _, macs = counted(lambda: model(torch.zeros(2, 4, 32, 32), torch.ones(2), torch.zeros(2, 64, 24)))
    result = run(tmp_path)
    assert result.summary["macs"] == pytest.approx(4 * macs, rel=0.01)
    assert result.stages.parameters[0] == sum(weight.numel() for weight in model.parameters())


def test_four_bit_experts_in_groups_of_32_have_a_tile(tmp_path):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 7168, "num_attention_heads": 64}
    config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 2048, "vocab_size": 1024}
    group = {"weights": {"num_bits": 4, "group_size": 32}, "targets": [r"re:.*experts\.\d+\..*"]}
    traffic = []
    for section in ({}, {"quantization_config": {"config_groups": {"a": group}}}):
        (tmp_path / "config.json").write_text(json.dumps(config | section))
        traffic.append(npusim.simulate(npusim.compile(tmp_path, params={"phase": "decode"})).summary["dram_bytes"])
    assert traffic[1] < traffic[0]
