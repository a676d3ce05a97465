"""Passes, and the context that configures and watches them."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tensorsched.error import TVMError, call_user
from tensorsched.tir.function import IRModule, PrimFunc
from tensorsched.transform.instrument import PassInstrument

LAST_PHASE = 3
# The type of each key's value, or for a group of options the type of each.
_CONFIG_KEYS: dict[str, Any] = {
    "tir.add_lower_pass": list | tuple,
    "tir.UnrollLoop": dict.fromkeys(
        ("auto_max_step", "explicit_unroll", "auto_max_depth", "auto_max_extent"), int
    ),
    "tir.LoopPartition": {"partition_const_loop": int},
    "tir.noalias": int,
    "tir.disable_vectorize": int,
    "tir.instrument_bound_checkers": int,
    "tir.disable_assert": int,
    # These tune passes of TVM's that work differently here. They are accepted and change nothing.
    "tir.InjectDoubleBuffer": {"split_loop": int},
    "tir.detect_global_barrier": int,
    "tir.disable_cse_tir": int,
    "tir.use_async_copy": int,
}
_entered: contextvars.ContextVar[tuple[PassContext, ...]] = contextvars.ContextVar("contexts", default=())


def _check_options(options: Any, known: Mapping[str, Any], owner: str) -> None:
    if not isinstance(options, Mapping):
        raise TVMError(f"{owner} must be a dictionary, not {options!r}.")
    for key, value in options.items():
        if key not in known:
            raise TVMError(f"{owner} has no key {key!r}. Its keys are {', '.join(known)}.")
        if isinstance(known[key], dict):
            _check_options(value, known[key], key)
        elif not isinstance(value, known[key]):
            wanted = "a bool or an integer" if known[key] is int else "a list"
            raise TVMError(f"{key} must be {wanted}, not {value!r}.")


def _names(names: Iterable[str] | None, parameter: str) -> list[str]:
    if isinstance(names, str):
        raise TVMError(f"{parameter} takes a list of names. Write [{names!r}].")
    return list(names or ())


class PassContext:
    """Options for the passes that run inside `with PassContext(...):`, in this thread."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[PassInstrument] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        _check_options(config or {}, _CONFIG_KEYS, "The config")
        self.opt_level = opt_level
        self.required_pass = _names(required_pass, "required_pass")
        self.disabled_pass = _names(disabled_pass, "disabled_pass")
        self.config: dict[str, Any] = dict(config or {})
        self.instruments = list(instruments or ())
        for instrument in self.instruments:
            if not isinstance(instrument, PassInstrument):
                raise TVMError(f"{instrument!r} is not an instance of a class marked with @pass_instrument.")
        for entry in self.config.get("tir.add_lower_pass", ()):
            match entry:
                case (int(phase), Pass()) if phase >= 0:
                    continue
            raise TVMError(
                f"tir.add_lower_pass takes (phase, pass) pairs, not {entry!r}. A phase is 0 to {LAST_PHASE}, "
                "and tir.transform.prim_func_pass makes a pass of a function."
            )

    @staticmethod
    def current() -> PassContext:
        entered = _entered.get()
        return entered[-1] if entered else PassContext()

    def __enter__(self) -> PassContext:
        for position, instrument in enumerate(self.instruments):
            try:
                call_user(instrument.enter_pass_ctx)
            except Exception:
                for started in self.instruments[:position]:
                    call_user(started.exit_pass_ctx)
                raise
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])
        for instrument in self.instruments:
            call_user(instrument.exit_pass_ctx)

    def user_passes(self, phase: int) -> list[Pass]:
        """The passes that the config adds at `phase`, for a `Sequential` to run."""
        added = self.config.get("tir.add_lower_pass", ())
        return [each for at, each in added if min(at, LAST_PHASE) == phase]

    def allows(self, candidate: Pass, mod: IRModule) -> bool:
        """Whether a `Sequential` runs `candidate`."""
        info = candidate.info
        if not candidate.optional:
            return True
        if info.name in self.disabled_pass:
            return False
        if info.name in self.required_pass:
            return True
        if info.opt_level > self.opt_level:
            return False
        # Every instrument is asked, even after one has said no.
        answers = [call_user(instrument.should_run, mod, info) for instrument in self.instruments]
        return all(answers)


class PassInfo(NamedTuple):
    opt_level: int
    name: str
    required: tuple[str, ...] = ()


