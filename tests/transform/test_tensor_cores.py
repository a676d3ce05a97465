"""Which instructions products become is checked without a GPU, and their values with one."""

import numpy as np
import pytest

import tensorsched as ts
from benchmarks import definitions, wmma
from benchmarks import product_definitions as products
from benchmarks.product_kernels import attention_kernel, matmul_kernel
from tensorsched import TVMError, te
from tensorsched.auto import product_model

HOPPER, AMPERE = "cuda -arch=sm_90a", "cuda -arch=sm_80"
WGMMA = ("wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier.try_wait")
MMA = ("mma.sync", "ldmatrix", "cp.async.cg")
SELECTED = {
    "float16": (products.matmul(4096, 4096, 4096), HOPPER, (*WGMMA, "f32.f16.f16", "setmaxnreg")),
    "bfloat16": (products.matmul(1000, 2000, 3000, "bfloat16", "tt"), HOPPER, (*WGMMA, "f32.bf16.bf16")),
    "int8": (products.matmul(4096, 4096, 4096, "int8", "nt"), HOPPER, (*WGMMA, "s32.s8.s8")),
    "float8": (products.matmul(4096, 4096, 4096, "float8_e4m3fn", "nt"), HOPPER, (*WGMMA, "e4m3.e4m3")),
    "batched": (products.matmul(512, 512, 512, batch=(64,)), HOPPER, WGMMA),
    "older": (products.matmul(4096, 4096, 4096), AMPERE, MMA),
    "gelu": (definitions.gemm_bias_gelu(8192, 4096, 1024, "float16"), HOPPER, WGMMA),
    "convolution": (definitions.convolution(64, 56, 128, "float16"), HOPPER, WGMMA),
    "int4": (products.int4_matmul(16, 8192, 8192), HOPPER, WGMMA),
    "attention": (products.attention(64, 4096, 128), HOPPER, (*WGMMA, "ex2.approx")),
    "causal": (products.attention(64, 4096, 64, "causal"), HOPPER, (*WGMMA, "ex2.approx")),
}


def assert_uses(ptx, instructions):
    assert [each for each in instructions if each not in ptx] == []


def assert_no_spills(module):
    assert {kernel.spilled_bytes for kernel in module.report(run=False).kernels} == {0}


@pytest.mark.parametrize("name", SELECTED)
def test_the_intended_instructions_are_there_and_nothing_spills(name):
    args, target, instructions = SELECTED[name]
    module = ts.build(ts.autoschedule(args, target), args, target)
    assert_uses(module.imported_modules[0].get_source("ptx"), instructions)
    assert_no_spills(module)


@pytest.mark.parametrize("length,width", [(4096, 128), (3001, 96)])
def test_the_copy_engine_loads_all_of_attention(length, width):
    args = products.attention(20, length, width)
    source = ts.build(ts.autoschedule(args, HOPPER), args, HOPPER).imported_modules[0].get_source()
    assert "cp.async.cg" not in source


def test_float32_stays_off_tensor_cores():
    args = products.matmul(256, 256, 256, "float32")
    assert "mma" not in ts.build(ts.autoschedule(args, HOPPER), args, HOPPER).imported_modules[0].get_source()


def test_a_wmma_program_compiles_to_wmma():
    module = ts.build(*wmma.matmul(256, 384, 96), "cuda")
    assert_uses(module.imported_modules[0].get_source("ptx"), ("wmma.load.a", "wmma.mma", "wmma.store.d"))
    assert_no_spills(module)


def test_wmma_needs_cuda():
    with pytest.raises(TVMError, match="wmma"):
        ts.build(*wmma.matmul(128, 128, 32), "opencl")


@ts.testing.requires_cuda
def test_a_wmma_program_is_right():
    ts.testing.check(*wmma.matmul(256, 384, 96), "cuda")


@ts.testing.requires_cuda
@pytest.mark.parametrize("target", ["cuda", AMPERE])
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("sizes", [(256, 512, 192), (200, 136, 168), (77, 203, 145)])
def test_every_layout_is_right_at_ragged_sizes(sizes, layout, target):
    args = products.matmul(*sizes, layout=layout)
    ts.testing.check(ts.autoschedule(args, target), args, target)


def on_device(args):
    random = np.random.default_rng(0)
    return [
        ts.nd.array(random.normal(size=tuple(map(int, x.shape))).astype(x.dtype), ts.cuda()) for x in args
    ]


@ts.testing.requires_cuda
@pytest.mark.parametrize(
    "args",
    [
        products.matmul(2500, 2056, 1000),
        products.int4_matmul(16, 2048, 4096),
        products.attention(40, 900, 128, "causal"),
    ],
)
def test_repeated_launches_give_the_same_bits(args):
    torch = pytest.importorskip("torch")
    function, arrays = ts.build(ts.autoschedule(args, "cuda"), args, "cuda"), on_device(args)
    function(*arrays)
    result = torch.from_dlpack(arrays[-1]).view(torch.int16)
    first = result.clone()
    for _ in range(1000):
        result.zero_()
        function(*arrays[:-1], result.view(torch.float16))
        assert torch.equal(result, first)


