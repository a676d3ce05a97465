"""A float16 product on tensor cores, scheduled as TVM programs do it: `wmma` scopes and `tensorize`."""

from tensorsched import te, tir

SIDE = 16
SHAPE = (SIDE, SIDE, SIDE)


def _buffer(tensor, scope):
    strides = [te.var("stride"), 1]
    return tir.decl_buffer(tensor.shape, tensor.dtype, scope=scope, strides=strides, offset_factor=8)


def _number(fragment):
    """Which of its buffer's fragments this is."""
    row, column = fragment.elem_offset // fragment.strides[0], fragment.elem_offset % fragment.strides[0]
    return row // SIDE * (fragment.strides[0] // SIDE) + column // SIDE


def _moving(dtype, source, destination):
    tile = te.placeholder((SIDE, SIDE), dtype, "tile")
    copy = te.compute(tile.shape, lambda i, j: tile[i, j], "copy")

    def body(inputs, outputs):
        is_load = destination.startswith("wmma")
        fragment, memory = (outputs[0], inputs[0]) if is_load else (inputs[0], outputs[0])
        move = tir.tvm_load_matrix_sync if is_load else tir.tvm_store_matrix_sync
        place = memory.access_ptr("r" if is_load else "w")
        return tir.Evaluate(
            move(fragment.data, *SHAPE, _number(fragment), place, memory.strides[0], "row_major")
        )

    binds = {tile: _buffer(tile, source), copy: _buffer(copy, destination)}
    return te.decl_tensor_intrin(copy.op, body, binds=binds)


def _product(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    shape = (a.shape[0], b.shape[1])
    return te.compute(
        shape, lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k), "C"
    )


def _multiplying():
    a, b = (te.placeholder((SIDE, SIDE), "float16", name) for name in "ab")
    c = _product(a, b)

    def body(inputs, outputs):
        left, right, total = ((x.data, _number(x)) for x in (*inputs, *outputs))
        update = tir.Evaluate(tir.tvm_mma_sync(*total, *left, *right, *total))
        return update, tir.Evaluate(tir.tvm_fill_fragment(total[0], *SHAPE, total[1], 0.0)), update

    scopes = {a: "wmma.matrix_a", b: "wmma.matrix_b", c: "wmma.accumulator"}
    return te.decl_tensor_intrin(c.op, body, binds={x: _buffer(x, scope) for x, scope in scopes.items()})


def matmul(n, m, depth):
    """Four warps share a tile of 128 x 128. The sizes must be multiples of that, and `depth` of 32."""
    A, B = te.placeholder((n, depth), "float16", "A"), te.placeholder((depth, m), "float16", "B")
    C = _product(A, B)
    s = te.create_schedule(C.op)
    shared = [s.cache_read(x, "shared", [C]) for x in (A, B)]
    scopes = ("wmma.matrix_a", "wmma.matrix_b")
    fragments = [s.cache_read(x, scope, [C]) for x, scope in zip(shared, scopes, strict=True)]
    total = s.cache_write(C, "wmma.accumulator")

    top, left, i, j = s[C].tile(*C.op.axis, 128, 128)
    down, across, i, j = s[C].tile(i, j, 64, 64)
    warp = s[C].fuse(down, across)
    for axis, name in ((top, "blockIdx.y"), (left, "blockIdx.x"), (warp, "threadIdx.y")):
        s[C].bind(axis, te.thread_axis(name))
    *outer, row, _ = s[C].tile(i, j, SIDE, SIDE)
    s[C].tensorize(row, _moving("float32", "wmma.accumulator", "global"))

    s[total].compute_at(s[C], warp)
    i, j, row, column = s[total].tile(*s[total].op.axis, SIDE, SIDE)
    rest, k = s[total].split(s[total].op.reduce_axis[0], SIDE)
    step, part = s[total].split(rest, 2)
    s[total].reorder(step, part, i, j, row, column, k)
    s[total].tensorize(row, _multiplying())
    unrolled = {C: outer, total: [part, i, j]}

    for fragment, scope in zip(fragments, scopes, strict=True):
        s[fragment].compute_at(s[total], part)
        *unrolled[fragment], row, _ = s[fragment].tile(*fragment.op.axis, SIDE, SIDE)
        s[fragment].tensorize(row, _moving("float16", "shared", scope))
    for tile, width in zip(shared, (32, 128), strict=True):
        stage = s[tile]
        stage.compute_at(s[total], step)
        stage.storage_align(tile.op.axis[0], width, 8)
        rest, lanes = stage.split(stage.fuse(*tile.op.axis), 8)
        stage.vectorize(lanes)
        for extent, name in ((32, "threadIdx.x"), (4, "threadIdx.y")):
            rest, thread = stage.split(rest, extent)
            stage.bind(thread, te.thread_axis(name))
        unrolled[tile] = [rest]
    for tensor, axes in unrolled.items():
        for axis in axes:
            s[tensor].unroll(axis)
    return s, [A, B, C]
