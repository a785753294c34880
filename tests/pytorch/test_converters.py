"""Each converter against torch itself. Many ops share one exported program, because exporting is slow."""

import numpy as np
import pytest

from compiler.frontends.torch import load
from tests.workloads.reference import run_graph

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x, y, i):
        return self.function(x, y, i, *self.layers)


def arithmetic(x, y, i):
    unary = "abs asinh atan cos cosh erf exp expm1 exp2 neg reciprocal relu sigmoid sign sin sinh square tan tanh"
    bounded = "acos asin atanh log log1p log2 log10 rsqrt sqrt"
    return [
        *(getattr(torch, name)(x) for name in unary.split()),
        *(getattr(torch, name)(x.sigmoid()) for name in bounded.split()),
        *(getattr(torch, name)(3 * x) for name in ("floor", "ceil", "round", "trunc")),
        *(getattr(torch, name)(x, y) for name in ("maximum", "min", "remainder", "fmod", "floor_divide", "eq", "le")),
        *(
            torch.add(x, y, alpha=2),
            torch.sub(x, y, alpha=3),
            1 - x,
            x / y,
            2 / x,
            x**2,
            2**x,
            i / 2,
            i * 0.5,
            x + i[0],
        ),
        *((i - 2) // 2, (i - 2) % 3, torch.div(i - 2, 2, rounding_mode="trunc"), x.div(y, rounding_mode="trunc")),
        *(x != 0.5, i > 1.5, i >= 2, x < y.double(), (x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0)),
        *(i & 1, ~i, torch.logical_and(i, i - 2), torch.logical_not(i), (x > 0) * (y > 0), (x > 0) + (y > 0)),
        *(x.clamp(-0.5, 0.5), x.clamp(min=y), x.clamp_max(0.1), x.clamp_min(0.1), torch.where(x > 0, x, 2.0)),
        *(x.masked_fill(y > 0, float("-inf")), x.log().nan_to_num(), x.log().isnan(), (1 / x.relu()).isfinite()),
        *(torch.lerp(x, y, 0.3), torch.addcmul(x, x, y, value=2), torch.addcdiv(x, x, y), x.to(torch.int32), x.half()),
    ]


def activations(x, y, i):
    plain = "relu6 hardtanh hardsigmoid hardswish leaky_relu celu selu elu gelu silu mish softplus logsigmoid softsign"
    return [
        *(getattr(F, name)(4 * x) for name in plain.split()),
        *(F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.prelu(x, y[0, :, 0, 0]), F.glu(x, 1)),
        *(F.threshold(x, 0.1, 5.0), F.dropout(x, 0.5, training=False), x.softmax(1), x.log_softmax(-1)),
        *(F.layer_norm(x, (6, 8)), F.layer_norm(x, (8,), None, y[0, 0, 0]), F.rms_norm(x, (8,), y[0, 0, 0])),
        *(F.group_norm(x, 2), F.instance_norm(x), F.normalize(x, dim=1)),
        F.batch_norm(x, y[0, :, 0, 0], y[0, :, 0, 1].exp()),
    ]


def views(x, y, i):
    return [
        *(
            x.view(8, -1),
            x.flatten(1, 2),
            x.unflatten(1, (2, 2)),
            x[None, ..., None],
            x[:1].squeeze(),
            x.mT,
            x[0, 0].t(),
        ),
        *(x.permute(3, 0, 2, 1), x.movedim(1, -1), x[0, 0].permute(0, 1), x[:, -1], x[..., 1:-1:2], x[:, :, -100:100]),
        torch.cat([x.narrow(2, 0, 0), x.narrow(2, -3, 2)], 2),
        *(x.narrow(2, -3, 3), x[:1].expand(3, -1, -1, -1), x.clone(), x.contiguous(), x.type_as(i), *x.chunk(3, 3)),
        *(*x.split([1, 3], 1), *x.unbind(0), *x.tensor_split(4, 2), torch.cat([x, y], -2), torch.stack([x, y], -1)),
        *(torch.cat([torch.empty(0), x], 2), x.repeat(2, 1, 1, 2, 1), x.repeat_interleave(2, 1), x.flip(1, -1)),
        *(x.roll((1, -2), (2, 3)), x.roll(5), x.diff(dim=1, prepend=y), x.unfold(2, 3, 2), x.tril(1), x.triu(-1)),
        *(*torch.meshgrid(i, x[0, 0, 0].long(), indexing="xy"), x.slice_scatter(y[:, :2], 1, 1, 4, 2)),
        *(x.select_scatter(y[:, 0], 1, -1), torch.zeros_like(x), x.new_ones(3), torch.full((2, 2), 7), torch.eye(3, 4)),
        *(
            torch.arange(5),
            torch.arange(1, 4, 0.5),
            torch.linspace(-1, 1, 5),
            F.one_hot(i, 5),
            torch.tensor([1.0, 2.0]),
        ),
    ]


def reductions(x, y, i):
    return [
        *(x.sum(), x.sum((1, -1), keepdim=True), (x > 0).sum(1), x.mean(2), x.prod(0), x.logsumexp(1), x.amax((0, 1))),
        *(x.max(), *x.min(2), x.argmax(), x.argmin(1, keepdim=True), (x > 1).any(3), (x > -1).all(1), x.cumsum(2)),
        *(x.cumprod(1), x.var(1), x.var(), x.var(False), x.std((2, 3), correction=0, keepdim=True), x.norm(dim=1)),
        *(x.norm(1), x.norm(3, 2), x.norm(float("inf")), *x.topk(3), *x.topk(2, 1, largest=False)),
        *(
            *x.sort(2, descending=True),
            x.argsort(),
            x.histc(5, -1, 1),
            i.float().histc(4, 0, 3),
            *x.sort(stable=True, dim=1),
        ),
    ]


def indexing(x, y, i):
    everywhere = y.argsort(1)
    return [
        *(F.embedding(i, x[0, 0]), x.index_select(2, i), x.gather(1, everywhere), x[:, i], x[:, i, i], x[:, i, :, i]),
        *(x[:, i[:, None], i], x[i % 2, :, i - 4], x.index_copy(1, i, y[:, :3]), x.index_add(1, i // 2, y[:, :3])),
        *(x.index_fill(2, i, 9), x.scatter(1, everywhere[:, :2], y), x.scatter(1, everywhere[:, :1], 3.0)),
        *(x.scatter_add(1, everywhere // 2, y), x.scatter_reduce(1, everywhere // 2, y, "amax")),
        *(x.take_along_dim(everywhere[:1], 1), x.index_put((i % 2, i), y[0, :3]), x.index_put((y > 0,), y[0, 0, 0, 0])),
    ]


def products(x, y, i):
    a, b, attend = x[0, 0], y[0, 0], F.scaled_dot_product_attention
    return [
        *(x @ y.mT, a @ b[0], a[0] @ b.t(), a[0] @ b[0], F.linear(x, b, a[:, 0]), F.linear(a[0], b), a[0].outer(b[1])),
        *(torch.addmm(a[:, 0], a, b.t()), torch.baddbmm(x[0, :, :, :6], x[1], y[1].mT, beta=0.5, alpha=2)),
        *(torch.einsum("bhqd,bhkd->bqhk", x, y), attend(x, y, y), attend(x, y, x, is_causal=True, scale=0.1)),
        *(attend(x[:, :, :4], y, y, is_causal=True), attend(x, y, y, a[:, :6] > -1), attend(x, y, y, y[:, :1, :, :6])),
        *(attend(x, y[:, :2], y[:, 2:], enable_gqa=True), attend(x[0], y[0], y[1]), attend(x, y[:1], y[1:])),
        attend(x.view(2, 2, 2, 6, 8), y.view(2, 2, 2, 6, 8), y.view(2, 2, 2, 6, 8), a[:, :6]),
    ]


def images(x, y, i):
    w, resize = y[:, :, :3, :2], F.interpolate
    return [
        *(
            F.conv2d(x, w, y[:, 0, 0, 0], 2, (1, 0)),
            F.conv2d(x, w[..., :1], padding="same", dilation=2),
            F.conv2d(x[0], w),
        ),
        *(F.conv2d(x, w[:, :2], groups=2), F.conv1d(x[:, :, 0], w[..., 0], padding=1), F.conv3d(x[None], w[None])),
        *(F.conv_transpose2d(x, w.transpose(0, 1), None, 2, 1, 1), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
        *(F.max_pool1d(x[0], 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        *(F.avg_pool2d(x, 2, divisor_override=3), F.adaptive_max_pool2d(x, (3, 2)), F.adaptive_avg_pool1d(x[0], 1)),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (4, 3))),
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        *(
            F.pad(x, (1, -2), value=3.0),
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.grid_sample(x, y[..., :2], align_corners=False),
        ),
        *(resize(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")),
        *(resize(x, (9, 5), mode="bilinear", align_corners=True), resize(x, (4, 3), mode="bicubic", antialias=True)),
    ]


def writes(x, y, i):
    z = x.clone()
    early, row = z * 1, z[0]
    z[:, 1:3, :, ::2] = y[:, :2, :, :4]
    z.transpose(1, 2)[:, 0].mul_(2)
    z.view(8, -1)[3] += 1
    z.chunk(2, 1)[1].relu_()
    z[:, i] *= 3
    z[y > 1] = 0
    z.mT.contiguous().zero_()
    z.mT.reshape(-1).zero_()
    z.to(torch.float32, copy=True).zero_()
    z.float()[1, 1].fill_(4)
    mask = x > 0
    mask &= y > 0
    return [z, early, row, mask, x.clone().unsqueeze_(0)]


def modules(x, y, i, lstm, gru, encoder):
    sequence, (hidden, cell) = lstm(x[0])
    return [sequence, hidden, cell, *gru(x[0]), encoder(x[0])]


@pytest.mark.parametrize(
    "function", [arithmetic, activations, views, reductions, indexing, products, images, writes, modules]
)
def test_values_match_torch(function):
    torch.manual_seed(1)
    layers = [
        nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True),
        nn.GRU(8, 3, bias=False),
        nn.TransformerEncoderLayer(8, 2, 16),
    ]
    module = Function(function, *layers * (function is modules)).eval()
    inputs = {"x": torch.randn(2, 4, 6, 8), "y": torch.randn(2, 4, 6, 8), "i": torch.tensor([3, 0, 2])}
    found = run_graph(load(module, tuple(inputs.values())), inputs)
    for (name, value), expected in zip(found.items(), module(**inputs), strict=True):
        np.testing.assert_allclose(value, expected.detach().numpy(), 2e-4, 2e-5, err_msg=name, strict=True)
