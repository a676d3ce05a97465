import pytest

import tensorsched as ts
from tensorsched import te
from tensorsched.testing import check


def recurrence(step, shape=(7, 10), first_rows=1):
    X, state = te.placeholder(shape, "int32", "X"), te.placeholder(shape, "int32", "state")
    init = te.compute((first_rows, shape[1]), lambda t, i: X[t, i], name="init")
    cell = te.compute(shape, lambda t, i: step(state, t, i) * 3, name="cell")
    update = te.compute(shape, lambda t, i: cell[t, i] + X[t, i], name="update")
    result = te.scan(init, update, state, inputs=[X])
    return te.create_schedule(result.op), [X, result], init, cell, update


@pytest.mark.parametrize("place", ["step", "inlined", "attached", "cached"])
@pytest.mark.parametrize("shape", [(7, 10), (te.var("m"), te.var("n"))])
def test_a_cell_of_two_stages(place, shape, replays):
    s, args, _, cell, update = recurrence(lambda S, t, i: S[t - 1, shape[1] - 1 - i], shape)
    if place == "cached":
        s.cache_write(update, "local")
    outer, inner = s[update].split(update.op.axis[1], 4)
    s[update].vectorize(inner)
    if place == "inlined":
        s[cell].compute_inline()
    elif place == "attached":
        s[cell].compute_at(s[update], outer)
    check(s, args)
    replays(s, args)


def test_split_time_and_two_rows_of_history(replays):
    s, args, *_ = recurrence(lambda S, t, i: S[t - 1, i] + S[t - 2, i], first_rows=2)
    scan = args[1]
    s[scan].unroll(s[scan].split(scan.op.scan_axis, 3)[1])
    check(s, args)
    replays(s, args)


def test_two_states_that_read_each_other_and_a_consumer():
    X = te.placeholder((6, 4), "int32", "X")
    P, Q = te.placeholder((6, 4), "int32", "P"), te.placeholder((6,), "int32", "Q")
    k = te.reduce_axis((0, 4), "k")
    inits = [te.compute((1, 4), lambda t, i: X[0, i]), te.compute((1,), lambda t: 1)]
    updates = [
        te.compute((6, 4), lambda t, i: Q[t - 1] + X[t, i]),
        te.compute((6,), lambda t: te.sum(P[t - 1, k], axis=k)),
    ]
    p, q = te.scan(inits, updates, [P, Q])
    last = te.compute((4,), lambda i: p[5, i] - q[4], name="last")
    check(te.create_schedule(last.op), [X, last])


def test_env_threads(on_gpu, replays):
    s, args, init, cell, update = recurrence(lambda S, t, i: S[t - 1, 9 - i])
    block, thread = te.thread_axis("blockIdx.x"), te.thread_axis((0, 4), "threadIdx.x")
    s[args[1]].env_threads([block, thread])
    s[cell].compute_inline()
    for tensor in (init, update):
        for axis, tag in zip(s[tensor].split(tensor.op.axis[1], 4), (block, thread), strict=True):
            s[tensor].bind(axis, tag)
    on_gpu(s, args)
    replays(s, args)


@pytest.mark.parametrize("lag", [0, -1, 2])
def test_a_read_of_a_row_that_does_not_exist_yet(lag):
    s, args, *_ = recurrence(lambda S, t, i: S[t - lag, i])
    X = ts.nd.empty((7, 10), "int32")
    with pytest.raises(ts.TVMError, match="cell reads state out of bounds"):
        ts.build(s, args)(X, ts.nd.empty((7, 10), "int32"))


def test_refusals(refused):
    s, args, *_, update = recurrence(lambda S, t, i: S[t - 1, i])
    scan = s[args[1]]
    outer, inner = scan.split(scan.op.scan_axis, 2)
    refused(lambda: scan.reorder(inner, outer), "Stage scan: cannot reorder.*must run in order")
    refused(lambda: scan.parallel(inner), "cannot parallelize scan.idx.inner.*Schedule its update stage")
    refused(
        lambda: ts.lower(s, [*args, update]), "Stage update: it is stored in the result of scan.*copies it"
    )
    reader = te.compute((10,), lambda i: update[3, i] + args[1][0, i], name="reader")
    refused(
        lambda: ts.lower(te.create_schedule(reader.op), [args[0], reader]),
        "Stage reader: it reads update outside the steps of scan. Read the scan's result",
    )
