"""`@jit` kernels: on a GPU beside the same source under Triton, and on a CPU beside eager PyTorch."""

import functools
import importlib.util
import pathlib
import statistics
import tempfile
import time
from collections import defaultdict

import torch
from torch.nn import functional

from benchmarks import tile_kernels
from benchmarks.timing import print_heading, print_row, require_close, seconds_of, shown
from benchmarks.workloads import SIZES

# For a GPU and then a CPU, each at the listed, the small and the ragged size.
_FLAT = [(2**26,), (2**18,), (50_000_017,)], [(2**24,), (2**14,), (10_000_019,)]
_ROWS = [(16384, 4096), (512, 512), (10001, 3003)], [(1024, 4096), (64, 512), (1001, 3003)]
_SHAPES = {
    "add": _FLAT,
    **dict.fromkeys(("softmax", "layer_norm", "layer_norm_backward", "rms_norm"), _ROWS),
    "cross_entropy": ([(4096, 32768), (256, 4096), (3001, 50257)], [(128, 32768), (16, 4096), (101, 50257)]),
    "rotary": (
        [(16384, 32, 128), (256, 8, 64), (10001, 28, 128)],
        [(1024, 32, 128), (32, 8, 64), (1001, 28, 128)],
    ),
    "dropout": _FLAT,
    "transpose": ([(8192, 8192), (1024, 1024), (7001, 6007)], [(4096, 4096), (256, 256), (3001, 2003)]),
    "histogram": _FLAT,
    "cumsum": _ROWS,
    "matmul": ([(4096,) * 3, (512,) * 3, (3001, 2999, 3003)], [(1024,) * 3, (256,) * 3, (1001, 999, 1003)]),
}
_HALF_ON_GPU = ("softmax", "layer_norm", "layer_norm_backward", "rms_norm", "rotary")
# Each compiler is timed with the one of these that suits it best.
_PRODUCT_TILES = {
    "cuda": [
        ((128, 128, 32), 8),
        ((128, 128, 16), 8),
        ((128, 64, 32), 4),
        ((64, 64, 32), 4),
        ((32, 64, 32), 4),
    ],
    "cpu": [((128, 128, 32), 8), ((128, 128, 128), 8), ((256, 256, 64), 8)],
}


def _inputs(name, shape, device):
    dtype = torch.float16 if device == "cuda" and name in _HALF_ON_GPU else torch.float32
    random = functools.partial(torch.randn, device=device, dtype=dtype)
    if name == "matmul":
        return random(shape[::2]), random(shape[:0:-1])
    if name == "histogram":
        return (torch.randint(256, shape, device=device, dtype=torch.int32),)
    x, row = random(shape), shape[-1]
    more = {
        "add": lambda: [random(shape)],
        "layer_norm": lambda: [random(row), random(row)],
        "layer_norm_backward": lambda: [
            y := random(shape),
            random(row),
            y.float().mean(1),
            y.float().std(1) ** -1,
        ],
        "rms_norm": lambda: [random(row)],
        "cross_entropy": lambda: [torch.randint(row, shape[:1], device=device)],
        "rotary": lambda: [random(shape[0], row // 2), random(shape[0], row // 2)],
    }
    return x, *more.get(name, list)()


def _rotary(x, cosines, sines):
    (a, b), c, s = x.chunk(2, -1), cosines[:, None], sines[:, None]
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def _layer_norm_backward(dy, x, weight, means, scales):
    statistics = means[:, None], scales[:, None]
    return torch.ops.aten.native_layer_norm_backward(
        dy, x, x.shape[1:], *statistics, weight, weight, [True] * 3
    )


_EAGER = {
    "add": torch.add,
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight, bias),
    "layer_norm_backward": _layer_norm_backward,
    "rms_norm": lambda x, weight: functional.rms_norm(x, x.shape[1:], weight, 1e-5),
    "cross_entropy": functools.partial(functional.cross_entropy, reduction="none"),
    "rotary": _rotary,
    "dropout": lambda x: functional.dropout(x, 0.25),
    "transpose": lambda x: x.T.contiguous(),
    "histogram": lambda x: torch.bincount(x, minlength=256),
    "cumsum": lambda x: x.cumsum(1),
    "matmul": torch.matmul,
}


@functools.cache
def under_triton(kernels=tile_kernels):
    """The same file, with only its imports changed."""
    text = pathlib.Path(kernels.__file__).read_text()
    text = text.replace("import tensorsched as triton", "import triton").replace("tensorsched", "triton")
    folder = tempfile.TemporaryDirectory()
    (path := pathlib.Path(folder.name, "triton_kernels.py")).write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    module.folder = folder  # Triton reads the file when it compiles.
    spec.loader.exec_module(module)
    return module


def _first_call(call, device):
    start = time.perf_counter()
    result = call()
    if device == "cuda":
        torch.cuda.synchronize()
    return result if isinstance(result, tuple) else (result,), time.perf_counter() - start


def _compare(name, shape, device):
    """Our time and the peer's, and the times of their first calls."""
    inputs, is_cuda = _inputs(name, shape, device), device == "cuda"
    settings = _PRODUCT_TILES[device] if name == "matmul" else [()]
    peer = getattr(under_triton(), name) if is_cuda else _EAGER[name]
    calls = {
        ("ours", each): functools.partial(getattr(tile_kernels, name), *inputs, *each) for each in settings
    }
    calls |= {
        ("peer", each): functools.partial(peer, *inputs, *each) for each in (settings if is_cuda else [()])
    }
    firsts = {key: _first_call(call, device) for key, call in calls.items()}
    wanted = list(firsts.values())[-1][0]
    for (side, _), (results, _) in firsts.items():
        for got, theirs in zip(results, wanted, strict=True) if side == "ours" else ():
            if name == "dropout" and not is_cuda:  # PyTorch draws other numbers.
                assert abs((got == 0).float().mean() - 0.25) < 0.02
                theirs = torch.where(got == 0, 0, inputs[0] / 0.75)
            require_close(got, theirs, name)
    seconds = seconds_of(calls, device)
    best = [min((key for key in calls if key[0] == side), key=seconds.get) for side in ("ours", "peer")]
    compiles = [
        statistics.mean(t for (who, _), (_, t) in firsts.items() if who == side) for side in ("ours", "peer")
    ]
    return [seconds[key] for key in best], compiles


def run(options):
    is_cuda, ratios = options.device == "cuda", defaultdict(list)
    peer, warm = "Triton" if is_cuda else "PyTorch", torch.ones(7, 1, device=options.device)
    for module in [tile_kernels, *([under_triton()] if is_cuda else [])]:
        module.cumsum(warm)  # Each compiler's start-up is not part of any kernel's first call.
    print_heading("Tile kernels", "Kernel", "Size", "tensorsched", peer, "Ratio", "First call, ms")
    for size in options.sizes:
        for name, shapes in _SHAPES.items():
            if not options.only or name in options.only:
                shape = shapes[not is_cuda][list(SIZES).index(size)]
                (ours, theirs), firsts = _compare(name, shape, options.device)
                ratios[size].append(theirs / ours)
                first = " / ".join(f"{1e3 * each:.0f}" for each in firsts[: 1 + is_cuda])
                print_row(
                    name,
                    ", ".join(map(str, shape)),
                    shown(ours),
                    shown(theirs),
                    f"{theirs / ours:.2f}x",
                    first,
                )
    for size, found in ratios.items():
        print(
            f"\nTile kernels, {size}: {statistics.geometric_mean(found):.2f}x, and at least "
            f"{min(found):.2f}x."
        )
