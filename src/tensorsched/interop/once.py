"""A cache whose entries take long to make."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class Once[Value](dict[Any, Value]):
    """Read it as a dictionary, which takes no lock, and call `fill` on a miss. Threads make an entry once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()  # Kernels stay in their process, and another makes its own.

    def fill(self, key: Any, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key not in self:
                self[key] = make()
            return self[key]
