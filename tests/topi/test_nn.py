"""PyTorch is the judge, of the operators and of their NumPy references."""

import numpy as np
import pytest

from tensorsched import topi
from tensorsched.topi import nn


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")

    def call(name, *arguments, **options):
        tensors = [module.tensor(each) if isinstance(each, np.ndarray) else each for each in arguments]
        return getattr(module.nn.functional, name)(*tensors, **options).numpy()

    return call


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=5e-6, strict=True)


def test_activations(agrees, floats, torch):
    x, slope = floats(2, 3, 4), floats(3)
    expected = [torch("relu", x), torch("leaky_relu", x, 0.1), torch("prelu", x, slope)]
    agrees(lambda a, b: [nn.relu(a), nn.leaky_relu(a, 0.1), nn.prelu(a, b)], [x, slope], expected)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(agrees, floats, torch, name, axis):
    x = floats(3, 70) + 500
    expected = torch(name, x, axis)
    agrees(lambda a: getattr(nn, name)(a, axis), [x], expected, symbolic=[0], build=not axis or "everywhere")
    close(getattr(topi.testing, f"{name}_python")(x, axis), expected)


def test_pad_dilate_and_flatten(agrees, floats):
    x = floats(2, 3)
    expected = [np.pad(x, [(1, 0), (0, 2)], constant_values=7), np.pad(x, [(1, 1), (2, 2)])]
    agrees(lambda a: [nn.pad(a, (1, 0), (0, 2), 7), nn.pad(a, (1, 2))], [x], expected, symbolic=(0, 1))
    expected = np.float32([[x[0, 0], 9, x[0, 1], 9, x[0, 2]], [x[1, 0], 9, x[1, 1], 9, x[1, 2]]])
    agrees(lambda a: nn.dilate(a, (1, 2), 9), [x], expected, symbolic=(0, 1))
    close(topi.testing.dilate_python(x, (1, 2), 9), expected)
    agrees(nn.flatten, [x.reshape(1, 2, 3)], x.reshape(1, 6))


def test_matrix_products(agrees, floats):
    a, b, bias = floats(3, 4), floats(5, 4), floats(5)
    agrees(nn.dense, [a, b, bias], a @ b.T + bias, symbolic=[0])
    agrees(lambda x, y: nn.matmul(x, y, None, None, True, True), [a.T.copy(), b], a @ b.T)
    a, b = floats(2, 3, 4), floats(1, 5, 4)
    agrees(nn.batch_matmul, [a, b], a @ b.mT)
    full = np.full((2, 3), 100, "int8")
    agrees(lambda x, y: nn.dense(x, y, out_dtype="int32"), [full, full], np.full((2, 2), 30000, "int32"))


@pytest.mark.parametrize(
    "stride,padding,dilation,widths",
    [
        (1, 1, 1, (1, 1, 1, 1)),
        ((2, 1), (0, 1, 2, 3), 2, (1, 3, 0, 2)),
        (2, "SAME", 1, (1, 0, 1, 1)),
        (1, "VALID", (1, 2), (0, 0, 0, 0)),
    ],
)
def test_conv2d(agrees, floats, torch, stride, padding, dilation, widths):
    x, w = floats(2, 3, 7, 6), floats(4, 3, 3, 2) / 4
    expected = torch("conv2d", torch("pad", x, widths), w, stride=stride, dilation=dilation)
    agrees(
        lambda a, b: nn.conv2d(a, b, stride, padding, dilation),
        [x, w],
        expected,
        [0],
        padding != 1 or "everywhere",
    )
    spread = topi.testing.dilate_python(w, (1, 1, *np.broadcast_to(dilation, 2)))
    close(topi.testing.conv2d_nchw_python(x, spread, stride, padding), expected)


def test_conv2d_layouts(agrees, floats, torch):
    x, w = floats(2, 3, 5, 6), floats(4, 3, 3, 2) / 4
    expected = torch("conv2d", x, w, padding=1)
    agrees(lambda a, b: nn.conv2d_nchw(a, b, 1, 1, 1), [x, w], expected)
    for operator, order in ((nn.conv2d_nhwc, (0, 2, 3, 1)), (nn.conv2d_hwcn, (2, 3, 1, 0))):
        arrays = [x.transpose(order).copy(), w.transpose(2, 3, 1, 0).copy()]
        agrees(lambda a, b, operator=operator: operator(a, b, 1, 1, 1), arrays, expected.transpose(order))
    w = floats(3, 2, 3, 3)
    expected = torch("conv2d", x, w.reshape(6, 1, 3, 3), groups=3)
    agrees(lambda a, b: nn.depthwise_conv2d_nchw(a, b, 1, 0, 1), [x, w], expected)
    close(topi.testing.conv2d_nchw_python(x, w.reshape(6, 1, 3, 3), 1, 0, groups=3), expected)


@pytest.mark.parametrize("rank,ceil_mode", [(1, True), (2, False), (2, True), (3, False)])
@pytest.mark.parametrize("kind,counts_padding", [("max", True), ("avg", True), ("avg", False)])
def test_pooling(agrees, floats, torch, rank, ceil_mode, kind, counts_padding):
    x, ones = floats(1, 2, *(6, 8, 5)[:rank]), [1] * rank
    options = {"dilation": 2} if kind == "max" else {"count_include_pad": counts_padding}
    expected = torch(f"{kind}_pool{rank}d", x, 3, 2, 1, ceil_mode=ceil_mode, **options)
    window = [3] * rank, [2] * rank, [options.get("dilation", 1)] * rank
    pool = getattr(nn.pooling, f"pool{rank}d")
    agrees(
        lambda a: pool(a, *window, ones * 2, kind, ceil_mode, count_include_pad=counts_padding), [x], expected
    )
    close(topi.testing.poolnd_python(x, *window, ones, ones, kind, counts_padding, ceil_mode), expected)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_pooling_with_uneven_padding_in_a_blocked_layout(agrees, floats, kind, dtype):
    x, window = (floats(1, 2, 5, 6, 2) * 9).astype(dtype), ((2, 3), (3, 2), (2, 1))
    expected = topi.testing.poolnd_python(x, *window, (0, 2), (3, 1), kind, False, True, dtype, "NCHW2c")
    agrees(lambda a: nn.pool2d(a, *window, (0, 2, 3, 1), kind, True, "NCHW2c", False), [x], expected, [2])


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_adaptive_and_global_pooling(agrees, floats, torch, kind):
    x = floats(1, 2, 7, 6)
    expected = [torch(f"adaptive_{kind}_pool2d", x, size) for size in ((3, 2), 1)]
    agrees(
        lambda a: [nn.adaptive_pool(a, (3, 2), kind), nn.global_pool(a, kind)],
        [x],
        expected,
        build="everywhere",
    )


def test_depth_and_space(agrees, floats, torch):
    x = floats(2, 8, 3, 2)
    by_depth = torch("pixel_shuffle", x, 2)
    by_cell = torch("pixel_shuffle", x[:, [0, 2, 4, 6, 1, 3, 5, 7]], 2)
    agrees(lambda a: [nn.depth_to_space(a, 2, mode="CRD"), nn.depth_to_space(a, 2)], [x], [by_depth, by_cell])
    last = (0, 2, 3, 1)
    agrees(lambda a: nn.space_to_depth(a, 2, "NHWC"), [by_cell.transpose(last).copy()], x.transpose(last))
    close(topi.testing.depth_to_space_python(x, 2, "CRD"), by_depth)
    close(topi.testing.depth_to_space_python(x, 2), by_cell)
    close(topi.testing.space_to_depth_python(by_cell, 2), x)
