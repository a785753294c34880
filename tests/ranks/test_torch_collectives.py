import numpy as np
import pytest

import npusim

torch = pytest.importorskip("torch")
X = np.random.default_rng(0).standard_normal((4, 8, 3)).astype(np.float32)
EACH = {f"x@{rank}": x for rank, x in enumerate(X)}


@pytest.fixture
def world():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield torch.distributed.group.WORLD
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def exported(function):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Model(), (torch.ones(8, 3),))


def test_functional_collectives_give_each_rank_its_values(world):
    from torch.distributed import _functional_collectives as functional

    replicas = torch.distributed.new_group([0, 2])
    program = exported(
        lambda x: {
            "mean": functional.all_reduce(x, "avg", replicas),
            "gathered": functional.all_gather_tensor(x, 1, world),
            "scattered": functional.reduce_scatter_tensor(x, "sum", 0, world),
            "swapped": functional.all_to_all_single(x, None, None, world),
            "copied": functional.broadcast(x, 3, world),
            "largest": functional.all_reduce_coalesced([x, -x], "max", world)[1],
        }
    )
    outputs = npusim.simulate(npusim.compile(program, tp=2, dp=2, precision="origin"), EACH).outputs
    expected = {
        "mean": X[1::2].mean(0),
        "gathered": np.concatenate(X, 1),
        "scattered": X.sum(0)[2:4],
        "swapped": X[:, 2:4].reshape(8, 3),
        "copied": X[3],
        "largest": -X.min(0),
    }
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[f"{name}@1"], array, atol=1e-6)
    with pytest.raises(npusim.OptionError, match="a group of 2 ranks, and --tp 4 has no such group"):
        npusim.compile(program)


def test_a_file_takes_its_groups_from_the_layout(world, tmp_path):
    def reduce_in_place(x):
        torch.distributed.all_reduce(y := x * 2)
        return y

    torch.export.save(exported(reduce_in_place), tmp_path / "model.pt2")
    torch.distributed.destroy_process_group()
    plan = npusim.compile(tmp_path / "model.pt2", tp=4, precision="origin")
    np.testing.assert_allclose(npusim.simulate(plan, EACH).outputs["output@3"], 2 * X.sum(0), atol=1e-5)
    with pytest.raises(npusim.OptionError, match="Give --tp"):
        npusim.compile(tmp_path / "model.pt2")


def test_each_ranks_own_program_sends_and_receives():
    ops = torch.ops._c10d_functional
    sender = exported(lambda x: ops.wait_tensor(ops.isend(x + 1, 1, 0, "0")))
    receiver = exported(lambda x: ops.wait_tensor(ops.irecv(torch.empty_like(x), 0, 0, "0")) * x)
    result = npusim.simulate(npusim.compile([sender, receiver], precision="origin"), {"x": X[0], "x@1": X[1]})
    np.testing.assert_allclose(result.outputs["output@1"], (X[0] + 1) * X[1], atol=1e-6)
