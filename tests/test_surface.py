"""TVM's names and paths: each resolves, and what is not offered says so."""

import functools
import importlib
import json
import subprocess
import sys

import pytest

import tensorsched as ts
from tensorsched import paths

MATHS = (
    "exp log sqrt rsqrt sigmoid tanh power abs floor ceil round trunc nearbyint fmod popcount exp2 exp10 "
    "log2 log10 log1p erf sin cos tan sinh cosh asin acos atan asinh acosh atanh atan2 hypot copysign "
    "nextafter ldexp clz isnan isinf isfinite"
)
FUNCTIONS = (
    "const call_intrin call_packed call_extern call_pure_extern indexdiv indexmod floordiv floormod "
    "truncdiv truncmod div all any if_then_else max min sum comm_reducer min_value max_value"
)
SCHEDULES = (
    "schedule_injective schedule_reduce schedule_softmax schedule_pool schedule_adaptive_pool "
    "schedule_concatenate schedule_conv2d_nchw"
)
NAMES = {
    "": "build lower device cpu cuda opencl cl gpu context TVMError register_func get_global_func IRModule",
    "driver": "build lower",
    "error": "TVMError",
    "_ffi.base": "TVMError",
    "te": "placeholder create_schedule compute reduce_axis thread_axis var size_var decl_tensor_intrin "
    f"extern scan gradient tag_scope PlaceholderOp ComputeOp Tensor Schedule Stage AXIS_SEPARATOR {MATHS} "
    f"{FUNCTIONS}",
    "te.schedule": "AutoInlineInjective Buffer Schedule Stage",
    "te.tensor": "Tensor",
    "tir": f"{MATHS} {FUNCTIONS} decl_buffer ret stmt_list PrimExpr Var IntImm FloatImm StringImm Select "
    "Cast Add Sub Mul Div Mod FloorDiv FloorMod Min Max EQ NE LT LE GT GE And Or Not Call BufferLoad Ramp "
    "Broadcast Reduce Shuffle Let For ForKind BufferStore Evaluate AttrStmt LetStmt IfThenElse SeqStmt "
    "Allocate While PrimFunc Buffer CallEffectKind",
    "tir.ir_builder": "create",
    "tir.stmt_functor": "ir_transform post_order_visit substitute",
    "tir.transform": "prim_func_pass Simplify Apply VerifyMemory MakeUnpackedAPI",
    "tir.analysis": "verify_gpu_code expr_deep_equal",
    "transform": "PassContext Sequential",
    "ir": "assert_structural_equal Op register_intrin_lowering register_op_attr IRModule",
    "ir.transform": "PassContext",
    "ir.instrument": "pass_instrument",
    "target": "Target cuda create",
    "nd": "array empty from_dlpack NDArray",
    "runtime": "convert enabled load_module DataType",
    "testing": "assert_allclose device_enabled uses_gpu requires_gpu enabled_targets requires_llvm "
    "requires_cuda parameter parameters fixture parametrize_targets check_numerical_grads main reference "
    "check",
    "testing.plugin": "target dev",
    "topi": "add subtract multiply divide floor_divide mod floor_mod power maximum minimum less greater "
    "equal not_equal less_equal greater_equal logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor bitwise_not left_shift right_shift exp sign identity cast clip fast_exp "
    "fast_tanh fast_erf sum max min prod all any argmax argmin full full_like elemwise_sum broadcast_to "
    "reshape transpose expand_dims squeeze concatenate stack split take where strided_slice flip gather "
    "arange repeat tile reinterpret one_hot matmul tensordot einsum",
    "topi.utils": "get_const_tuple get_const_int",
    "topi.tag": "ELEMWISE BROADCAST",
    "topi.math": "exp cast",
    "topi.transform": "reshape where one_hot",
    "topi.nn": "relu pool1d pool2d pool3d softmax log_softmax conv2d conv2d_nchw dense pad matmul dilate "
    "leaky_relu prelu global_pool depth_to_space space_to_depth",
    "topi.nn.pooling": "pool2d",
    "topi.generic": SCHEDULES,
    "topi.x86": SCHEDULES,
    "topi.cuda": f"{SCHEDULES} conv2d_nchw",
    "topi.testing": "get_broadcast_schedule get_injective_schedule get_elemwise_schedule "
    "get_reduce_schedule dispatch get_conv2d_nchw_implement poolnd_python conv2d_nchw_python softmax_python "
    "log_softmax_python dilate_python strided_slice_python gather_python depth_to_space_python "
    "space_to_depth_python one_hot",
    "contrib.nvcc": "have_fp16 have_int8",
    "contrib.utils": "tempdir",
    "contrib.cc": "create_shared",
    "contrib.pickle_memoize": "memoize",
    "contrib.clang": "create_llvm",
    "arith": "Analyzer",
    "contrib.cblas": "matmul",
}
RESOLVE = """
import functools, importlib, json, sys, tensorsched

for path, names in json.loads(sys.argv[1]):
    parts = [part for part in path.split(".") if part]
    imported = lambda: importlib.import_module(".".join(["tensorsched", *parts]))
    reached = lambda: functools.reduce(getattr, parts, tensorsched)
    first, second = (imported(), reached()) if sys.argv[2] == "import" else (reached(), imported())
    print(path, first is second, [name for name in names if not hasattr(first, name)])
"""


