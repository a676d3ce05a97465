"""Forward plus backward of `ts.torch_op`, beside the same maths under `torch.compile`."""

import functools

import torch

import tensorsched as ts
from benchmarks import peers
from benchmarks.automatic import _scratch_bytes
from benchmarks.definitions import _axes, _padded
from benchmarks.timing import print_heading, print_row, require_close, seconds_of, shown
from benchmarks.workloads import WORKLOADS
from tensorsched import te


def l1_distances(A, B):
    (k,) = _axes(k=A.shape[1])
    return te.compute((A.shape[0], B.shape[0]), lambda i, j: te.sum(te.abs(A[i, k] - B[j, k]), k), "D")


def kernel_sum(X, Y, weight):
    (n, width), m = X.shape, Y.shape[0]
    d, k = _axes(d=width, k=m)
    D = te.compute((n, m), lambda i, j: te.sum((X[i, d] - Y[j, d]) * (X[i, d] - Y[j, d]), d), "D")
    return te.compute(n, lambda i: te.sum(te.exp(-0.5 * D[i, k]) * weight[k], k), "density")


def cost_volume(F, G):
    batch, channels, height, width = F.shape
    P, (c,) = _padded(G, (0, 0, 4, 4)), _axes(c=channels)
    cost = lambda n, v, u, y, x: te.sum(F[n, c, y, x] * P[n, c, y + v, x + u], c)
    return te.compute((batch, 9, 9, height, width), cost, "cost")


# For each function, the shapes of its inputs at a workload's size.
_SHAPES = {
    l1_distances: lambda n, depth: [(n, depth)] * 2,
    kernel_sum: lambda n, m, width: [(n, width), (m, width), (m,)],
    cost_volume: lambda batch, channels, side: [(batch, channels, side, side)] * 2,
}


def _step(function, inputs, head):
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, head)


def _peak_bytes(step, device):
    """The most that PyTorch allocates during a step, with its results."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def _own_bytes(operator, inputs, target):
    """The scratch memory of the hungrier pass, which PyTorch does not see."""
    passes = (operator.tensors(*inputs), operator.backward_tensors(*inputs))
    return max(_scratch_bytes(ts.lower(ts.autoschedule(args, target), args)["main"].body) for args in passes)


def _measure(function, size, options):
    device, operator = options.device, ts.torch_op(function)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in _SHAPES[function](*size)]
    head = torch.randn_like(operator(*inputs))
    torch.compiler.reset()
    peer = functools.partial(torch.compile(getattr(peers, function.__name__), dynamic=False), torch)
    steps = {
        "ours": functools.partial(_step, operator, inputs, head),
        "peer": functools.partial(_step, peer, inputs, head),
    }
    for got, wanted in zip(steps["ours"](), steps["peer"](), strict=True):
        require_close(got, wanted, f"{function.__name__} from torch.compile")
    ours, theirs = seconds_of(steps, device).values()
    held, peer_held = (_peak_bytes(step, device) for step in steps.values())
    held += _own_bytes(operator, inputs, options.target)
    return (
        shown(ours),
        shown(theirs),
        f"{theirs / ours:.2f}x",
        f"{held / 2**20:.1f} / {peer_held / 2**20:.1f}",
    )


def run(options):
    columns = ("Size", "tensorsched", "torch.compile", "Ratio", "Peak memory, MiB: ours / peer")
    print_heading("PyTorch operators, forward plus backward", "Operator", *columns)
    workloads = {workload.name: workload for workload in WORKLOADS}
    for which in options.sizes:
        for function in _SHAPES:
            workload = workloads[function.__name__]
            size = workload.size(options.device, which)
            if size and (not options.only or {workload.name, workload.kind} & set(options.only)):
                print_row(workload.name, ", ".join(map(str, size)), *_measure(function, size, options))
