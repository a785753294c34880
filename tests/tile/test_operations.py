"""Each operation that PyPTO documents, against numpy or against the example in its documentation."""

import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import npusim.tile as pypto
from npusim.tile import experimental, pypto_impl

F32, F16, I32 = pypto.DT_FP32, pypto.DT_FP16, pypto.DT_INT32
rng = np.random.default_rng(0)
X, Y = rng.uniform(-0.95, 0.95, (2, 6, 64)).astype(np.float32)
P, ODD = np.abs(X) + 1, np.where(X > 0.5, np.nan, np.where(X < -0.5, -np.inf, X))
A, B = rng.integers(-99, 99, (6, 64), np.int32), rng.integers(1, 9, (6, 64), np.int32)
AT, ROW, COLUMN = np.array([4, 0, 4], np.int32), P[:, 0].copy(), P[0].copy()
PICKS = rng.integers(0, 6, (2, 64), np.int32)


def check(body, inputs, expected, tolerance=2e-5):
    """Returns the run."""
    expected = list(expected) if isinstance(expected, tuple) else [expected]

    def kernel(xs, outs):
        pypto.set_vec_tile_shapes(4, 32, 32, 32)
        pypto.set_cube_tile_shapes([16, 16], [32, 64], [32, 32])
        results = body(*xs)
        for out, result in zip(outs, results if isinstance(results, tuple) else [results], strict=True):
            assert result.shape == out.shape
            out[:] = result

    outs = [np.ones_like(y, np.float32 if y.dtype == np.float64 else y.dtype) for y in expected]
    result = pypto.jit(kernel, soc="950PR")([x.copy() for x in inputs], outs)
    for out, y in zip(outs, expected):
        np.testing.assert_allclose(out.astype(float), y.astype(float), rtol=tolerance, atol=tolerance)
    return result


def named(names, *inputs, **others):
    return {name: (inputs, others.get(name) or getattr(np, name)) for name in (*names.split(), *others)}


