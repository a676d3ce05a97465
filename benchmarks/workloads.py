"""The suite: for each workload its class, its sizes, and the arithmetic that it cannot avoid."""

from collections.abc import Callable
from typing import NamedTuple

SIZES = ("listed", "small", "ragged")
M = 2**20


class Workload(NamedTuple):
    name: str  # Of its function in `definitions` and in `peers`.
    kind: str  # "library" where a vendor kernel exists, "fused" where none fits, "tensor core", or "further".
    cpu: tuple  # The arguments of its definition, for each of SIZES.
    cuda: tuple
    instructions: Callable[..., float] = lambda *size: 0  # In float32; a multiply-add counts once.
    has_numpy: bool = True

    def size(self, device, which):
        sizes = getattr(self, device)
        size = dict(zip(SIZES, sizes, strict=False)).get(which)
        return (size,) if isinstance(size, int) else size

    def kind_on(self, device):
        is_half = "float16" in self.size(device, "listed") and self.instructions(*self.size(device, "listed"))
        return "tensor core" if is_half else self.kind


def _halves(*sizes):
    return tuple((*size, "float16") for size in sizes)


def _cubes(*sides):
    return tuple((side,) * 3 for side in sides)


_ROWS = ((1024, 4096), (64, 256), (1001, 3003)), _halves((16384, 4096), (512, 512), (10001, 3003))
_IMAGES = (2048, 256, 1999), (8192, 1024, 7001)


def _product(n, m, depth, *_):
    return n * m * depth


WORKLOADS = [
    Workload("add", "library", (16 * M, 2**14, 10_000_019), (64 * M, 2**18, 50_000_017)),
    Workload(
        "transpose",
        "library",
        ((4096, 4096), (256, 256), (3001, 4003)),
        ((8192, 8192), (1024, 1024), (7001, 6007)),
    ),
    Workload("total", "library", (16 * M, 2**14, 10_000_019), (64 * M, 2**18, 50_000_017)),
    Workload("softmax", "library", *_ROWS),
    Workload("layer_norm", "library", *_ROWS),
    Workload(
        "gemm",
        "library",
        (*_cubes(1024, 128), (1001, 999, 1003)),
        (*_cubes(4096, 512), (3001, 2999, 3003)),
        _product,
    ),
    Workload("gemm", "tensor core", (), _halves(*_cubes(4096, 512), (3001, 2999, 3003)), _product),
    Workload(
        "gemm_bias_gelu",
        "library",
        ((1024, 2048, 512), (64, 256, 128), (1001, 1999, 501)),
        _halves((8192, 4096, 1024), (512, 512, 256), (5001, 3003, 1001)),
        _product,
        has_numpy=False,
    ),
    Workload(
        "convolution",
        "library",
        ((2, 56, 128), (1, 14, 64), (3, 45, 100)),
        _halves((64, 56, 128), (4, 28, 64), (33, 45, 100)),
        lambda batch, side, channels, *_: 9 * batch * (side * channels) ** 2,
        has_numpy=False,
    ),
    Workload(
        "attention",
        "tensor core",
        ((8, 1024, 64), (4, 128, 64), (5, 777, 48)),
        _halves((64, 4096, 128), (8, 512, 64), (20, 3001, 96)),
        lambda heads, length, width, *_: 2 * heads * length * length * width,
        has_numpy=False,
    ),
    Workload("min_plus", "fused", (512, 96, 499), (2048, 256, 1999), lambda n: 2 * n**3),
    Workload(
        "l1_distances",
        "fused",
        ((1024, 128), (128, 32), (999, 101)),
        ((4096, 256), (512, 64), (3999, 201)),
        lambda n, k: 2 * n * n * k,
    ),
    Workload(
        "nearest_centre",
        "fused",
        ((65536, 256, 16), (2048, 64, 16), (50021, 199, 13)),
        ((M, 256, 16), (16384, 64, 16), (999_983, 199, 13)),
        lambda *size: 2 * _product(*size),
    ),
    Workload("n_body", "fused", (4096, 256, 3001), (32768, 2048, 25013), lambda n: 12 * n * n),
    Workload("harris", "fused", *_IMAGES, lambda n: 30 * n * n),
    Workload("stencil", "fused", *_IMAGES, lambda n: 20 * n * n),
    Workload(
        "depthwise",
        "fused",
        ((4, 128, 62), (1, 32, 34), (3, 101, 59)),
        ((64, 128, 62), (4, 32, 34), (51, 101, 59)),
        lambda batch, channels, side: 49 * batch * channels * (side - 6) ** 2,
    ),
    Workload(
        "small_products",
        "fused",
        ((65536, 6), (1024, 6), (50021, 5)),
        ((M, 6), (16384, 6), (999_983, 5)),
        lambda batch, n: batch * n**3,
    ),
    Workload(
        "cost_volume",
        "fused",
        ((1, 64, 128), (1, 16, 32), (1, 51, 101)),
        ((8, 64, 128), (1, 32, 64), (7, 51, 101)),
        lambda batch, channels, side: 81 * batch * channels * side * side,
    ),
]


def _further(name, cpu, cuda, instructions=lambda *size: 0, has_numpy=False):
    return Workload(name, "further", (cpu,), (cuda,), instructions, has_numpy)


# These were written after the cost models were fitted, and have one size each.
WORKLOADS += [
    _further(
        "kernel_sum", (6000, 3000, 8), (60000, 20000, 8), lambda n, m, width: n * m * (2 * width + 8), True
    ),
    _further("chamfer", (8, 2000), (64, 4000), lambda batch, n: 7 * batch * n * n, True),
    _further("batch_norm", (16, 96, 56), (128, 192, 56)),
    _further("unsharp_mask", (3, 1500), (12, 2400), lambda planes, side: 11 * planes * side * side),
    _further("heat_3d", 200, 400, lambda n: 14 * n**3, True),
    _further("max_pool", (512, 113), (8192, 113)),
    _further("fir_filter", (16, 200_000, 63), (64, 500_000, 63), _product),
    _further("gram", (400_000, 24), (4_000_000, 24), lambda n, width: n * width * width, True),
    _further("planes_first", (32, 300), (256, 300)),
    _further("log_product", (16, 120), (256, 200), lambda batch, n: 10 * batch * n**3),
]
