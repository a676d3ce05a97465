"""Targets: what kind of code to generate, and for which processor."""

from __future__ import annotations

import contextvars
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsched import abi
from tensorsched.error import TVMError


class TargetKind(NamedTuple):
    name: str
    device_type: int
    keys: tuple[str, ...]
    defaults: Mapping[str, int] = {}

    def __str__(self) -> str:
        return self.name


def _gpu(name: str, device_type: int, threads: int, warp: int) -> TargetKind:
    return TargetKind(
        name, device_type, (name, "gpu"), {"max_num_threads": threads, "thread_warp_size": warp}
    )


BACK_ENDS = ("llvm", "c", "cuda", "opencl")
# Programs name the other kinds in lists of targets to try, so they parse; only `build` refuses them.
KINDS = {
    kind.name: kind
    for kind in (
        TargetKind("llvm", abi.CPU, ("cpu",)),
        TargetKind("c", abi.CPU, ("cpu",)),
        _gpu("cuda", abi.CUDA, 1024, 32),
        _gpu("opencl", abi.OPENCL, 256, 1),
        TargetKind("stackvm", abi.CPU, ("cpu",)),
        _gpu("nvptx", abi.CUDA, 1024, 32),
        _gpu("vulkan", 7, 256, 1),
        _gpu("metal", 8, 256, 16),
        _gpu("rocm", 10, 256, 64),
        _gpu("webgpu", 15, 256, 1),
    )
}
_entered: contextvars.ContextVar[tuple[Target, ...]] = contextvars.ContextVar("targets", default=())


def _parse(text: str) -> dict[str, Any]:
    try:
        kind, *words = shlex.split(text)
    except ValueError:
        raise TVMError(
            f"Cannot read the target {text!r}. Write one such as 'llvm' or 'cuda -arch=sm_80'."
        ) from None
    options: dict[str, Any] = {"kind": kind}
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise TVMError(f"Cannot read {word!r} in the target {text!r}: options look like -mcpu=skylake.")
        key, equals, value = word.lstrip("-").partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("-") else "1"
        options[key] = int(value) if value.isdecimal() else value
    return options


def capability_of(arch: str) -> int:
    """90 for sm_90 and for sm_90a."""
    match = re.fullmatch(r"sm_(\d+)[a-z]?", arch)
    if match is None:
        raise TVMError(f"Unknown CUDA architecture {arch!r}. Write one such as -arch=sm_80.")
    return int(match[1])


class Target:
    """A target, from text such as "llvm -mcpu=core-avx2", a dictionary, or another Target.

    With no options it means the processor of this machine. `with target:` makes it the default of `build`.
    """

    def __init__(self, target: str | Mapping[str, Any] | Target, host: Any = None) -> None:
        if isinstance(target, Target):
            options = {"kind": target.kind.name, "host": target.host, **target.attrs}
        elif isinstance(target, str | Mapping):
            options = _parse(target) if isinstance(target, str) else dict(target)
        else:
            raise TVMError(f"A target is a string such as 'llvm' or a Target, not {target!r}.")
        name, written_host = options.pop("kind", None), options.pop("host", None)
        if name not in KINDS:
            raise TVMError(f"Unknown target {name!r}. The targets are {', '.join(BACK_ENDS)}.")
        self.kind: TargetKind = KINDS[name]
        self.host: Target | None = Target(host or written_host) if host or written_host else None
        self.attrs: dict[str, Any] = {**self.kind.defaults, **options}
        written_keys = self.attrs.get("keys", ())
        written_keys = written_keys.split(",") if isinstance(written_keys, str) else written_keys
        device = [self.attrs["device"]] if "device" in self.attrs else []
        self.keys = list(dict.fromkeys([*written_keys, *device, *self.kind.keys]))

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        entered = _entered.get()
        if not entered and not allow_none:
            raise TVMError("No target is current. Put this code under `with Target('llvm'):`.")
        return entered[-1] if entered else None

    @property
    def is_gpu(self) -> bool:
        return self.kind.device_type != abi.CPU

    @property
    def processor_names(self) -> tuple[str, ...]:
        """Its -mtriple, -mcpu and -mattr, each empty if it is as on this machine."""
        written = (self.attrs.get(key, "") for key in ("mtriple", "mcpu", "mattr"))
        return tuple(",".join(each) if isinstance(each, list | tuple) else str(each) for each in written)

    @property
    def max_num_threads(self) -> int:
        return int(self.attrs.get("max_num_threads", 1))

    @property
    def thread_warp_size(self) -> int:
        return int(self.attrs.get("thread_warp_size", 1))

    @property
    def arch(self) -> str:
        return str(self.attrs.get("arch", ""))

    @property
    def mcpu(self) -> str:
        return str(self.attrs.get("mcpu", ""))

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __repr__(self) -> str:
        words = [self.kind.name]
        for key, value in self.attrs.items():
            if self.kind.defaults.get(key) != value:
                words.append(f"-{key}={','.join(value) if isinstance(value, list | tuple) else value}")
        return shlex.join(words)


create = Target


def cuda(model: str = "unknown", arch: str | None = None, options: str | list[str] | None = None) -> Target:
    """The CUDA target, for this machine's GPU unless `arch` names another."""
    words = [options] if isinstance(options, str) else list(options or ())
    return Target(" ".join(["cuda", *([f"-arch={arch}"] if arch else []), *words]))