@ts.testing.requires_cuda
def test_arrays_may_start_at_any_element():
    torch, args = pytest.importorskip("torch"), products.matmul(256, 256, 256)
    wholes = [torch.randn(256 * 256 + 2, device="cuda").half() for _ in args]
    ends = wholes[2][[0, -1]].clone()
    a, b, c = (whole[1:-1].view(256, 256) for whole in wholes)
    ts.build(ts.autoschedule(args, "cuda"), args, "cuda")(a, b, c)
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=2e-3, atol=2e-3)
    assert torch.equal(wholes[2][[0, -1]], ends)


def by_hand(dtype, target, **options):
    *_, out = args = products.matmul(200, 136, 168, dtype)
    s = te.create_schedule(out.op)
    total = s.cache_write(out, "local") if out.op.reduce_axis else out.op.input_tensors[0]
    top, left, *_ = s[out].tile(*s[out].op.axis, 64, 64)
    if target != "llvm":
        s[out].bind(top, te.thread_axis("blockIdx.y"))
        s[out].bind(left, te.thread_axis("blockIdx.x"))
    s[total].compute_at(s[out], left)
    step, k = s[total].split(s[total].op.reduce_axis[0], 32)
    s[total].reorder(step, *s[total].op.axis, k)
    s[total].tensorize(s[total].op.axis[0], te.gemm_block(**options))
    s[total].pipeline(step, 3)
    return s, args


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@ts.testing.parametrize_targets("llvm", "opencl", "cuda")
def test_a_gemm_block_is_right_on_every_target(target, dtype):
    ts.testing.check(*by_hand(dtype, target), target)


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_used_only_where_asked_for(tf32):
    module = ts.build(*by_hand("float32", HOPPER, tf32=tf32), HOPPER)
    assert ("tf32.tf32" in module.imported_modules[0].get_source()) == tf32


def test_a_gemm_block_takes_whole_groups_of_warps():
    with pytest.raises(TVMError, match="1, 2, 4, 8 or 16 warps, not 3"):
        te.gemm_block(3)


@pytest.mark.parametrize("kind", products.SCORES)
@ts.testing.parametrize_targets("llvm", "cuda")
def test_attention_is_rolled_and_right(kind, target):
    args = products.attention(2, 300, 64, kind, "float32" if target == "llvm" else "float16")
    s = ts.autoschedule(args, target)
    assert "roll" in {step.method for step in s.steps}
    ts.testing.check(s, args, target)


@pytest.mark.parametrize("target,instructions", [(HOPPER, WGMMA), (AMPERE, MMA)])
def test_tile_kernels_take_the_same_path(target, instructions):
    x, options = (
        np.zeros(512 * 512, "float16"),
        {"grid": (1,), "target": target, "num_warps": 8, "num_stages": 2},
    )
    product = matmul_kernel.warmup(x, x, x, 512, 512, 512, 512, 1, 512, 1, 128, 128, 64, **options)
    attention = attention_kernel.warmup(x, x, x, x, 512, 0.2, 128, 64, 64, True, **options)
    for kernel in (product, attention):
        assert_uses(kernel.asm["ptx"], instructions)
        assert kernel.n_spills == 0


@ts.testing.requires_cuda
@pytest.mark.parametrize("target", ["cuda", AMPERE])
@pytest.mark.parametrize("m,n,k", [(256, 512, 256), (200, 136, 168), (77, 203, 45)])
def test_a_tile_product_is_right(m, n, k, target):
    a, b, c = on_device(products.matmul(m, n, k))
    matmul_kernel[ts.cdiv(m, 64) * ts.cdiv(n, 128),](a, b, c, m, n, k, k, 1, n, 1, 64, 128, 32, target=target)
    np.testing.assert_allclose(c.numpy(), a.numpy().astype("f4") @ b.numpy().astype("f4"), 2e-3, 2e-3)


@ts.testing.requires_cuda
@pytest.mark.parametrize("kind", ["full", "causal"])
def test_tile_attention_agrees_with_the_definition(kind):
    args = products.attention(3, 333, 64, kind)
    *inputs, out = on_device(args)
    attention_kernel[3, 3](
        *inputs, out, 333, np.log2(np.e).item() / 8, 128, 64, 64, kind == "causal", num_warps=8
    )
    q, k, v = (x.numpy().astype("float32") for x in inputs)
    powers = np.exp(q @ k.swapaxes(1, 2) / 8) * (np.tri(333) if kind == "causal" else 1)
    np.testing.assert_allclose(out.numpy(), powers / powers.sum(-1, keepdims=True) @ v, atol=3e-3)


@ts.testing.requires_cuda
def test_a_tile_that_spans_taps_reads_nothing_before_the_image(monkeypatch):
    monkeypatch.setattr(product_model, "ranked", lambda *_: [product_model.ProductTiling(64, 64, 256, 4, 3)])
    torch, args = pytest.importorskip("torch"), definitions.convolution(64, 56, 128, "float16")
    arrays = on_device(args)
    ts.build(ts.autoschedule(args, "cuda"), args, "cuda")(*arrays)
    x, w, out = (torch.from_dlpack(each).float() for each in arrays)
    wanted = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1)
    torch.testing.assert_close(out.permute(0, 3, 1, 2), wanted, rtol=2e-3, atol=0.05)
