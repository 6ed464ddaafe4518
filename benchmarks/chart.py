"""Draw the results of `launch` and `first_step`: python -m benchmarks.chart FILE.svg"""

import json
import statistics
import sys

from matplotlib import pyplot

from benchmarks.figures import RESULTS

CASES = {
    "Launch to first collective": ("launch", "launch, s"),
    "Worker killed to first collective": ("launch", "worker killed, s"),
    "Host killed to first collective": ("launch", "host killed, s"),
    "Worker killed to first optimizer step": ("first_step", "worker killed, s"),
}
COLOURS = {"torchrun": "#9aa0a6", "meshrun": "#1a73e8"}

if __name__ == "__main__":
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "meshcoord"})
    runs = [json.loads((RESULTS / f"{file}.json").read_text())[f] for file, f in CASES.values()]
    figure, axes = pyplot.subplots(figsize=(8, 3), layout="constrained")
    for offset, (launcher, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        medians = [statistics.median(case[launcher]) for case in runs]
        rows = [row + offset for row in range(len(CASES))]
        axes.bar_label(axes.barh(rows, medians, 0.4, color=colour, label=launcher), fmt=" %.2f s")
    axes.set_yticks(range(len(CASES)), CASES)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Seconds, on 2 hosts x 4 CPU workers")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})
