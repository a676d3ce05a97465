"""Every public path that is not where its code lives, and the parts of TVM that are not offered.

The tables hold only text, so nothing loads before it is used and no layer imports one above it.
All paths are relative to the package.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Other names for modules.
ALIASES = {
    "nd": "runtime.ndarray",
    "instrument": "transform.instrument",
    "ir.base": "ir",
    "ir.expr": "ir",
    "ir.op": "ir",
    "ir.instrument": "transform.instrument",
    "ir.module": "tir.function",
    "ir.transform": "transform",
    "tir.analysis": "analysis",
    "tir.op": "tir",
    "tir.generic": "tir.operators",
    "topi.util": "topi.utils",
    "contrib.util": "contrib.utils",
    "tir.transform": "transform",
    "_ffi.base": "error",
    "runtime.autotuner": "compiler.autotuner",
    "runtime.errors": "compiler.errors",
    "runtime.jit": "compiler.kernel",
    "language.extra.cuda.libdevice": "language.extra.libdevice",
}

# For each namespace, the names that it takes from other modules. One that has no file is made from its entry.
BORROWED = {
    "": {
        "auto": "autoschedule",
        "auto.tuning": "tune",
        "interop.arrays": "op",
        "interop.pytorch": "torch_op",
        "compiler": "CompilationError compile",
        "compiler.autotuner": "Config autotune heuristics",
        "compiler.errors": "OutOfResources",
        "compiler.kernel": "JITFunction KernelInterface jit must_use_result",
        "compiler.arguments": "TensorWrapper reinterpret set_allocator",
        "language.constants": "cdiv constexpr_function next_power_of_2",
        "driver": "build lower",
        "error": "TVMError",
        "runtime.devices": "cl context cpu cuda device gpu opencl",
        "runtime.registry": "get_global_func register_func",
        "tir": "DataType IRModule",
    },
    "_ffi": {"error": "TVMError", "runtime.registry": "get_global_func register_func"},
    "ir": {
        "tir": "IRModule Op PointerType PrimExpr Range",
        "tir.intrinsic": "register_op_attr",
        "tir.structural": "assert_structural_equal structural_equal",
        "transform.intrinsic_rules": "register_intrin_lowering",
    },
    "runtime": {
        "compiler.autotuner": "Autotuner Config Heuristics autotune heuristics",
        "compiler.errors": "OutOfResources",
        "compiler.kernel": "JITFunction KernelInterface",
    },
    "language": {
        "language.whole.operations": "amax amin concat div matmul mean neg one_hot pow reciprocal relu "
        "set_cube_tile_shapes set_vec_tile_shapes tanh",
        "language.whole.regions": "assemble loop transpose",
        "language.whole.values": "DYNAMIC STATIC Tensor",
    },
    "tools": {},
    "tools.tensor_descriptor": {"compiler.arguments": "TensorDescriptor"},
    "language.extra.cuda": {},
    "te.tensor": {"te.operation": "ComputeOp ExternOp Operation PlaceholderOp ScanOp"},
    "testing": {
        "testing.benchmarking": "Benchmark do_bench perf_report",
        "testing.compare": "check reference",
        "testing.marks": "exclude_targets known_failing_targets main parametrize_targets requires_cuda "
        "requires_gpu requires_llvm requires_opencl uses_gpu",
        "testing.numerics": "assert_allclose assert_close check_numerical_grads",
        "testing.fixtures": "fixture parameter parameters",
        "testing.targets": "device_enabled enabled_targets",
    },
}

_WRITE_OPERATORS = "Write the operators with te or topi, and call them from NumPy, CuPy or PyTorch."
_SCHEDULE = "Schedule with te.create_schedule, or take a default from topi.generic.schedule_injective."
_TUNE = "Search for a schedule with tensorsched.tune(args, target), or take one by rule from autoschedule."
_WRITE_LOOPS = "Write the loops with tir.ir_builder, inside te.extern to use them in a tensor graph."
_RUN_THERE = "Run on the machine itself, or copy over the file that Module.export_library writes."
# What to do instead.
NOT_OFFERED = {
    **dict.fromkeys(("relay", "relax", "contrib.graph_executor", "contrib.graph_runtime"), _WRITE_OPERATORS),
    **dict.fromkeys(("autotvm", "auto_scheduler", "meta_schedule"), _TUNE),
    **dict.fromkeys(("dlight", "tir.Schedule", "tir.schedule"), _SCHEDULE),
    **dict.fromkeys(("script", "te.hybrid", "hybrid"), _WRITE_LOOPS),
    **dict.fromkeys(("rpc", "micro"), _RUN_THERE),
    "te.create_prim_func": "Take the function of a schedule: lower(te.create_schedule(T.op), args)['main'].",
    "tir.TensorIntrin": "Declare the intrinsic with te.decl_tensor_intrin, and use Stage.tensorize.",
    "contrib.tedd": "Schedule.draw() draws the stages, and Schedule.graph() gives them as a networkx graph.",
    **dict.fromkeys(
        ("contrib.cublas", "contrib.cudnn", "contrib.mkl", "contrib.dnnl"),
        "Call the library from a function given to register_func, through te.extern and tir.call_packed.",
    ),
}

_ROOT = "tensorsched"


def _relative(name: str) -> str:
    return name.removeprefix(_ROOT).removeprefix(".")


def load(path: str) -> ModuleType:
    """A module by its path. A method whose work is done in a higher layer reaches that through this."""
    return importlib.import_module(f"{_ROOT}.{path}")


def _not_offered(path: str) -> str:
    return f"tensorsched does not offer TVM's {path}. {NOT_OFFERED[path]}"


def lazy_names(module_name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` that give a module its submodules and its entries in the tables."""
    namespace = _relative(module_name)
    homes = {name: home for home, names in BORROWED.get(namespace, {}).items() for name in names.split()}

    def submodules() -> list[str]:
        folders = vars(sys.modules[module_name]).get("__path__", ())
        files = [entry.removesuffix(".py") for folder in folders for entry in os.listdir(folder)]
        made = (path.rpartition(".") for path in (*ALIASES, *BORROWED) if path)
        names = [*files, *(name for parent, _, name in made if parent == namespace)]
        return [name for name in names if name.isidentifier() and not name.startswith("__")]

    def find(name: str) -> Any:
        path = _relative(f"{module_name}.{name}")
        if path in NOT_OFFERED:
            raise AttributeError(_not_offered(path))
        if name in homes:
            value = getattr(load(homes[name]), name)
        elif name in submodules():
            value = load(path)
        else:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        setattr(sys.modules[module_name], name, value)
        return value

    return find, lambda: sorted({*vars(sys.modules[module_name]), *homes, *submodules()})


class _Importer:
    """Serves `import` for the paths that have no file. It is asked last."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{_ROOT}."):
            return None
        relative = _relative(name)
        if relative in NOT_OFFERED:
            # With no `name` on the error, `from tensorsched import relay` shows this message and not its own.
            raise ModuleNotFoundError(_not_offered(relative))
        loader: Any = self
        return (
            ModuleSpec(name, loader, is_package=True) if relative in ALIASES or relative in BORROWED else None
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        relative = _relative(module.__name__)
        if relative in ALIASES:
            sys.modules[module.__name__] = load(ALIASES[relative])
        else:
            vars(module).update(zip(("__getattr__", "__dir__"), lazy_names(module.__name__), strict=True))


sys.meta_path.append(_Importer())
