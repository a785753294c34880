"""Slice assignment, bags, cells, complex numbers and torchvision's ops: their values and their kernels."""

import numpy as np
import pytest

import npusim
from tests.onnx.support import reference, single

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *x):
        return self.function(*x, *self.layers)


def run(module, *inputs, source=None, expected=None, **options):
    plan = npusim.compile(source, **options) if source else npusim.compile(module, example_inputs=inputs, **options)
    result = npusim.simulate(plan, inputs=dict(zip(plan.graph.inputs, inputs)))
    for value, wanted in zip(result.outputs.values(), expected or module(*inputs), strict=True):
        np.testing.assert_allclose(value, torch.as_tensor(wanted).detach().numpy(), 2e-4, 2e-5, strict=True)
    return result


def exported(module, inputs, path, dynamo):
    torch.onnx.export(module.eval(), inputs, path, dynamo=dynamo, verbose=False)
    return {"source": path, "precision": "origin"}


def halves(a, b):
    out = torch.empty(4, 32, 256)
    out[..., :128], out[..., 128:] = a, b
    return [out]


def interleaved(a, b):
    out = torch.zeros(4, 32, 256)
    out[..., 0::2], out[..., 1::2] = a, b
    return [out]


@pytest.mark.parametrize("exporter", [None, "script", "dynamo"])
def test_slice_assignment_costs_what_cat_does(tmp_path, exporter):
    a, b = torch.randn(2, 4, 32, 128)
    for function, twin in ((halves, torch.cat), (interleaved, torch.stack))[: 1 if exporter == "dynamo" else 2]:
        options = exported(Function(function), (a, b), tmp_path / "m.onnx", exporter == "dynamo") if exporter else {}
        joined = run(Function(lambda a, b, twin=twin: [twin([a, b], -1).flatten(2)]), a, b)
        assert run(Function(function), a, b, **options).latency_us == pytest.approx(joined.latency_us, rel=0.01)


def bags(indices, offsets, weights, summed, mean, largest):
    return [summed(indices, offsets, weights), mean(indices, offsets), largest(indices.view(4, 3))]


@pytest.mark.parametrize("exporter", [None, "script", "dynamo"])
def test_embedding_bags_take_two_kernels_whatever_their_number(tmp_path, exporter):
    padding = {} if exporter else {"padding_idx": 3}
    layers = [nn.EmbeddingBag(20, 8, mode=mode, **padding) for mode in ("sum", "mean")]
    module = Function(bags, *layers, nn.EmbeddingBag(20, 8, mode="max"))
    inputs = torch.arange(12) * 3 % 20, torch.tensor([0, 2, 2, 7]), torch.rand(12)
    options = exported(module, inputs, tmp_path / "m.onnx", exporter == "dynamo") if exporter else {}
    assert list(run(module, *inputs, **options).kernels["type"]).count("GatherV2") == 3


def test_cells_and_layers_are_one_kernel_each():
    def function(x, h, lstm_cell, gru_cell, lstm):
        return [*lstm_cell(x[0], (h, h)), gru_cell(x[1], h), lstm(x)[0]]

    module = Function(function, nn.LSTMCell(8, 16), nn.GRUCell(8, 16, bias=False), nn.LSTM(8, 16))
    types = list(run(module, torch.randn(50, 2, 8), torch.randn(2, 16)).kernels["type"])
    assert (types.count("DynamicRNN"), types.count("DynamicGRUV2")) == (2, 1)
    assert len(types) <= 5


class Rope(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(10, 4), torch.randn(10, 4)))

    def forward(self, x, audio):
        pairs = torch.view_as_complex(x.reshape(2, 6, 3, 4, 2))
        late = torch.polar(x[0, :, :1, :4].abs(), x[1, :, :1, :4])
        spectrum = torch.stft(audio, 16, 4, 12, torch.hann_window(12), return_complex=True)
        rotated = [torch.view_as_real(y).flatten(3) for y in (pairs * self.turns[2:8].view(1, 6, 1, 4), late * pairs)]
        return [*rotated, spectrum[..., :-1].abs() ** 2, (spectrum.conj() * 2 + spectrum).transpose(-1, -2).imag]


def test_complex_rope_and_spectrograms(tmp_path):
    module, inputs = Rope(), (torch.randn(2, 6, 3, 8), torch.randn(2, 64))
    torch.export.save(torch.export.export(module, inputs), tmp_path / "m.pt2")
    for source in (None, tmp_path / "m.pt2"):
        assert list(run(module, *inputs, source=source).kernels["type"]).count("RotaryMul") == 2


