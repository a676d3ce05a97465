"""Large programs build, and their source grows in step with them."""

import itertools

import numpy as np

from tensorsched import tir


def source_of(program):
    return program.device.source if program.device else program.host.source


def test_five_thousand_terms(code):
    a = np.arange(16, dtype="int32")
    A, B = code.array(a), code.output(2, "int32")
    with code.each():
        B[tir.Ramp(0, 1, 2)] = sum(A[tir.Ramp(term % 12, 1, 2)] for term in range(5000))
    np.testing.assert_array_equal(code.run()[1], sum(a[term % 12 :][:2] for term in range(5000)))


def test_a_long_chain_of_choices(code):
    A, B = code.array(np.array([0, 299, 400], "int32")), code.output(3, "int32")
    with code.each(3) as i:
        value = tir.const(-1)
        for case in range(300):
            value = tir.if_then_else(A[i].equal(case), A[i] * 2, value)
        B[i] = value
    np.testing.assert_array_equal(code.run()[1], [0, 598, -1])


def test_a_shared_graph_is_written_once(code):
    want = np.arange(8, dtype="int32")
    A, B = code.array(want), code.output(8, "int32")
    with code.each():
        value = A[tir.Ramp(0, 1, 8)]
        for step in range(40):
            value, want = (value * value + step) % 1009, (want * want + step) % 1009
        B[tir.Ramp(0, 1, 8)] = value
    try:
        np.testing.assert_array_equal(code.run()[1], want)
    finally:
        assert len(source_of(code.program)) < 40 * 1000


def test_many_stages(cpu_code):
    code, n = cpu_code, tir.Var("n")
    A, B = code.array(np.arange(9, dtype="int32"), shape=(n,)), code.output(9, "int32")
    stages = [A, *(code.ib.allocate("int32", n if count % 2 else 9) for count in range(39)), B]
    for source, target in itertools.pairwise(stages):
        with code.ib.for_range(0, n) as i:
            target[i] = source[i] + 1
    np.testing.assert_array_equal(code.run()[1], np.arange(9) + 40)