class Pass:
    """A function from a module to a module. Calling it always runs it; only a `Sequential` skips passes."""

    def __init__(
        self, info: PassInfo, transform: Callable[[IRModule, PassContext], IRModule], optional: bool = True
    ) -> None:
        self.info = info
        self.optional = optional  # Whether the answer is right without it.
        self._transform = transform

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise TVMError(
                f"Pass {self.info.name} takes an IRModule, not {type(mod).__name__}. "
                "IRModule.from_expr makes one of a function."
            )
        context = PassContext.current()
        for instrument in context.instruments:
            call_user(instrument.run_before_pass, mod, self.info)
        mod = self._transform(mod, context)
        for instrument in context.instruments:
            call_user(instrument.run_after_pass, mod, self.info)
        return mod

    def __repr__(self) -> str:
        return f"Pass({self.info.name}, opt_level={self.info.opt_level})"


class Sequential(Pass):
    """Passes in order, without those that the current context turns off."""

    def __init__(
        self,
        passes: Iterable[Pass] | None = None,
        opt_level: int = 0,
        name: str = "sequential",
        required: Iterable[str] | None = None,
    ) -> None:
        self.passes = list(passes or ())
        for each in self.passes:
            if not isinstance(each, Pass):
                raise TVMError(f"{each!r} is not a pass. Make one with prim_func_pass or module_pass.")
        info = PassInfo(opt_level, name, tuple(_names(required, "required")))
        super().__init__(info, self._run, all(each.optional for each in self.passes))

    def _run(self, mod: IRModule, context: PassContext) -> IRModule:
        for each in self.passes:
            if context.allows(each, mod):
                mod = each(mod)
        return mod


def builtin_pass(name: str, function: Callable[[PrimFunc], PrimFunc], optional: bool = False) -> Pass:
    """One of the compiler's own passes. Unless it is `optional`, nothing can turn it off."""

    def transform(mod: IRModule, context: PassContext) -> IRModule:
        return IRModule({key: function(func) for key, func in mod.functions.items()})

    return Pass(PassInfo(0, name), transform, optional)


def _checked(result: Any, kind: type, name: str) -> Any:
    if not isinstance(result, kind):
        hint = "func.with_body(stmt), or func itself" if kind is PrimFunc else "the module"
        raise TVMError(
            f"Pass {name} must return a {kind.__name__}, but returned {type(result).__name__}. Return {hint}."
        )
    return result


def _on_functions(callback: Callable[..., Any], name: str, mod: IRModule, context: PassContext) -> IRModule:
    results = {key: call_user(callback, func, mod, context) for key, func in mod.functions.items()}
    return IRModule({key: _checked(result, PrimFunc, name) for key, result in results.items()})


def _on_module(callback: Callable[..., Any], name: str, mod: IRModule, context: PassContext) -> IRModule:
    # The callback gets a copy, which it may update in place.
    return _checked(call_user(callback, IRModule(mod.functions), context), IRModule, name)


def _pass_maker(apply: Callable[..., IRModule], method: str) -> Callable[..., Any]:
    """A decorator that makes a pass of a function, or a class of passes of a class that has `method`."""

    def make(
        pass_func: Any = None,
        opt_level: int = 0,
        name: str | None = None,
        required: Iterable[str] | None = None,
    ) -> Any:
        if pass_func is None:
            return functools.partial(make, opt_level=opt_level, name=name, required=required)
        if not callable(getattr(pass_func, method, None) if isinstance(pass_func, type) else pass_func):
            raise TVMError(f"A pass is made of a function or of a class with {method}, not {pass_func!r}.")
        title = name or str(getattr(pass_func, "__name__", "pass"))
        info = PassInfo(opt_level, title, tuple(_names(required, "required")))
        if not isinstance(pass_func, type):
            return Pass(info, functools.partial(apply, pass_func, title))

        class ClassPass(Pass):
            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                self._instance = pass_func(*arguments, **keywords)
                super().__init__(info, functools.partial(apply, getattr(self._instance, method), title))

            def __getattr__(self, attribute: str) -> Any:
                return getattr(object.__getattribute__(self, "_instance"), attribute)

        return functools.update_wrapper(ClassPass, pass_func, updated=())

    return make


prim_func_pass = _pass_maker(_on_functions, "transform_function")  # Of `f(func, mod, ctx)`.
module_pass = _pass_maker(_on_module, "transform_module")  # Of `f(mod, ctx)`.


def Apply(ftransform: Callable[[PrimFunc], PrimFunc]) -> Pass:
    """The pass that applies `ftransform` to every function."""
    return prim_func_pass(lambda func, mod, context: ftransform(func), name="Apply")
