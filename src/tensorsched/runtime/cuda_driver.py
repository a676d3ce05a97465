"""The CUDA driver's library. Running kernels needs nothing else; compiling them needs NVRTC."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from tensorsched.error import TVMError
from tensorsched.runtime import native
from tensorsched.runtime.native import launch

LIBRARY = "libcuda.so.1"


class Driver:
    """Its functions take integers as words, and anything else as ctypes passes it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def attempt(self, name: str, *arguments: Any) -> int:
        """The function's result code, which is 0 for success."""
        words = [ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments]
        return int(getattr(self._library, name)(*words))

    def call(self, name: str, *arguments: Any) -> None:
        if code := self.attempt(name, *arguments):
            raise TVMError(f"CUDA's {name} failed: {self.explain(code)}.")

    def get(self, name: str, *arguments: Any) -> int:
        """What the function writes through its first parameter: a handle or a count."""
        result = ctypes.c_int64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def explain(self, code: int) -> str:
        text = ctypes.c_char_p()
        self.attempt("cuGetErrorString", code, ctypes.byref(text))
        return f"{(text.value or b'unknown error').decode()} (CUDA error {code})"

    @functools.cached_property
    def services(self) -> dict[str, int]:
        """The fields of a `Site` that hold native functions."""
        imports = {name: native.address_in(self._library, name) for name in launch.DRIVER_FUNCTIONS}
        functions = (launch.launch, launch.allocate_memory, launch.release_memory, launch.realign)
        addresses = native.load(*functions, imports=imports)
        return {function.__name__: address for function, address in zip(functions, addresses, strict=True)}


@functools.cache
def find_driver() -> Driver | str:
    """The driver, ready for use, or what is wrong with it."""
    try:
        driver = Driver(ctypes.CDLL(LIBRARY))
    except OSError:
        return f"{LIBRARY} was not found"
    code = driver.attempt("cuInit", 0)
    return driver.explain(code) if code else driver