def test_random_numbers_have_their_distribution():
    module = Function(lambda x: [torch.randn_like(x), torch.randn_like(x), torch.native_dropout(x, 0.25, True)[0]])
    result = npusim.simulate(npusim.compile(module, example_inputs=torch.ones(4000)), inputs={"x_0": np.ones(4000)})
    first, second, dropped = result.outputs.values()
    measured = first.mean(), first.std(), np.corrcoef(first, second)[0, 1], dropped.mean(), (dropped == 0).mean()
    assert measured == pytest.approx((0, 1, 0, 1, 0.25), abs=0.05)


@pytest.fixture(scope="module")
def vision():
    """torchvision's ops, or where it is absent, ops of the same names and signatures that only know their shapes."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    sizes = ", ".join(f"int n{position}" for position in range(8))
    fakes = {
        "nms(Tensor a, Tensor b, float c)": lambda a, *_: a.new_empty(
            torch.library.get_ctx().new_dynamic_size()
        ).long(),
        "roi_align(Tensor x, Tensor r, float s, int h, int w, int n, bool a)": lambda x, r, _, h, w, *__: x.new_empty(
            r.shape[0], x.shape[1], h, w
        ),
        f"deform_conv2d(Tensor x, Tensor w, Tensor o, Tensor m, Tensor b, {sizes}, bool u)": lambda x, w, o, *_: (
            x.new_empty(len(x), len(w), *o.shape[2:])
        ),
    }
    for schema, fake in fakes.items():
        if not hasattr(torch.ops.torchvision, name := schema.partition("(")[0]):
            library.define(f"{schema} -> Tensor")
            torch.library.register_fake(f"torchvision::{name}", fake, lib=library)
    yield torch.ops.torchvision


def test_torchvision_against_onnxruntime(vision):
    def function(x, boxes, scores, w, offsets, mask, bias):
        likely = scores > 0.3
        kept = boxes[likely][vision.nms(boxes[likely], scores[likely], 0.4)]
        regions = vision.roi_align(x, F.pad(kept, (1, 0), value=1.0), 0.5, 2, 3, -1, True)
        return [kept, regions, vision.deform_conv2d(x, w, offsets, mask, bias, 2, 1, 1, 0, 1, 1, 2, 2, True)]

    torch.manual_seed(0)
    corners, shapes = 6 * torch.rand(30, 2), [(6, 2, 3, 2), (2, 24, 3, 4), (2, 12, 3, 4), (6,)]
    inputs = torch.randn(2, 4, 6, 5), torch.cat([corners, corners + 4], 1), torch.rand(30), *map(torch.randn, shapes)
    x, boxes, scores, w, offsets, mask, bias = (tensor.numpy() for tensor in inputs)

    def onnx(op, *operands, **attributes):
        return reference(*single(op, operands, opset=19, **attributes))["y0"]

    chosen = onnx("NonMaxSuppression", boxes[None], scores[None, None], [30], np.float32([0.4]), np.float32([0.3]))
    kept = boxes[chosen[:, 2]]
    regions = onnx("RoiAlign", x, kept, np.ones(len(kept), int), output_height=2, output_width=3, spatial_scale=0.5)
    moved = onnx("DeformConv", x, w, offsets, bias, mask, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0])
    run(Function(function), *inputs, expected=[kept, regions, moved])


@pytest.mark.parametrize("dim", [0, 2, None])
def test_a_weight_norm_is_folded_and_a_question_about_dtypes_is_no_work(dim):
    def forward(x, conv):
        return [conv(x).to(torch.promote_types(x.dtype, torch.float16))]

    conv, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 32, 3), dim=dim), torch.randn(1, 16, 64)
    conv.parametrizations.weight.original0.data *= 1.5
    normed, plain = (run(Function(forward, own), x, precision="origin") for own in (conv, nn.Conv1d(16, 32, 3)))
    assert normed.latency_us == plain.latency_us


def test_an_op_without_a_converter_is_folded_if_its_inputs_are_constant():
    def timed(forward, **keywords):
        plan = npusim.compile(Function(forward, nn.Linear(64, 64)), example_inputs=(torch.zeros(8, 64),))
        return npusim.simulate(plan, **keywords).latency_us

    def inverted(x, linear):
        return x @ torch.linalg.inv(2 * linear.weight) + torch.kaiser_window(64)

    assert timed(inverted) == timed(lambda x, linear: x @ linear.weight + linear.bias)
    with pytest.raises(npusim.Error, match="which has no converter"):
        timed(inverted, values=True)
    with pytest.raises(npusim.Error, match=r"no converter, with their counts: aten\.special_i0"):
        timed(lambda x, _: torch.special.i0(x))
