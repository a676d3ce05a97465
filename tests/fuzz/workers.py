"""Running numbered cases in other processes, which may crash or hang."""

import collections
import contextlib
import faulthandler
import multiprocessing
import os
import random
import tempfile
import time
from multiprocessing.connection import wait

from .cases import FAILED, Case, Verdict
from .dice import Dice
from .kernels import KernelCase
from .products import ProductCase


def numbered_case(options, number):
    dice = Dice(random.Random(f"{options.seed} {number}").randrange)
    if options.products:
        return ProductCase(dice, options.target)
    return (
        KernelCase(dice, options.target) if options.kernels else Case(dice, options.target, options.automatic)
    )


def serve(options, pipe, log_path):
    os.environ["TENSORSCHED_CACHE_DIR"] = os.devnull  # No case comes twice.
    with open(log_path, "w") as log:
        faulthandler.enable(log, all_threads=False)
        for number in iter(pipe.recv, None):
            faulthandler.dump_traceback_later(0.9 * options.timeout, file=log)
            verdict = numbered_case(options, number).run()
            faulthandler.cancel_dump_traceback_later()
            pipe.send(verdict)


class Worker:
    """A process that runs one case at a time, so that a crash or a hang is pinned on that case."""

    def __init__(self, options):
        context = multiprocessing.get_context("spawn")  # A GPU driver does not survive a fork.
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115  (gets the stack of a crash or a hang)
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(options, other_end, self.log.name), daemon=True)
        self.process.start()
        other_end.close()

    def start(self, number, seconds):
        self.number, self.deadline = number, time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):  # A dead worker shows when its answer is read.
            self.pipe.send(number)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.log.close()


def verdicts(options):
    """Each case's number and verdict, as they come."""
    waiting, busy = collections.deque(range(options.first, options.first + options.cases)), {}
    idle = [Worker(options) for _ in range(min(options.jobs, options.cases))]
    while waiting or busy:
        while waiting and idle:
            worker = idle.pop()
            worker.start(waiting.popleft(), options.timeout)
            busy[worker.pipe] = worker
        ready = wait(list(busy), timeout=1)
        for worker in [
            each for each in busy.values() if each.pipe in ready or time.monotonic() > each.deadline
        ]:
            del busy[worker.pipe]
            verdict, number = _verdict_of(worker, options), worker.number
            # After a failure, its heap or its GPU context may be damaged, and would fail innocent cases.
            if verdict.outcome == FAILED:
                worker.stop()
                worker = Worker(options)
            idle.append(worker)
            yield number, verdict
    for worker in idle:
        worker.stop()


def _verdict_of(worker, options):
    try:
        if worker.pipe.poll():
            return worker.pipe.recv()
        fault = f"no answer in {options.timeout} s"
    except (EOFError, ConnectionError):
        worker.process.join()
        fault = f"the process died with status {worker.process.exitcode}"
    case = numbered_case(options, worker.number)
    frames = [f"# {line}" for line in worker.log if "File" in line][:5]
    fault += f" in {frames[0].split()[-1]}" if frames else ""
    return Verdict(FAILED, case.is_legal, fault, f"{case.program()}# {fault}\n{''.join(frames)}")
