import numpy as np
import pytest

from tensorsched import topi


@pytest.mark.parametrize("axis,keepdims", [(None, False), (1, True), ((-1, 0), False), ((), False)])
def test_reductions(agrees, floats, axis, keepdims):
    for names, x in (("sum max min prod", floats(2, 3, 4)), ("all any", floats(2, 3, 4) > 1)):
        expected = [getattr(np, name)(x, axis, keepdims=keepdims) for name in names.split()]
        agrees(
            lambda a, names=names: [getattr(topi, n)(a, axis, keepdims) for n in names.split()], [x], expected
        )


def test_symbolic_and_rank_zero(agrees, floats):
    x = floats(3, 70)
    expected = [x.sum(1), np.int32(x.argmax())]
    agrees(lambda a: [topi.sum(a, 1), topi.argmax(a)], [x], expected, symbolic=(0, 1), build="everywhere")
    agrees(lambda a: [topi.max(a), topi.argmin(a)], [np.array(2, "int8")], [np.int8(2), np.int32(0)])


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_positions_of_ties_infinities_and_nans(agrees, name):
    inf, nan = np.inf, np.nan
    x = np.float32([[1, 3, 3, 1], [inf] * 4, [-inf] * 4, [0, nan, inf, nan], [nan, -inf, 2, 2]])
    ours, numpys = getattr(topi, name), getattr(np, name)
    expected = [np.int32(numpys(x, 1)), np.int32(3 - numpys(x[:, ::-1], 1, keepdims=True))]
    agrees(lambda a: [ours(a, 1), ours(a, -1, True, select_last_index=True)], [x], expected)
    extremes = np.uint8([[0, 0], [255, 255]])
    agrees(lambda a: ours(a, 1), [extremes], np.int32([0, 0]))


def test_matmul(agrees, floats):
    a, b = floats(3, 4), floats(4, 5)
    agrees(topi.matmul, [a, b], a @ b, symbolic=(0, 1), build="everywhere")
    agrees(lambda x, y: topi.matmul(x, y, True, True), [a.T.copy(), b.T.copy()], a @ b)


@pytest.mark.parametrize("axes", [0, 2, ((2, 1), (1, 0)), (-1, 1)])
def test_tensordot(agrees, floats, axes):
    a, b = floats(2, 3, 4), floats(3, 4, 5)
    agrees(lambda x, y: topi.tensordot(x, y, axes), [a, b], np.tensordot(a, b, axes))


@pytest.mark.parametrize(
    "subscripts,shapes",
    [
        ("ii", [(3, 3)]),
        ("ii->i", [(3, 3)]),
        ("ba", [(2, 3)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...->...", [(2, 3, 4)]),
        ("ij,ij->i", [(1, 4), (2, 4)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
    ],
)
def test_einsum(agrees, floats, subscripts, shapes):
    arrays = [floats(*shape) for shape in shapes]
    agrees(lambda *inputs: topi.einsum(subscripts, *inputs), arrays, np.einsum(subscripts, *arrays))
