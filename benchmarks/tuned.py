"""`tune` on every workload, beside the untuned schedule and the fastest peer."""

import json
import os
import statistics
import tempfile
from collections import defaultdict
from unittest import mock

import tensorsched as ts
from benchmarks import automatic, definitions
from benchmarks.timing import print_heading, print_row, shown


def measure(workload, size, options):
    args, target, trials = getattr(definitions, workload.name)(*size), options.target, []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TENSORSCHED_TUNING_FILE=f"{folder}/tuning.sqlite"),
    ):
        schedules = {"untuned": ts.autoschedule(args, target)}
        schedules["tuned"] = ts.tune(args, target, options.seconds, progress=False, callback=trials.append)
    functions = {name: ts.build(schedule, args, target) for name, schedule in schedules.items()}
    _, times, _ = automatic.time_beside_peers(workload, size, args, functions, options)
    return {
        "name": workload.name,
        "kind": workload.kind_on(options.device),
        "size": size,
        "seconds": times,
        "is_changed": schedules["tuned"].as_python() != schedules["untuned"].as_python(),
        "trials": [trial._asdict() for trial in trials],
    }


def _print(result):
    """Returns how many times faster than the peer it is, untuned and tuned."""
    untuned, tuned = (result["seconds"][name] for name in ("untuned", "tuned"))
    best, peer = automatic.fastest_peer(result, ("untuned", "tuned"))
    gain = f"{untuned / tuned:.2f}x" + " (kept)" * (not result["is_changed"])
    trials = f"{len(result['trials'])} / {sum(bool(trial['error']) for trial in result['trials'])}"
    size, peer = ", ".join(map(str, result["size"])), f"{shown(best)} {peer}"
    print_row(result["name"], size, shown(untuned), shown(tuned), gain, peer, f"{best / tuned:.2f}x", trials)
    return best / untuned, best / tuned


def run(options):
    results = {"device": options.device_name}
    for which in options.sizes:
        columns = "Size", "Untuned", "Tuned", "Gain", "Fastest peer", "Ratio", "Trials / failed"
        print_heading(f"`tune` for {options.seconds:g} s, {which} sizes", "Workload", *columns)
        ratios, results[which] = defaultdict(list), []
        for workload, size in automatic.selected(options, which):
            results[which].append(result := measure(workload, size, options))
            ratios[result["kind"]].append(_print(result))
            if options.json:  # After each, as a run may be cut short.
                path = options.json.with_stem(f"{options.json.stem}_tuned_{options.device}")
                path.write_text(json.dumps(results))
        print()
        for kind, found in ratios.items():
            untuned, tuned = map(statistics.geometric_mean, zip(*found, strict=True))
            least = min(after / before for before, after in found)
            print(f"- {kind}: geometric mean {tuned:.2f}x, untuned {untuned:.2f}x; least gain {least:.2f}x")
