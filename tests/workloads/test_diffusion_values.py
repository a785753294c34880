"""Denoisers and decoders against diffusers."""

import numpy as np
import pytest

import npusim
from tests.workloads.diffusion_parts import DECODERS, DENOISERS, counted, denoised, save_part

LAYOUTS = {
    "one chip": {},
    "tp": {"tp": 2},
    "ulysses": {"ulysses_degree": 4},
    "ring": {"ring_degree": 4},
    "guidance": {"cfg_parallel": True},
    "all": {"tp": 2, "ulysses_degree": 2, "ring_degree": 2, "cfg_parallel": True},
    "padded heads": {"ulysses_degree": 3},
}
PICTURE = {"height": 48, "width": 80, "text_len": 7, "steps": 1, "dtype": "fp32"}
"""15 tokens a frame, which no layout divides."""


def drawn(plan):
    draw = np.random.default_rng(0)
    return {
        name: draw.uniform(-1 if x.shape[1:] else 0, 1, x.shape).astype(np.float32) for name, x in plan.inputs.items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", DENOISERS)
def test_a_denoiser_matches_diffusers(kind, layout, tmp_path):
    model, options = save_part(tmp_path, kind), LAYOUTS[layout]
    params = PICTURE | {"frames": 5 if "3D" in kind else 1, "guidance": "cfg_parallel" in options}
    plan = npusim.compile(tmp_path, params=params | {"pad_heads": layout == "padded heads"}, **options)
    expected, macs = denoised(model, inputs := drawn(plan), 3, 5)
    result = npusim.simulate(plan, inputs)
    np.testing.assert_allclose(result.outputs["sample"], expected, atol=1e-3 * abs(expected).max())
    assert result.stages.parameters[0] == sum(weight.numel() for weight in model.parameters())
    assert options or result.summary["macs"] == pytest.approx(macs, rel=0.01)


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_matches_diffusers(kind, tmp_path):
    torch, model = pytest.importorskip("torch"), save_part(tmp_path, kind)
    frames = 9 if kind in ("AutoencoderKLHunyuanVideo", "AutoencoderKLWan") else 1
    plan = npusim.compile(tmp_path, params={"height": 16, "width": 24, "frames": frames, "dtype": "fp32"})
    inputs = drawn(plan)
    expected, macs = counted(lambda: model.decode(torch.as_tensor(inputs["latents"]))[0].numpy())
    result = npusim.simulate(plan, inputs)
    np.testing.assert_allclose(result.outputs["sample"], expected, atol=1e-3 * abs(expected).max())
    assert result.summary["macs"] == pytest.approx(macs, rel=0.01)


def test_a_long_video_that_is_decoded_frame_by_frame_has_all_its_work(tmp_path):
    torch, model = pytest.importorskip("torch"), save_part(tmp_path, "AutoencoderKLWan")
    _, macs = counted(lambda: model.decode(torch.zeros(1, 3, 6, 2, 3)))
    result = npusim.simulate(npusim.compile(tmp_path, params={"height": 16, "width": 24, "frames": 21}))
    assert result.summary["macs"] == pytest.approx(macs, rel=0.01) and result.stages.repeats.tolist() == [1, 3]


@pytest.mark.parametrize("kind", DENOISERS)
def test_leaving_out_repeated_blocks_changes_nothing(kind, tmp_path):
    many = {key: 9 for key in ("num_layers", "num_single_layers") if key in DENOISERS[kind]}
    save_part(tmp_path, kind, many)
    whole = npusim.simulate(npusim.compile(tmp_path, params=PICTURE | {"frames": 1}, ring_degree=2))
    next(tmp_path.glob("*.safetensors")).unlink()
    folded = npusim.simulate(npusim.compile(tmp_path, params=PICTURE | {"frames": 1}, ring_degree=2))
    assert folded.stages.parameters[0] == whole.stages.parameters[0]
    assert folded.latency_us == pytest.approx(whole.latency_us, rel=1e-3)
