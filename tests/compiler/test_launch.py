"""Which compiled kernel a launch gets, and what it does with bad arguments."""

import builtins
import math
import re
import runpy
import sys
import textwrap

import numpy as np
import pytest
import torch

import tensorsched as ts
import tensorsched.language as tl

OFFSET = tl.constexpr(1)


def copy(x, out, n, scale=1, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * scale, mask=i < n)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_launch_gets_a_kernel_that_assumes_too_much(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU.")
    kernel = ts.jit(copy)
    cases = [
        (dtype, skip, n, scale)
        for dtype in (torch.float32, torch.int16)
        for skip in (0, 1)
        for n in (128, 1, 77)
        for scale in (1, 16, 2.5)
    ]
    for dtype, skip, n, scale in cases * 2:
        for place in {"cpu", device}:
            x = torch.arange(140, device=place).to(dtype)[skip:]
            out = torch.full((140,), -1.0, device=place)
            kernel[lambda meta: (ts.cdiv(meta["n"], meta["BLOCK"]),)](x, out, n, scale)
            assert torch.equal(out[:n], x[:n].float() * scale) and (out[n:] == -1).all()
    assert len(cases) // 2 <= len(kernel.compiled) <= len(cases) * len({"cpu", device})


def test_constants_that_compare_equal_are_told_apart():
    @ts.jit
    def kernel(out, VALUE: tl.constexpr):
        tl.store(out, 1 / tl.to_tensor(VALUE[0]) + tl.to_tensor(VALUE[0]).dtype.primitive_bitwidth)

    out = np.zeros(1, "float32")
    for value, wanted in [(0.0, math.inf), (-0.0, -math.inf), (1, 33), (True, 2)] * 3:
        kernel[(1,)](out, (value,))
        assert out[0] == wanted


def test_scalars_of_every_size_and_kind():
    @ts.jit
    def kernel(out, value):
        if value is not None:
            tl.store(out, value)
            tl.store(out + 1, value.dtype.primitive_bitwidth)

    out = np.zeros(2)
    for value, bits in [
        (5, 32),
        (2**31, 64),
        (2**63, 64),
        (-16, 32),
        (True, 1),
        (0.5, 32),
        (np.float64(0.1), 64),
        (np.int8(-3), 8),
        (np.int8(1), 8),
    ] * 3:
        kernel[(1,)](out, value)
        kernel[(1,)](out, None)
        assert out.tolist() == [value, bits]


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "int1",
        *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ],
)
def test_an_annotation_sets_the_type(name, is_text):
    def kernel(out, value):
        tl.store(out, value)

    dtype, out = getattr(tl, name), np.zeros(1)
    kernel.__annotations__ = {"out": torch.Tensor, "value": f"tl.{name}" if is_text else dtype}
    value = 1 / 3 if dtype.is_floating() else dtype.get_int_max_value()
    handle = ts.jit(kernel)[(1,)](out, value)
    assert f"value: {dtype.ir}" in handle.asm["tir"]
    assert out[0] == (dtype.ir.round(value) if dtype.is_floating() else float(value))


def test_an_integer_that_does_not_fit_its_annotation():
    @ts.jit
    def kernel(value: tl.int8):
        pass

    with pytest.raises(ts.TVMError, match="value, must fit int8"):
        kernel[(1,)](200)


def test_a_changed_global_is_seen(monkeypatch):
    @ts.jit
    def kernel(out):
        tl.store(out, OFFSET)

    out = np.zeros(1, "int32")
    for value in (1, 1, 1, 7):
        monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(value))
        kernel[(1,)](out)
        assert out[0] == value


def test_parameters_may_have_the_names_of_options_and_helpers():
    @ts.jit
    def kernel(target, tuple, int, grid, *, num_warps: tl.constexpr = 2):
        tl.store(target + tl.program_id(2), tuple + int + grid + num_warps)

    out = np.zeros(3, "int32")
    for grid in ([1, 1, 2], (1, 1, np.int64(2)), (0,), (1, 1, 2)):
        assert kernel[grid](out, 10, grid=30, int=20).metadata.num_warps == 2
        assert out.tolist() == [62, 62, 0]


@pytest.mark.parametrize(
    "launch,message",
    [
        (lambda k, x: k(x, x, 4), r"needs a grid. Launch it as copy\[grid\]"),
        (lambda k, x: k[4](x, x, 4), "A grid is a tuple"),
        (lambda k, x: k[(1, 1, 1, 1)](x, x, 4), "A grid is a tuple"),
        (lambda k, x: k[(-1,)](x, x, 4), "A grid is a tuple"),
        (lambda k, x: k[(1.5,)](x, x, 4), "A grid is a tuple"),
        (lambda k, x: k[("1",)](x, x, 4), "A grid is a tuple"),
        (lambda k, x: k[(1,)](x, x, 4, BLOCKS=8), "no parameter BLOCKS"),
        (lambda k, x: k[(1,)](x, x, 4, num_warps=3), "num_warps must be a power of 2"),
        (lambda k, x: k[(1,)](x, {}, 4), "argument out is a dict"),
        (lambda k, x: k[(1,)](x, x, 4, BLOCK=x), "BLOCK is a ndarray, which cannot be a constant"),
        (lambda k, x: k[(1,)](x, np.broadcast_to(x, 4), 4), "out, is written, but the array is read-only"),
        (lambda k, x: k[(1,)](x.astype("complex64"), x, 4), "argument x cannot be used"),
        (lambda k, x: k[(1,)](x, x, 2**64), "n, must fit"),
        (lambda k, x: k[(1,)](x, x, 4, target="vulkan"), "no back end for vulkan"),
    ],
)
def test_bad_launches(launch, message):
    kernel, x = ts.jit(copy), np.ones(4, "float32")
    for _ in range(3):
        kernel[(1,)](x, x, 4)
    with pytest.raises(ts.TVMError, match=message):
        launch(kernel, x)


