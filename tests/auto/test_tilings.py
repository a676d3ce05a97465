"""The kinds of work that `autoschedule` is for, at sizes that a test can check, in many of their tilings."""

import random
import runpy
from pathlib import Path

import pytest

import tensorsched as ts
from tensorsched.auto import cpu_search, gpu_search
from tensorsched.tir.walk import statements

DEFINITIONS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "definitions.py"))
SIZES = {
    "transpose": (131, 70),
    "total": (200_003,),
    "softmax": (9, 1003),
    "layer_norm": (5, 256, "float16"),
    "gemm": (67, 133, 45),
    "gemm_bias_gelu": (30, 100, 40),
    "convolution": (2, 9, 20),
    "attention": (2, 40, 12),
    "min_plus": (70,),
    "l1_distances": (50, 37),
    "nearest_centre": (203, 41, 13),
    "n_body": (150,),
    "harris": (75,),
    "stencil": (83,),
    "depthwise": (2, 3, 27),
    "small_products": (77, 5),
    "cost_volume": (1, 35, 13),
    "chamfer": (2, 90),
    "batch_norm": (5, 7, 9),
    "unsharp_mask": (2, 45),
    "heat_3d": (21,),
    "max_pool": (3, 41),
    "fir_filter": (2, 300, 35),
    "gram": (3001, 10),
}


def arguments(name):
    return DEFINITIONS[name](*SIZES[name])


@pytest.fixture(params=[0, 1], ids=["best", "another"])
def choice(request, monkeypatch):
    """Leaves the best tiling first, or puts a random one there that is not much worse."""

    def shuffling(ranked):
        def shuffled(*args):
            found = ranked(*args)
            return [random.Random(len(found)).choice([x for x in found if x[0] <= 2 * found[0][0]])]

        return shuffled

    for search in (cpu_search, gpu_search) * request.param:
        monkeypatch.setattr(search, "ranked", shuffling(search.ranked))


@pytest.mark.parametrize("name", SIZES)
def test_on_the_cpu(name, choice):
    args = arguments(name)
    ts.testing.check(ts.autoschedule(args, "llvm"), args)


@pytest.mark.parametrize("name", SIZES)
def test_on_a_gpu(name, choice, on_gpu):
    args = arguments(name)
    assert "kernel" in on_gpu(ts.autoschedule(args, on_gpu.target), args)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize(
    "name,size",
    [
        ("softmax", (1000, 3000)),
        ("layer_norm", (1000, 3000)),
        ("gemm_bias_gelu", (1000, 2000, 500)),
        ("nearest_centre", (1_000_000, 200, 16)),
        ("harris", (3000,)),
        ("stencil", (3000,)),
        ("heat_3d", (200,)),
        ("unsharp_mask", (12, 2400)),
        ("depthwise", (8, 64, 62)),
    ],
)
def test_it_is_one_pass_over_memory(name, size, target):
    schedule = ts.autoschedule(DEFINITIONS[name](*size), target)
    computed = [stage for stage in schedule.stages if isinstance(stage.op, ts.te.ComputeOp)]
    assert [stage.is_output for stage in computed if not (stage.is_inlined or stage.attach_stage)] == [True]


def clamped_chain(n):
    stages = [ts.te.placeholder((n,), name="X")]
    for _ in range(3):
        tap = lambda i, T=stages[-1]: ts.te.sqrt(T[ts.te.min(ts.te.max(i, 0), n - 1)])
        stages.append(ts.te.compute((n,), lambda i, tap=tap: tap(i - 1) + tap(i) + tap(i + 2)))
    return stages[::3]


@pytest.mark.parametrize(
    "args",
    [
        *(DEFINITIONS["unsharp_mask"](12, side) for side in (2048, 2400)),
        *map(clamped_chain, (2401747, 2819114)),
    ],
)
def test_a_clamped_stencil_keeps_a_small_tile_in_registers(args):
    body = ts.lower(ts.autoschedule(args, "cuda"), args)["main"].body
    buffers = [stmt for stmt in statements(body) if type(stmt) is ts.tir.Allocate]
    local = [each for each in buffers if each.buffer_var.type_annotation.storage_scope == "local"]
    assert all(each.constant_bytes <= 1280 for each in local)


@pytest.mark.parametrize(
    "target,lanes,registers",
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", 8, 16),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", 16, 32),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+neon", 4, 32),
    ],
)
def test_a_tile_fills_most_of_the_registers_of_its_target(target, lanes, registers):
    args = DEFINITIONS["gemm"](960, 960, 960)
    sizes = []
    body = ts.lower(ts.autoschedule(args, target), args)["main"].body
    ts.tir.stmt_functor.post_order_visit(
        body, lambda node: sizes.append(node.constant_bytes) if isinstance(node, ts.tir.Allocate) else None
    )
    assert registers / 2 <= min(sizes) / (4 * lanes) < registers
