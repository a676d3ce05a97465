import numpy as np
import pytest
import torch
from torch.nn import functional

import tensorsched as ts
from tensorsched import te, tir, topi
from tensorsched.te.dependencies import producers_first
from tensorsched.testing import reference

RANDOM = np.random.default_rng(0)


def tensor(*shape):
    return te.placeholder(shape, "float64")


def axis(extent):
    return te.reduce_axis((0, extent))


def sample(each, low=-1):
    return RANDOM.uniform(low, 1, [int(extent) for extent in each.shape])


def work(tensors):
    """The steps of the largest stage that leads to `tensors`."""
    ops = [op for op in producers_first(each.op for each in tensors) if isinstance(op, te.ComputeOp)]
    return max(np.prod([int(each.dom.extent) for each in op.axis + op.reduce_axis]) for op in ops)


def agrees(output, inputs, twin=None, arrays=None, fixed=None):
    """Compare with PyTorch's `twin`, or else with finite differences. Returns the gradients."""
    head, fixed = tensor(*output.shape), fixed or {}
    arrays, weights = arrays or list(map(sample, inputs)), sample(head)
    gradients = te.gradient(output, inputs, head)
    got = reference([*inputs, *fixed, head, *gradients], *arrays, *fixed.values(), weights)
    if twin:
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        for mine, theirs in zip(
            got, torch.autograd.grad(twin(*leaves), leaves, torch.tensor(weights)), strict=True
        ):
            np.testing.assert_allclose(mine, theirs.numpy(), rtol=1e-9, atol=1e-12)
    else:

        def loss(*values):
            return (reference([*inputs, *fixed, output], *values, *fixed.values())[0] * weights).sum()

        ts.testing.check_numerical_grads(loss, arrays, got, delta=1e-6, atol=1e-7, rtol=1e-6)
    return gradients


UNARY = "exp exp2 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan sinh cosh tanh asin acos atan"


@pytest.mark.parametrize("name", [*UNARY.split(), "asinh", "acosh", "atanh", "abs", "floor"])
def test_functions_of_one_value(name):
    A, shift = tensor(7), {"acosh": 1, "abs": -0.5}.get(name, 0)
    B = te.compute((7,), lambda i: getattr(te, name)(A[i]))
    agrees(B, [A], getattr(torch, name), [sample(A, 0.1) + shift])


@pytest.mark.parametrize(
    "mine,theirs",
    [
        *(
            (getattr(te, name), getattr(torch, name))
            for name in ("subtract", "div", "atan2", "hypot", "fmod")
        ),
        (te.max, torch.maximum),
        (te.min, torch.minimum),
        (lambda a, b: te.power(a * a, b), lambda a, b: (a * a) ** b),
        (te.copysign, torch.copysign),
    ],
)
def test_functions_of_two_values_under_broadcasting(mine, theirs):
    A, B = tensor(3, 1, 4), tensor(5, 1)
    agrees(te.compute((3, 5, 4), lambda i, j, k: mine(A[i, 0, k], B[j, 0])), [A, B], theirs)


def test_matmul_costs_what_the_forward_pass_does():
    A, B, k = tensor(4, 6), tensor(6, 5), axis(6)
    C = te.compute((4, 5), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))
    assert work(agrees(C, [A, B], torch.matmul)) == work([C])


@pytest.mark.parametrize("stride,padding,dilation", [(1, 0, 1), (1, 1, 1), (2, 1, 1), (3, 2, 2), (2, 0, 2)])
def test_convolution(stride, padding, dilation):
    X, W, c, p, q = tensor(2, 3, 12, 12), tensor(4, 3, 3, 3), axis(3), axis(3), axis(3)
    size = (12 + 2 * padding - 2 * dilation - 1) // stride + 1

    def element(n, o, i, j):
        y, x = i * stride + p * dilation - padding, j * stride + q * dilation - padding
        pixel = te.if_then_else(te.all(y >= 0, y < 12, x >= 0, x < 12), X[n, c, y, x], 0)
        return te.sum(pixel * W[o, c, p, q], axis=[c, p, q])

    Y = te.compute((2, 4, size, size), element)
    gradients = agrees(Y, [X, W], lambda x, w: functional.conv2d(x, w, None, stride, padding, dilation))
    assert work(gradients) <= 2 * 3 * 12 * 12 * 4 * 3 * 3


@pytest.mark.parametrize("window,stride", [(2, 2), (3, 2), (2, 3)])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling(kind, window, stride):
    X, p, q, size = tensor(2, 9, 9), axis(window), axis(window), (9 - window) // stride + 1
    pool, scale = (te.max, 1) if kind == "max" else (te.sum, window**2)
    Y = te.compute(
        (2, size, size), lambda c, i, j: pool(X[c, i * stride + p, j * stride + q] / scale, [p, q])
    )
    gradients = agrees(Y, [X], lambda x: getattr(functional, f"{kind}_pool2d")(x, window, stride))
    assert work(gradients) <= 2 * 9 * 9 * 4


