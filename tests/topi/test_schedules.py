import pytest

import tensorsched as ts
from tensorsched import te, topi
from tensorsched.target import Target


def binds(schedule):
    return ".bind(" in schedule.as_python()


@pytest.mark.parametrize(
    "name", ["injective", "reduce", "softmax", "adaptive_pool", "concatenate", "conv2d_nchw"]
)
def test_each_family_schedules_for_its_own_kind_of_target(name):
    B = topi.exp(te.placeholder((8,)))
    families = [getattr(module, f"schedule_{name}") for module in (topi.generic, topi.x86, topi.cuda)]
    assert [binds(schedule(B)) for schedule in families] == [False, False, True]
    with Target("opencl"):
        assert [binds(schedule([B], "NCHW")) for schedule in families] == [True, False, True]


def test_the_current_gpu_sets_the_thread_limit():
    A = te.placeholder((4096,))
    B = topi.exp(A)
    with Target("opencl -max_num_threads=32"):
        func = ts.lower(topi.cuda.schedule_injective(B), [A, B])["main"]
    assert ts.tir.analysis.verify_gpu_code(func, {"max_threads_per_block": 32})


@pytest.mark.parametrize("name", ["broadcast", "injective", "elemwise", "reduce"])
def test_schedules_by_target(name):
    B, find = topi.exp(te.placeholder((8,))), getattr(topi.testing, f"get_{name}_schedule")
    assert [binds(find(target)(B)) for target in ("llvm", "c", "cuda", Target("opencl"))] == [0, 0, 1, 1]


def test_conv2d_with_its_schedule(target):
    A, W = te.placeholder((1, 3, 8, 8), name="A"), te.placeholder((4, 3, 3, 3), name="W")
    conv2d, schedule = topi.testing.get_conv2d_nchw_implement(target)
    C = topi.nn.relu(conv2d(A, W, 1, 1, 1, "float32"))
    ts.testing.check(schedule([C]), [A, W, C], target)
    assert conv2d is topi.cuda.conv2d_nchw


def test_traverse_inline_stops_at_the_first_reduction():
    product = topi.matmul(topi.exp(te.placeholder((4, 4))), te.placeholder((4, 4)))
    out = topi.nn.relu(product + product)
    s, met = te.create_schedule(out.op), []
    topi.utils.traverse_inline(s, out.op, lambda op: met.append(op.name))
    assert met == ["T_matmul", "T_add", "T_relu"]
    assert [stage.name for stage in s.stages if stage.is_inlined] == ["T_add"]


def test_dispatch_takes_the_first_key_that_it_has():
    table = {"generic": 0, "gpu": 1, "cuda": 2}
    assert [topi.testing.dispatch(target, table) for target in ("llvm", "opencl", "cuda")] == [0, 1, 2]
