"""What a kernel that cannot be compiled says, and where it points."""

import pickle
import traceback

import numpy as np
import pytest

import tensorsched as ts
import tensorsched.language as tl
from tensorsched.compiler.errors import CompilationError, CompileTimeAssertionFailure

PLAIN = 3
WIDTH = tl.constexpr(4)


def refusal(kernel):
    with pytest.raises(CompilationError) as caught:
        ts.compile(ts.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, ["*fp32", "i32"], strict=False))))
    return caught.value


@ts.jit
def inner(x):
    return x + tl.arange(0, 3)


def test_an_error_has_its_place_and_its_causes():
    @ts.jit
    def outer(p, n):
        größe = 1 + inner(n)  # noqa: F841

    error = refusal(outer)
    assert str(error).splitlines() == [
        f"{__file__}:{outer.fn.__code__.co_firstlineno + 2}: in outer, at 2:16:",
        "def outer(p, n):",
        "    größe = 1 + inner(n)  # noqa: F841",
        "                ^",
        "arange's range must be a power of 2",
    ]
    assert "in inner, at 2:15:" in str(error.__cause__)
    text = "".join(traceback.format_exception(error))
    files = {
        line.split('"')[1].rpartition("tensorsched/")[2]
        for line in text.splitlines()
        if "src/tensorsched" in line
    }
    assert files == {"language/core.py"}
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def plain(x):
    return x


@ts.must_use_result("It is pure.")
@ts.jit
def pure(x):
    return x


@ts.jit
def endless(x):
    return endless(x)


@ts.jit
def loading(a, b):
    return a + tl.sum(tl.zeros([2], tl.int32) + b)


@ts.jit
def mistakes(p, n, CASE: tl.constexpr):
    i = tl.arange(0, WIDTH)
    if CASE == "Cannot access global variable PLAIN":
        i += PLAIN
    elif CASE == "Decorate it with @jit":
        plain(i)
    elif CASE == "`missing` is not defined":
        i += missing  # noqa: F821
    elif CASE == "`late` is not defined here":
        if n > 0:
            late = 1
        i += late
    elif CASE == "The result of pure is not being used. It is pure.":
        pure(i)
    elif CASE == "The result of advance is not being used":
        tl.advance(tl.make_block_ptr(p, (n,), (1,), (0,), (4,), (0,)), (4,))
    elif CASE == "nested more than 32 deep":
        endless(i)
    elif CASE == "a scalar of fp32 before this loop and a tile of fp32 with shape [4] after":
        total = 0.0
        for _ in range(n):
            total += tl.load(p + i)
    elif CASE == "in one branch and a tile of int32":
        if n > 0:
            i = i * 0.5
    elif CASE == "A condition must be one value":
        if i > 0:
            pass
    elif CASE == "cannot return from inside a loop":
        for k in range(n):
            if k > 2:
                return
    elif CASE == "Python's Break syntax":
        while n > 0:
            break
    elif CASE == "can assign only to names":
        i[0] = 1
    elif CASE == "known only as the kernel runs":
        tl.arange(0, n)
    elif CASE == "[4] and [8] do not broadcast":
        i + tl.arange(0, 8)
    elif CASE == "The mask of load must be a comparison":
        tl.load(p + i, mask=i)
    elif CASE == "load needs a pointer":
        tl.load(n)
    elif CASE == "A pointer moves by integers":
        p + 1.5
    elif CASE == "300 is out of range":
        i.to(tl.uint8) + 300
    elif CASE == "differ in sign":
        i // i.to(tl.uint32)
    elif CASE == "exp takes floats":
        tl.exp(i)
    elif CASE == "not supported in this architecture":
        i.to(tl.float8e4b8)
    elif CASE == "up to 1048576 elements":
        tl.zeros([2048, 1024], tl.int8)
    elif CASE == "A combiner can only work out a value":
        tl.reduce(i, 0, loading)
    elif CASE == "does not offer tl.inline_asm_elementwise":
        tl.inline_asm_elementwise()
    elif CASE == "only in a @jit function that has tl.Tensor parameters":
        tl.loop(n)


@pytest.mark.parametrize(
    "message", [line.split('"')[1] for line in mistakes.src.splitlines() if "CASE ==" in line]
)
def test_each_mistake_is_named(message):
    with pytest.raises(CompilationError) as caught:
        ts.compile(ts.compiler.ASTSource(mistakes, {"p": "*fp32", "n": "i32"}, {"CASE": message}))
    assert message in caught.value.error_message


def test_a_static_assertion_has_its_own_class():
    @ts.jit
    def kernel(p):
        tl.static_assert(p.dtype.element_ty == tl.float16, f"p points to {p.dtype.element_ty}")

    error = refusal(kernel)
    assert isinstance(error, CompileTimeAssertionFailure) and str(error).endswith("p points to fp32")


def test_a_kernel_that_is_too_large_for_the_device():
    @ts.jit
    def kernel(p):
        i = tl.arange(0, 512)
        tl.store(p + i[:, None] * 512 + i, tl.load(p + i[:, None] * 512 + i).T)

    with pytest.raises(ts.OutOfResources, match=r"shared memory.*smaller tiles"):
        ts.compile(ts.compiler.ASTSource(kernel, {"p": "*fp32"}), "cuda")


@ts.jit(interpret=True)
def stray(x, y, shift):
    i = tl.arange(0, 4)
    tl.store(y + i, tl.load(x + i + shift))


@pytest.mark.parametrize(
    "shift,message", [(3, r"reads x \+ 6, but x has 6"), (-1, r"reads x \+ -1"), (0, r"writes y \+ 3")]
)
def test_the_interpreter_checks_every_access(shift, message):
    memory = np.zeros(9, "float32")
    with pytest.raises(ts.TVMError, match=rf"(?s)Program \(0, 0, 0\) .*{message}.*tl.store\(y \+ i"):
        stray[(1,)](memory[:6], memory[6:], shift)


def test_the_interpreter_prints_and_stops_at_breakpoints(capsys, monkeypatch):
    seen = []

    def debugger():
        frame = __import__("sys")._getframe(1)
        seen.append(
            (frame.f_code.co_filename, frame.f_lineno, np.asarray(frame.f_locals["doubled"]).tolist())
        )

    @ts.jit(interpret=True)
    def kernel(x):
        doubled = tl.load(x + tl.arange(0, 2)) * 2
        breakpoint()
        print(f"program {tl.program_id(0)}:", doubled)

    monkeypatch.setattr("sys.breakpointhook", debugger)
    kernel[(2,)](np.array([1, 2], "int32"))
    assert seen == [(__file__, kernel.fn.__code__.co_firstlineno + 3, [2, 4])] * 2
    assert capsys.readouterr().out == "program 0: [2 4]\nprogram 1: [2 4]\n"


def test_a_name_of_the_enclosing_function_that_is_assigned_too_late():
    @ts.jit
    def kernel():
        tl.static_print(LATE)

    with pytest.raises(ts.CompilationError, match="`LATE` is not assigned yet"):
        kernel[(1,)]()
    LATE = tl.constexpr(1)
