"""`autoschedule` on every workload, beside NumPy, eager PyTorch, `torch.compile` and Halide."""

import functools
import inspect
import json
import statistics
import time
from collections import defaultdict

import numpy as np
import torch

import tensorsched as ts
from benchmarks import definitions, floor, peers
from benchmarks.timing import print_heading, print_row, require_close, seconds_of, shown
from benchmarks.workloads import WORKLOADS

_LARGEST_TEMPORARY = {"cpu": 2**31, "cuda": 2**35}  # Bytes, for peers that store a whole broadcast.
_HOPELESS = 8  # A peer this many times slower than the best on its second call is not timed further.


def _array(tensor, device):
    return torch.randn([int(size) for size in tensor.shape], device=device).to(getattr(torch, tensor.dtype))


def _timed(call, device):
    start = time.perf_counter()
    result = call()
    if device == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def _scratch_bytes(stmt, copies=1):
    """What a lowered function allocates outside registers and shared memory."""
    if isinstance(stmt, ts.tir.For) and stmt.kind == ts.tir.ForKind.PARALLEL:
        copies = ts.auto.cpu_of().cores
    is_counted = isinstance(stmt, ts.tir.Allocate) and stmt.buffer_var.scope == "global"
    inner = sum(_scratch_bytes(child, copies) for child in stmt.children)
    return inner + (copies * stmt.constant_bytes if is_counted else 0)


def _peak_bytes(call, device):
    """The most that PyTorch holds during a call, besides its result. Only a GPU keeps count."""
    if device != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    result = call()  # noqa: F841
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _peers(workload, size, args, inputs, options):
    """Each peer's name and call, the compiled ones last. Where it can, it writes into a given array."""
    function, device = getattr(peers, workload.name), options.device
    out = {"out": _array(args[-1], device)} if "out" in inspect.signature(function).parameters else {}
    by_library = getattr(peers, f"{workload.name}_by_library", None)
    if by_library:
        yield "PyTorch's library", functools.partial(by_library, torch, *inputs)
    fits = (
        workload.kind not in ("fused", "further")
        or 2 * workload.instructions(*size) < _LARGEST_TEMPORARY[device]
    )
    if fits or workload.name in ("depthwise", "cost_volume", "fir_filter", "gram"):
        yield "PyTorch", functools.partial(function, torch, *inputs, **out)
    arrays = [each.numpy() for each in inputs] if device == "cpu" else []
    if arrays and workload.has_numpy and fits:
        yield "NumPy", functools.partial(function, np, *arrays, **{key: x.numpy() for key, x in out.items()})
    if "compile" in options.compilers:
        torch.compiler.reset()
        yield "torch.compile", functools.partial(torch.compile(function, dynamic=False), torch, *inputs)
    # Halide 21's AVX-512 code for the kernel sum crashes the process.
    if "halide" in options.compilers and arrays and workload.name != "kernel_sum":
        from benchmarks import halide_peer

        for scheduler in halide_peer.SCHEDULERS:
            if call := halide_peer.scheduled(args, arrays, scheduler, ts.auto.cpu_of().cores):
                yield f"Halide {scheduler[:-4]}", call


def time_beside_peers(workload, size, args, functions, options):
    """The calls of our `functions` and of the peers, the seconds of each, and those of its first call."""
    device = options.device
    *inputs, output = (_array(each, device) for each in args)
    calls = {name: functools.partial(f, *inputs, output) for name, f in functions.items()}
    first, times = {}, {}
    for name, call in calls.items():
        earlier = output.clone() if first else None
        output.zero_()
        first[name] = _timed(call, device)[1]
        if earlier is not None:
            require_close(earlier, output, f"{workload.name}, {name},")
        del earlier
    for name, call in _peers(workload, size, args, inputs, options):
        result, first[name] = _timed(call, device)
        require_close(output, result, f"{workload.name} from {name}")
        del result
        times[name], calls[name] = _timed(call, device)[1], call
    if not times:
        raise SystemExit(f"Only a compiler can run {workload.name} at this size. Name one in --compilers.")
    bar = _HOPELESS * min(times.values()) + 1e-3
    times |= seconds_of({name: call for name, call in calls.items() if times.get(name, 0) <= bar}, device)
    return calls, times, first


def selected(options, which):
    """Each workload that `--only` leaves, with its size."""
    for workload in WORKLOADS:
        size = workload.size(options.device, which)
        if size and (not options.only or {workload.name, workload.kind} & set(options.only)):
            yield workload, size


def measure(workload, size, options, limits):
    device, start = options.device, time.perf_counter()
    args = getattr(definitions, workload.name)(*size)
    f = ts.build(schedule := ts.autoschedule(args, options.target), args, options.target)
    built = time.perf_counter() - start
    calls, times, first = time_beside_peers(workload, size, args, {"tensorsched": f}, options)
    first["tensorsched"] += built
    bytes_moved = sum(each.nbytes for each in calls["tensorsched"].args)
    least = max(bytes_moved / limits[0], workload.instructions(*size) / limits[1])
    fastest = fastest_peer({"seconds": times})[1]
    return {
        "scratch": (
            _scratch_bytes(ts.lower(schedule, args)["main"].body),
            _peak_bytes(calls[fastest], device),
        ),
        "name": workload.name,
        "kind": workload.kind_on(device),
        "size": size,
        "seconds": times,
        "first": first,
        "floor": least,
    }


def fastest_peer(result, ours=("tensorsched",)):
    return min(((seconds, name) for name, seconds in result["seconds"].items() if name not in ours))


def _print(result):
    own, (best, peer), first = result["seconds"]["tensorsched"], fastest_peer(result), result["first"]
    share = "" if result["kind"] == "tensor core" else f"{result['floor'] / own:.0%}"
    compiling = " / ".join(f"{first[name]:.2f}" for name in ("tensorsched", "torch.compile") if name in first)
    scratch = " / ".join(f"{count / 2**20:.1f}" for count in result["scratch"] if count is not None)
    size, peer = ", ".join(map(str, result["size"])), f"{shown(best)} {peer}"
    print_row(result["name"], size, shown(own), peer, f"{best / own:.2f}x", share, compiling, scratch)
    return best / own


def run(options):
    limits, results = floor.limits(options.device, options.target), {"device": options.device_name}
    print(f"\nMeasured limits: {limits[0] / 1e9:.0f} GB/s, {limits[1] / 1e9:.0f} G float32 instructions/s.")
    if "compile" in options.compilers:
        torch.compile(torch.sin)(torch.ones(8, device=options.device))  # Its start-up is no workload's fault.
    for which in options.sizes:
        columns = (
            "Size",
            "tensorsched",
            "Fastest peer",
            "Ratio",
            "Of the floor",
            "First result, s: ours / torch.compile",
            "Scratch, MiB: ours / peer",
        )
        print_heading(f"`autoschedule`, {which} sizes", "Workload", *columns)
        ratios, results[which] = defaultdict(list), []
        for workload, size in selected(options, which):
            results[which].append(measure(workload, size, options, limits))
            ratios[workload.kind_on(options.device)].append(_print(results[which][-1]))
        print()
        for kind, found in ratios.items():
            print(
                f"- {kind}: geometric mean {statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x"
            )
        firsts = [each["first"] for each in results[which] if "torch.compile" in each["first"]]
        if firsts:
            share = statistics.geometric_mean(each["tensorsched"] / each["torch.compile"] for each in firsts)
            print(f"- time to the first result: geometric mean {share:.2f}x of torch.compile's")
        if options.json:
            options.json.with_stem(f"{options.json.stem}_{options.device}").write_text(json.dumps(results))