BY_ELEMENT = {
    **named("abs acos asin asinh atan atanh cbrt ceil cos cosh exp exp2 expm1 floor round sign signbit", X),
    **named("sin sinh tan tanh", X, neg=np.negative, clone=np.copy, relu=lambda x: x.clip(0)),
    **named("", X, erf=scipy.special.erf, erfc=scipy.special.erfc, sigmoid=scipy.special.expit),
    **named("trunc", X * 9, lrelu=lambda x: np.where(x < 0, x / 100, x)),
    **named("acosh log log10 log1p log2 reciprocal sqrt", P, rsqrt=lambda x: x**-0.5, digamma=scipy.special.digamma),
    **named("isnan isfinite", ODD),
    **named("add atan2 fmod hypot maximum minimum remainder", X, Y, sub=np.subtract, mul=np.multiply, div=np.divide),
    **named("pow", P, Y, expand_exp_dif=lambda x, y: np.exp(x - y)),
    **named("", A, B, eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **named("gcd bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", A, B),
    **named("", A, B, floor_div=np.floor_divide, ceil_div=lambda a, b: np.ceil(a / b).astype(np.int32)),
    **named("bitwise_not tril triu", A),
    **named("logical_not", X > 0),
    **named("logical_and", X > 0, Y > 0),
    **named("where", X > 0, X, Y),
    **named("clip", X, -P / 4, P / 4),
    **named("", X, COLUMN, prelu=lambda x, slope: np.where(x < 0, x * slope, x)),
    **named("", A, pack=lambda a: a.reshape(-1).view(np.uint8)),
}


@pytest.mark.parametrize("name", BY_ELEMENT)
def test_an_op_that_numpy_has(name):
    inputs, reference = BY_ELEMENT[name]
    check(getattr(pypto, name), inputs, reference(*inputs))


def added(x, at, values):
    np.add.at(x := x.copy(), at, values)
    return x


def put(x, at, values):
    (x := x.copy())[at] = values
    return x


def in_place(call):
    return lambda x, *others: (call(x, *others), x)[1]


def merged(m, s, o, n, t, p):
    peak = np.maximum(m, n)
    return peak, s * np.exp(m - peak) + t * np.exp(n - peak), o * np.exp(m - peak) + p * np.exp(n - peak)


I = np.int32  # noqa: E741
POWERS, WOVEN = np.exp(2 * X - 2 * X.max(0)), np.stack([X, Y], -1).reshape(6, 128)
STATE, CUBE = (X[:1], P[:1], X, Y[:1], P[1:2], Y), Y.reshape(2, 32, 6)
PAGED, EVERY = (X, I([[0, 4, 3]]), I([[0, 2, 1]])), np.arange(64)
OTHERS = {
    "sum": (lambda x: x.sum(0), [X], X.sum(0)),
    "amax": (lambda x: x.amax(1), [X], X.max(1)),
    "amin": (lambda x: x.amin(1, True), [X], X.min(1, keepdims=True)),
    "prod": (lambda x: pypto.prod(x, 0), [X], X.prod(0)),
    "argmax": (lambda x: pypto.argmax(x, -1, True), [X], I(X.argmax(1, keepdims=True))),
    "argmin": (lambda x: pypto.argmin(x, 0), [X], I(X.argmin(0))),
    "var": (lambda x: (x.var(1), x.var(correction=0)), [X], (X.var(1, ddof=1), X.var().reshape(1))),
    "cumsum": (lambda x: x.cumsum(1), [X], X.cumsum(1)),
    "cumprod": (lambda x: x.cumprod(0), [X], X.cumprod(0)),
    "softmax": (lambda x: x.softmax(-1), [X], scipy.special.softmax(X, -1)),
    "rms_norm": (pypto.rms_norm, [X], X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-6)),
    "topk": (lambda x: x.topk(3), [X], (-np.sort(-X)[:, :3], I(np.argsort(-X)[:, :3]))),
    "argsort": (
        lambda x: (x.argsort(), x.argsort(0, True)),
        [np.float32(B)],
        (I(B.argsort(kind="stable")), I((-B).argsort(0, kind="stable"))),
    ),
    "cast": (lambda x: x.cast(F16), [X], np.float16(X)),
    "arange": (lambda x: x + pypto.arange(64), [A], I(A + EVERY)),
    "full": (lambda x: x + pypto.full([6, 64], 2.5, F32), [X], X + 2.5),
    "ones": (lambda x: x + pypto.ones(6, 64), [X], X + 1),
    "zeros": (lambda x: x * pypto.zeros(6, 64), [X], X * 0),
    "view": (lambda x: x.view([2, 8], [1, 3]), [X], X[1:3, 3:11]),
    "assemble": (in_place(lambda x, y: pypto.assemble(y, [2, 0], x)), [X, Y[:2]], put(X, slice(2, 4), Y[:2])),
    "atomic_add": (in_place(lambda x, y: pypto.atomic_add(y, [2, 0], x)), [X, Y[:2]], added(X, slice(2, 4), Y[:2])),
    "axpy_": (lambda y, x: y.axpy_(x, alpha=2), [X, np.float16(Y)], X + 2 * np.float16(Y)),
    "reshape": (lambda x: x.reshape([12, 32]), [X], X.reshape(12, 32)),
    "unsqueeze": (lambda x: x.unsqueeze(1), [X], X[:, None]),
    "permute": (lambda x: pypto.permute(input=x, dims=[2, 0, 1]), [CUBE], CUBE.transpose(2, 0, 1)),
    "transpose": (lambda x: x.transpose(0, 1), [X], X.T),
    "concat": (lambda x, y: pypto.concat([x, y], 1), [X, Y], np.hstack([X, Y])),
    "expand_clone": (lambda x: x.expand_clone([6, 64]), [X[:1]], X[:1].repeat(6, 0)),
    "fillpad": (lambda x: x.view([8, 64], [0, 0]).fillpad(), [X], np.pad(X, [(0, 2), (0, 0)])),
    "pad": (lambda x: pypto.pad(x, (0, 3, 0, 1), value=7), [X], np.pad(X, [(0, 1), (0, 3)], constant_values=7)),
    "tril_": (lambda x: x.tril_(-2).triu(-4), [X], np.triu(np.tril(X, -2), -4)),
    "unpack": (lambda x: pypto.unpack(x, I32), [A[0].view(np.uint8)], A[0]),
    "gathermask": (lambda x: (x.gathermask(2), x.gathermask(5)), [X], (X[:, 1::2], X[:, 2::4])),
    "interleave": (pypto.interleave, [X, Y], tuple(np.hsplit(WOVEN, 2))),
    "deinterleave": (lambda x: (*x.deinterleave(), *x[:, :64].deinterleave(x[:, 64:])), [WOVEN], (X, Y, X, Y)),
    "one_hot": (lambda at: pypto.one_hot(at, 5), [AT], np.eye(5, dtype=np.int64)[AT]),
    "gather": (lambda x, at: x.gather(0, at), [X, PICKS], X[PICKS, EVERY]),
    "index_select": (lambda x, at: x.index_select(0, at), [X, AT], X[AT]),
    "scatter": (lambda x, at: x.scatter(0, at, 2.0), [X, PICKS], put(X, (PICKS, EVERY), 2)),
    "scatter_": (lambda x, at: x.scatter_(0, at, 2.0), [X, PICKS], put(X, (PICKS, EVERY), 2)),
    "scatter_update": (lambda x, at, y: x.scatter_update(-2, at, y), [X, AT[None, :2], Y[:2]], put(X, AT[:2], Y[:2])),
    **{
        name: (
            lambda x, at, y, name=name: getattr(pypto, name)(x, 1, at, y, alpha=2),
            [X, AT, Y[:, :3]],
            added(X, (slice(None), AT), 2 * Y[:, :3]),
        )
        for name in ("index_add", "index_add_", "index_add_ub", "index_add__ub")
    },
    "index_put_": (
        in_place(lambda x, at, y: (x.index_put_((at[:2],), y[:2]), x.index_put_((at, at), y[0, :3], True))),
        [X, AT, Y],
        added(put(X, AT[:2], Y[:2]), (AT, AT), Y[0, :3]),
    ),
    "gather_in_ub": (lambda *paged: experimental.gather_in_ub(*paged, 2, -2), PAGED, X[[0, 2, 5]]),
    "gather_in_l1": (lambda *paged: experimental.gather_in_l1(*paged, 2, 16, True, True), PAGED, X[[0, 2, 5], :16]),
    "quantize": (
        lambda x, scale, zero: (x.quantize(scale, pypto.DT_INT8, -1), x.quantize(scale, pypto.DT_UINT8, -1, zero)),
        [X, ROW * 99, ROW],
        (
            np.int8(np.rint(X * (ROW * 99)[:, None]).clip(-128, 127)),
            np.uint8(np.rint(X * (ROW * 99)[:, None] + ROW[:, None]).clip(0, 255)),
        ),
    ),
    "dequantize": (lambda q, s: pypto.dequantize(q, s, F32, -2, s), [np.int8(A), COLUMN], (A + COLUMN) * COLUMN),
    "online_softmax": (
        lambda x: experimental.online_softmax(x, 2.0),
        [X],
        (POWERS.astype(ml_dtypes.bfloat16), 2 * X.max(0)[None], POWERS.sum(0)[None]),
    ),
    "online_softmax_update": (experimental.online_softmax_update, STATE, merged(*STATE)),
    "matmul": (lambda x, y: pypto.matmul(x, y, F32, b_trans=True), [X, Y], X @ Y.T),
    "matmul with scales packed into 64 bits": (
        lambda x, y, scale: pypto.matmul(x, y, F32, b_trans=True, extend_params={"scale_tensor": scale}),
        [X, Y, np.uint64(ROW.view(np.uint32)[None]) | 1 << 46],
        X @ Y.T * ROW,
    ),
    "transposed_batchmatmul": (
        lambda x, y: experimental.transposed_batchmatmul(x, y, F32),
        [X.reshape(6, 2, 32), CUBE],
        np.einsum("mbk,bkn->mbn", X.reshape(6, 2, 32), CUBE),
    ),
    "uniform": (
        lambda _: pypto.uniform([2, 3], [1234], [0, 1], [1], F32),
        [X],
        np.array([[0.1689806, 0.9725481, 0.90036285], [0.16582811, 0.1454581, 0.48029935]]),
    ),
    "normal": (
        lambda _: pypto.normal([1, 5], [1234], [0, 1], [1], F32),
        [X],
        np.array([[-0.32364845, 1.8577391, 0.39556974, 0.2311697, 0.24243996]]),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_op_with_arguments(name):
    check(*OTHERS[name])


@pytest.mark.parametrize("mode", [pypto.ROUND_DOWN, pypto.ROUND_UP])
def test_mx_blocks_are_quantised_and_multiplied(mode):
    def reference(rows):
        blocks = rows.astype(float).reshape(len(rows), -1, 2, 32)
        peaks = np.abs(blocks).max(-1)
        scales = 2 ** (np.ceil(np.log2(peaks / 448)) if mode is pypto.ROUND_UP else np.floor(np.log2(peaks)) - 8)
        values = (blocks / scales[..., None]).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        exact = (values.astype(float) * scales[..., None]).reshape(rows.shape)
        return values.reshape(rows.shape), scales.astype(ml_dtypes.float8_e8m0fnu), exact

    def body(x, y):
        (a, left), (b, right) = pypto.quant_mx(x, mode=mode), pypto.quant_mx(y, mode=mode, axis=-2)
        both_rows = pypto.scaled_mm(a, a, F32, left, left, b_trans=True, scale_b_trans=True)
        return a, left, b, right, pypto.scaled_mm(a, b, F32, left, right), both_rows

    x, y = (np.float32(rng.standard_normal((rows, 128)) * np.geomspace(0.01, 9, 128)) for rows in (5, 7))
    (a, left, exact), (b, right, other) = reference(x), reference(y)
    check(body, [x, y.T], (a, left, b.T, right.transpose(1, 0, 2), exact @ other.T, exact @ exact.T), 1e-4)


@pytest.mark.parametrize(("sizes", "groups", "stride"), [((20,), 1, 1), ((9, 16), 2, 2), ((3, 5, 6), 1, 1)])
def test_convolutions_match_torch_and_count_their_products(sizes, groups, stride):
    torch, rank = pytest.importorskip("torch"), len(sizes)
    window = [stride] * rank, [1, 1] * rank, [1] * rank
    x, w, bias = (torch.randn(shape) for shape in ((2, 8, *sizes), (6, 8 // groups, *[3] * rank), (6,)))
    y = torch.convolution(x, w, bias, window[0], [1] * rank, window[2], False, [0] * rank, groups).relu()

    def body(x, w, bias):
        pypto.set_conv_tile_shapes(pypto_impl.TileL1Info(tileHout=2), pypto_impl.TileL0Info())
        extras = {"bias_tensor": bias, "relu_type": pypto.ConvReLuType.RELU}
        return pypto.conv(x, w, F32, *window, groups=groups, extend_params=extras)

    result = check(body, [x.numpy(), w.numpy(), bias.numpy()], y.numpy(), 1e-4)
    assert result.summary["macs"] == y.numel() * math.prod(w.shape[1:])
    assert result.rows("kernels")[0]["pipe_cube_us"] > 0


def test_the_gradient_of_a_convolution_matches_torch():
    torch = pytest.importorskip("torch")
    gradient, w = torch.randn(2, 6, 4, 5), torch.randn(6, 8, 3, 3)

    def body(gradient, w):
        pypto.set_convbp_input_tile_shapes(pypto_impl.ConvBpTileL1Info(16, 144, 16), pypto_impl.ConvBpTileL0Info())
        return pypto.conv_backward_input(gradient, (2, 8, 8, 9), w, F32, [2, 2], [1, 1, 1, 1], [1, 1])

    expected = torch.nn.grad.conv2d_input((2, 8, 8, 9), w, gradient, stride=2, padding=1)
    check(body, [gradient.numpy(), w.numpy()], expected.numpy(), 1e-4)


def test_a_convolution_over_a_tail_writes_its_valid_rows_only():
    @pypto.jit
    def kernel(x, w, out):
        pypto.set_conv_tile_shapes(pypto_impl.TileL1Info())
        for row in pypto.loop(0, 5, 2):
            out[:, :, row:] = pypto.conv(x.view([1, 1, 4, 1], [0, 0, row, 0]), w, F32, [1, 1], [0] * 4, [1, 1])

    out = np.zeros((1, 1, 5, 1), np.float32)
    kernel(np.arange(7, dtype=np.float32).reshape(1, 1, 7, 1), np.ones((1, 1, 3, 1), np.float32), out)
    assert out.ravel().tolist() == [3, 6, 9, 12, 15]


def test_atomic_additions_do_not_wait_for_each_other():
    @pypto.jit
    def kernel(x, total, atomic):
        pypto.set_vec_tile_shapes(1, 64)
        for i in pypto.loop(x.shape[0]):
            pypto.atomic_add(x[i : i + 1], [0, 0], total) if atomic else total.move(total + x[i : i + 1])

    total = Y[:1].copy()
    kernel(X, total, True)
    np.testing.assert_allclose(total, Y[:1] + X.sum(0), atol=1e-5)
    rows, total = pypto.Tensor([4096, 64], F32), pypto.Tensor([1, 64], F32)
    assert kernel(rows, total, True).latency_us < kernel(rows, total, False).latency_us / 3
