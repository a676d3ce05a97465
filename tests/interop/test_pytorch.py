import concurrent.futures
import functools
import io
import pickle
import re
import runpy
import traceback
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close

import tensorsched as ts
from tensorsched import te, topi

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(*shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def agrees(mine, theirs, *inputs, **tolerance):
    """Compare the values of two functions, and their gradients for each input that asks for one."""
    got, wanted = mine(*inputs), theirs(*inputs)
    assert_close(got, wanted, **tolerance)
    varying, head = [each for each in inputs if each.requires_grad], torch.randn_like(wanted)
    assert_close(*(torch.autograd.grad(each, varying, head) for each in (got, wanted)), **tolerance)


@ts.torch_op
def distances(A, B):
    k = te.reduce_axis((0, A.shape[1]))
    return te.compute((A.shape[0], B.shape[0]), lambda i, j: te.sum(te.abs(A[i, k] - B[j, k]), k))


def distances_in_torch(a, b):
    return (a[:, None] - b).abs().sum(2)


@ts.torch_op
def scaled(X, factor=2, *, shift=0):
    return X * factor + shift


@ts.torch_op
def statistics(X):
    """Its first output feeds the second, and the third is an integer."""
    power = topi.exp(X)
    return power, topi.sum(power, 1), topi.argmax(X, 1)


def test_values_and_gradients(device):
    agrees(distances, distances_in_torch, *leaves((9, 5), (7, 5), device=device))


def test_opcheck(device):
    a, b = leaves((9, 5), (7, 5), device=device)
    for call in (distances.operator(a, b), statistics.operator(a)):
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_gradcheck_of_several_outputs(device):
    assert torch.autograd.gradcheck(statistics, leaves((3, 4), dtype=torch.float64, device=device))


def test_second_derivatives():
    product = ts.torch_op(lambda A, B: topi.tanh(A * B))
    assert torch.autograd.gradgradcheck(product, leaves((2, 3), (3,), dtype=torch.float64))


def test_only_the_gradients_that_are_needed():
    (a,), b = leaves((9, 5)), torch.randn(7, 5)
    agrees(distances, distances_in_torch, a, b)
    assert [each.name for each in distances.backward_tensors(a, b)[3:]] == ["A.grad"]


def test_an_input_that_has_no_derivative_may_stay_fixed():
    product = ts.torch_op(
        lambda A, B: te.compute(A.shape, lambda i: A[i] * te.call_pure_extern("float32", "cbrtf", B[i]))
    )
    a, b = leaves(4, 4)
    agrees(product, lambda a, b: a * b ** (1 / 3), a, b.detach().abs())
    with pytest.raises(ts.TVMError, match="no known derivative"):
        product(a, b).sum().backward()


def test_the_tensors_can_be_scheduled_by_hand():
    args = distances.tensors(torch.randn(9, 5), torch.randn(7, 5))
    assert [each.name for each in args[:2]] == ["A", "B"]
    ts.testing.check(te.create_schedule(args[2].op), args)


def test_constants():
    x = torch.arange(4, dtype=torch.int32)
    assert_close(scaled(x), x * 2)
    assert_close(scaled(x, 3), x * 3)
    assert_close(scaled(x, 3.0), x * 3.0)
    assert_close(scaled(shift=3, X=x), x * 2 + 3)
    assert_close(scaled(x, shift=x), x * 3)


def test_a_list_that_changes_is_another_constant():
    total, axes = ts.torch_op(lambda X, axes: topi.sum(X, axes)), [0]
    x, y = torch.randn(2, 3), torch.randn(3, 4)
    assert_close(total(x, axes), x.sum(0))
    axes[0] = 1
    assert_close(total(x, axes), x.sum(1))
    assert_close(total(y, [0]), y.sum(0))


def test_it_builds_once_for_each_shape_and_dtype():
    traces = []
    twice = ts.torch_op(lambda X: traces.append(X) or X * 2)
    inputs = [torch.ones(3), torch.ones(4), torch.ones(3, dtype=torch.int64)]
    for x in inputs:
        assert_close(twice(x), x * 2)
    traces.clear()
    for x in inputs:
        assert_close(twice(x + 1), x * 2 + 2)
    assert not traces


def test_strided_and_misaligned_inputs(device):
    (base,) = leaves(8 * 16 * 2, device=device)
    views = [
        lambda x: x[:128].view(16, 8).T,
        lambda x: x[1:129].view(8, 16),
        lambda x: x.view(8, 32)[:, ::2],
        lambda x: x[:16].expand(8, 16),
    ]
    for view in views:
        agrees(lambda x, view=view: scaled(view(x)), lambda x, view=view: view(x) * 2, base)
    scaled(base[:128].view(8, 16)).sum().backward()  # This head has strides of 0.
    assert base.grad.sum() == 256


def test_integer_indices(device):
    lookup = ts.torch_op(lambda T, rows: te.compute((rows.shape[0], 3), lambda i, j: T[rows[i], j]))
    rows = torch.tensor([4, 0, 4, 2], device=device)
    agrees(lookup, lambda table, rows: table[rows], *leaves((5, 3), device=device), rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats(dtype, device):
    agrees(scaled, lambda x: x * 2, *leaves(5, dtype=dtype, device=device))


def test_a_mask():
    masked = ts.torch_op(lambda X, keep: te.compute(X.shape, lambda i: te.if_then_else(keep[i], X[i], 0)))
    agrees(masked, torch.mul, *leaves(4), torch.tensor([True, False, True, False]))


@pytest.mark.parametrize("shapes", [((0, 5), (7, 5)), ((9, 0), (7, 0))])
def test_empty_tensors(shapes, device):
    agrees(distances, distances_in_torch, *leaves(*shapes, device=device))


def test_outputs_are_always_new_tensors():
    def outputs(X, unused):
        total = topi.sum(X)
        return X, total, total, total / 4

    x, unused = leaves(4, 2)
    got = ts.torch_op(outputs)(x, unused)
    assert_close(got, (x, x.sum(), x.sum(), x.mean()))
    assert len({each.data_ptr() for each in (x, *got)}) == 5
    sum(each.sum() for each in got).backward()
    assert_close((x.grad, unused.grad), (torch.full((4,), 3.25), torch.zeros(2)))
    assert_close(ts.torch_op(lambda X: [X])(x), (x,))


def test_functions_with_one_name():
    ops, x = [ts.torch_op(functools.partial(lambda n, X: X + n, n)) for n in (1, 2)], torch.zeros(3)
    assert [each(x)[0] for each in ops] == [1, 2]


def test_threads(device):
    square = ts.torch_op(lambda X: X * X)

    def work(number):
        x = torch.full((3 + number % 2,), float(number), requires_grad=True, device=device)
        return torch.autograd.grad(square(x).sum(), x)[0][0].item()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(32))) == [2 * number for number in range(32)]


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_on_a_gpu(device, mode):
    model = torch.compile(lambda a, b: distances(a * 2, b).cos(), fullgraph=True, mode=mode)
    for rows in (9, 9, 9, 10, 11):
        inputs = leaves((rows, 5), (7, 5), device=device)
        agrees(model, lambda a, b: distances_in_torch(a * 2, b).cos(), *inputs, atol=1e-4, rtol=1e-4)


