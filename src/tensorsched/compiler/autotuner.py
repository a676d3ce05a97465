"""`autotune` and `heuristics`: decorators that supply some of a kernel's arguments."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorsched import abi
from tensorsched.compiler.arguments import Survey, key_of
from tensorsched.compiler.errors import CompileTimeAssertionFailure, OutOfResources
from tensorsched.compiler.kernel import NO_LAUNCH, JITFunction, KernelInterface
from tensorsched.error import TVMError
from tensorsched.runtime.dlpack import is_array
from tensorsched.runtime.ndarray import NDArray
from tensorsched.runtime.timing import call_times


class Config:
    """Values for some of a kernel's constants, and the options to launch it with."""

    def __init__(
        self,
        kwargs: Mapping[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self.kwargs, self.num_warps, self.num_stages = dict(kwargs), num_warps, num_stages
        self.num_ctas, self.maxnreg, self.pre_hook = num_ctas, maxnreg, pre_hook

    def all_kwargs(self) -> dict[str, Any]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **self.kwargs}

    def __repr__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())


class _Wrapper(KernelInterface):
    def __init__(self, fn: KernelInterface) -> None:
        if not isinstance(fn, KernelInterface):
            raise TVMError(f"@autotune and @heuristics go above @jit, but this is {fn!r}.")
        self.fn, self.arg_names = fn, fn.arg_names
        self.kernel: JITFunction = fn if isinstance(fn, JITFunction) else fn.kernel  # type: ignore[attr-defined]
        self.base_fn = self.kernel.fn
        parameters = self.kernel.source.signature.parameters.values()
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def by_name(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self.arg_names, arguments, strict=False)), **keywords}