def softmax(X):
    k, r = axis(X.shape[1]), axis(X.shape[1])
    peak = te.compute(X.shape[:1], lambda i: te.max(X[i, k], axis=k))
    E = te.compute(X.shape, lambda i, j: te.exp(X[i, j] - peak[i]))
    total = te.compute(X.shape[:1], lambda i: te.sum(E[i, r], axis=r))
    return te.compute(X.shape, lambda i, j: E[i, j] / total[i])


def test_softmax():
    X = tensor(3, 7)
    assert work(agrees(softmax(X), [X], lambda x: x.softmax(1))) == 3 * 7


def test_tied_minima_share_one_gradient():
    X, k = tensor(2, 3), axis(3)
    least = te.compute((2,), lambda i: te.min(X[i, k], axis=k))
    agrees(least, [X], lambda x: x.min(1).values, [np.float64([[2, 1, 1], [0, 0, 0]])])


def test_product_with_zeros():
    X, k = tensor(3, 3), axis(3)
    product = te.comm_reducer(te.multiply, lambda dtype: te.const(1, dtype))
    Y = te.compute((3,), lambda i: product(X[i, k], axis=k))
    agrees(Y, [X], lambda x: x.prod(1), [np.float64([[2, 3, 4], [2, 0, 4], [0, 0, 4]])])


def test_take_with_repeats():
    X, P, picks = tensor(5, 3), te.placeholder((6,), "int32"), np.int32([4, 0, 4, 2, 2, 4])
    agrees(te.compute((6, 3), lambda i, j: X[P[i], j]), [X], lambda x: x[picks.tolist()], fixed={P: picks})


