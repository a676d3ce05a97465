"""Typed tensor kernels, compiled for each target and interpreted."""

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.language as tl
from tensorsched.language import DYNAMIC, STATIC, Tensor

Rows, Whole = Tensor([DYNAMIC, STATIC], tl.float32), Tensor([], tl.float32)
RANDOM = np.random.default_rng(0)


def random(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


@pytest.fixture(params=["interpreter", "llvm", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def jit(request):
    """Makes a function of NumPy arrays, which gives back the last of them."""
    target = "llvm" if request.param == "interpreter" else request.param
    if not ts.testing.device_enabled(target):
        pytest.skip(f"There is no {target} device.")

    def decorate(function):
        def call(*arguments):
            moved = [ts.nd.array(x, ts.device(target)) if isinstance(x, np.ndarray) else x for x in arguments]
            call.module = call.kernel(*moved)
            return moved[-1].numpy()

        call.kernel = ts.jit(function, interpret=request.param == "interpreter")
        call.is_compiled = request.param != "interpreter"
        return call

    return decorate


def close(got, wanted, tolerance=2e-5):
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_whole_tensors_of_any_static_size(jit):
    @jit
    def layer(x: Whole, weight: Whole, bias: Whole, out: Whole):
        tl.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
        hidden = tl.relu(tl.matmul(x, weight, b_trans=True) + bias)
        out[:] = tl.softmax(tl.where(hidden > 1, tl.log(hidden), hidden * 0.5), -1) - hidden.mean(1, True)

    x, weight, bias = random(13, 37), random(21, 37), random(21)
    hidden = np.maximum(x @ weight.T + bias, 0)
    wanted = (
        softmax(np.where(hidden > 1, np.log(np.maximum(hidden, 1)), hidden / 2)) - hidden.mean(1)[:, None]
    )
    close(layer(x, weight, bias, random(13, 21)), wanted)


def test_one_hot_and_narrow_products(jit):
    @jit
    def pick(index: Tensor([], tl.int32), table: Tensor([], tl.float16), out: Tensor([], tl.float16)):
        out[:] = tl.matmul(tl.one_hot(index, 5).to(tl.float16), table, out_dtype=tl.float16)

    index, table = np.array([[4, 0, 2], [1, 1, 3]], "int32"), random(5, 7, dtype="float16")
    assert (pick(index, table, random(2, 3, 7, dtype="float16")) == table[index]).all()


def test_reductions_and_shapes(jit):
    @jit
    def summary(x: Whole, out: Whole):
        out[0] = tl.amax(x, 0) - tl.amin(x, 0)
        out[1, :] = tl.argmax(x.T, 1) + tl.arange(6)
        out[2:] = tl.concat([tl.reshape(x[1:3], [2, -1]), tl.sum(x)[None, None] + tl.zeros([1, 6])], 0)

    x = random(5, 6)
    close(summary(x, random(5, 6)), [np.ptp(x, 0), x.argmax(0) + np.arange(6), *x[1:3], [x.sum()] * 6])


def test_three_dynamic_sizes_compile_once(jit):
    @jit
    def rows(x: Rows, out: Rows):
        tl.set_vec_tile_shapes(16, 16)
        for start in tl.loop(0, x.shape[0], 16):
            tl.assemble(tl.softmax(tl.view(x, [16, x.shape[1]], [start, 0]), 1), [start, 0], out)

    for count in (1, 48, 37, 0):
        close(rows(x := random(count, 10), random(count, 10)), softmax(x))
    assert len(rows.kernel.tensor_kernel.compiled) == rows.is_compiled
    close(rows(x := random(3, 7), random(3, 7)), softmax(x))
    assert len(rows.kernel.tensor_kernel.compiled) == 2 * rows.is_compiled


def test_padding_reaches_no_result(jit):
    @jit
    def totals(x: Rows, out: Whole):
        total, peak = tl.zeros([4]), tl.full([4], -np.inf)
        gram = Tensor([4, 4], tl.float32)
        for index in tl.loop(tl.cdiv(x.shape[0], 8)):
            piece = tl.exp(x[index * 8 : index * 8 + 8]) - 5
            total += tl.sum(piece, 0)
            peak[:] = tl.maximum(peak, tl.amax(piece, 0))
            gram += piece.T @ piece
        out[0], out[1], out[2:] = total, peak, gram

    y = np.exp(x := -abs(random(19, 4)) - 1) - 5
    close(totals(x, random(6, 4)), [y.sum(0), y.max(0), *y.T @ y], 1e-4)


def test_accesses_stay_in_bounds(jit):
    @jit
    def shifted(x: Rows, count: tl.int32, out: Rows):
        tl.assemble(tl.view(x, [6, 3], [-2, 1], valid_shape=[count, 3]) + 1, [-1, 0], out)

    x, out = random(3, 3), random(9, 3)
    for count in (6, 3, 0):
        wanted = out.copy()
        wanted[: max(min(count, 5) - 1, 0), :2] = np.pad(x, ((1, 0), (0, 0)))[: max(count - 1, 0), 1:] + 1
        close(shifted(x, count, out), wanted)
    close(shifted(x, 6, out[:2])[:, :2], [[1, 1], x[0, 1:] + 1])


def test_a_dynamic_batch_of_products(jit):
    @jit
    def attend(q: Tensor([DYNAMIC, ...], tl.float32), keys: Whole, out: Rows):
        flat = tl.reshape(q, [q.shape[0] * 6, 8], inplace=True)
        for index in tl.loop(q.shape[0]):
            scores = tl.matmul(tl.view(flat, [6, 8], [index * 6, 0]), keys, b_trans=True)
            tl.assemble(tl.softmax(scores) @ keys, [index * 6, 0], out)

    keys = random(5, 8)
    for batch in (3, 1):
        close(
            attend(q := random(batch, 6, 8), keys, random(batch * 6, 8)),
            softmax(q.reshape(-1, 8) @ keys.T) @ keys,
        )


def test_nested_loops_with_a_private_accumulator(jit):
    @jit
    def row_sums(x: Tensor([DYNAMIC, DYNAMIC], tl.float32), out: Tensor([DYNAMIC], tl.float32)):
        for row in tl.loop(0, x.shape[0], 4):
            total = tl.zeros([4])
            for column in tl.loop(0, x.shape[1], 8):
                total += tl.sum(tl.view(x, [4, 8], [row, column]), 1)
            tl.assemble(total, [row], out)

    close(row_sums(x := random(10, 21), random(10)), x.sum(1))


def test_dependent_iterations_keep_their_order(jit):
    @jit
    def running(x: Rows):
        for row in tl.loop(1, x.shape[0]):
            x[row] = x[row] + x[row - 1]

    close(running(x := random(9, 5)), x.cumsum(0))


def test_a_value_is_that_of_the_moment_it_was_read(jit):
    @jit
    def swap(x: Whole):
        top, bottom = x[:2] * 2, x[2:] * 3
        x[:2] = bottom
        x[2:] = top
        x[3][:2] = 7

    wanted = np.concatenate([(x := random(4, 3))[2:] * 3, x[:2] * 2])
    wanted[3, :2] = 7
    close(swap(x), wanted)


@pytest.mark.parametrize("step,is_parallel", [(64, True), (65, True), (63, False)])
def test_only_independent_iterations_run_in_parallel(step, is_parallel):
    @ts.jit(target="llvm -num-cores=4")
    def kernel(x: Tensor([DYNAMIC], tl.float32)):
        for start in tl.loop(0, x.shape[0], step):
            tl.assemble(tl.exp(tl.view(x, [64], [start])), [start], x)

    wanted = (x := random(200) / 9).copy()
    for start in range(0, 200, step):
        wanted[start : start + 64] = np.exp(wanted[start : start + 64])
    assert ("kernel_task" in kernel(x).get_source()) == is_parallel
    close(x, wanted)


def test_constants_specialise_and_printing_shows_values(capsys):
    def scale(x: Whole, factor, out: Whole):
        print(x * factor)
        out[:] = x * factor

    x, out, kernel = np.ones(2, "float32"), np.zeros(2, "float32"), ts.jit(scale)
    for factor in (2, 3.5):
        kernel(x, factor, out=out)
        assert (out == factor).all()
    ts.jit(interpret=True)(scale)(x, 4, out)
    assert capsys.readouterr().out.endswith("[4. 4.]\n")


def _carried(x, out):
    total = tl.zeros([3])
    for row in tl.loop(x.shape[0]):
        total = total + x[row]


def _counted(x, out):
    offset = 0
    for _ in tl.loop(x.shape[0]):
        offset += 3


def _escaped(x, out):
    for row in tl.loop(x.shape[0]):
        last = x[row]
    out[0] = last


def _left(x, out):
    for _ in tl.loop(x.shape[0]):
        break


@pytest.mark.parametrize(
    "body,message",
    [
        (lambda x, out: tl.exp(x), "Dynamic shape tensors are not allowed .* x has a DYNAMIC .* tl.view"),
        (lambda x, out: out.__setitem__(slice(None), 1), "Dynamic shape tensors are not allowed"),
        (lambda x, out: tl.reshape(x, [x.shape[0] * 3]), "requires integer shape .* Pass inplace=True"),
        (lambda x, out: tl.reshape(x[:2], [6], inplace=True), "derived from dynamic view. Leave out inplace"),
        (lambda x, out: tl.reshape(x, [5], inplace=True), "may not hold the same number"),
        (lambda x, out: tl.view(x, [x.shape[0], 3], [0, 0]), "shape of constants, .* valid_shape"),
        (lambda x, out: tl.view(x, [2, 3], [0]), "offsets of a view must be a list of 2 integers"),
        (lambda x, out: range(x.shape[0]), "known only at the call, .* Use tl.loop"),
        (lambda x, out: tl.load(x), "tl.load works on the tiles of a kernel with a grid"),
        (lambda x, out: x[:2] @ x[:2], r"cannot multiply the shapes \[2, 3\] and \[2, 3\]"),
        (lambda x, out: x[0, 3], "index 3 is outside an axis of extent 3"),
        (lambda x, out: tl.set_vec_tile_shapes(0), "positive integers"),
        (lambda x, out: x[:2], "returns a value"),
        (_carried, r"`total` is given a new value .* `total\[:\] = ...`"),
        (_counted, "`offset` is given a new value"),
        (_escaped, "made in a tl.loop is used after that loop"),
        (_left, "left early"),
    ],
)
def test_refusals(body, message):
    @ts.jit
    def kernel(x: Rows, out: Rows):
        return body(x, out)

    with pytest.raises(ts.TVMError, match=message):
        kernel(random(4, 3), random(4, 3))


@pytest.mark.parametrize(
    "argument,message",
    [
        (random(4, 2, 1), r"x must have shape \[DYNAMIC, 3, ...\], but has shape \[4, 2, 1\]"),
        (random(4), "x must have shape"),
        (random(4, 3, dtype="float64"), "x must have dtype float32, but has float64"),
        ([1.0], "must be an array"),
    ],
)
def test_arguments_are_checked_even_after_a_good_call(argument, message):
    @ts.jit
    def kernel(x: Tensor([DYNAMIC, 3, ...], tl.float32)):
        x[0] = 1

    kernel(random(2, 3))
    with pytest.raises(ts.TVMError, match=message):
        kernel(argument)
    with pytest.raises(ts.TVMError, match="has no grid"):
        kernel[(1,)]


def test_slices_past_the_end_and_numpy_indices(jit):
    @jit
    def last_row(x: Whole, out: Whole):
        assert x[10:].shape == [0, 3]
        out[:] = x[np.int64(-1)]

    x = random(4, 3)
    np.testing.assert_array_equal(last_row(x, random(3)), x[-1])
