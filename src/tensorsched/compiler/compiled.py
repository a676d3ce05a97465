"""One kernel, compiled for one kind of arguments on one target."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsched import codegen
from tensorsched.compiler import arguments
from tensorsched.compiler.arguments import (
    Group,
    Parameters,
    Pointer,
    Scalar,
    Survey,
    assembled,
    constant_kind,
)
from tensorsched.compiler.code_generator import Tracing
from tensorsched.compiler.errors import OutOfResources, compiling
from tensorsched.compiler.source import Source
from tensorsched.driver import without_tiles
from tensorsched.error import TVMError, user_facing
from tensorsched.language import dtypes
from tensorsched.language.builder import Builder, activated
from tensorsched.language.constants import constexpr
from tensorsched.runtime import Module
from tensorsched.runtime.function import Origin
from tensorsched.target import Target
from tensorsched.tir.axis import BLOCK_TAGS, IterVar
from tensorsched.tir.blocks import Program
from tensorsched.tir.expr import Var
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.tir.stmt import AttrStmt, sequence
from tensorsched.tir.walk import written_memory
from tensorsched.transform.launches import device_limit_problems
from tensorsched.transform.pipeline import lower_module, prepare_module

if TYPE_CHECKING:
    from tensorsched.report import Report

# Triton's launch options that tune its own compiler. They are accepted and change nothing.
_IDLE_OPTIONS = (
    *("num_ctas", "maxnreg", "enable_fp_fusion", "sanitize_overflow", "launch_pdl", "extern_libs"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "ir_override", "launch_cooperative_grid"),
)


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 3
    debug: bool = False

    @classmethod
    def of(cls, name: str, given: Mapping[str, Any]) -> Options:
        if unknown := given.keys() - {*cls._fields, *_IDLE_OPTIONS}:
            raise TVMError(
                f"{name} has no parameter {min(unknown)}, and that is no option such as num_warps."
            )
        options = cls(**{key: given[key] for key in cls._fields if given.get(key) is not None})
        if options.num_warps not in (1, 2, 4, 8, 16, 32):
            raise TVMError(f"num_warps must be a power of 2 from 1 to 32, not {options.num_warps!r}.")
        return options._replace(debug=bool(options.debug) or os.environ.get("TRITON_DEBUG") == "1")


def grid_of(grid: Any, values: Callable[[], Mapping[str, Any]]) -> tuple[int, ...]:
    """Three extents. A function is given the arguments by name."""
    grid = grid(values()) if callable(grid) else grid
    try:
        extents = tuple(map(operator.index, grid))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise TVMError(f"A grid is a tuple of one to three counts, such as (cdiv(n, BLOCK),), not {grid!r}.")
    return (*extents, 1, 1)[:3]


def _trace(source: Source, kinds: Mapping[str, Any], debug: bool) -> tuple[PrimFunc, Tracing]:
    grid = [Var(f"grid.{axis}") for axis in "xyz"]
    programs = [IterVar(None, f"program.{tag[-1]}", IterVar.ThreadIndex, tag) for tag in BLOCK_TAGS]
    builder = Builder([axis.var for axis in programs], grid, debug)
    parameters, tracing = Parameters(builder), Tracing(builder)
    with activated(builder):
        tracing.call(
            builder, source, {name: assembled(name, kind, parameters.add) for name, kind in kinds.items()}
        )
    body = sequence(builder.statements)
    for axis, extent in zip(programs, grid, strict=True):
        body = AttrStmt(axis, "thread_extent", extent, body)
    attributes = {"global_symbol": source.function.__name__, "tir.noalias": False, "takes_pointers": True}
    return PrimFunc(
        [*parameters.listed, *grid], body, attrs={**attributes, "aligned": parameters.aligned}
    ), tracing


@user_facing
def _build(func: PrimFunc, target: Target, options: Options) -> tuple[PrimFunc, Module]:
    written = func.with_body(Program(func.body, options.num_warps, max(options.num_stages, 1)))
    lowered = lower_module(IRModule.from_expr(without_tiles(written, target)))
    if target.is_gpu and (problems := device_limit_problems(lowered["main"], target)):
        raise OutOfResources(f"{problems} Use smaller tiles.")
    func = prepare_module(lowered, target)["main"]
    return func, Module([codegen.generate(func, target)], [Origin(written, target)])


class _Texts(Mapping[str, str]):
    """Each is made when it is asked for."""

    def __init__(self, makers: Mapping[str, Callable[[], str]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> str:
        return self._makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class CompiledKernel:
    """What a launch returns.

    `asm` has its block statements ("tir"), their loops ("lowered") and its source.
    """

    def __init__(self, source: Source, kinds: Mapping[str, Any], target: Target, options: Options) -> None:
        self.name, self.source, self.kinds, self.target = source.function.__name__, source, kinds, target
        func, tracing = _trace(source, kinds, options.debug)
        self.globals = tuple(tracing.globals.values())
        lowered, self.module = _build(func, target, options)
        self.call = self.module.entry_func
        self.written = {data.name.partition(".")[0] for data in written_memory(lowered.body)} & kinds.keys()
        texts: dict[str, Callable[[], str]] = {"tir": func.script, "lowered": lowered.script}
        code: Any = self.module.imported_modules[0] if target.is_gpu else self.module
        forms = {"llvm": {"llir": "ll", "asm": "asm"}, "cuda": {"cuda": "", "ptx": "ptx"}}
        for name, form in {"source": "", **forms.get(target.kind.name, {target.kind.name: ""})}.items():
            texts[name] = functools.partial(code.get_source, form)
        self.asm = _Texts(texts)
        resources: list[tuple[int, int, int]] = code.resources() if target.kind.name == "cuda" else []
        self.n_regs, spilled, shared = resources[0] if resources else (1, 0, 1)
        self.n_spills = spilled // 4  # In registers, as Triton counts them.
        shared = max(shared, 1)  # Programs divide by it.
        self.metadata = SimpleNamespace(name=self.name, target=target, shared=shared, **options._asdict())

    @property
    def is_current(self) -> bool:
        """Whether the globals that it read are still the same."""
        return all(scope.get(name) is value for scope, name, value in self.globals)

    def _init_handles(self) -> None:
        """Triton programs call this before they read `n_regs`, which is known here already."""

    def _flat(self, values: Sequence[Any], grid: Any) -> list[Any]:
        """The arguments of its native function."""
        names = [name for name, kind in self.kinds.items() if not isinstance(kind, arguments.Constant)]
        names = list(self.kinds) if len(values) == len(self.kinds) else names
        if len(values) != len(names):
            raise TVMError(f"{self.name} takes {', '.join(names)}, but was given {len(values)} arguments.")
        survey = Survey()
        for name, value in zip(names, values, strict=True):
            if not arguments.fits(
                self.kinds[name], survey.kind(name, value, _annotation_for(self.kinds[name]))
            ):
                raise TVMError(
                    f"This {self.name} was not compiled for such a value of {name}. Launch the jit function."
                )
        return [*survey.leaves, *grid_of(grid, lambda: dict(zip(names, values, strict=True)))]

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """Launch it with all its arguments in order, or with only those that are not constants."""

        def launch(*values: Any, stream: Any = None) -> None:
            self.call(*self._flat(values, grid))

        return launch

    def report(self, *values: Any, grid: Any, run: bool = True) -> Report:
        """`Module.report` for the launch `self[grid](*values)`."""
        return self.module.report(*self._flat(values, grid), run=run)


def _annotation_for(kind: Any) -> Any:
    return (
        constexpr
        if isinstance(kind, arguments.Constant)
        else kind.dtype
        if isinstance(kind, Scalar)
        else None
    )


class ASTSource:
    """A jit function, with the types of its parameters, such as "*fp32", and the values of its constants.

    `attrs` marks those that 16 divides, as in `{(0,): [["tt.divisibility", 16]]}`.
    """

    def __init__(
        self, fn: Any, signature: Mapping[Any, Any], constexprs: Any = None, attrs: Any = None
    ) -> None:
        self.fn, self.signature, self.constexprs, self.attrs = fn, signature, constexprs or {}, attrs or {}

    def _by_name(self, table: Mapping[Any, Any]) -> dict[str, Any]:
        positions = {key: key[0] if isinstance(key, tuple) else key for key in table}
        return {
            at if isinstance(at, str) else self.fn.arg_names[at]: table[key] for key, at in positions.items()
        }

    def kinds(self) -> dict[str, Any]:
        types, constants, marks = map(self._by_name, (self.signature, self.constexprs, self.attrs))

        def parsed(text: Any, is_aligned: bool) -> Any:
            if isinstance(text, tuple | list):
                return Group(arguments.as_tuple, tuple(parsed(each, False) for each in text))
            dtype = dtypes.from_name(text)
            if isinstance(dtype, dtypes.pointer_type):
                return Pointer(dtype.element_ty, dtype.element_ty.ir, is_aligned)
            return Scalar(dtype, is_aligned)

        kinds = {}
        for name, parameter in self.fn.source.signature.parameters.items():
            if name not in constants and types.get(name, "constexpr") != "constexpr":
                kinds[name] = parsed(
                    types[name], any(list(x) == ["tt.divisibility", 16] for x in marks.get(name, ()))
                )
            elif (value := constants.get(name, parameter.default)) is not parameter.empty:
                kinds[name] = constant_kind(name, value)
            else:
                raise TVMError(
                    f"The parameter {name} needs a type in `signature` or a value in `constexprs`."
                )
        return kinds


@compiling
def compile(src: ASTSource, target: Any = None, options: Mapping[str, Any] | None = None) -> CompiledKernel:
    """Compile a kernel with no arguments at hand, and with no need of the target's device."""
    if not isinstance(src, ASTSource):
        raise TVMError(f"compile takes an ASTSource(fn, signature, constexprs), not {type(src).__name__}.")
    resolved = Target(target or Target.current() or "llvm")
    return CompiledKernel(src.fn.source, src.kinds(), resolved, Options.of(src.fn.__name__, options or {}))
