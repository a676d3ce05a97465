"""Products and attention: `autoschedule` beside PyTorch's libraries, and tile kernels beside Triton."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import tensorsched as ts
from benchmarks import definitions, peers, product_definitions, product_kernels, wmma
from benchmarks.tiles import under_triton
from benchmarks.timing import print_heading, print_row, require_close, seconds_of, shown


def _matmul_peers(size, a, b, out):
    layout = (*size, "nn", "nn")[4]
    a, b = (x.mT if letter == "t" else x for x, letter in zip((a, b), layout, strict=True))
    if a.dtype == torch.int8:
        return {"_int_mm": lambda: torch._int_mm(a, b, out=out)}
    if a.itemsize == 1:
        one = torch.ones((), device=a.device)
        return {"_scaled_mm": lambda: torch._scaled_mm(a, b, one, one, out_dtype=out.dtype, out=out)}
    return {"cuBLAS": lambda: torch.matmul(a, b, out=out)}


def _gelu_peers(size, a, b, bias, out):
    compiled = torch.compile(peers.gemm_bias_gelu, dynamic=False)
    return {
        "PyTorch": lambda: peers.gemm_bias_gelu(torch, a, b, bias),
        "torch.compile": lambda: compiled(torch, a, b, bias),
    }


def _convolution_peers(size, x, w, out):
    torch.backends.cudnn.benchmark = True
    weights = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return {"cuDNN": lambda: functional.conv2d(x.permute(0, 3, 1, 2), weights, padding=1).permute(0, 2, 3, 1)}


def _int4_peers(size, x, packed, scales, out):
    nibbles = packed[:, :, None] >> 4 * torch.arange(8, device=x.device) & 15
    weights = (nibbles.flatten(1) - 8).half() * scales.T.repeat_interleave(128, 1)
    return {"float16 cuBLAS": lambda: torch.matmul(x, weights.T, out=out)}


def _attention_peers(size, q, k, v, out):
    (_, length, _, kind), arrays = size[:4], (q[None], k[None], v[None])
    if kind in ("full", "causal"):

        def attend(backend):
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*arrays, is_causal=kind == "causal")[0]

        backends = {"flash": SDPBackend.FLASH_ATTENTION} | (
            {"cuDNN": SDPBackend.CUDNN_ATTENTION} if q.is_cuda else {}
        )
        return {name: functools.partial(attend, backend) for name, backend in backends.items()}
    options = {"score_mod": lambda score, b, h, i, j: score - (i - j).abs() * ((h + 1) / 512)}
    if kind == "window":
        mask = flex_attention.create_block_mask(
            lambda b, h, i, j: (j <= i) & (i - j < 1024), 1, 1, length, length
        )
        options = {"block_mask": mask}
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return {"FlexAttention": lambda: compiled(*arrays, **options)[0]}


class Case(NamedTuple):
    group: str
    define: Callable
    peers: Callable
    size: tuple
    options: str = ""  # Of the target.


_matmul = functools.partial(Case, define=product_definitions.matmul, peers=_matmul_peers)
_attention = functools.partial(Case, define=product_definitions.attention, peers=_attention_peers)
_CUBE = (4096,) * 3
_SHAPES = [
    *((side,) * 3 for side in (512, 1024, 2048, 4096, 5000, 8192)),
    (128, 8192, 8192),
    (1024, 1024, 512, "float16", "nn", (32,)),
    (*_CUBE, "float16", "nt"),
    (3072, 6144, 2048, "float16", "tn"),
]
_OTHER_SHAPES = [
    *((3001, 2999, 3003), (3072,) * 3, (16, 8192, 8192, "float16", "nt"), (256, 256, 32768)),
    *((16384, 4096, 128), (777, 11008, 4096, "bfloat16", "nt"), (128, 128, 64, "float16", "nt", (2048,))),
]
CASES = {
    "cuda": [
        *(_matmul("gemm", size=size) for size in _SHAPES),
        *(_matmul("other_gemm", size=size) for size in _OTHER_SHAPES),
        *(_matmul("narrow", size=(*_CUBE, dtype, "nt")) for dtype in ("int8", "float8_e4m3fn")),
        _matmul("mma.sync", size=_CUBE, options=" -arch=sm_80"),
        Case("gelu", definitions.gemm_bias_gelu, _gelu_peers, (8192, 4096, 1024, "float16")),
        *(
            Case("convolution", definitions.convolution, _convolution_peers, (*size, "float16"))
            for size in ((64, 56, 128), (32, 14, 512), (33, 45, 100))
        ),
        Case("int4", product_definitions.int4_matmul, _int4_peers, (16, 8192, 8192)),
        *(
            _attention("attention", size=(64, 4096, width, kind))
            for width in (128, 64)
            for kind in ("full", "causal")
        ),
        *(
            _attention("other_attention", size=(*size, "causal"))
            for size in ((256, 1024, 128), (20, 3001, 96), (8, 512, 64))
        ),
        *(_attention("flex", size=(64, 4096, 128, kind)) for kind in ("bias", "window")),
    ],
    "cpu": [
        _attention("attention", size=(*size, kind, "float32"))
        for size in ((8, 1024, 64), (4, 2048, 128), (5, 777, 48))
        for kind in ("full", "causal")
    ],
}
# Each compiler is timed with the one of these that suits it best: a tile, its warps and its stages.
_MATMUL_TILES = [
    ((128, 256, 64), 8, 3),
    ((128, 256, 64), 8, 4),
    ((128, 128, 64), 4, 3),
    ((128, 64, 64), 8, 6),
]
_ATTENTION_TILES = [
    ((128, 128), 8, 2),
    ((128, 128), 8, 3),
    ((128, 64), 8, 3),
    ((64, 64), 4, 3),
    ((64, 128), 4, 2),
]


def random_array(tensor, device):
    shape, dtype = list(map(int, tensor.shape)), getattr(torch, tensor.dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, device=device).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, device=device, dtype=dtype)


def _scheduled(case, options):
    args, target = case.define(*case.size), options.target + case.options
    f = ts.build(ts.autoschedule(args, target), args, target)
    *inputs, out = (random_array(each, options.device) for each in args)
    theirs = case.peers(case.size, *inputs, torch.empty_like(out))
    f(*inputs, out)
    for name, call in theirs.items():
        require_close(out, call(), f"{case.group} from {name}")
    seconds = seconds_of({"ours": lambda: f(*inputs, out), **theirs}, options.device)
    return seconds.pop("ours"), *min((time, name) for name, time in seconds.items())


def _by_wmma():
    s, args = wmma.matmul(*_CUBE)
    f, (a, b, out) = ts.build(s, args, "cuda"), (random_array(each, "cuda") for each in args)
    f(a, b, out)
    require_close(out.half(), a @ b, "wmma")
    return *seconds_of({"ours": lambda: f(a, b, out), "cuBLAS": lambda: a @ b}, "cuda").values(), "cuBLAS"


def _tiled(name, arrays, tiles):
    """`arrays` has the result third or fourth, and may end with options."""
    calls, first, out = {}, [], [each for each in arrays if torch.is_tensor(each)][-1]
    for side, module in (("Triton", under_triton(product_kernels)), ("ours", product_kernels)):
        for tile, warps, stages in tiles:
            call = functools.partial(getattr(module, name), *arrays, tile, num_warps=warps, num_stages=stages)
            calls[side, tile, warps, stages] = call
            out.fill_(torch.nan)
            call()
            first = first or [out.clone()]
            require_close(out, first[0], name)
    seconds = seconds_of(calls, "cuda")
    return *(
        min(time for key, time in seconds.items() if key[0] == side) for side in ("ours", "Triton")
    ), "Triton"


def _handmade_cases():
    yield "wmma", _CUBE, _by_wmma
    random = functools.partial(torch.randn, device="cuda", dtype=torch.float16)
    for side in (4096, 8192, 1024, 5000):
        yield "tile_matmul", (side,) * 3, lambda n=side: _tiled("matmul", [*random(3, n, n)], _MATMUL_TILES)
    for width in (128, 64):
        for kind in ("full", "causal"):
            size, flag = (64, 4096, width), kind == "causal"
            yield (
                "tile_attention",
                (*size, kind),
                lambda s=size, f=flag: _tiled("attention", [*random(4, *s), f], _ATTENTION_TILES),
            )


def run(options):
    cases = [
        (case.group, case.size, functools.partial(_scheduled, case, options))
        for case in CASES[options.device]
    ]
    ratios = defaultdict(list)
    print_heading("Products and attention", "Workload", "Size", "tensorsched", "Fastest peer", "Ratio")
    for group, size, measure in [*cases, *(_handmade_cases() if options.device == "cuda" else ())]:
        if not options.only or group in options.only:
            ours, theirs, peer = measure()
            ratios[group].append(theirs / ours)
            print_row(
                group,
                ", ".join(map(str, size)),
                shown(ours),
                f"{shown(theirs)} {peer}",
                f"{theirs / ours:.2f}x",
            )
    print()
    for group, found in ratios.items():
        print(f"- {group}: geometric mean {statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x")
