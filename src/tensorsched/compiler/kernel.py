"""`@jit`, and the choice of a compiled kernel for the arguments of a launch."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, MethodType
from typing import Any

from tensorsched.compiler import launcher
from tensorsched.compiler.arguments import Constant, Group, Pointer, Survey
from tensorsched.compiler.compiled import CompiledKernel, Options, grid_of
from tensorsched.compiler.errors import compiling
from tensorsched.compiler.source import Source
from tensorsched.compiler.targets import target_for
from tensorsched.error import TVMError
from tensorsched.language import builder
from tensorsched.language.constants import constexpr, unwrapped
from tensorsched.language.whole.values import Tensor
from tensorsched.runtime.dlpack import is_array

_INTERPRET = ("TENSORSCHED_INTERPRET", "TRITON_INTERPRET")


class KernelInterface:
    """Whatever is launched as `kernel[grid](...)`. Its `launch` takes the grid first."""

    launch: Callable[..., Any]
    fn: Any
    arg_names: list[str]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return MethodType(self.launch, () if grid is None else grid)

    def run(self, *arguments: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        return self.launch(NO_LAUNCH if warmup else grid, *arguments, **keywords)

    def warmup(self, *arguments: Any, grid: Any = None, **keywords: Any) -> Any:
        """Compile for these arguments, and launch nothing."""
        return self.launch(NO_LAUNCH, *arguments, **keywords)


NO_LAUNCH = object()


class JITFunction(KernelInterface):
    is_for_kernels = True

    def __init__(
        self,
        fn: FunctionType,
        interpret: bool = False,
        target: Any = None,
        debug: bool | None = None,
        do_not_specialize: Collection[int | str] | None = None,
        do_not_specialize_on_alignment: Collection[int | str] | None = None,
        noinline: bool | None = None,
        **described: Any,
    ) -> None:
        """`noinline`, `version`, `repr` and `launch_metadata` are accepted from Triton programs."""
        if not isinstance(fn, FunctionType):
            raise TVMError(f"@jit decorates a function, not {fn!r}. Put it below any other decorator.")
        if unknown := described.keys() - {"version", "repr", "launch_metadata"}:
            raise TVMError(f"@jit has no option {min(unknown)}.")
        functools.update_wrapper(self, fn)
        self.fn, self.source, self.target, self.debug = fn, Source(fn), target, debug
        self.interpret = interpret or any(os.environ.get(name) == "1" for name in _INTERPRET)
        self.arg_names = list(self.source.signature.parameters)
        general = [*(do_not_specialize or ()), *(do_not_specialize_on_alignment or ())]
        self._general = {each if isinstance(each, str) else self.arg_names[each] for each in general}
        self.compiled: dict[Any, CompiledKernel] = {}
        self._known: dict[Any, tuple[Callable[..., None], CompiledKernel]] = {}

    def __repr__(self) -> str:
        return f"JITFunction({self.fn.__module__}:{self.fn.__qualname__})"

    @property
    def src(self) -> str:
        return "\n".join(self.source.lines) + "\n"

    @functools.cached_property
    def constants(self) -> list[str]:
        return [name for name, annotation in self.source.annotations.items() if annotation is constexpr]

    @functools.cached_property
    def launch(self) -> Callable[..., Any]:  # type: ignore[override]
        if self.tensor_kernel is not None:
            raise TVMError(
                f"{self.fn.__name__} takes typed tensors, so it has no grid. Call it as "
                f"{self.fn.__name__}(...)."
            )
        if any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in self.source.signature.parameters.values()
        ):
            raise TVMError(
                f"{self.fn.__name__} cannot be launched with *args or **kwargs. Give it a tuple instead."
            )
        return launcher.make_launcher(self.source, self.constants, self._known, self._first_launch)

    @functools.cached_property
    def tensor_kernel(self) -> Any:
        if not any(isinstance(annotation, Tensor) for annotation in self.source.annotations.values()):
            return None
        from tensorsched.compiler.tensor_kernel import TensorKernel  # It brings in the auto-scheduler.

        return TensorKernel(self.source, self.target, self.interpret)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Inside a kernel, the call is compiled in place. Outside one, it runs a typed tensor kernel."""
        active = builder.active.get()
        if active is None and self.tensor_kernel is not None:
            return self.tensor_kernel(*arguments, **keywords)
        if active is None:
            raise TVMError(f"{self.fn.__name__} needs a grid. Launch it as {self.fn.__name__}[grid](...).")
        if not isinstance(active, builder.Builder):
            return self.fn(*arguments, **keywords)
        bound = self.source.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        values = {name: unwrapped(value) for name, value in bound.arguments.items()}
        if not active.runs_at_once:
            return active.inline(active, self.source, values)
        from tensorsched.compiler.interpreting import as_python

        bound.arguments.update(values)
        return as_python(self.source)(*bound.args, **bound.kwargs)

    @compiling
    def _first_launch(self, grid: Any, values: Mapping[str, Any], given: dict[str, Any], key: Any) -> Any:
        survey, annotations = Survey(), self.source.annotations
        kinds = {
            name: survey.kind(name, x, annotations[name], name not in self._general)
            for name, x in values.items()
        }
        given = {
            "debug": self.debug,
            **{x: values[x] for x in ("num_warps", "num_stages") if x in values},
            **given,
        }
        target = target_for(given.pop("target", self.target), survey.arrays)
        options = Options.of(self.fn.__name__, given)
        extents = None if grid is NO_LAUNCH else grid_of(grid, lambda: dict(values))
        if self.interpret:
            from tensorsched.compiler.interpreting import interpret

            interpret(self.source, kinds, survey, extents or (0, 0, 0))
            return None
        variant = (*kinds.values(), repr(target), options)
        if variant not in self.compiled or not self.compiled[variant].is_current:
            self.compiled[variant] = CompiledKernel(self.source, kinds, target, options)
        kernel = self.compiled[variant]
        self._remember(key, kernel, values)
        if extents is not None:
            kernel.call(*survey.leaves, *extents)
        return kernel

    def _remember(self, key: Any, kernel: CompiledKernel, values: Mapping[str, Any]) -> None:
        """Let the launcher find `kernel`, if its key and the native checks tell all that was assumed."""
        passed = {name: kind for name, kind in kernel.kinds.items() if name not in self.constants}
        for name, kind in passed.items():
            if isinstance(kind, Group) or (
                isinstance(kind, Pointer) and not (kind.is_aligned and is_array(values[name]))
            ):
                return
        if (
            new_types := {type(values[name]) for name, kind in passed.items() if isinstance(kind, Pointer)}
            - launcher.ARRAY_TYPES
        ):
            launcher.ARRAY_TYPES.update(new_types)  # The key was made without their dtypes.
            return
        kept = [n for n, kind in enumerate((*passed.values(), *"xyz")) if not isinstance(kind, Constant)]
        pick, call = operator.itemgetter(*kept), kernel.call
        try:
            self._known[key] = (
                (call if len(kept) == len(passed) + 3 else lambda *given: call(*pick(given))),
                kernel,
            )
        except TypeError:  # An option such as `extern_libs` is a dictionary.
            return


def jit(fn: Any = None, **options: Any) -> Any:
    """Make a kernel of a function, which is compiled at its first launch.

    See `JITFunction` for the options.
    """
    return functools.partial(jit, **options) if fn is None else JITFunction(fn, **options)


def must_use_result(advice: Any, more: str = "") -> Any:
    """Make it an error to drop a jit function's result.

    Given text, it is a decorator that adds that advice.
    """
    if isinstance(advice, str):
        return functools.partial(must_use_result, more=advice)
    advice.unused_result = more
    return advice