REARRANGEMENTS = {
    "transpose": ((6, 4), lambda X, i, j: X[j, i]),
    "reshape": ((3, 8), lambda X, i, j: X[(i * 8 + j) // 6, (i * 8 + j) % 6]),
    "flip and stride": ((4, 3), lambda X, i, j: X[3 - i, 2 * j + 1]),
    "repeat and tile": ((8, 9), lambda X, i, j: X[i // 2, j % 6]),
    "diagonal": ((4, 2), lambda X, i, j: X[i, i + j] * X[0, 0]),
    "clamp": ((6, 6), lambda X, i, j: X[te.min(te.max(i - 1, 0), 3), j]),
    "product of axes": ((3, 3), lambda X, i, j: X[i, i * j]),
    "concatenate": ((8, 6), lambda X, i, j: te.if_then_else(i < 4, X[i, j], te.exp(X[i - 4, j]))),
    "guarded root": ((4, 6), lambda X, i, j: te.if_then_else(X[i, j] > 0, te.sqrt(X[i, j]), 0)),
    "triangle": ((4, 6), lambda X, i, j: te.sum(X[(k := axis(i + 1)), j] * X[i, j], axis=k)),
    "where and init": (
        (4, 2),
        lambda X, i, j: te.max(X[i, (k := axis(6))], k, where=k % 2 == j, init=X[0, j]),
    ),
    "own reducer": ((4, 1), lambda X, i, j: te.comm_reducer(te.hypot, lambda _: 0)(X[i, (k := axis(6))], k)),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_against_finite_differences(name):
    X, (shape, element) = tensor(4, 6), REARRANGEMENTS[name]
    agrees(te.compute(shape, lambda i, j: element(X, i, j)), [X])


def test_the_value_of_an_argmax():
    X, k = tensor(3, 5), axis(5)
    argmax = te.comm_reducer(
        lambda x, y: tuple(tir.Select(x[1] >= y[1], a, b) for a, b in zip(x, y, strict=True)),
        lambda _, dtype: (-1, te.min_value(dtype)),
    )
    agrees(te.compute((3,), lambda i: argmax((k, X[i, k]), axis=k))[1], [X], lambda x: x.amax(1))


def test_jacobians_and_second_derivatives_of_symbolic_size():
    X, unused = tensor(te.var("n")), tensor(2)
    k, x = axis(X.shape[0]), np.float64([1, 2, 3])
    first, nothing = te.gradient(te.compute((), lambda: te.sum(X[k] * X[k] * X[k], axis=k)), [X, unused])
    got = reference([X, first, *te.gradient(first, X), nothing], x)
    for mine, expected in zip(got, [3 * x * x, np.diag(6 * x), [0, 0]], strict=True):
        np.testing.assert_array_equal(mine, expected)


def test_gradients_compile():
    X, head = tensor(3, 7), tensor(3, 7)
    (gradient,) = te.gradient(softmax(X), X, head)
    ts.testing.check(te.create_schedule(gradient.op), [X, head, gradient])


def test_several_outputs_of_which_one_feeds_the_other():
    X, first, second = tensor(3), tensor(3), tensor(3)
    square = X * X
    (gradient,) = te.gradient([square, square * X], X, [first, second])
    x, a, b = map(sample, (X, first, second))
    np.testing.assert_allclose(reference([X, first, second, gradient], x, a, b)[0], 2 * x * a + 3 * x * x * b)


def largest_allocation(args, target):
    sizes = [0]
    note = lambda node: sizes.append(node.constant_bytes) if isinstance(node, tir.Allocate) else None
    tir.stmt_functor.post_order_visit(ts.lower(ts.autoschedule(args, target), args)["main"].body, note)
    return max(sizes)


def gaussian_sum(n, m, dtype="float64"):
    X, Y, W = (te.placeholder(shape, dtype) for shape in ((n, 3), (m, 3), (m,)))
    d, k = axis(3), axis(m)
    D = te.compute((n, m), lambda i, j: te.sum((X[i, d] - Y[j, d]) * (X[i, d] - Y[j, d]), d))
    return te.compute(n, lambda i: te.sum(te.exp(-D[i, k]) * W[k], k)), [X, Y, W]


def test_gradients_that_repeat_a_broadcast():
    agrees(*gaussian_sum(40, 50), lambda x, y, w: (-((x[:, None] - y) ** 2).sum(2)).exp() @ w)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_a_broadcast_is_not_stored(target):
    (output, inputs), head = gaussian_sum(4096, 4096, "float32"), te.placeholder(4096)
    assert largest_allocation([*inputs, head, *te.gradient(output, inputs, head)], target) < 4096 * 4096


def test_a_costly_stage_stays_shared():
    A, B, k = tensor(512, 40), tensor(40, 512), axis(40)
    C = te.compute((512, 512), lambda i, j: te.sum(A[i, k] * B[k, j], k), "C")
    gradients = te.gradient(C * C, [A, B], tensor(512, 512))
    assert [op for op in producers_first(each.op for each in gradients) if op.name == "C"] == [C.op]


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradient_of_a_padded_window_is_a_padded_window(stride):
    X, W, k = tensor(2, 15), tensor(5), axis(5)
    P = topi.nn.pad(X, (0, 2))
    Y = te.compute((2, 14 // stride + 1), lambda b, i: te.sum(P[b, i * stride + k] * W[k], k))
    twin = lambda x, w: functional.conv1d(x[:, None], w[None, None], None, stride, 2)[:, 0]
    gradient, _ = agrees(Y, [X, W], twin)
    assert gradient.op.reduce_axis and "if_then_else" not in str(gradient.op.body)


def test_a_mask_that_no_padding_stands_for_stays():
    X, W, k = tensor(12), tensor(3), axis(3)
    agrees(te.compute(10, lambda i: te.sum(X[i + k] * W[k], k, where=(i + k) % 3 != k)), [X, W])
    agrees(te.compute(8, lambda i: te.sum(X[i + k] * X[i + 1] * W[k], k, where=i > 1)), [X, W])
    agrees(te.compute(10, lambda i: te.sum(X[i + k] * (X[i] <= 0).astype(X.dtype), k)), [X])


def test_narrow_floats_are_summed_in_float32():
    X, head = te.placeholder(1, "float16"), te.placeholder(4096, "float16")
    args = [head, *te.gradient(te.compute(4096, lambda i: X[0]), X, head)]
    ts.build(te.create_schedule(args[1].op), args)(np.ones(4096, "float16"), total := np.empty(1, "float16"))
    assert total == 4096


def test_refusals():
    X, k = tensor(4), axis(4)
    horner = te.comm_reducer(lambda x, y: x * 2 + y, lambda _: 0, name="horner")
    for arguments, message in [
        ((X * X, X, tensor(3)), "must end with the shape"),
        (([X * X, X * 2], X, X), "one head for each output"),
        (([X * X, X * 2], X, [tensor(2, 4), X]), r"and begin with \[2\]"),
        ((X * X, te.placeholder((4,), "int32")), "needs float tensors"),
        ((te.compute((), lambda: horner(X[k], axis=k)), X), "horner depends on the order"),
        ((te.compute((4,), lambda i: te.call_pure_extern("float64", "j0", X[i])), X), "no known derivative"),
    ]:
        with pytest.raises(ts.TVMError, match=message):
            te.gradient(*arguments)
