import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te, topi

X = np.arange(24, dtype="float32").reshape(2, 3, 1, 4)


@pytest.mark.parametrize("symbolic", [(), (0, 3)])
@pytest.mark.parametrize(
    "name,arguments",
    [
        ("reshape", [(3, -1)]),
        ("transpose", []),
        ("transpose", [(1, -1, 0, 2)]),
        ("expand_dims", [-1]),
        ("squeeze", []),
        ("squeeze", [-2]),
        ("flip", [3]),
        ("repeat", [3, 1]),
        ("tile", [(2, 3)]),
        ("tile", [(2, 2, 1, 1, 1)]),
        ("split", [3, 1]),
        ("split", [[1, 2], 1]),
    ],
)
def test_namesakes_of_numpy(agrees, name, arguments, symbolic):
    agrees(lambda a: getattr(topi, name)(a, *arguments), [X], getattr(np, name)(X, *arguments), symbolic)


@pytest.mark.parametrize("symbolic", [(), (0, 1)])
def test_joining(agrees, floats, symbolic):
    arrays = [floats(2, n) for n in (3, 0, 1, 4, 3)]
    agrees(lambda *a: topi.concatenate(a, -1), arrays, np.concatenate(arrays, -1), symbolic, "everywhere")
    agrees(lambda *a: topi.stack(a, 1), arrays[::4], np.stack(arrays[::4], 1), symbolic)


def test_several_new_axes_and_empty_tensors(agrees):
    agrees(lambda a: topi.expand_dims(a, 1, 2), [X], X[:, None, None])
    agrees(
        lambda a: [topi.reshape(a, (0, 5)), topi.tile(a, 2)],
        [X[..., :0]],
        [X[:0, 0, 0, :1].reshape(0, 5), X[..., :0]],
    )


@pytest.mark.parametrize("symbolic", [(), (0, 1)])
@pytest.mark.parametrize(
    "arguments,expected",
    [
        (([1, -1], [2**63 - 1, -9], [2, -3], None, "end"), np.s_[1::2, ::-3]),
        (([-3], [-1], None, [1], "end"), np.s_[:, -3:-1]),
        (([4, None], [1, 2], [1], None, "end"), np.s_[4:1, :2]),
        (([1, -4], [-1, 3], None, None, "size"), np.s_[1:, 3:6]),
    ],
)
def test_strided_slice(agrees, floats, arguments, expected, symbolic):
    x = floats(5, 7)
    agrees(lambda a: topi.strided_slice(a, *arguments), [x], x[expected], symbolic)
    begin, end, strides, axes, mode = arguments
    np.testing.assert_array_equal(
        topi.testing.strided_slice_python(x, begin, end, strides, mode, axes), x[expected]
    )


@pytest.mark.parametrize("axis,mode", [(None, "clip"), (1, "clip"), (-1, "wrap")])
def test_take(agrees, axis, mode):
    indices = np.int32([[-5, 1], [2, 30]])
    agrees(lambda a, i: topi.take(a, i, axis, mode=mode), [X, indices], np.take(X, indices, axis, mode=mode))


def test_take_in_batches_and_gather(agrees):
    indices = np.int64([[3, 0], [1, 1]])
    expected = np.stack([np.take(x, i, -1) for x, i in zip(X, indices, strict=True)])
    agrees(lambda a, i: topi.take(a, i, 3, 1, "fast"), [X, indices], expected)
    table = X[0, :, 0]
    expected = np.take_along_axis(table[:2], indices, 1)
    agrees(lambda a, i: topi.gather(a, 1, i), [table, indices], expected, build="everywhere")
    np.testing.assert_array_equal(topi.testing.gather_python(table, 1, indices), expected)


@pytest.mark.parametrize(
    "misuse,message",
    [
        (lambda a, b: topi.add(a, b), r"Cannot broadcast A \[2, 3\] and B \[4\]"),
        (lambda a, b: topi.broadcast_to(a, (2, 4)), r"broadcasts to \(2, 4\), but A has the shape \[2, 3\]"),
        (lambda a, b: topi.elemwise_sum([a, b]), "tensors of one shape"),
        (lambda a, b: topi.reshape(a, (4, -1)), "as many elements"),
        (lambda a, b: topi.transpose(a, (0, 0)), "same axis twice"),
        (lambda a, b: topi.transpose(a, (0,)), "one axis for each"),
        (lambda a, b: topi.sum(a, 2), "axis 2, but there are only 2 axes"),
        (lambda a, b: topi.argmax(te.placeholder((0,))), "at least one element"),
        (lambda a, b: topi.squeeze(a, 0), "an extent of 1"),
        (lambda a, b: topi.concatenate([a, b]), "differ only on axis 0"),
        (lambda a, b: topi.stack([]), "it is given none"),
        (lambda a, b: topi.split(b, 3), "divides into 3 parts"),
        (lambda a, b: topi.split(b, [3, 1]), "to rise"),
        (lambda a, b: topi.strided_slice(b, [0], [1], [0]), "stride of 0"),
        (lambda a, b: topi.strided_slice(a, b, b), "cannot depend on a tensor"),
        (lambda a, b: topi.take(a, b, mode="raise"), "one of clip, wrap, fast"),
        (lambda a, b: topi.gather(a, 0, b), "the data's rank"),
        (lambda a, b: topi.arange(0, 4, 0), "not zero"),
        (lambda a, b: topi.matmul(a, a), "equal extents"),
        (lambda a, b: topi.einsum("ij,jk", a), "Cannot read"),
        (lambda a, b: topi.einsum("ij->k", a), "from an input"),
        (lambda a, b: topi.nn.dense(a, a, b), "one bias for each column"),
        (lambda a, b: topi.nn.prelu(a, b), "one slope"),
        (lambda a, b: topi.nn.pad(a, [1]), "an axis for each of the widths"),
        (lambda a, b: topi.nn.conv2d(a, a, 1, 0, 1), "a letter for each axis"),
        (lambda a, b: topi.nn.pool1d(a, 4, 1, 1, 0, "max", layout="CW"), "room to fit"),
        (lambda a, b: topi.nn.pool1d(a, 2, 0, 1, 0, "max", layout="CW"), "stride must be a positive"),
        (lambda a, b: topi.nn.pool1d(a, 2, 1, 1, "FULL", "max", layout="CW"), "'VALID' or 'SAME'"),
        (lambda a, b: topi.nn.pool1d(a, 2, 1, 1, 0, "min", layout="CW"), "one of max, avg"),
    ],
)
def test_misuse_is_refused_at_the_users_line(misuse, message):
    with pytest.raises(ts.TVMError, match=message) as refusal:
        misuse(te.placeholder((2, 3), name="A"), te.placeholder((4,), name="B"))
    assert __file__ in str(refusal.value)
