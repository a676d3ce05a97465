"""A process that runs functions under a time limit, so that a crash or a hang harms only itself.

It is a plain subprocess. `multiprocessing` would run the user's script again, and refuses to start from the
daemon that a Dask worker is.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from tensorsched.error import Span, TVMError, located

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_AT_START = located("", Span("<string>", 1))  # A refusal takes that line for the user's.


class Failure(Exception):
    """Why a worker gave no result."""


class Overdue(Failure):
    """It ran past its limit."""


class Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # Its idle threads would spin.
            start_new_session=True,  # Ctrl-C is for the search to deal with.
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, limit: float, function: Callable[..., Any], *arguments: Any) -> Any:
        process: Any = self._process
        try:
            pickle.dump((limit, function, arguments), process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.stop()
            if process.returncode == -signal.SIGALRM:
                raise Overdue(f"It took longer than {limit:.3g} s.") from None
            cause = signal.strsignal(-process.returncode) if process.returncode < 0 else "It exited"
            raise Failure(f"Its process died. {cause}.") from None
        if isinstance(result, Failure):
            raise result
        return result

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:  # Closes the pipes, and waits.
            pass


def serve() -> None:
    """Answer requests until the parent has gone."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a user's function prints must not pass for a reply.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Left to itself the alarm ends the process, even in native code and even if the parent has been killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            limit, function, arguments = pickle.load(requests)
            signal.setitimer(signal.ITIMER_REAL, limit)
            try:
                result = function(*arguments)
            except Exception as error:
                result = Failure(
                    str(error).replace(_AT_START, "") if isinstance(error, TVMError) else repr(error)
                )
            signal.setitimer(signal.ITIMER_REAL, 0)
            pickle.dump(result, replies)
            replies.flush()
    os._exit(0)  # There is nobody to flush a reply to.
