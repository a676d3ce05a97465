"""A long run of the fuzzer. Prints each kind of failure as a program, and exits with 1 if there is any."""

import argparse
import collections
import os
import sys
import time

from .cases import FAILED, REFUSED, RIGHT
from .workers import verdicts


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", default="llvm", help="llvm, c, opencl or cuda")
    parser.add_argument("--automatic", action="store_true", help="schedule with autoschedule")
    parser.add_argument("--kernels", action="store_true", help="compare @jit kernels with the interpreter")
    parser.add_argument("--products", action="store_true", help="autoschedule products and attention")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one case")
    parser.add_argument(
        "--show", type=int, default=2, help="programs for each kind of failure, shortest first"
    )
    options = parser.parse_args(arguments)
    counts, failures, began = collections.Counter(), collections.defaultdict(list), time.monotonic()
    try:
        for number, verdict in verdicts(options):
            counts.update([verdict.outcome, "cases", *["legal"] * verdict.is_legal])
            if verdict.outcome == FAILED:
                failures[verdict.fault].append((len(verdict.report), number, verdict.report))
            if counts["cases"] % 500 == 0:
                print(f"{counts['cases']} cases, {counts[FAILED]} failed", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    for fault, found in failures.items():
        for _, number, report in sorted(found)[: options.show]:
            print(f"# ---- {fault}: --seed {options.seed} --first {number} --cases 1\n{report}")
    for fault, found in failures.items():
        print(f"# {len(found)} x {fault}: {' '.join(str(number) for _, number, _ in sorted(found)[:8])}")
    print(
        f"# {options.target}: {counts['cases']} cases ({counts['legal']} legal by construction) in "
        f"{time.monotonic() - began:.0f} s: {counts[RIGHT]} right, "
        f"{counts[REFUSED]} refused, {counts[FAILED]} failed."
    )
    return int(counts[FAILED] > 0 or counts["cases"] < options.cases)


if __name__ == "__main__":
    sys.exit(main())
