"""Whole programs: models, files, dynamic sizes, mutation, custom ops and bad input."""

import pickle
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import npusim
from compiler.frontends.torch import load
from compiler.frontends.torch.registry import CONVERTERS
from npusim import ge
from npusim.cli import main
from tests.workloads.reference import run_graph

torch = pytest.importorskip("torch")
models = pytest.importorskip("tests.models")
nn, Dim = torch.nn, torch.export.Dim


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def saved(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("changed.pt2"), "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path.with_name("changed.pt2")


@pytest.fixture(scope="module")
def dynamic_file(tmp_path_factory):
    program = torch.export.export(nn.Linear(4, 3), (torch.ones(2, 4),), dynamic_shapes=({0: Dim("batch")},))
    return saved(program, tmp_path_factory.mktemp("dynamic"))


@pytest.mark.parametrize("name", models.MODELS)
def test_a_saved_model_matches_torch_on_the_device(name, tmp_path):
    module, example = models.build(name)
    program, expected = torch.export.export(module, example), module(*example).detach().numpy()
    path = saved(program, tmp_path)
    assert [(n.name, n.attributes) for n in load(program).nodes] == [(n.name, n.attributes) for n in load(path).nodes]
    plan = npusim.compile(path)
    found = npusim.simulate(plan, dict(zip(plan.graph.inputs, example))).outputs["output"]
    assert np.abs(found - expected).max() < 1e-4 * np.ptp(expected)


def test_a_model_on_the_meta_device_is_timed_like_a_real_one(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).half(), torch.ones(8, 64).half()

    with torch.device("meta"):
        module, x = build()
    real = npusim.simulate(npusim.compile(build()[0], example_inputs=build()[1]))
    for plan in (
        npusim.compile(module, example_inputs=x),
        npusim.compile(saved(torch.export.export(module, (x,)), tmp_path)),
    ):
        assert npusim.simulate(plan).latency_us == real.latency_us
        with pytest.raises(npusim.Error, match="Values need the model's weights"):
            npusim.simulate(plan, values=True)


def test_a_range_compiles_once_and_runs_at_each_size(tmp_path):
    module, example = models.build("llama")
    sizes = ({0: Dim("batch", max=4), 1: Dim("length", max=32)},)
    plan = npusim.compile(saved(torch.export.export(module, example, dynamic_shapes=sizes), tmp_path))
    for shape in [(1, 1), (3, 7), (4, 32)]:
        ids = torch.randint(0, 100, shape)
        found = npusim.simulate(plan, {"input_ids": ids}).outputs["output"]
        np.testing.assert_allclose(found, module(ids).detach(), atol=1e-4)


def test_input_shapes_resize_a_module():
    graph = load(Function(lambda x: x[:, ::2].flatten()), torch.ones(2, 6), {"x": (5, 9)})
    assert graph.outputs["output"].shape == (25,)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, keys, values, new, position):
        keys[:, position] = new
        values[:, 2:3] = new * 2
        self.steps += 1
        return {"sum": (keys + values).sum(1)}


@pytest.mark.parametrize("form", ["program", "file", "functional file"])
def test_mutated_inputs_are_written_in_place(form, tmp_path):
    inputs = dict(keys=torch.randn(2, 8, 16), values=torch.randn(2, 8, 16), new=torch.randn(2, 1, 16))  # noqa: C408
    inputs["position"] = torch.tensor([5])
    program = torch.export.export(Cached(), (), {name: x.clone() for name, x in inputs.items()})
    program = program.run_decompositions({}) if form == "functional file" else program
    plan = npusim.compile(program if form == "program" else saved(program, tmp_path))
    result = npusim.simulate(plan, inputs | {"steps": [3.0]})
    expected = Cached()(**inputs) | {"keys": inputs["keys"], "values": inputs["values"], "steps": [4]}
    for name, value in expected.items():
        np.testing.assert_allclose(result.outputs[name], value, atol=1e-5)
    assert list(result.kernels.type).count("ScatterUpdate") == 2
    assert "TensorMove" not in set(result.kernels.type)
    assert list(result.kernels.type).count("Assign") <= 1  # the counter


def test_tied_and_strided_weights_survive_a_file(tmp_path):
    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = nn.Parameter(torch.randn(4, 4))
            self.register_buffer("whole", torch.randn(8, 8))
            self.register_buffer("turned", self.whole.t())
            self.register_buffer("sparse", self.whole[1::2, 4:])

        def forward(self, x):
            return x @ self.a @ self.b + self.sparse, self.turned - self.whole

    module, x = Weights(), torch.randn(4, 4)
    program = torch.export.export(module, (x,))
    for graph in (load(program), load(saved(program, tmp_path))):
        assert len({node.inputs[1] for node in graph.nodes if node.op == "MatMul"}) == 1
        for found, expected in zip(run_graph(graph, {"x": x}).values(), module(x), strict=True):
            np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


