import pytest

from tensorsched import tir
from tensorsched.error import TVMError
from tensorsched.target import Target
from tensorsched.transform import VerifyMemory

A = tir.decl_buffer(8, "int32", "A")
tx = tir.IterVar(None, "tx", tir.IterVar.ThreadIndex, "threadIdx.x")


def verify(write, target="cuda"):
    ib = tir.ir_builder.create()
    write(ib, ib.buffer_ptr(A))
    func = tir.PrimFunc([A], ib.get()).with_attr("target", Target(target))
    assert VerifyMemory()(tir.IRModule.from_expr(func))["main"] is func


def on_host(ib, a):
    a[3] = 1


def in_kernel(ib, a, extent=8):
    ib.scope_attr(tx, "thread_extent", extent)
    a[tx] += 1


def test_what_is_allowed():
    verify(on_host, "llvm")
    verify(in_kernel)
    verify(lambda ib, a: ib.emit(tir.call_packed("f", A)))


def test_a_store_on_the_host_is_shown_with_its_line():
    with pytest.raises(TVMError, match=r"A is written .* Did you forget to bind\?.*\n.*a\[3\] = 1"):
        verify(on_host, "opencl")


@pytest.mark.parametrize(
    "write",
    [
        lambda ib, a: in_kernel(ib, a, extent=a[0]),
        lambda ib, a: ib.emit(tir.call_extern("int32", "f", tir.address_of(a[a[0]]))),
    ],
)
def test_loads_on_the_host(write):
    with pytest.raises(TVMError, match="A is read outside any kernel"):
        verify(write)