def test_inductor_as_shapes_change():
    model = torch.compile(distances, fullgraph=True)
    for rows in (9, 10, 11):
        agrees(model, distances_in_torch, *leaves((rows, 5), (7, 5)))


def test_one_graph_serves_every_size():
    pairs = ts.torch_op(lambda X: te.compute((X.shape[0] - 1) // 2, lambda i: X[2 * i] * X[2 * i + 2]))
    model, counter = compiled(lambda x: pairs(x.sin()) + 1, dynamic=True)
    for size in (7, 10, 13):
        agrees(model, lambda x: x.sin()[:-2:2] * x.sin()[2::2] + 1, *leaves(size))
    assert counter.frame_count == 1


def test_a_function_that_compares_sizes_stays_general():
    @ts.torch_op
    def product(A, B):
        assert A.shape[0] == B.shape[0]
        return A * B

    model, counter = compiled(product)
    for size in (3, 4, 5):
        assert_close(model(x := torch.randn(size), x + 1), x * (x + 1))
    assert counter.frame_count == 2


@pytest.mark.parametrize("length", [lambda n: int(n) - 1, lambda n: 2 if n == 5 else n])
def test_a_function_that_needs_numbers_is_compiled_for_each_size(length):
    front = ts.torch_op(lambda X: te.compute(length(X.shape[0]), lambda i: X[i]))
    model, counter = compiled(lambda x: torch.ones(front(x).shape), dynamic=True)
    assert [len(model(torch.randn(size))) for size in (5, 6)] == [length(5), length(6)]
    assert counter.frame_count == 2


def test_constants_that_change_under_compile():
    (model, _), x = compiled(lambda x, a, b: scaled(x, a, shift=b)), torch.randn(3)
    for a, b in [(2, 0.5), (3, 1.5), (4, 2.5)]:
        assert_close(model(x, a, b), x * a + b)


def test_a_first_call_where_dynamo_gave_up():
    cube = ts.torch_op(lambda X: X * X * X)
    uncompiled = torch.compiler.disable(lambda x: cube(x), recursive=False)
    agrees(torch.compile(lambda x: uncompiled(x + 1), backend="eager"), lambda x: (x + 1) ** 3, *leaves(3))


def test_each_operator_has_its_own_limit_of_compilations():
    for n in range(torch._dynamo.config.recompile_limit + 1):
        shifted = ts.torch_op(functools.partial(lambda n, X: X + n, n))
        assert torch.compile(shifted, fullgraph=True, backend="eager")(torch.zeros(1)) == n


def test_a_module_that_holds_an_operator_is_saved_and_loaded():
    model, file = torch.nn.Module(), io.BytesIO()
    model.operator = scaled
    torch.save(model, file)
    file.seek(0)
    assert torch.load(file, weights_only=False).operator is scaled


def test_cloudpickle_sends_an_operator_that_has_run():
    cube, (x,) = ts.torch_op(lambda X: X * X * X), leaves(3)
    cube(x)
    copy = pickle.loads(cloudpickle.dumps(cube))
    agrees(compiled(copy)[0], lambda x: x**3, x)
    assert len(copy.backward_tensors(x)) == 3


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # PyTorch uses it for dual tensors.
def test_a_tangent_is_refused_and_not_lost():
    x = torch.ones(3)
    with forward_ad.dual_level():
        assert_close(scaled(x), x * 2)
        with pytest.raises(ts.TVMError, match="scaled has no forward-mode derivative"):
            scaled(forward_ad.make_dual(x, x))


def test_meta_tensors():
    assert distances(torch.empty(9, 5, device="meta"), torch.empty(7, 5, device="meta")).shape == (9, 7)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_cuda_graphs(device):
    a, b = leaves((64, 4096), (8, 4096), device=device)
    head, graph = torch.randn(64, 8, device=device), torch.cuda.CUDAGraph()
    step = lambda function: torch.autograd.grad(function(a, b), [a, b], head)
    with torch.cuda.stream(torch.cuda.Stream()):  # PyTorch asks for a warm-up on a side stream.
        torch.cuda.synchronize()
        step(distances)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        gradients = step(distances)
    a.detach().normal_()
    graph.replay()
    assert_close(gradients, step(distances_in_torch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_two_devices(device):
    with pytest.raises(ts.TVMError, match=f"one device, but A is on cpu and B on {device}"):
        distances(torch.ones(2, 3), torch.ones(2, 3, device=device))


def test_refusals():
    x, rows = torch.ones(2, 3), ts.torch_op(lambda X: [X] * int(X.shape[0]))
    rows(x)
    for call, message in [
        (lambda: distances(x, np.ones(3)), "B of distances holds a numpy.ndarray. Pass PyTorch tensors"),
        (lambda: scaled(x, [x]), "factor of scaled holds a torch.Tensor.*one to an argument"),
        (lambda: scaled(x, shift={}), "shift is a dict"),
        (lambda: scaled(1), "scaled is given no array"),
        (lambda: scaled(x.cfloat()), "X of scaled is complex64"),
        (lambda: scaled(torch.nested.as_nested_tensor(x[None], layout=torch.jagged)), "X .* is nested"),
        (lambda: distances(x, x[:, :2]), r"B\["),
        (lambda: ts.torch_op(lambda X: None)(x), "must return a TE tensor"),
        (lambda: ts.torch_op(3), "made from a function"),
        (lambda: rows(x.T), "returns 3 tensors for these shapes and 2 for others"),
        (lambda: distances.backward_tensors(x, x), "only if an input requires grad"),
    ]:
        with pytest.raises(ts.TVMError, match=message) as caught:
            call()
        assert not any("/te/" in frame.filename for frame in traceback.extract_tb(caught.tb))
    with pytest.raises(TypeError, match=r"distances\(\): missing a required argument: 'B'"):
        distances(x)


def test_the_examples_of_the_manual(tmp_path):
    text = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    (path := tmp_path / "examples.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)))
    names = runpy.run_path(str(path))
    assert_close(names["d"], torch.cdist(names["a"], names["b"], 1))


def test_a_refusal_names_the_line_of_the_call_and_not_one_of_pytorch():
    with pytest.raises(ts.TVMError, match=r"test_pytorch\.py.*cfloat"):
        ts.torch_op(lambda X: X + 1)(torch.ones(2).cfloat())