class Heuristics(_Wrapper):
    def __init__(self, fn: KernelInterface, values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> None:
        super().__init__(fn)
        self.values = values

    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for name, heuristic in self.values.items():
            keywords[name] = heuristic(self.by_name(arguments, keywords))
        return self.fn.launch(grid, *arguments, **keywords)


def _copy_of(array: Any) -> Any:
    if isinstance(array, NDArray):
        return array.numpy()
    return array.detach().clone() if hasattr(array, "detach") else array.copy()


def _put(array: Any, values: Any) -> None:
    if isinstance(array, NDArray):
        array.copyfrom(array.numpy() * 0 if isinstance(values, int) else values)
    else:
        (array.detach() if hasattr(array, "detach") else array)[...] = values


class Autotuner(_Wrapper):
    def __init__(
        self,
        fn: KernelInterface,
        configs: Sequence[Config],
        key: Sequence[str],
        prune_configs_by: Mapping[str, Any] | None = None,
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., None] | None = None,
        post_hook: Callable[..., None] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        do_bench: Callable[..., Any] | None = None,
        use_cuda_graph: bool = False,
        cache_results: bool = False,
    ) -> None:
        super().__init__(fn)
        self.configs, self.keys, self.pruning = (
            list(configs) or [Config({})],
            list(key),
            prune_configs_by or {},
        )
        self.reset_to_zero, self.restore_value = list(reset_to_zero or ()), list(restore_value or ())
        self.pre_hook, self.post_hook, self.do_bench = pre_hook, post_hook, do_bench
        self.milliseconds = warmup or 5, rep or 25
        if unknown := {*self.reset_to_zero, *self.restore_value} - {*self.arg_names}:
            raise TVMError(
                f"autotune names {min(unknown)}, which is not a parameter of {self.base_fn.__name__}."
            )
        self.cache: dict[Any, Config] = {}
        self.configs_timings: dict[Config, float] = {}  # In milliseconds, from the latest search.
        self.best_config: Config | None = None

    def launch(self, grid: Any, /, *arguments: Any, **keywords: Any) -> Any:
        values = self.by_name(arguments, keywords)
        key = (
            *[key_of(values.get(name)) for name in self.keys],
            *[
                (each.dtype, str(getattr(each, "device", "")))
                for each in values.values()
                if hasattr(each, "dtype")
            ],
        )
        if (config := self.cache.get(key)) is None:
            candidates = self._pruned(values, keywords)
            if grid is NO_LAUNCH:
                return [self._run(each, grid, arguments, keywords) for each in candidates]
            is_settled = len(candidates) == 1 or self.kernel.interpret
            config = self.cache[key] = (
                candidates[0] if is_settled else self._search(candidates, grid, arguments, keywords)
            )
        self.best_config = config
        return self._run(config, grid, arguments, keywords)

    def _run(self, config: Config, grid: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if not config.kwargs.keys().isdisjoint(keywords):
            raise TVMError(
                f"{min(config.kwargs.keys() & keywords)} is chosen by autotune, so a launch cannot give it "
                "too."
            )
        keywords = {**config.all_kwargs(), **keywords}
        if config.pre_hook is not None:
            config.pre_hook(self.by_name(arguments, keywords))
        return self.fn.launch(grid, *arguments, **keywords)

    def _pruned(self, values: dict[str, Any], keywords: Mapping[str, Any]) -> list[Config]:
        configs = self.configs
        if prune := self.pruning.get("early_config_prune"):
            configs = list(prune(configs, values, **keywords))
        if not configs:
            raise TVMError(f"early_config_prune leaves {self.base_fn.__name__} no configuration.")
        if model := self.pruning.get("perf_model"):
            top = self.pruning.get("top_k", 1.0)
            count = max(int(len(self.configs) * top), 1) if isinstance(top, float) and top <= 1 else int(top)
            configs = sorted(configs, key=lambda config: model(**values, **config.all_kwargs()))[:count]
        return configs

    def _search(
        self, candidates: Sequence[Config], grid: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Config:
        """Every array that the kernel writes is put back afterwards, so that the trials leave no trace."""
        values, kernels = self.by_name(arguments, keywords), {}
        for config in candidates:
            try:
                kernels[config] = self._run(config, NO_LAUNCH, arguments, keywords)
            except (OutOfResources, CompileTimeAssertionFailure):
                if not kernels and config is candidates[-1]:
                    raise
        written = {name for kernel in kernels.values() for name in kernel.written} | {*self.restore_value}
        survey = Survey()
        for name in written & values.keys():
            survey.kind(name, values[name])
        saved = [(array, _copy_of(array)) for array in survey.leaves if is_array(array)]
        each_time = [pair for pair in saved if any(pair[0] is values[name] for name in self.restore_value)]
        zeroed = [(values[name], 0) for name in self.reset_to_zero if values.get(name) is not None]

        def trial(config: Config) -> None:
            for array, contents in (*each_time, *zeroed):
                _put(array, contents)
            if self.pre_hook is not None:
                self.pre_hook({**values, **config.all_kwargs()})
            self._run(config, grid, arguments, keywords)
            if self.post_hook is not None:
                self.post_hook({**values, **config.all_kwargs()}, exception=None)

        try:
            self.configs_timings = {
                each: self._time(functools.partial(trial, each), kernels[each]) for each in kernels
            }
        finally:
            for array, contents in (*saved, *zeroed):
                _put(array, contents)
        if self.pre_hook is not None:
            self.pre_hook(values, reset_only=True)
        best = min(self.configs_timings, key=self.configs_timings.__getitem__)
        if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
            print(f"The best configuration of {self.base_fn.__name__} is {best}.")
        return best

    def _time(self, trial: Callable[[], None], kernel: Any) -> float:
        if self.do_bench is not None:
            return float(self.do_bench(trial, quantiles=(0.5, 0.2, 0.8))[0])
        times = sorted(call_times(trial, *self.milliseconds, kernel.target.kind.device_type == abi.CUDA))
        return times[len(times) // 2]


def autotune(
    configs: Sequence[Config], key: Sequence[str], *options: Any, **more: Any
) -> Callable[..., Autotuner]:
    """Time each configuration whenever the parameters in `key` have new values, and keep the best."""
    return lambda fn: Autotuner(fn, configs, key, *options, **more)


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[..., Heuristics]:
    """Work out some arguments from the others, which each function gets by name."""
    return lambda fn: Heuristics(fn, values)
