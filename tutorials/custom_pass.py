"""A pass of your own: vectorize every innermost loop whose extent is a multiple of 8.

A pass is a function from a PrimFunc to a PrimFunc. This one runs at phase 1, when buffers are flat and
vectorized loops are still loops, so it only has to split and mark them.

    python tutorials/custom_pass.py
"""

import numpy as np

import tensorsched as ts
from tensorsched import te, tir

LANES = 8


def holds_loop(stmt):
    found = []
    tir.stmt_functor.post_order_visit(stmt, lambda node: found.append(isinstance(node, tir.For)))
    return any(found)


def split_and_mark(loop):
    """The statement to put in the place of `loop`, or None to keep it."""
    if holds_loop(loop.body) or not isinstance(loop.extent, tir.IntImm) or loop.extent.value % LANES:
        return None
    outer, inner = (te.var(f"{loop.loop_var.name}.{part}") for part in ("outer", "inner"))
    body = tir.stmt_functor.substitute(loop.body, {loop.loop_var: loop.min + outer * LANES + inner})
    body = tir.For(inner, 0, LANES, tir.ForKind.VECTORIZED, body)
    return tir.For(outer, 0, loop.extent // LANES, tir.ForKind.SERIAL, body)


@tir.transform.prim_func_pass(opt_level=0)
def vectorize_innermost(func, mod, context):
    return func.with_body(tir.stmt_functor.ir_transform(func.body, None, split_and_mark, ["tir.For"]))


@ts.instrument.pass_instrument
class PrintNames:
    """An instrument sees every pass that runs, the compiler's own too."""

    def run_before_pass(self, mod, info):
        print("running", info.name)


def main():
    A = te.placeholder((4, 64), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] * 2 + i, name="B")
    s = te.create_schedule(B.op)
    print(ts.lower(s, [A, B]))

    config = {"tir.add_lower_pass": [(1, vectorize_innermost)]}
    with ts.transform.PassContext(config=config, instruments=[PrintNames()]):
        lowered = ts.lower(s, [A, B])
    print(lowered)

    a = np.random.default_rng(0).standard_normal((4, 64), dtype="float32")
    b = np.empty_like(a)
    ts.build(lowered)(a, b)
    np.testing.assert_allclose(b, a * 2 + np.arange(4)[:, None], atol=1e-6)


if __name__ == "__main__":
    main()
