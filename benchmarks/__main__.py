"""Print tables of checked ratios to peers, as Markdown."""

import argparse
import importlib
import os

import torch

import tensorsched as ts

SUITES = ("by_hand", "latency")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default each that this machine has")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    devices = [options.device] if options.device else ["cpu", *["cuda"] * torch.cuda.is_available()]
    for options.device in devices:
        options.target = "llvm" if options.device == "cpu" else "cuda"
        cores = f"{ts.runtime.processor.this_processor().cpu}, {len(os.sched_getaffinity(0))} cores"
        print(
            f"\n## {cores if options.device == 'cpu' else ts.cuda().device_name}, PyTorch {torch.__version__}"
        )
        for suite in options.suites:
            importlib.import_module(f"benchmarks.{suite}").run(options)


if __name__ == "__main__":
    main()
