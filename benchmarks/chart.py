"""Draw the ratios that `python -m benchmarks automatic --json FILE` has kept."""

import argparse
import json
import pathlib

from matplotlib import pyplot

from benchmarks.automatic import fastest_peer

_COLOURS = {"library": "#9aa5b1", "fused": "#2a6fdb"}


def _draw(axes, path):
    kept = json.loads(path.read_text())
    results = [result for result in kept["listed"] if result["kind"] in _COLOURS]
    ratios = [fastest_peer(result)[0] / result["seconds"]["tensorsched"] for result in results]
    names = [result["name"].replace("_", " ") for result in results]
    bars = axes.barh(names, ratios, color=[_COLOURS[result["kind"]] for result in results])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=kept["device"], xlabel="Speed against the fastest peer", xlim=(0, 1.15 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    handles = [pyplot.Rectangle((0, 0), 1, 1, color=colour) for colour in _COLOURS.values()]
    axes.legend(handles, ["A vendor kernel exists", "None fits"], frameon=False, loc="upper right")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=pathlib.Path)
    parser.add_argument("--output", default="docs/speed.png")
    options = parser.parse_args()
    count = len(options.results)
    figure, panels = pyplot.subplots(
        1, count, figsize=(5.5 * count, 4.5), squeeze=False, layout="constrained"
    )
    for axes, path in zip(panels[0], options.results, strict=True):
        _draw(axes, path)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