def python(*arguments):
    return subprocess.check_output([sys.executable, "-c", *arguments], text=True).splitlines()


@pytest.mark.parametrize("way", ["import", "attribute"])
def test_every_name_resolves(way):
    names = {path: set(listed.split()) for path, listed in NAMES.items()}
    for path in (*paths.ALIASES, *paths.BORROWED):
        names.setdefault(path, set()).update(" ".join(paths.BORROWED.get(path, {}).values()).split())
    table = [(path, sorted(listed)) for path, listed in names.items()]
    assert python(RESOLVE, json.dumps(table), way) == [f"{path} True []" for path in names]


def test_an_alias_is_the_module_itself():
    from tensorsched._ffi.base import TVMError
    from tensorsched.ir.transform import PassContext

    assert ts.tir.transform is ts.ir.transform is ts.transform and ts.nd is ts.runtime.ndarray
    assert PassContext is ts.transform.PassContext and ts.transform.__name__ == "tensorsched.transform"
    assert TVMError is ts.TVMError and issubclass(TVMError, RuntimeError)


def test_dir_lists_what_has_not_loaded():
    assert python("import tensorsched as ts; print({'build', 'ir', 'nd', 'topi'} <= set(dir(ts)))") == [
        "True"
    ]


def test_parts_load_when_first_used():
    program = """
import sys, tensorsched as ts
print(sorted(name for name in sys.modules if name.startswith(("tensorsched.", "numpy"))))
A = ts.te.placeholder((4,))
B = A + 1.0
ts.build(ts.te.create_schedule(B.op), [A, B])
heavy = {"pytest", "torch", "cupy", "pyopencl", *(f"tensorsched.{x}" for x in ("topi", "testing", "contrib"))}
print(heavy & set(sys.modules))
"""
    assert python(program) == ["['tensorsched.paths']", "set()"]


@pytest.mark.parametrize("path", paths.NOT_OFFERED)
def test_what_is_not_offered_names_a_remedy(path):
    *parents, name = path.split(".")
    parent = functools.reduce(getattr, parents, ts)
    assert not hasattr(parent, name)
    attempts = [
        (AttributeError, lambda: getattr(parent, name)),
        (ImportError, lambda: importlib.import_module(f"tensorsched.{path}.part")),
        (ImportError, lambda: exec(f"from {parent.__name__} import {name}")),
    ]
    for error, attempt in attempts:
        with pytest.raises(error, match=f"does not offer TVM's {path}") as raised:
            attempt()
        assert paths.NOT_OFFERED[path] in str(raised.value)


def test_unknown_names_fail_as_usual():
    for module in (ts, ts.ir, ts.tir, ts.te, ts.topi, ts.topi.cuda, ts.testing):
        assert not any(hasattr(module, name) for name in ("nonsense", "__wrapped__", "a.b", ""))
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module("tensorsched.ir.nonsense")