@torch.library.custom_op("npusim_test::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


@torch.library.custom_op("npusim_test::clear_first", mutates_args=("x",))
def clear_first(x: torch.Tensor) -> None:
    x[0] = 0


shifted.register_fake(lambda x, by: torch.empty_like(x))


def test_users_converters_replace_earlier_ones_and_are_checked(request):
    request.addfinalizer(lambda: [CONVERTERS.pop(name) for name in list(CONVERTERS) if "npusim_test" in name])
    program = torch.export.export(
        Function(lambda x: (clear_first(x), shifted(shifted(x, 1.0), 2.0).lgamma())[1]), (torch.ones(3),)
    )
    with pytest.raises(npusim.UnsupportedError, match=r"shifted.default \(2\), .*clear_first.default \(1\), .*lgamma"):
        load(program)
    program = torch.export.export(Function(lambda x: (clear_first(x), shifted(x, 2.0))[1]), (torch.ones(3),))
    npusim.torch.register_converter("npusim_test::clear_first")(lambda x: ge.ScatterUpdate(x, [0], [0.0]))
    npusim.torch.register_converter(torch.ops.npusim_test.shifted.default)(lambda x, by: x[:1])
    with pytest.raises(npusim.ShapeError, match=r"shifted.*shape \[1\], not \[3\]"):
        load(program)

    @npusim.torch.register_converter(torch.ops.npusim_test.shifted)
    def convert(x, by, meta_outputs=None):
        return x + ge.Const(by, meta_outputs.dtype)

    outputs = run_graph(load(program), {"x": np.ones(3)})
    assert (outputs["output"].tolist(), outputs["x"].tolist()) == ([2, 3, 3], [0, 1, 1])


def test_a_file_is_read_without_torch_and_its_pickles_never_run(dynamic_file, tmp_path, repository):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    def with_traps(name, data):
        if name.endswith("_config.json"):
            return data.replace(b'"use_pickle": false', b'"use_pickle": true')
        return pickle.dumps(Trap()) if "/data/" in name else data

    script = (
        "import sys, npusim; plan = npusim.compile(sys.argv[1], input_shapes='input:5,4');"
        "print(npusim.simulate(plan).latency_us > 0, 'torch' in sys.modules); npusim.simulate(plan, values=True)"
    )
    command = [sys.executable, "-c", script, rewritten(dynamic_file, with_traps)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=repository)
    assert done.stdout == "True False\n" and "stored as a pickle" in done.stderr
    assert not (tmp_path / "sprung").exists()


def edited_graph(old, new):
    return lambda path: rewritten(path, lambda name, data: data.replace(old, new) if "models/" in name else data)


def with_bytes(change):
    return lambda path: (
        path.with_name("changed.pt2").write_bytes(change(path.read_bytes())) and path.with_name("changed.pt2")
    )


@pytest.mark.parametrize(
    ("damage", "shape", "message"),
    [
        (lambda path: path, None, '--input-shape "input:1,4"'),
        (lambda path: path, "inpt:1,4", "Did you mean 'input'"),
        (lambda path: path, "input:1,5", "fixed at 4"),
        (lambda path: path, f"input:{2**48},4", "TiB more than"),
        (with_bytes(lambda data: data[: len(data) // 2]), None, "truncated"),
        (with_bytes(lambda data: b"version https://git-lfs.github.com/spec/v1\n"), None, "Git LFS"),
        (
            lambda path: torch.save({}, path.with_name("changed.pt2")) or path.with_name("changed.pt2"),
            None,
            "torch.save",
        ),
        (edited_graph(b'"major": 8', b'"major": 99'), None, "Upgrade"),
        (edited_graph(b'"nodes"', b'"knots"'), None, "not a .pt2 file"),
        (edited_graph(b"Symbol(", b"print("), "input:1,4", "not arithmetic"),
        (edited_graph(b"aten.linear", b"aten.lunar"), None, r"aten.lunar.default \(1\)"),
    ],
)
def test_bad_files_exit_with_2_and_name_the_cause(dynamic_file, tmp_path, capsys, damage, shape, message):

    arguments = [
        "run",
        str(damage(dynamic_file)),
        "--out",
        str(tmp_path / "run"),
        *(["--input-shape", shape] if shape else []),
    ]
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.search(message, " ".join(capsys.readouterr().err.split()))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (nn.Dropout(), torch.ones(2), r"model.eval\(\)"),
        (nn.ReLU(), None, "needs example inputs"),
        (nn.Linear(3, 3), torch.ones(2), "cannot trace"),
        (Function(lambda x: torch.view_as_complex(x).exp()), torch.ones(2), "exp.default on complex numbers"),
    ],
)
def test_bad_modules_are_named(module, example, message):
    with pytest.raises(npusim.Error, match=message):
        load(module, example)
