"""Timing several contenders in turn, and comparing their values first."""

import statistics
import time

import numpy as np
import torch

ROUNDS = 3
_BURST_SECONDS = 0.1
_SETTLE_SECONDS = (
    0.12  # Idle threads of OpenMP and OpenBLAS spin this long, on cores that the next one needs.
)
_FLUSH_BYTES = 256 * 2**20


def _cpu_burst(call):
    time.sleep(_SETTLE_SECONDS)
    times, end = [], time.perf_counter() + _BURST_SECONDS
    while not times or time.perf_counter() < end or (len(times) < 6 and times[-1] < _BURST_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _gpu_burst(call, flush):
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(4)]
    for start, end in pairs:
        flush.zero_()  # Empties the L2 cache, and keeps the GPU busy while the call is queued.
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairs]


def seconds_of(calls, device):
    """For each call, its best time on a CPU, or its median on a GPU."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device) if device == "cuda" else None
    times = {name: [] for name in calls}
    # A GPU at its power limit slows whatever runs after the hottest kernel, so the order changes.
    for number in range(ROUNDS if flush is None else 2 * ROUNDS):
        for name, call in list(calls.items())[:: -1 if number % 2 else 1]:
            times[name] += _cpu_burst(call) if flush is None else _gpu_burst(call, flush)
    return {name: (min if flush is None else statistics.median)(each) for name, each in times.items()}


def require_close(got, wanted, what):
    """Floats must agree to a small part of their usual size, and integers nearly always: ties may differ."""
    got, wanted = (torch.as_tensor(np.asarray(x) if not torch.is_tensor(x) else x) for x in (got, wanted))
    got = got.to(wanted.device).reshape(wanted.shape)
    if wanted.is_floating_point():
        tolerance = {torch.float16: 1e-2, torch.bfloat16: 4e-2}.get(wanted.dtype, 2e-3)
        got, wanted = got.float(), wanted.float()
        is_close = ((got - wanted).abs() <= tolerance * (wanted.abs() + wanted.abs().mean())).all()
    else:
        is_close = (got != wanted).float().mean() < 1e-4
    if not is_close:
        raise AssertionError(f"{what} gives other values than tensorsched.")


def shown(seconds):
    unit, scale = ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6) if seconds >= 1e-6 else ("ns", 1e9)
    return f"{seconds * scale:.3g} {unit}" if seconds < 1 else f"{seconds:.2f} s"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
