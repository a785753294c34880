"""What published PyPTO kernels rely on, beside the operations."""

import numpy as np
import pytest

import npusim
import npusim.tile as pypto
from npusim import ge

F32 = pypto.DT_FP32
X = np.arange(96, dtype=np.float32).reshape(4, 24)


@pytest.fixture(autouse=True)
def defaults():
    yield
    pypto.reset_options()
    pypto.platform.npuarch = "DAV_2201"


def test_options_set_tiles_for_a_kernel_a_function_or_a_block():
    seen = []

    @pypto.options(vec_tile_shapes=[1, 8])
    def helper(x):
        seen.append(pypto.get_vec_tile_shapes())
        return x + 1

    @pypto.options(vec_tile_shapes=[4, 32], pass_options={"a": 1})
    @pypto.frontend.jit(new_ir=True, pass_options={"b": 2})
    def kernel(x: pypto.Tensor([pypto.DYN, 24], F32), out):
        with pypto.options("scope", cube_tile_shapes=[[16, 16], [32, 64], [16, 16], True]):
            seen.append(pypto.get_cube_tile_shapes())
        out[:] = helper(x) * 2
        seen.extend([pypto.get_vec_tile_shapes(), pypto.get_pass_options()])

    out = np.zeros_like(X)
    kernel.with_options(soc="910B4")(X, out)
    assert seen == [([16, 16], [32, 64], [16, 16], True), [1, 8], [4, 32], {"a": 1, "b": 2}]
    assert np.array_equal(out, 2 * X + 2) and pypto.get_vec_tile_shapes() == []
    with pytest.raises(npusim.Error, match="Did you mean 'vec_tile_shapes'"):
        pypto.options(vec_tile_shape=[1])


def test_what_is_set_outside_a_kernel_is_read_back_and_holds_inside():
    pypto.set_vec_tile_shapes(2, 8)
    pypto.experimental.set_operation_options(combine_axis=True)
    pypto.set_pass_config("strategy", "pass", pypto.PassConfigKey.KEY_DUMP_GRAPH, True)
    assert (pypto.get_vec_tile_shapes(), pypto.get_host_options()) == ([2, 8], {})
    assert pypto.experimental.get_operation_options() == {"combine_axis": True}
    assert pypto.get_pass_config("strategy", "pass", pypto.PassConfigKey.KEY_DUMP_GRAPH, False)
    pypto.jit(lambda x, out: out.move(pypto.neg(a=x).where(x > 9, 0)))(X, out := np.ones_like(X))
    assert np.array_equal(out, np.where(X > 9, -X, 0))


def test_the_platform_is_the_kernels_chip():
    seen = []
    kernel = pypto.jit(lambda x, out: seen.append(pypto.platform.npuarch) or out.move(x))
    kernel.with_options(soc="310P3")(X, X.copy())
    assert pypto.platform.npuarch == "DAV_2201"
    pypto.platform.npuarch = "DAV_3510"
    assert kernel(X, X.copy()).summary["soc"] == "Ascend950PR" and seen == ["DAV_2002", "DAV_3510"]


def test_from_torch_marks_dynamic_axes_and_gets_its_values_back():
    torch = pytest.importorskip("torch")

    @pypto.jit
    def kernel(x, out):
        out[:] = x.view([8, 24], [0, 0], valid_shape=[pypto.experimental.assume_divisible(x.shape[0].min(8), 4), 24])

    out = torch.zeros(4, 24)
    kernel(pypto.from_torch(torch.from_numpy(X), "x", dynamic_axis=[0]), pypto.from_torch(out))
    assert np.array_equal(out.numpy(), X)
    with pytest.raises(pypto.KernelError, match="3 is assumed to be divisible by 4"):
        kernel(pypto.from_torch(X[:3], dynamic_axis=[0]), out)


def test_a_cube_tile_is_clamped_to_its_operands():
    @pypto.jit
    def kernel(x, w, out):
        pypto.set_cube_tile_shapes([16, 16], [512, 1024], [128, 128])  # 512 x 128 fp32 would not fit L0B
        out[:] = pypto.matmul(x, w, F32, b_trans=True)

    x, w, out = np.ones((4, 1024), np.float32), np.ones((24, 1024), np.float32), np.zeros((4, 24), np.float32)
    kernel(x, w, out)
    assert (out == 1024).all()


def test_a_concat_that_is_too_large_for_ub_is_split():
    @pypto.jit
    def kernel(x, out):
        pypto.set_vec_tile_shapes(128, 1024)
        out[:] = pypto.concat([x, x], -1)

    x, out = np.ones((128, 512), np.float32), np.zeros((128, 1024), np.float32)
    kernel(x, out)
    assert out.all()


def test_a_new_tensor_on_the_right_declares_and_reads_nothing():
    @pypto.jit
    def kernel(x, out):
        pypto.set_vec_tile_shapes(4, 32)
        buffer, other = pypto.tensor(), pypto.tensor([1, 24], F32)
        for tensor in (out, buffer, other):
            tensor[:] = pypto.tensor([4, 24], F32)
        buffer[:] = x + 1
        other[:] = buffer * 2
        out[:] = other

    kernel(X, out := np.zeros_like(X))
    assert np.array_equal(out, 2 * X + 2)


def test_the_rest_of_a_partly_written_output_is_as_given_or_zero():
    @pypto.jit
    def kernel(x, out: pypto.Tensor([], F32)):
        out[1:, :] = x[:1]

    out = np.full((3, 24), 7, np.float32)
    (warning,) = kernel(X, out).warnings
    assert "element [0, 0] of the output 'out'" in warning and out[:, 1].tolist() == [7, 1, 7]
    with ge.Graph() as graph:
        graph.output(y=kernel(graph.input("x", X.shape, "fp32"), (3, 24)))
    result = npusim.simulate(npusim.compile(graph), {"x": X})
    assert result.outputs["y"][:, 1].tolist() == [0, 1, 0] and "so it is zero" in result.warnings[0]