@ts.testing.requires_opencl
def test_arrays_choose_the_target():
    kernel, x = ts.jit(copy), np.ones(4, "float32")
    there = ts.nd.array(x, ts.opencl())
    assert "__kernel" in kernel[(1,)](there, there, 4, 3).asm["opencl"] and (there.numpy() == 3).all()
    assert "int64_t" in kernel[(1,)](x, x, 4, 2, target="c").asm["source"] and (x == 2).all()
    with pytest.raises(ts.TVMError, match=r"x is on cpu\(0\) and out on opencl\(0\)"):
        kernel[(1,)](x, there, 4)


def test_a_compiled_kernel_is_launched_only_as_it_was_compiled():
    x, out = np.arange(32, dtype="float32"), np.zeros(32, "float32")
    handle = ts.jit(copy).warmup(x, out, 32, 2, grid=(1,))
    assert not out.any()
    handle[(1, 1, 1)](x, out, 16, 3, 64)
    assert (out[:16] == 3 * x[:16]).all() and not out[16:].any()
    with pytest.raises(ts.TVMError, match="not compiled for such a value of n"):
        handle[(1,)](x, out, 17, 3)


def test_cuda_code_moves_sixteen_bytes_at_once_where_it_can():
    marks = {(n,): [["tt.divisibility", 16]] for n in range(3)}
    types = {"x": "*fp16", "out": "*fp16", "n": "i32", "scale": "fp32"}
    wide, narrow = (
        ts.compile(ts.compiler.ASTSource(ts.jit(copy), types, {"BLOCK": 1024}, each), "cuda")
        for each in (marks, {})
    )
    assert len(re.findall(r"\(uint4\*\)", wide.asm["cuda"])) == 2 and "uint4" not in narrow.asm["cuda"]
    if ts.runtime.enabled("cuda"):
        assert "st.global.v4" in wide.asm["ptx"] and 8 <= wide.n_regs < 64


@pytest.mark.skipif(sys.version_info < (3, 15), reason="The syntax is Python 3.15's.")
@pytest.mark.parametrize("interpret", [False, True])
def test_a_kernel_with_lazy_imports_and_unpacking_in_a_comprehension(tmp_path, interpret):
    (tmp_path / "program.py").write_text(
        textwrap.dedent("""
        lazy import tensorsched.language as tl
        lazy from tensorsched.language import store

        def kernel(out):
            values = [*(i, 10 * i) for i in (1, 2)]
            for i in tl.static_range(4):
                store(out + i, values[i])
        """)
    )
    out = np.zeros(4, "int32")
    ts.jit(runpy.run_path(tmp_path / "program.py")["kernel"], interpret=interpret)[(1,)](out)
    assert out.tolist() == [1, 10, 2, 20]


DEFERRED = """
import tensorsched as ts
import tensorsched.language as tl

type Constant = tl.constexpr | None
type Array = torch.Tensor

def make(interpret):
    @ts.jit(interpret=interpret)
    def tiles[T](out: torch.Tensor, n: Narrow, BLOCK: Constant, x: Array, y: T) -> Nothing:
        tl.store(out + tl.arange(0, BLOCK), n + n)

    @ts.jit(interpret=interpret)
    def whole(out: tl.Tensor([SIZE], tl.int32), step: Unknown):
        out[:] = out + step

    @ts.jit(interpret=interpret)
    def unsized(out: tl.Tensor([MISSING], tl.int32)):
        pass

    Narrow, SIZE = tl.int8, 4
    return tiles, whole, unsized
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are not deferred.")
@pytest.mark.parametrize("interpret", [False, True])
def test_annotations_may_name_what_is_defined_later_or_never(tmp_path, interpret):
    (tmp_path / "program.py").write_text(DEFERRED)
    tiles, whole, unsized = runpy.run_path(tmp_path / "program.py")["make"](interpret)
    out = np.zeros(4, "int32")
    tiles[(1,)](out, 100, 2, out, 0)
    whole(out, 3)
    assert out.tolist() == [-53, -53, 3, 3]
    with pytest.raises(ts.TVMError, match="'MISSING' is not defined"):
        unsized(out)


@pytest.mark.parametrize("holder", ["numpy", "frozendict"])
def test_constants_that_are_equal_but_compile_differently(holder):
    @ts.jit
    def invert(out, VALUE: tl.constexpr, IS_TABLE: tl.constexpr):
        tl.store(out, 1 / tl.full((), VALUE["x"] if IS_TABLE else VALUE, tl.float32))

    if holder == "frozendict" and not hasattr(builtins, holder):
        pytest.skip("This Python has no frozendict.")
    out = np.zeros(1, "float32")
    for zero in (0.0, 0.0, -0.0):
        value = np.float32(zero) if holder == "numpy" else builtins.frozendict(x=zero)
        invert[(1,)](out, value, holder == "frozendict")
        assert out[0] == math.copysign(math.inf, zero)


def test_conversions_in_formatted_strings(capsys):
    @ts.jit
    def show(MODE: tl.constexpr):
        tl.static_print(f"{MODE=} {MODE!r:>4} {MODE}")

    show[(1,)]("a")
    assert capsys.readouterr().out == "MODE='a'  'a' a\n"


def test_zeros_of_either_sign_from_two_branches():
    @ts.jit
    def invert(out):
        i = tl.program_id(0)
        tl.store(out + i, 1 / tl.cast(0.0 if i == 0 else -0.0, tl.float32))

    invert[(2,)](out := np.zeros(2, "float32"))
    assert out.tolist() == [math.inf, -math.inf]
