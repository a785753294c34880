"""A training step: its loss and every gradient against autograd's."""

import numpy as np
import pytest

import npusim
from compiler.frontends.torch import load
from tests.workloads.reference import run_graph

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 2, dilation=2, groups=2), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 8, 3, 2, 1, 1)
        )
        self.wide = nn.Sequential(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Conv2d(8, 16, 1))
        self.table, self.linear, self.norm = nn.Embedding(16, 16, padding_idx=2), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x, target):
        y = self.wide(self.body(self.stem(x))).flatten(2).mT + self.table(target)[:, None]
        y = F.gelu(self.norm(self.linear(y))).unflatten(2, (2, 8)).transpose(1, 2)
        y = F.scaled_dot_product_attention(y, y[:, :1] * 2, y[:, 1:], is_causal=True, enable_gqa=True)
        y = 3 * y[:, :, 1:].mean(2).flatten(1)
        curves = F.silu, F.mish, F.hardswish, F.hardsigmoid, F.relu6, F.elu, F.leaky_relu, F.softplus, torch.tanh
        y = sum(curve(y) for curve in curves) / 9 + F.gelu(y, approximate="tanh").sigmoid() * y.softmax(1)[0]
        goal = x.flatten(1)[:, :16]
        losses = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits
        return (F.cross_entropy(y, target, goal[0].abs(), ignore_index=5) + sum(loss(y, goal) for loss in losses),)


def assert_gradients(found, module, loss):
    loss.backward()
    for value, expected in zip(found, [loss.detach(), *(p.grad for p in module.parameters())], strict=True):
        np.testing.assert_allclose(value, expected.numpy(), 2e-3, 2e-5, strict=True)


def test_the_backward_ops_match_autograd():
    from torch._functorch.aot_autograd import aot_export_module

    torch.manual_seed(0)
    module, inputs = Network(), (torch.randn(3, 3, 20, 20), torch.tensor([1, 2, 5]))
    step, _ = aot_export_module(module, inputs, trace_joint=True, output_loss_index=0)
    arguments = tuple(x.detach().clone() for x in (*module.parameters(), *module.buffers(), *inputs))
    graph = load(step, arguments)
    found = list(run_graph(graph, dict(zip(graph.inputs, arguments))).values())
    assert_gradients(found[3:], module, module(*inputs)[0])
    for value, buffer in zip(found, module.buffers()):
        np.testing.assert_allclose(value, buffer.numpy(), 1e-4, 1e-6)
    assert npusim.simulate(npusim.compile(graph, precision="fp16")).summary["aicpu_kernel_count"] == 0


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x, target):
        return F.cross_entropy(self.layers(x), target)


def test_a_joint_program_keeps_its_gradients(tmp_path):
    from torch.export.experimental import _export_forward_backward

    module, inputs = Classifier(), {"x": torch.randn(8, 32), "target": torch.arange(8)}
    joint = _export_forward_backward(torch.export.export(module, tuple(inputs.values())))
    torch.export.save(joint, tmp_path / "step.pt2")
    for source in (joint, tmp_path / "step.pt2"):
        result = npusim.simulate(npusim.compile(source), inputs=inputs)
        assert list(result.outputs) == ["output", *(f"{name}.grad" for name, _ in module.named_parameters())]
        assert result.summary["macs"] == 8 * (2 * 32 * 64 + 3 * 64 * 16)  # the input needs no gradient
        module.zero_grad()
        assert_gradients(result.outputs.values(), module, module(**inputs))


def test_data_parallel_ranks_average_every_gradient():
    from torch.export.experimental import _export_forward_backward

    module, inputs = Classifier(), {"x": torch.randn(8, 32), "target": torch.arange(8)}
    joint = _export_forward_backward(torch.export.export(module, tuple(inputs.values())))
    alone, together = (npusim.simulate(npusim.compile(joint, dp=dp), inputs=inputs) for dp in (1, 4))
    reduced = together.of_rank(0).kernels.query("engine == 'HCCL'")
    assert reduced.input_bytes.sum() == 4 * sum(own.numel() for own in module.parameters()) and len(reduced) == 6
    assert together.latency_us > alone.latency_us
    assert_gradients([together.outputs[name] for name in alone.outputs], module, module(**inputs))
