"""Print tables of checked ratios to peers, as Markdown."""

import argparse
import atexit
import importlib.util
import os
import pathlib
import shutil
import tempfile

import torch

import tensorsched as ts
from benchmarks.workloads import SIZES

SUITES = ("by_hand", "latency", "automatic", "tensor_cores", "tiles", "tensors", "operators")
ON_REQUEST = ("tuned",)  # These take long.


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        default=SUITES,
        help=f"any of {', '.join(SUITES)}, which are the default, and {', '.join(ON_REQUEST)}",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default each that this machine has")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--only", nargs="+", help="workloads, or classes of them such as fused")
    compilers = ["compile", *["halide"] * bool(importlib.util.find_spec("halide"))]
    parser.add_argument(
        "--compilers", nargs="*", default=compilers, help="the peers that are slow to compile"
    )
    parser.add_argument("--json", type=pathlib.Path, help="where to keep the times, for benchmarks.chart")
    parser.add_argument("--seconds", type=float, default=20, help="of tuning, for each workload")
    options = parser.parse_args()
    os.environ.setdefault(
        "TORCHINDUCTOR_CACHE_DIR", folder := tempfile.mkdtemp()
    )  # So that nothing is cached.
    os.environ.setdefault("TRITON_CACHE_DIR", folder)
    os.environ["TENSORSCHED_CACHE_DIR"] = folder
    os.environ["TENSORSCHED_TUNING_FILE"] = os.path.join(folder, "tuning.sqlite")
    atexit.register(shutil.rmtree, folder)
    if unknown := set(options.suites) - {*SUITES, *ON_REQUEST}:
        parser.error(f"there is no suite {unknown.pop()}")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    devices = [options.device] if options.device else ["cpu", *["cuda"] * torch.cuda.is_available()]
    for options.device in devices:
        options.target = "llvm" if options.device == "cpu" else "cuda"
        cores = f"{ts.runtime.processor.this_processor().cpu}, {len(os.sched_getaffinity(0))} cores"
        options.device_name = cores if options.device == "cpu" else ts.cuda().device_name
        print(f"\n## {options.device_name}, PyTorch {torch.__version__}")
        for suite in options.suites:
            importlib.import_module(f"benchmarks.{suite}").run(options)


if __name__ == "__main__":
    main()
