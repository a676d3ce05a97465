"""From LLVM's text to optimised text, assembly, object code, and code that runs in this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import llvmlite
from llvmlite import binding
from llvmlite.binding.newpassmanagers import NewPassManager

from tensorsched.error import InternalError, TVMError
from tensorsched.runtime import cache, processor
from tensorsched.runtime.processor import Processor, find_processor, why_not_runnable

# llvmlite's own lock, which lets one thread in at a time. A second lock could deadlock with it, as code is
# unloaded wherever the garbage collector runs. Holding it also keeps a fork from copying LLVM in mid-call.
lock = binding.ffi.lib._lock._lock
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# The encodings of x86's vmovmskps, vmovmskpd and vpmovmskb. LLVM 22 folds short AVX-512 masks into them even
# where the result is wrong, as from a register that they cannot name (llvm-project 191304 and 198197).
_MOVE_MASK = re.compile(rb"(?:\xc5|\xc4.)[\x78\x79\x7c\x7d\xf8\xf9\xfc\xfd][\x50\xd7][\xc0-\xff]", re.DOTALL)
_NO_SHORT_MASKS = "-avx512vl"
_CONSTANT_MASK = re.compile(r"@llvm\.masked\.store\.v\d+i\d+.* x i1> <(.*)>")
_ZERO_DIVISOR = re.compile(r"fdiv [\w ]*<\d+ x \w+> \S+, <.*\b0\.0+e\+00")


def _parse(source: str, machine: Any, context: Any) -> Any:
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        return binding.parse_assembly(header + source, context)
    except RuntimeError as error:
        raise InternalError(f"This is a bug in tensorsched: its LLVM IR does not parse. {error}") from None


@contextlib.contextmanager
def parsed(machine: Any, source: str, *others: str) -> Iterator[Any]:
    """The sources as one LLVM module. It has its own context, as a context keeps every constant it sees."""
    with lock, binding.create_context() as context, _parse(source, machine, context) as module:
        for other in others:
            try:
                module.link_in(_parse(other, machine, context))
            except RuntimeError as error:
                raise TVMError(f"The functions cannot share an object file: {error}") from None
        try:
            module.verify()
        except RuntimeError as error:
            raise InternalError(f"This is a bug in tensorsched: its LLVM IR is invalid. {error}") from None
        yield module


def optimise(module: Any, machine: Any, thorough: bool = True, vectorizes: bool = True) -> None:
    """Run LLVM's -O3 pipeline, or only move variables into registers and inline what asks for it."""
    options = binding.create_pipeline_tuning_options(3 if thorough else 0)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = (
        thorough and vectorizes
    )
    builder = binding.create_pass_builder(machine, options)
    if thorough:
        passes = builder.getModulePassManager()
    else:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_always_inliner_pass()
    passes.run(module, builder)
    # A pass manager's own `close` frees nothing: it inherits an empty `_dispose` ahead of this one.
    NewPassManager._dispose(passes)
    passes.detach()


def _is_badly_vectorized(module: Any, source: str) -> bool:
    """LLVM 22 can leave a use ahead of its value, or skip a division if just the first lane is idle.

    It can also make an integer store of one lane, whose narrowing its back end then forgets. The back
    end also loses a select that discards a lane of 0 / 0.
    """
    try:
        module.verify()
    except RuntimeError:
        return True
    has_masks = any(function.name.startswith("llvm.masked.store") for function in module.functions)
    if has_masks and any(mask.count("true") == 1 for mask in _CONSTANT_MASK.findall(str(module))):
        return True
    if "fdiv" in source and _ZERO_DIVISOR.search(str(module)):
        return True
    blocks = (block.name for function in module.functions for block in function.blocks)
    return any(name.startswith(("pred.udiv", "pred.urem", "pred.sdiv", "pred.srem")) for name in blocks)


@functools.cache
def _share_compiler_helpers() -> None:
    """LLVM calls the C compiler's support library for what a CPU cannot do, such as rounding to float16."""
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)


class Loaded:
    """Object code linked into this process, and unmapped when this object is dropped."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] = {}) -> None:
        _share_compiler_helpers()
        library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            library.export_symbol(name)
        for name, address in imports.items():
            library.import_symbol(name, address)
        with lock:
            # JITLink maps all sections together, so they stay within reach of 32-bit offsets.
            linker = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            try:
                tracker = library.link(linker, "code")
            except RuntimeError as error:
                raise TVMError(f"The code cannot be linked: {error}") from None
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        weakref.finalize(self, _unload, tracker, linker).atexit = False


def _unload(tracker: Any, linker: Any) -> None:
    with lock:
        tracker.close()  # It refers to the linker, so it must go first.
        linker.close()


class Compiled:
    """Unoptimised IR and its processor, compiled on each request. Empty strings mean this machine."""

    def __init__(self, source: str, triple: str = "", cpu: str = "", features: str = "") -> None:
        self.source = source
        with lock:
            self.processor: Processor = find_processor(triple, cpu, features)
            self.refusal = why_not_runnable(self.processor)
        self._used = self.processor  # Perhaps with fewer features.

    @contextlib.contextmanager
    def _optimised(self, *others: str) -> Iterator[tuple[Any, Any]]:
        for thorough, vectorizes in ((True, True), (True, False), (False, False)):
            with lock, self._used.machine(3) as machine, parsed(machine, self.source, *others) as module:
                optimise(module, machine, thorough, vectorizes)
                if not (thorough and _is_badly_vectorized(module, self.source)):
                    yield module, machine
                    return

    def _emit(self, module: Any, machine: Any, *others: str) -> bytes:
        code, features = bytes(machine.emit_object(module)), self._used.features
        if (
            self._used.architecture != "x86_64"
            or _NO_SHORT_MASKS in features.split(",")
            or not _MOVE_MASK.search(code)
        ):
            return code
        self._used = self._used._replace(features=f"{features},{_NO_SHORT_MASKS}".lstrip(","))
        return self.object_code(*others)

    def optimised_source(self) -> str:
        with self._optimised() as (module, _):
            return str(module)

    def assembly(self) -> str:
        self.object_code()  # It may give up a feature, and the text must be that of the code which runs.
        with self._optimised() as (module, machine):
            return str(machine.emit_assembly(module))

    def object_code(self, *others: str) -> bytes:
        """One object file of this and any other modules of IR."""
        with self._optimised(*others) as (module, machine):
            return self._emit(module, machine, *others)

    def load(self, *symbols: str) -> Loaded:
        """Make the code callable: `load("f").addresses["f"]` is valid while the result lives."""
        if self.refusal:
            raise TVMError(self.refusal)
        _share_compiler_helpers()
        process = ctypes.CDLL(None)
        for name in re.findall(r'^declare [^@]*@"?([^"(]+)', self.source, re.MULTILINE):
            if not name.startswith("llvm.") and not hasattr(process, name):
                raise unresolved(name)
        return Loaded(
            cache.cached(self.object_code, _compiler_identity(), *self.processor, self.source), symbols
        )


@functools.cache
def _compiler_identity() -> str:
    """LLVM's version, and the code that drives it."""
    files = (pathlib.Path(__file__), pathlib.Path(processor.__file__))
    return f"{llvmlite.__version__} {binding.llvm_version_info} {[each.read_text() for each in files]}"


def unresolved(name: str) -> TVMError:
    return TVMError(
        f"The external function {name!r} is not defined in this process. Check its name, or first load its "
        "library with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)."
    )
