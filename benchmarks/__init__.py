"""Checked ratios to the fastest peer, timed in turn in one run: `python -m benchmarks --help`."""
